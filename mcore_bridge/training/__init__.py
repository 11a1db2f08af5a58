"""Helpers for training code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mcore_bridge.training.chat import History, history_to_messages, messages_to_history, read_messages
    from mcore_bridge.training.generation import add_stop_words, merge_generation_config
    from mcore_bridge.training.inputs import to_device, to_float_dtype
    from mcore_bridge.training.optimizer_state import load_optimizer_state
    from mcore_bridge.training.processors import tokenizer_of
    from mcore_bridge.training.recompute import enable_gradient_checkpointing
    from mcore_bridge.training.saving import get_ckpt_dir, save_checkpoint
    from mcore_bridge.training.scratch import scratch_folder

__all__ = [
    "History",
    "add_stop_words",
    "enable_gradient_checkpointing",
    "get_ckpt_dir",
    "history_to_messages",
    "load_optimizer_state",
    "merge_generation_config",
    "messages_to_history",
    "read_messages",
    "save_checkpoint",
    "scratch_folder",
    "to_device",
    "to_float_dtype",
    "tokenizer_of",
]

# Imported on first use, since some of them need torch.
_HOMES = {
    "chat": ("History", "history_to_messages", "messages_to_history", "read_messages"),
    "generation": ("add_stop_words", "merge_generation_config"),
    "inputs": ("to_device", "to_float_dtype"),
    "optimizer_state": ("load_optimizer_state",),
    "processors": ("tokenizer_of",),
    "recompute": ("enable_gradient_checkpointing",),
    "saving": ("get_ckpt_dir", "save_checkpoint"),
    "scratch": ("scratch_folder",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
