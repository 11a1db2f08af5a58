"""The one place that decides whose setting wins: the user's, the run's, or that of the model it started from."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.differences import differing_settings, in_words
from mcore_bridge.architecture.restating import restate
from mcore_bridge.architecture.saved_args import (
    MODEL_TYPE,
    architecture_as_trained,
    architecture_from_args,
    describes_model,
)
from mcore_bridge.checkpoints import side_files, vocabulary
from mcore_bridge.checkpoints.checkpoint import Account, AsTrained, Description, OpenOptions
from mcore_bridge.checkpoints.layouts import is_critic
from mcore_bridge.checkpoints.record import Record, is_a_trainers
from mcore_bridge.errors import BridgeError, StorageError, Unreachable, some_of
from mcore_bridge.formats.files import folder_of
from mcore_bridge.formats.huggingface.assets import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    find_assets,
    matches,
)
from mcore_bridge.formats.huggingface.hub import locate
from mcore_bridge.formats.huggingface.tokenizer_facts import TokenizerFacts
from mcore_bridge.formats.paths import path_of
from mcore_bridge.mapping.store import Store, TensorInfo, main_dtype
from mcore_bridge.registry import plainest_config

# If the config is wrong about these, tensors of the right shape are cut in the wrong places.
STRUCTURAL = ("heads", "kv_heads", "head_dim", "delta_net.key_heads", "delta_net.key_dim")
_TAKE_THE_RUNS = "--config_from run takes the run's"


def settle(record: Record, options: OpenOptions, account: Account, stored: Store | None = None) -> Description | None:
    """The description of a run's model, or None if nothing gives one. `stored` are its tensors, if they are Megatron's.

    The record wins over a base that was only inherited. A model that the user named wins over the record, with a
    warning, unless `config_from` is `run`. Neither may scramble tensors or trim trained rows.
    """
    named = _open(options.model) if options.model else None
    run_wins = named is None or options.config_from == "run"
    tokenizer = _named_tokenizer(options.tokenizer) if options.tokenizer else {}
    description = _config_of_the_run(record, options, named, account) if run_wins else named
    if description is None and stored is not None:
        description = _rebuilt(record, options, tokenizer, stored, account)
    if description is None:
        return None
    description = _with_side_files(description, record, tokenizer, run_wins, account)
    if not description.is_supported:  # Its tensors can still be listed and compared.
        return description
    if options.vocab_size:
        description = vocabulary.with_vocab_size(description, options.vocab_size, "--vocab_size")
        description = description.noting("vocab_size", "--vocab_size")  # also if the config agrees
    if not run_wins:
        description = _held_against_the_runs_config(description, record, options, account)
    description = _held_against_the_args(description, record, options, run_wins, account)
    if stored is not None and not options.vocab_size:
        description = vocabulary.with_trained_rows(description, record, stored, bool(tokenizer), account)
    if not tokenizer:
        _warn_of_lacking_tokens(description, record, account)
    if not run_wins and not tokenizer:
        _warn_of_side_files(description, record, account)
    return (
        side_files.with_end_of_sequence(description, account)
        if _has_new_tokenizer(description, record)
        else description
    )


def settle_under_adapter(
    base: Description, record: Record, options: OpenOptions, base_is_named: bool, account: Account
) -> Description:
    """As `settle`, for the record beside an adapter. Its tokenizer always wins: the adapter was trained with it."""
    run_wins = not base_is_named or options.config_from == "run"
    tokenizer = {n: path for n, path in base.assets.items() if matches(n, TOKENIZER)} if options.tokenizer else {}
    record = replace(record, side_files={n: path for n, path in record.side_files.items() if _is_inside(path, record)})
    description = _with_side_files(base, record, tokenizer, True, account)
    trained = _run_of_an_adapter(description, record)
    differences = differing_settings(base.model.arch, trained.arch)
    if differences and run_wins:
        description = _taken_over(description, trained, account)
    elif differences:
        description = _overruled(description, trained, account)
    if not tokenizer:
        _warn_of_lacking_tokens(description, record, account)
    changed = [n for n in (TOKENIZER_CONFIG, GENERATION_CONFIG) if description.assets.get(n) != base.assets.get(n)]
    if GENERATION_CONFIG in changed:  # An edit of the base's must not hide the adapter's.
        description = replace(description, edited={n: v for n, v in base.edited.items() if n != GENERATION_CONFIG})
    is_new = TOKENIZER_CONFIG in changed or (changed and (tokenizer or GENERATION_CONFIG in base.edited))
    return side_files.with_end_of_sequence(description, account) if is_new else description


def _run_of_an_adapter(base: Description, record: Record) -> AsTrained:
    arch, origin = record.with_rope_of_the_run(base).model.arch, f"the args.json of {record.weights}"
    with suppress(BridgeError):  # A config that no family reads says nothing of this model.
        if record.config_folder:
            own = Description.of_folder(record.config_folder)
            arch, origin = own.model.arch, own.origin
    if describes_model(record.args):
        arch, origin = architecture_as_trained(record.args, arch, _sentence(record.args_origin)), record.args_origin
    # The adapter's tensors decide these.
    return AsTrained(replace(arch, vocab_size=base.model.arch.vocab_size, head=base.model.arch.head), origin)


def _open(model: str | Description) -> Description:
    return Description.of_model(model) if isinstance(model, str) else model


def _config_of_the_run(
    record: Record, options: OpenOptions, named: Description | None, account: Account
) -> Description | None:
    """Its own, or else that of the model that it started from."""
    if record.config_folder:
        own = Description.of_folder(record.config_folder)
        if named:
            files = {name: path for name, path in named.assets.items() if name != CONFIG}
            return replace(own, assets=side_files.overlaid(files, own.assets))
        return own if own.tokenizer_folder or record.side_files.get(TOKENIZER_CONFIG) else _with_base_files(own, record)
    base = named or _inherited(record, options, account)
    if base is None or not base.is_supported:
        return base
    stretched = record.with_rope_of_the_run(base)
    if stretched is not base:
        account.notes.append(f"Took rope_scaling from the run's args.json, since {base.origin} has none.")
        stretched = stretched.noting("rope_scaling", "args.json")
    return stretched


def _with_base_files(own: Description, record: Record) -> Description:
    """The run's description, with the base's files where it has none.

    A trainer may save the config and no tokenizer.
    """
    for name, _ in () if record.is_as_we_wrote(path_of(own.origin)) else record.bases:
        with suppress(BridgeError):
            files = {n: path for n, path in _base_named(name).assets.items() if matches(n, TOKENIZER)}
            return replace(own, assets=side_files.overlaid(files, own.assets))
    return own


def _base_named(name: str) -> Description:
    """A base in a bucket that is closed to this user is like one on another machine. One that only fails is not."""
    try:
        return Description.of_model(name)
    except StorageError as error:
        raise error if isinstance(error, Unreachable) else BridgeError(str(error)) from None


def _inherited(record: Record, options: OpenOptions, account: Account) -> Description | None:
    if isinstance(options.fallback, Description):
        return options.fallback
    bases = [*([(options.fallback, "the adapter")] if options.fallback else []), *record.bases]
    failure = None
    for name, origin in dict(bases).items():
        try:
            return _base_named(name).noting("base model", f"{name}, which {origin} names")
        except BridgeError as error:
            failure = failure or f"The base model in {origin} cannot be read: {error}"
    if failure and not describes_model(record.args):
        raise BridgeError(f"{failure} Pass it with --model.")
    if failure:
        account.notes.append(failure)
    return None


def _rebuilt(
    record: Record, options: OpenOptions, tokenizer: Mapping[str, Path], stored: Store, account: Account
) -> Description:
    """The description that Megatron's saved args give.

    Megatron saves no vocab_size with a Hugging Face tokenizer, so the tokenizer tells it.
    """
    args, origin = dict(record.args), _sentence(record.args_origin)
    files = tokenizer or record.side_files
    if describes_model(args):
        args["vocab_size"] = options.vocab_size or args.get("vocab_size") or TokenizerFacts(files).size
        args.setdefault("max_position_embeddings", args.get("seq_length"))
        if not args["vocab_size"]:
            raise BridgeError(
                f"{origin} give no vocab_size, and padding hides it in the tensors. Pass the run's tokenizer with "
                "--tokenizer, the number with --vocab_size, or the model that it was trained from with --model."
            )
    config = plainest_config(architecture_from_args(args, stored.tensors, origin), origin, args.get(MODEL_TYPE))
    config |= dict.fromkeys(("dtype", "torch_dtype"), main_dtype(stored.tensors).name)
    # Left out, these would take the family's defaults, and generation would stop at a wrong token.
    config |= dict.fromkeys(("bos_token_id", "eos_token_id"))
    lacking = "" if files else " It names no special tokens; --tokenizer or --model supplies those and a tokenizer."
    account.notes.append(
        f"Rebuilt config.json from {record.args_origin}, as {config['model_type']}: the plainest family that "
        f"computes the same function.{lacking}"
    )
    return Description(config, origin)


def _sentence(origin: str) -> str:
    return origin.replace("the args", "The args", 1) if origin.startswith("the") else f"The settings in {origin}"


def _named_tokenizer(name: str) -> dict[str, Path]:
    folder = folder_of(locate(name, weights=False))
    files = {name: path for name, path in find_assets(folder).items() if matches(name, TOKENIZER)}
    if not any(name.startswith("tokenizer") for name in files):
        raise BridgeError(
            f"{folder} has no tokenizer files. Give --tokenizer what a tokenizer's save_pretrained wrote."
        )
    return files


def _with_side_files(
    description: Description, record: Record, tokenizer: Mapping[str, Path], run_wins: bool, account: Account
) -> Description:
    """The winner of a conflict, with the tokenizer and the other small files.

    Whoever loses still supplies what the winner lacks.
    """
    own, run = description.assets, record.side_files
    if run_wins and record.config_folder:  # A tokenizer that the args only name yields to one beside the config.
        run = {name: path for name, path in run.items() if not description.tokenizer_folder or _is_inside(path, record)}
    lower, upper = (own, run) if run_wins else (run, own)
    settled = replace(description, assets=side_files.overlaid(side_files.overlaid(lower, upper), tokenizer))
    if (home := settled.tokenizer_folder) and home != path_of(description.origin).parent:
        note = f"The tokenizer and the chat template are those of {home}."
        account.notes += [] if note in account.notes else [note]
        if TokenizerFacts(own).chat_template and not TokenizerFacts(settled.assets).chat_template:
            account.warnings.append(
                f"The tokenizer in {home} has no chat template, so the output has none, though that in "
                f"{description.tokenizer_folder} has one. Copy it into the output if the run used it."
            )
    return settled


def _is_inside(path: Path, record: Record) -> bool:
    return any(folder in path.parents for folder in record.folders)


def _held_against_the_runs_config(
    named: Description, record: Record, options: OpenOptions, account: Account
) -> Description:
    """The named model stays, but for what would leave trained values without a place."""
    try:
        own = (
            Description.of_folder(record.config_folder) if record.config_folder else record.with_rope_of_the_run(named)
        )
        arch = own.model.arch
    except BridgeError as error:
        account.notes.append(f"The run's own config was not compared with --model: {error}")
        return named
    origin = own.origin if record.config_folder else f"the args.json of {record.weights}"
    if arch.head and not named.model.arch.head:
        account.warnings.append(f"{named.origin} is a language model, but {origin} has a head, which is kept.")
        named = named.with_head(arch.head.labels, arch.head.per_token).noting("head", origin)
    if arch.vocab_size > named.model.arch.vocab_size and not options.vocab_size:
        account.warnings.append(
            f"{named.origin} gives vocab_size = {named.model.arch.vocab_size}, but {origin} gives {arch.vocab_size}. "
            "The output keeps those rows, and has the run's tokenizer if it saved one."
        )
        assets = named.assets if options.tokenizer else side_files.overlaid(named.assets, record.side_files)
        named = vocabulary.with_vocab_size(replace(named, assets=assets), arch.vocab_size, origin)
    # These show in the tensors, which decide.
    arch = replace(arch, vocab_size=named.model.arch.vocab_size, head=named.model.arch.head)
    if own is named or describes_model(record.args):  # Saved args are nearer to the weights, and come next.
        return named
    return _overruled(named, AsTrained(arch, origin), account)


def _held_against_the_args(
    description: Description, record: Record, options: OpenOptions, run_wins: bool, account: Account
) -> Description:
    if not describes_model(record.args):
        return description
    stated, origin = description.model.arch, record.args_origin
    try:
        trained = architecture_as_trained(record.args, stated, _sentence(origin))
    except BridgeError as error:
        if run_wins or not origin.endswith(".yaml"):
            raise
        # A provider's class may give a field a meaning of its own, so the user's word stands.
        account.warnings.append(f"{error} --model is used, and may differ from the trained model.")
        return description
    _warn_of_old_latent_yarn(record, trained, account)
    # A config that the user put beside the weights, or that another checkpoint lends, is no mere inheritance.
    path = path_of(description.origin)
    is_own = path.parent == record.config_folder and not record.is_as_we_wrote(path)
    is_lent = description.origin == getattr(options.fallback, "origin", None)
    differences = differing_settings(stated, trained)
    if not differences or not (options.config_from == "run" or (run_wins and not is_own and not is_lent)):
        return _overruled(description, AsTrained(trained, origin), account)
    trained = replace(trained, max_positions=max(trained.max_positions, _longest(record.args)))
    return _taken_over(description, AsTrained(trained, origin), account)


def _taken_over(description: Description, trained: AsTrained, account: Account) -> Description:
    """The config, rewritten to say what the run does."""
    stated, family = description.model.arch, description.model.family
    differences = differing_settings(stated, trained.arch)
    _refuse_scrambling(description, differences, trained.origin)
    conflicts = _conflicts(description, differences, trained.origin)
    taken = description.with_config(restate(family, description.config, stated, trained.arch))
    if not taken.is_supported or differing_settings(taken.model.arch, trained.arch):
        raise BridgeError(
            f"{conflicts} No such {family.model_type} config can be written. Pass --model with a config that "
            "describes the run, or with this one to use it as it is."
        )
    account.notes.append(f"{conflicts} The run's settings are used.")
    taken_from = {**taken.taken_from, **dict.fromkeys(differences, trained.origin)}
    return replace(taken, as_trained=trained, taken_from=taken_from)


def _longest(args: Mapping[str, Any]) -> int:
    return max(
        (args[key] for key in ("max_position_embeddings", "seq_length") if type(args.get(key)) is int), default=0
    )


def _overruled(description: Description, trained: AsTrained, account: Account) -> Description:
    """The config is used as it is, and each setting in which the run differs is named."""
    differences = differing_settings(description.model.arch, trained.arch)
    _refuse_scrambling(description, differences, trained.origin)
    if differences:
        account.warnings.append(
            f"{_conflicts(description, differences, trained.origin)} The config is used, so the result differs from "
            f"the trained model. {_TAKE_THE_RUNS} settings."
        )
    return replace(description, as_trained=trained)


def _conflicts(description: Description, differences: Mapping[str, tuple[Any, Any]], origin: str) -> str:
    ours, theirs = ([f"{name} = {in_words(pair[side])}" for name, pair in differences.items()] for side in (0, 1))
    return f"{description.origin} gives {some_of(ours, 20)}, but the run has {some_of(theirs, 20)} (by {origin})."


def _refuse_scrambling(description: Description, differences: Mapping[str, tuple[Any, Any]], origin: str) -> None:
    if structural := {name: pair for name, pair in differences.items() if name in STRUCTURAL}:
        raise BridgeError(
            f"{_conflicts(description, structural, origin)} The tensors would be cut in the wrong places. "
            "Pass the model that this one was trained from with --model."
        )


def _warn_of_old_latent_yarn(record: Record, trained: Architecture, account: Account) -> None:
    key, longest = "original_max_position_embeddings", record.args.get("max_position_embeddings")
    used = getattr(trained.rope.scaling, key, None)
    if trained.latent and used and record.args.get(key) is None and longest not in (None, used):
        account.warnings.append(
            f"{_sentence(record.args_origin)} do not settle YaRN's {key}, which is taken as {used}. megatron-core "
            f"0.12 and earlier used max_position_embeddings, {longest}, for it. If the run is that old, put that "
            "value into the config."
        )


def _warn_of_lacking_tokens(description: Description, record: Record, account: Account) -> None:
    if lacking := vocabulary.tokens_lacking(description.assets, record):
        account.warnings.append(
            f"The run added the new_special_tokens {some_of(lacking)}, by its args.json, and saved no tokenizer that "
            "has them. Add them to the base's with add_special_tokens, save it, and pass it with --tokenizer."
        )


def _warn_of_side_files(description: Description, record: Record, account: Account) -> None:
    own = {name: path for name, path in record.side_files.items() if _is_inside(path, record)}
    if all(description.assets.get(name) == path for name, path in own.items()):
        return
    if differences := list(side_files.differing_side_files(description, own)):
        listed = "; ".join(f"{name} is {ours}, but the run has {theirs}" for name, ours, theirs in differences)
        account.warnings.append(f"The files of --model are used, in which {listed}. {_TAKE_THE_RUNS} files.")


def _has_new_tokenizer(description: Description, record: Record) -> bool:
    """Whether the run brought a tokenizer of its own.

    Not a published model's own, nor one that we copied: those go with their generation config as they are.
    """
    home = description.tokenizer_folder
    if home is None:
        return False
    if home not in record.folders:
        return home != path_of(description.origin).parent or is_a_trainers(home)
    is_published = record.folders == [home] and (home / CONFIG).exists() and not is_a_trainers(home)
    return not is_published and not record.is_as_we_wrote(home / TOKENIZER_CONFIG)


def with_critics_head(description: Description, head: TensorInfo | None, folder: Path, account: Account) -> Description:
    """If the folder is verl's critic, the model with this as its head. verl saves the config of a language model."""
    if not head or not is_critic(folder) or description.model.arch.head:
        return description
    account.notes.append(f"{folder} is verl's critic, so its output layer is a value head.")
    return description.with_head(head.shape[0], per_token=True)
