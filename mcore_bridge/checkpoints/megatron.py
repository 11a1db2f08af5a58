"""Opens a Megatron checkpoint, and lays one out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.architecture.counts import unfilled
from mcore_bridge.architecture.definition import Architecture, Dialect
from mcore_bridge.architecture.differences import differing_settings, in_words
from mcore_bridge.architecture.megatron_args import to_args
from mcore_bridge.architecture.mtp import count_in_megatron
from mcore_bridge.architecture.saved_args import architecture_as_trained, architecture_from_args
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.conform import with_mtp_layers
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.huggingface.assets import CONFIG, find_assets
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.torch_dist import folders, writer
from mcore_bridge.formats.torch_dist.reader import open_torch_dist
from mcore_bridge.mapping.dtypes import DType, parse_float_dtype
from mcore_bridge.mapping.layout import EMBEDDING_KEY, HEAD_KEY, Layout, Placement, extra_state_keys
from mcore_bridge.mapping.offsets import rounded_by_offset
from mcore_bridge.mapping.store import RenamedStore, Store, main_dtype
from mcore_bridge.registry import Model, plainest_config

FORMAT = "torch_dist"

# If the config is wrong about these, tensors of the right shape are cut in the wrong places.
STRUCTURAL = ("heads", "kv_heads", "head_dim")

# Among the saved args: the dtypes of the Hugging Face tensors that are stored in float32 with an offset.
_ORIGINAL_DTYPES = "mcore_bridge_original_dtypes"


def open_megatron(path: Path, options: OpenOptions) -> Checkpoint:
    saved = open_torch_dist(folders.iteration_folder(path))
    account = Account()
    if saved.training_state:
        account.skipped["optimizer and other training state"] = saved.training_state
    return view_as_huggingface(FORMAT, saved.folder, saved.weights, saved.args, saved.files, options, account)


def view_as_huggingface(
    format_name: str,
    folder: Path,
    stored: Store,
    args: Mapping[str, Any],
    files: Sequence[Path],
    options: OpenOptions,
    account: Account,
) -> Checkpoint:
    """`stored` has the names of Megatron's sharded state dict, in any layout."""
    stored = without_prefix(account.skip_matching(stored, options.skip))
    description = describe(folder, stored, args, options, account).held_against(stored.tensors.values(), folder)
    model, origin = description.model, f"The args saved in {folder}"
    if model.arch.delta_net:
        model = model.in_dialect(_dialect(format_name, stored, folder))
        account.notes.append(f"The checkpoint's tensor names are those of the {model.arch.dialect} dialect.")
    dtypes = {name: parse_float_dtype(kind, origin) for name, kind in (args.get(_ORIGINAL_DTYPES) or {}).items()}
    trained_as = architecture_as_trained(args, model.arch, origin)
    if counts := unfilled(trained_as, stored.tensors.values()):
        raise BridgeError(f"{origin} count {counts}. The checkpoint is damaged; use another.")
    weights = huggingface_view(model, stored, str(folder), account, dtypes)
    _compare(model.arch, trained_as, description.origin, folder, account)
    if isinstance(tokens := args.get("vocab_size"), int) and tokens > model.arch.vocab_size:
        account.warnings.append(
            f"The args saved in {folder} give vocab_size = {tokens}, but {description.origin} gives "
            f"{model.arch.vocab_size}. The other {tokens - model.arch.vocab_size} rows are trimmed as padding. "
            "If tokens were added for training, raise vocab_size in the config."
        )
    return Checkpoint(format_name, folder, weights, files, description, account, trained_as)


def describe(
    folder: Path, stored: Store, args: Mapping[str, Any], options: OpenOptions, account: Account
) -> Description:
    """Of `stored`, only the names and dtypes count."""
    description = options.find_description(folder, folders.root_of(folder))
    if description is None:
        description = _rebuild_description(stored, args, f"The args saved in {folder}", account)
    description = _with_own_tokenizer(description, folder)
    description = description.with_head(options.num_labels) if options.num_labels else description
    return with_mtp_layers(description, count_in_megatron(stored.tensors), folder, account)


def _dialect(format_name: str, stored: Store, folder: Path) -> Dialect:
    """Gated attention has one key and shape in both, but only megatron-core saves the delta net in parts."""
    if format_name != FORMAT:
        raise BridgeError(
            f"{folder} does not show whether its rows are in the megatron or the swift dialect, as only {FORMAT} "
            f"does. Load it in the trainer that wrote it, and save it with --ckpt-format {FORMAT}."
        )
    return "swift" if any(name.endswith(".in_proj.weight") for name in stored.tensors) else "megatron"


def without_prefix(store: Store) -> Store:
    """NeMo saves under `module.`, and verl under a prefix of the user's choice."""
    prefixes = [name.removesuffix(EMBEDDING_KEY) for name in store.tensors if name.endswith(EMBEDDING_KEY)]
    if len(prefixes) != 1 or not prefixes[0] or not all(name.startswith(prefixes[0]) for name in store.tensors):
        return store
    return RenamedStore(store, {name.removeprefix(prefixes[0]): name for name in store.tensors})


