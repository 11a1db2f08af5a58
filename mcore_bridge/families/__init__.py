"""One file for each model. What they are written with is in `architecture`, and can be imported from here too."""

import sys

from mcore_bridge.architecture import blocks, config, family, rope
from mcore_bridge.architecture import definition as architecture

_PUBLIC = {"architecture": architecture, "blocks": blocks, "config": config, "family": family, "rope": rope}
sys.modules.update({f"{__name__}.{name}": module for name, module in _PUBLIC.items()})
