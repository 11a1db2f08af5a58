"""Processors, of which a tokenizer is the plainest."""

from typing import Any

from mcore_bridge.errors import BridgeError


def tokenizer_of(processor: Any) -> Any:
    """A multimodal processor's tokenizer, or the argument itself if that is one."""
    # In this order, since some tokenizers keep their engine, such as tiktoken's, in `.tokenizer`.
    for candidate in (processor, getattr(processor, "tokenizer", None)):
        if hasattr(candidate, "convert_tokens_to_ids"):
            return candidate
    raise BridgeError(f"{type(processor).__name__} is not a tokenizer and has none. Pass the model's tokenizer.")