def huggingface_view(
    model: Model, stored: Store, origin: str, account: Account, dtypes: Mapping[str, DType] | None = None
) -> Store:
    if model.arch.tied_embeddings:
        home = model.rules[0].home
        stored = account.skip_tied_copy(stored, home + HEAD_KEY, home + EMBEDDING_KEY, origin)
    layout = Layout.detect(model.rules, stored.tensors)
    correspondence = Placement(model.rules, layout).correspondence(stored.tensors).less_absent_zeros(stored.tensors)
    weights, zeros = correspondence.far_view(stored, origin, dtypes), correspondence.zeros
    for window in zeros:
        if stored.read(window.name, window.box).any():
            raise BridgeError(
                f"{origin}: {window.name} is not zero, but the model's config has no such bias, so it would be "
                f"lost. Turn the bias on in the config, or drop it with --skip {window.name}."
            )
    if zeros:
        account.skipped["a zero bias that only Megatron has"] = list(dict.fromkeys(w.name for w in zeros))
    account.notes += (f"Trimmed {w.size[0]} padding rows from {w.name}." for w in correspondence.padding)
    return weights


def _rebuild_description(stored: Store, args: Mapping[str, Any], origin: str, account: Account) -> Description:
    config = plainest_config(architecture_from_args(args, stored.tensors, origin), origin)
    config |= dict.fromkeys(("dtype", "torch_dtype"), main_dtype(stored.tensors).name)
    # Left out, these would take the family's defaults, and generation would stop at a wrong token.
    config |= dict.fromkeys(("bos_token_id", "eos_token_id"))
    account.notes.append(
        f"Rebuilt config.json from the saved args, as {config['model_type']}: the plainest family that computes "
        "the same function. It names no special tokens; --model supplies those and a tokenizer."
    )
    return Description(config, origin)


def _with_own_tokenizer(description: Description, folder: Path) -> Description:
    """Megatron-LM and Megatron-Bridge can save one in the iteration's folder."""
    if description.tokenizer_folder:
        return description
    for place in (folders.root_of(folder), folder / "tokenizer"):
        assets = {name: path for name, path in find_assets(place).items() if name != CONFIG}
        if Description({}, "", assets).tokenizer_folder:
            return replace(description, assets={**assets, **description.assets})
    return description


def _compare(claimed: Architecture, trained: Architecture, config: str, folder: Path, account: Account) -> None:
    for name, (ours, theirs) in differing_settings(claimed, trained).items():
        conflict = f"{config} gives {name} = {in_words(ours)}, but the args saved in {folder} give {in_words(theirs)}."
        if name in STRUCTURAL:
            raise BridgeError(f"{conflict} Pass the model that this one was trained from with --model.")
        account.warnings.append(f"{conflict} The config is used, so the result differs from the trained model.")


def lay_out(
    model: Model,
    weights: Store,
    layout: Layout,
    companions: Sequence[OutputFile],
    max_shard_size: int,
    writers: int,
    origin: str,
    account: Account,
) -> tuple[Store, Output]:
    """The weights under Megatron's names, and the files that will hold them."""
    placement = Placement(model.rules, layout)
    correspondence = placement.correspondence()
    store = correspondence.near_view(weights, origin)
    if zeros := dict.fromkeys(window.name for window in correspondence.zeros):
        account.notes.append(
            f"Megatron has one switch for all linear biases, so {some_of(zeros)} were written as zeros. "
            "Keep them frozen: the Hugging Face model has no place for them."
        )
    common = common_state(model.arch, main_dtype(store.tensors).name, layout)
    if offsets := correspondence.offsets:
        common["args"][_ORIGINAL_DTYPES] = {name: weights.tensors[name].dtype.name for name in offsets}
        account.notes.append(f"Stored minus 1 and in float32, for Megatron's zero-centred norms: {some_of(offsets)}.")
        if rounded := rounded_by_offset(weights, offsets):
            account.warnings.append(f"Even float32 rounds {some_of(rounded)} minus 1, by at most 2^-24 of it.")
    objects = extra_state_keys(placement)
    return store, writer.lay_out(store.tensors, placement.places, objects, common, companions, max_shard_size, writers)


def common_state(arch: Architecture, dtype: str, layout: Layout) -> dict[str, Any]:
    """What Megatron-LM, ms-swift, Megatron-Bridge and slime read beside the tensors."""
    args = {
        "q_lora_rank": None,
        **to_args(arch),
        "layernorm_epsilon": arch.norm_eps,  # the name that newer versions use
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "expert_model_parallel_size": 1,
        "moe_grouped_gemm": arch.moe is not None,
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
        "transformer_impl": "local" if layout.local else "transformer_engine",
        "ckpt_format": "torch_dist",
        "no_save_optim": True,
        "no_save_rng": True,
    }
    if arch.delta_net:
        args["mcore_bridge_dialect"] = arch.dialect
    content = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    if not layout.stacked:
        content["non_homogeneous_layers"] = True
    return {"args": args, "checkpoint_version": 3.0, "content_metadata": content}
