"""How many of an embedding's rows are tokens. The rest is padding, and only that is ever trimmed."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.architecture.restating import with_text_settings
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.record import Record
from mcore_bridge.checkpoints.side_files import overlaid, same_vocabulary
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.huggingface.assets import FAST_TOKENIZER, find_assets
from mcore_bridge.formats.huggingface.tokenizer_facts import TokenizerFacts
from mcore_bridge.formats.paths import path_of
from mcore_bridge.mapping.layout import EMBEDDING_KEY, HEAD_KEY
from mcore_bridge.mapping.store import FirstRows, Store

# What trainers pad to a multiple of, where the record does not say: 1, 64 or 128 rows for each of up to 16 ranks.
_USUAL_MULTIPLES = [rows * ranks for rows in (1, 64, 128) for ranks in range(1, 17)]


def with_vocab_size(description: Description, size: int, origin: str) -> Description:
    if size == description.model.arch.vocab_size:
        return description
    if block := next((block for block in description.model.arch.blocks if block.fixes_vocabulary), None):
        raise BridgeError(
            f"{origin} asks for {size:,} tokens, but this model has {block.title}, for exactly its "
            f"{description.model.arch.vocab_size:,}. Keep that size, and give new tokens the ids of unused ones."
        )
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
    tokens = _tokens_unless_known(files, description, record)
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
    lacking = [] if tokenizer_is_named else tokens_lacking(files, record)
    outgrown = bool(lacking) and (TokenizerFacts(files).size or stated) + len(lacking) > stated
    is_padding = not outgrown and (
        counted == stated or (counted < stated and _is_padding(shape[0], stated, record.args))
    )
    rest = (range(stated, shape[0]), range(shape[1]))
    if is_padding or not any(stored.read(name, box).any() for box in stored.tensors[name].blocks(rest)):
        return description
    said = f"{record.args_origin} give vocab_size = {counted}" if counted > stated else "that is more than padding"
    said = f"args.json adds the new_special_tokens {some_of(lacking)}" if outgrown else said
    raise BridgeError(
        f"{record.weights} has {shape[0]} embedding rows for the {stated} tokens of {description.origin}, and {said}. "
        "The other rows may be trained tokens. Pass the run's tokenizer with --tokenizer to keep them, or state "
        f"how many rows are tokens with --vocab_size ({stated} trims them all)."
    )


def _tokens_unless_known(files: Mapping[str, Path], description: Description, record: Record) -> int | None:
    """The tokenizer's size, unless it is the one that was published with the config, and so fits it.

    Parsing one takes more memory than all the rest.
    """
    home = path_of(description.origin).parent
    is_the_runs = home in record.folders and not record.is_as_we_wrote(home / FAST_TOKENIZER)
    if not is_the_runs and same_vocabulary(files, _files_beside(description)):
        return None
    return TokenizerFacts(files).size


def _files_beside(description: Description) -> Mapping[str, Path]:
    config = path_of(description.origin)
    return find_assets(config.parent) if config.is_absolute() and config.is_file() else {}


def tokens_lacking(files: Mapping[str, Path], record: Record) -> list[str]:
    """The tokens that ms-swift added by a flag, and that this tokenizer does not have. It may save none that has."""
    added = record.settings.get("new_special_tokens") or []
    tokens = [token for token in (added if isinstance(added, list) else [added]) if isinstance(token, str)]
    is_the_runs = any(name.startswith("tokenizer") and path.parent in record.folders for name, path in files.items())
    facts = TokenizerFacts(files)
    # An entry may also name a file of tokens.
    return [token for token in tokens if (not is_the_runs if token.endswith(".txt") else facts.id_of(token) is None)]


def with_rows_as_stored(checkpoint: Checkpoint, options: OpenOptions) -> Checkpoint:
    """Reconcile the vocabulary's size with an embedding that has another number of rows, and no padding."""
    description = checkpoint.known_description
    if not (description and description.is_supported and checkpoint.weights.tensors):
        return checkpoint
    model, stored = description.model, checkpoint.weights.tensors
    keys = (EMBEDDING_KEY,) if model.arch.head else (EMBEDDING_KEY, HEAD_KEY)
    names = {link.far.name for rule in model.rules if rule.key.endswith(keys) for link in rule.links}
    counts = {stored[name].shape[0] for name in names if name in stored and len(stored[name].shape) == 2}
    stated = model.arch.vocab_size
    if len(counts) != 1 or (rows := counts.pop()) == stated:
        return checkpoint  # The plan names any other misfit.
    if options.vocab_size and rows < stated:
        raise BridgeError(f"--vocab_size is {stated}, but {checkpoint.path} has only {rows} rows. Leave it out.")
    if options.vocab_size:
        checkpoint.account.notes.append(f"Trimmed the last {rows - stated} rows of the vocabulary, by --vocab_size.")
        return replace(checkpoint, weights=FirstRows(checkpoint.weights, names, stated), misread=True)
    if rows > stated and stated < (TokenizerFacts(description.assets).size or 0) <= rows:
        origin = f"the tokenizer in {description.tokenizer_folder}"
        checkpoint.account.warnings.append(
            f"{description.origin} gives vocab_size = {stated}, but {origin} has more tokens. The output keeps "
            f"all {rows} rows, and has that tokenizer."
        )
        return replace(checkpoint, known_description=with_vocab_size(description, rows, origin), misread=True)
    return checkpoint


def require_rows_for_tokenizer(description: Description, is_named: bool, account: Account) -> None:
    """Hold the output's tokenizer against its rows. Some models are published with a token too many, which passes."""
    home, resized = description.tokenizer_folder, "vocab_size" in description.taken_from
    if home is None or not (is_named or resized or home != path_of(description.origin).parent):
        return
    facts, rows = TokenizerFacts(description.assets), description.model.arch.vocab_size
    tokens = (facts.size if is_named or resized else facts.end_of_added) or 0
    if is_named and 0 < tokens < (trained := min(TokenizerFacts(_files_beside(description)).end_of_added or 0, rows)):
        account.warnings.append(
            f"--tokenizer has {tokens} tokens, and the one beside {description.origin} has {trained}. The model can "
            "generate tokens that the output's tokenizer lacks."
        )
    if tokens <= rows or (not resized and tokens <= TokenizerFacts(_files_beside(description)).end_of_added):
        return
    if is_named:
        raise BridgeError(f"--tokenizer has {tokens} tokens, but the model has {rows}. Pass the run's own tokenizer.")
    account.warnings.append(
        f"The tokenizer in {home} has {tokens} tokens, but the output has rows for only {rows}. The model cannot "
        "generate the others, and fails on a text that holds one. --tokenizer names another."
    )


def _is_padding(rows: int, tokens: int, args: Mapping[str, Any]) -> bool:
    divisor, ranks = args.get("make_vocab_size_divisible_by"), args.get("tensor_model_parallel_size")
    multiples = [divisor * ranks, ranks] if isinstance(divisor, int) and isinstance(ranks, int) else _USUAL_MULTIPLES
    return any(multiple > 0 and rows == -(-tokens // multiple) * multiple for multiple in multiples)
