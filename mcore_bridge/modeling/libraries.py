"""Imports the libraries that a model needs, so that a broken installation gives one clear error."""

from importlib import import_module
from traceback import walk_tb

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.errors import BridgeError, BrokenInstallation, first_line
from mcore_bridge.modeling.notices import without_notices
from mcore_bridge.pairings import Installation, import_obstacle, installed_versions
from mcore_bridge.transfer.collector import collector_paused

# Each with the modules that draw in what a model needs of it.
_MODULES = {
    "torch": ["torch"],
    "megatron-core": ["megatron.core.models.gpt.gpt_layer_specs", "megatron.core.ssm.gated_delta_net"],
    "transformers": ["transformers"],
}
# megatron-core imports these if they are installed, and fails if they are broken.
_OPTIONAL = {"transformer_engine": "Transformer Engine", "fla": "flash-linear-attention", "apex": "Apex"}


def require_libraries() -> None:
    for name in _MODULES:
        require_library(name)


def require_library(name: str) -> None:
    try:
        with without_notices(), collector_paused():
            for module in _MODULES[name]:
                import_module(module)
    except Exception as error:  # A library that lacks its compiled part raises OSError, RuntimeError and more.
        own = Installation(installed_versions(), f"{type(error).__name__}: {first_line(error)}")
        culprit = _optional_package_in(error)
        advice = f"That is {culprit}: remove it, or install it anew" if culprit else "Install it anew"
        unknown = f"{own.failure.rstrip('.')}. {advice}, in a version that fits the other packages."
        cause = (name == "megatron-core" and import_obstacle(own)) or unknown
        raise BrokenInstallation(f"{name} cannot be imported: {cause}") from error


def require_modules(arch: Architecture) -> None:
    """Refuse to build a model whose modules the installed megatron-core lacks."""
    from megatron.core import package_info

    for block in arch.blocks:
        if block.needs > (package_info.MAJOR, package_info.MINOR):
            raise BridgeError(
                f"This model has {block.title}, and building it needs megatron-core {block.needs[0]}.{block.needs[1]} "
                f"or later, not {package_info.__version__}. Its files convert under any version, without "
                "--test_convert_precision, --logits and --via model."
            )


def _optional_package_in(error: Exception) -> str | None:
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_tb(error.__traceback__))
    return next((_OPTIONAL[package] for package in packages if package in _OPTIONAL), None)
