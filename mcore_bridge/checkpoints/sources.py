"""Tells a checkpoint's format from its files, and opens it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from mcore_bridge.checkpoints import args_file, huggingface, megatron, mindspore
from mcore_bridge.checkpoints.checkpoint import Checkpoint, OpenOptions
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.hub import is_hub_id, locate
from mcore_bridge.formats.huggingface.reader import holds_weights
from mcore_bridge.formats.torch_dist import folders


@dataclass(frozen=True)
class Source:
    format: str
    recognises: Callable[[Path], bool]
    open: Callable[[Path, OpenOptions], Checkpoint]


SOURCES = (
    Source(megatron.FORMAT, lambda path: folders.is_root(path) or folders.is_iteration(path), megatron.open_megatron),
    Source(mindspore.FORMAT, mindspore.recognises, mindspore.open_mindspore),
    Source(huggingface.FORMAT, holds_weights, huggingface.open_huggingface),
)


def detect_format(name: str) -> str:
    """Downloads nothing."""
    return huggingface.FORMAT if is_hub_id(name) else _source_of(locate(name, weights=False)).format


def open_checkpoint(name: str, options: OpenOptions | None = None) -> Checkpoint:
    """`name` is a folder, a file or a hub id."""
    path = locate(name, weights=True)
    options = options or OpenOptions()
    source = _source_of(path)
    if source.format != huggingface.FORMAT and options.fallback is None:
        options = replace(options, fallback=args_file.inheritable(path).get("model"))
    return source.open(path, options)


def _source_of(path: Path) -> Source:
    for source in SOURCES:
        if source.recognises(path):
            return source
    raise BridgeError(
        f"{path} is not a checkpoint that can be read: it has neither safetensors weights nor Megatron's "
        f"{folders.TRACKER} or {folders.METADATA}. Name the folder that holds them."
    )
