"""Imports the libraries that a model needs, so that a broken installation gives one clear error."""

from importlib import import_module

from mcore_bridge.errors import BrokenInstallation, first_line
from mcore_bridge.modeling.notices import without_notices
from mcore_bridge.pairings import Installation, import_obstacle, installed_versions

# Each with the module that draws in what a model needs of it.
_MODULES = {
    "torch": "torch",
    "megatron-core": "megatron.core.models.gpt.gpt_layer_specs",
    "transformers": "transformers",
}


def require_libraries() -> None:
    for name in _MODULES:
        require_library(name)


def require_library(name: str) -> None:
    try:
        with without_notices():
            import_module(_MODULES[name])
    except Exception as error:  # A library that lacks its compiled part raises OSError, RuntimeError and more.
        own = Installation(installed_versions(), f"{type(error).__name__}: {first_line(error)}")
        unknown = f"{own.failure.rstrip('.')}. Install it anew, in a version that fits the other packages."
        cause = (name == "megatron-core" and import_obstacle(own)) or unknown
        raise BrokenInstallation(f"{name} cannot be imported: {cause}") from error
