"""A model with another tokenizer, and with rows for the tokens that were added."""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mcore_bridge.checkpoints import huggingface
from mcore_bridge.checkpoints.checkpoint import Account, Description
from mcore_bridge.checkpoints.side_files import overlaid, with_end_of_sequence
from mcore_bridge.checkpoints.vocabulary import with_vocab_size
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import find_assets


def with_vocabulary(description: Description, size: int | None, tokenizer: Any) -> Description:
    held, needed = description.model.arch.vocab_size, 0
    if tokenizer is not None:
        needed = _tokens_of(tokenizer)
        description = _with_tokenizer(description, tokenizer)
    if size is not None and (type(size) is not int or size < max(held, needed)):
        owner = f"the tokenizer has {needed:,} tokens" if needed > held else f"the model has {held:,} rows"
        raise BridgeError(f"vocab_size is {size!r}, but {owner}, and none is dropped. Pass more, or leave it out.")
    return with_vocab_size(description, size or max(held, needed), "Bridge.from_pretrained")


def _tokens_of(tokenizer: Any) -> int:
    inner = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
    if not (hasattr(tokenizer, "save_pretrained") and hasattr(inner, "get_vocab")):
        advice = "Load it with AutoTokenizer.from_pretrained." if isinstance(tokenizer, str | os.PathLike) else ""
        raise BridgeError(
            f"tokenizer is a {type(tokenizer).__name__}, not one of transformers' tokenizers or processors. {advice}"
        )
    return int(max(inner.get_vocab().values())) + 1


def _with_tokenizer(description: Description, tokenizer: Any) -> Description:
    """Its files as they are now, in memory."""
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        own = find_assets(Path(folder))
        assets = overlaid(description.assets, own)
        edited = {name: data for name, data in description.edited.items() if name not in own}
        description = with_end_of_sequence(replace(description, assets=assets, edited=edited), Account())
        files = huggingface.copy_assets(replace(description, assets=own))
        kept = {name: path for name, path in description.assets.items() if name not in own}
        return replace(description, assets=kept, edited={file.name: file.in_memory().content for file in files})
