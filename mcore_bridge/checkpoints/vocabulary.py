"""How many of an embedding's rows are tokens. The rest is padding, and only that is ever trimmed."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.architecture.restating import with_text_settings
from mcore_bridge.checkpoints.checkpoint import Account, Description
from mcore_bridge.checkpoints.record import Record
from mcore_bridge.checkpoints.side_files import overlaid, same_vocabulary
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import FAST_TOKENIZER
from mcore_bridge.formats.huggingface.tokenizer_facts import TokenizerFacts
from mcore_bridge.mapping.layout import EMBEDDING_KEY
from mcore_bridge.mapping.store import Store

# What trainers pad to a multiple of, where the record does not say: 1, 64 or 128 rows for each of up to 16 ranks.
_USUAL_MULTIPLES = [rows * ranks for rows in (1, 64, 128) for ranks in range(1, 17)]


def with_vocab_size(description: Description, size: int, origin: str) -> Description:
    if size == description.model.arch.vocab_size:
        return description
    config = with_text_settings(description.model.family, description.config, {"vocab_size": size})
    return description.with_config(config).noting("vocab_size", origin)


def with_trained_rows(
    description: Description, record: Record, stored: Store, tokenizer_is_named: bool, account: Account
) -> Description:
    """The description with every row of the embedding that may have been trained.

    For Megatron's tensors, whose rows past the config's vocabulary may be padding or added tokens.
    """
    name = next((name for name in stored.tensors if name.endswith(EMBEDDING_KEY)), None)
    shape = stored.tensors[name].shape if name else ()
    stated = description.model.arch.vocab_size
    if name is None or len(shape) != 2 or shape[0] <= stated:
        return description
    files = description.assets if tokenizer_is_named else overlaid(description.assets, record.side_files)
    tokens = _tokens_unless_known(files, description, record, tokenizer_is_named)
    counted = record.args.get("vocab_size")
    counted = counted if isinstance(counted, int) else 0
    if tokens and stated < tokens <= shape[0]:
        size = counted if tokens <= counted <= shape[0] else tokens
        home = replace(description, assets=files).tokenizer_folder
        account.warnings.append(
            f"{description.origin} gives vocab_size = {stated}, but the tokenizer in {home} has {tokens} tokens. "
            f"The output keeps {size} rows, and has that tokenizer."
        )
        return with_vocab_size(replace(description, assets=files), size, f"the tokenizer in {home}")
    is_padding = counted == stated or (counted < stated and _is_padding(shape[0], stated, record.args))
    rest = (range(stated, shape[0]), range(shape[1]))
    if is_padding or not any(stored.read(name, box).any() for box in stored.tensors[name].blocks(rest)):
        return description
    said = f"{record.args_origin} give vocab_size = {counted}" if counted > stated else "that is more than padding"
    raise BridgeError(
        f"{record.weights} has {shape[0]} embedding rows for the {stated} tokens of {description.origin}, and {said}. "
        "The other rows may be trained tokens. Pass the run's tokenizer with --tokenizer to keep them, or state "
        f"how many rows are tokens with --vocab_size ({stated} trims them all)."
    )


def _tokens_unless_known(
    files: Mapping[str, Path], description: Description, record: Record, named: bool
) -> int | None:
    """A tokenizer that came with the config fits it, and parsing one takes more memory than all the rest."""
    path = files.get(FAST_TOKENIZER)
    of_the_run = path is None or (path.parent in record.folders and not record.is_as_we_wrote(path))
    replaced = files != description.assets
    came_with_config = same_vocabulary(files, description.assets) if replaced else not (of_the_run or named)
    return None if came_with_config else TokenizerFacts(files).size


def _is_padding(rows: int, tokens: int, args: Mapping[str, Any]) -> bool:
    divisor, ranks = args.get("make_vocab_size_divisible_by"), args.get("tensor_model_parallel_size")
    multiples = [divisor * ranks, ranks] if isinstance(divisor, int) and isinstance(ranks, int) else _USUAL_MULTIPLES
    return any(multiple > 0 and rows == -(-tokens // multiple) * multiple for multiple in multiples)
