"""A model's description and dtype, without downloading or reading its weights."""

from contextlib import suppress

from mcore_bridge.checkpoints.checkpoint import Checkpoint, Description
from mcore_bridge.checkpoints.sources import detect_format, open_checkpoint
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import folder_of
from mcore_bridge.formats.huggingface.hub import is_hub_id
from mcore_bridge.formats.huggingface.quantisation import is_readable, scheme_in
from mcore_bridge.formats.paths import absolute, path_of
from mcore_bridge.mapping.dtypes import DType, parse_float_dtype
from mcore_bridge.mapping.store import main_dtype


def describe(name: str) -> tuple[str, Description, DType]:
    """The description of the model that the user named.

    Also returns the name in a form that holds in any folder. Weights at hand tell the dtype best.
    """
    if not is_hub_id(name):
        name = str(absolute(name))
        if _holds_weights(name) and (checkpoint := _opened(name)):
            tensors = checkpoint.weights.tensors
            return name, checkpoint.description.held_against(tensors.values(), name, few=0), main_dtype(tensors)
    description = Description.of_model(name)
    stated = description.stated_dtype("float32")
    return name, description, parse_float_dtype(stated, f"dtype in {description.origin}")


def _opened(name: str) -> Checkpoint | None:
    """The weights, unless they are quantised in a way that cannot be read. Such a release still has the config."""
    if (scheme := scheme_in(folder_of(path_of(name)))) is None:
        return open_checkpoint(name)
    with suppress(BridgeError):
        if is_readable(scheme) and (checkpoint := open_checkpoint(name)).description.is_supported:
            return checkpoint
    return None


def _holds_weights(name: str) -> bool:
    try:
        return bool(detect_format(name))
    except BridgeError:
        return False
