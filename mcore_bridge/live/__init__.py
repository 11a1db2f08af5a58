"""Weights on their way into a live model and out of it."""

from mcore_bridge.modeling.libraries import require_libraries

require_libraries()
