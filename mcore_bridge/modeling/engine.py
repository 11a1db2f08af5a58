"""Chooses between Transformer Engine's layer spec and the local one. Nothing here imports Megatron."""

import importlib
import importlib.util

import torch

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.errors import BridgeError


def engine_obstacle() -> str | None:
    """Why Transformer Engine cannot be used on this machine, or None if it can."""
    if not torch.cuda.is_available():
        return "no GPU"
    if importlib.util.find_spec("transformer_engine") is None:
        return "not installed"
    try:
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # Its meta package installs anywhere, and then raises on import.
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


def beyond_engine(arch: Architecture) -> str | None:
    """What this model needs that Transformer Engine's layers cannot do, or None."""
    if arch.scores.cap:
        return "cap attention scores"
    if not arch.norms.before:
        return "do without a norm before attention and the MLP"
    if arch.tower and arch.tower.both_ways:
        return "let an image's tokens see later ones"
    return next((block.beyond_engine for block in arch.blocks if block.beyond_engine), None)


def default_spec(arch: Architecture) -> str:
    """The `transformer_impl` that `build_model` gives this architecture on this machine."""
    return "local" if beyond_engine(arch) or engine_obstacle() else "transformer_engine"


def require_engine(arch: Architecture) -> None:
    """Refuse Transformer Engine's spec where it cannot be built."""
    if need := beyond_engine(arch):
        raise BridgeError(
            f"Transformer Engine's layers cannot {need}, and this model needs that. Leave transformer_impl out, or "
            "pass 'local'."
        )
    if obstacle := engine_obstacle():
        raise BridgeError(
            f"transformer_impl='transformer_engine' needs a GPU and the `te` extra ({obstacle}). Leave "
            "transformer_impl out, or pass 'local'."
        )
