"""Convert checkpoints between Megatron-Core and Hugging Face."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mcore_bridge.version import __version__

if TYPE_CHECKING:
    from mcore_bridge.architecture.family import Family
    from mcore_bridge.arguments import ExportArguments
    from mcore_bridge.bridge import Bridge
    from mcore_bridge.conversion import ExportResult, export
    from mcore_bridge.errors import BridgeError, PrecisionError
    from mcore_bridge.modeling.cpu import cpu_support
    from mcore_bridge.registry import register_family
    from mcore_bridge.rollouts import WeightSource

__all__ = [
    "Bridge",
    "BridgeError",
    "ExportArguments",
    "ExportResult",
    "Family",
    "PrecisionError",
    "WeightSource",
    "__version__",
    "cpu_support",
    "export",
    "register_family",
]

# Imported on first use, so that a name which needs torch costs nothing to those who do not use it.
_HOMES = {
    "Bridge": "bridge",
    "WeightSource": "rollouts",
    "cpu_support": "modeling.cpu",
    "BridgeError": "errors",
    "PrecisionError": "errors",
    "ExportArguments": "arguments",
    "ExportResult": "conversion",
    "export": "conversion",
    "Family": "architecture.family",
    "register_family": "registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
