"""Opens a Megatron checkpoint, and lays one out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.architecture.counts import unfilled
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.dialects import SPLIT_LAYERS, dialect_of, respellings_in
from mcore_bridge.architecture.megatron_args import core_gaps, to_args
from mcore_bridge.architecture.mtp import count_in_megatron
from mcore_bridge.architecture.saved_args import OWN_MODULES
from mcore_bridge.checkpoints.checkpoint import TRAINING_STATE, Account, Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.conform import with_mtp_layers
from mcore_bridge.checkpoints.megatron_factors import WRAPPED, split_factors
from mcore_bridge.checkpoints.record import is_as_we_wrote, read_record
from mcore_bridge.checkpoints.settle import settle, with_critics_head
from mcore_bridge.checkpoints.sinks import with_sinks_in_models_dtype
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.huggingface import quantisation
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.formats.torch_dist import folders, writer
from mcore_bridge.formats.torch_dist.reader import TorchDist, open_torch_dist
from mcore_bridge.mapping.dtypes import DType, parse_float_dtype
from mcore_bridge.mapping.layout import (
    EMBEDDING_KEY,
    FOREIGN,
    HEAD_BIAS_KEY,
    HEAD_KEY,
    MEGATRON_TOWER,
    Layout,
    Placement,
    extra_state_keys,
)
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.offsets import rounded_by_offset
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, TensorInfo, ZeroStore, main_dtype
from mcore_bridge.registry import Model

FORMAT = "torch_dist"

_MOST_USUAL_LABELS = 64  # It only chooses the wording of an error.
# Among the saved args: the dtypes of the Hugging Face tensors that are stored in float32 with an offset.
_ORIGINAL_DTYPES = "mcore_bridge_original_dtypes"


def open_megatron(path: Path, options: OpenOptions) -> Checkpoint:
    saved = open_torch_dist(folders.iteration_folder(path))
    account = Account()
    if saved.training_state:
        account.skipped[TRAINING_STATE] = saved.training_state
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
    """Megatron's tensors under their Hugging Face names.

    `stored` has the names of Megatron's sharded state dict, in any layout.
    """
    saved = without_prefix(account.skip_matching(stored, options.skip))
    if coded := quantisation.quantised_tensors(saved.tensors, stored.tensors):
        raise BridgeError(quantisation.refusal(folder, coded, saved.tensors, stored.tensors))
    stored, factors = split_factors(saved, folder) if format_name == FORMAT else (saved, None)
    description = describe(folder, stored, args, options, account).held_against(stored.tensors.values(), folder)
    model, origin = description.model, f"The args saved in {folder}"
    model.arch.require_megatron()
    if args.get("head_wise_attn_gate"):  # Its linear_qkv has the key and the shape of ours.
        raise BridgeError(
            f"{folder} was trained with head_wise_attn_gate, whose order of rows in linear_qkv no released "
            "megatron-core defines. Export it with the trainer that wrote it."
        )
    model = _as_spelled(model, format_name, stored, folder, account)
    dtypes = {name: parse_float_dtype(kind, origin) for name, kind in (args.get(_ORIGINAL_DTYPES) or {}).items()}
    trained_as = description.trained_arch or model.arch
    if counts := unfilled(trained_as, stored.tensors.values()):
        raise BridgeError(f"{origin} count {counts}. The checkpoint is damaged; use another.")
    weights = huggingface_view(model, _with_fitting_head(model, stored, folder, account), str(folder), account, dtypes)
    # In our own output they have the dtype that they came with.
    if model.arch.scores.sinks and not is_as_we_wrote(folder / folders.METADATA, folders.root_of(folder)):
        weights = with_sinks_in_models_dtype(weights, model, account)
    adapter = TorchDist(folder, factors, [], {"args": dict(args)}, []) if factors else None
    renamed = not stored.tensors.keys() <= saved.tensors.keys()
    opened = Checkpoint(format_name, folder, weights, files, description, account, trained_as, adapter)
    return replace(opened, misread=renamed, respellings=model.respellings)


def describe(
    folder: Path, stored: Store, args: Mapping[str, Any], options: OpenOptions, account: Account
) -> Description:
    """The model of a Megatron checkpoint. Of `stored`, the names, the dtypes and the embedding count."""
    description = settle(read_record(folder, args), options, account, stored)
    assert description is not None  # One is rebuilt from the args if need be.
    description = with_critics_head(description, stored.tensors.get(HEAD_KEY), folder, account)
    description = description.with_head(options.num_labels) if options.num_labels else description
    return with_mtp_layers(description, count_in_megatron(stored.tensors), folder, account)


def _with_fitting_head(model: Model, stored: Store, folder: Path, account: Account) -> Store:
    head, weight = model.arch.head, stored.tensors.get(HEAD_KEY)
    if weight and not head and weight.shape[0] < min(model.arch.vocab_size, _MOST_USUAL_LABELS):
        raise BridgeError(
            f"{folder}: {HEAD_KEY} has {weight.shape[0]} row(s), and the config is of a language model with "
            f"{model.arch.vocab_size} tokens. If that is a reward or value head, pass a --model whose config says so, "
            f"or --num_labels {weight.shape[0]} for a sequence classifier."
        )
    if weight and head and head.per_token and HEAD_BIAS_KEY not in stored.tensors:
        account.notes.append("The value head has no bias, and transformers' token classifier needs one: it is zero.")
        return JoinedStore(stored, ZeroStore({HEAD_BIAS_KEY: TensorInfo(weight.shape[:1], weight.dtype)}))
    return stored


def _as_spelled(model: Model, format_name: str, stored: Store, folder: Path, account: Account) -> Model:
    """The model with the keys and rows of whichever tool wrote these tensors."""
    if model.arch.delta_net and format_name != FORMAT:
        raise BridgeError(
            f"{folder} does not show whether its rows are in the megatron or the swift dialect, as only {FORMAT} "
            f"does. Load it in the trainer that wrote it, and save it with --ckpt-format {FORMAT}."
        )
    respellings = respellings_in(stored.tensors, model.arch.in_hybrid_model)
    model = model.spelled(respellings, has_swift_rows(stored.tensors))
    if respellings == (SPLIT_LAYERS,) and not model.arch.delta_net:
        account.notes.append("The checkpoint is a hybrid model's, in which attention and the MLP are a layer each.")
    elif respellings or model.arch.delta_net:
        dialect = dialect_of(respellings) or model.arch.dialect
        account.notes.append(f"The checkpoint's tensor names are those of the {dialect} dialect.")
    return model


def has_swift_rows(names: Iterable[str]) -> bool:
    """Gated attention has one key and shape in both orders of rows, but only ms-swift saves the delta net whole."""
    return any(name.endswith(".in_proj.weight") for name in names)


def without_prefix(store: Store) -> Store:
    """The tensors without the prefix that a trainer put before all names.

    NeMo saves under `module.`, and verl under a prefix of the user's choice.
    """
    names = (WRAPPED.sub("", name) for name in store.tensors if "word_embeddings." in name)
    prefixes = [name.removesuffix(EMBEDDING_KEY) for name in names if name.endswith(EMBEDDING_KEY)]
    # Beside a tower, the language model has a prefix of its own.
    if any(tower in name for name in store.tensors for tower in (*FOREIGN, MEGATRON_TOWER)):
        prefixes = [prefix.removesuffix("language_model.") for prefix in prefixes]
    if len(prefixes) != 1 or not prefixes[0] or not all(name.startswith(prefixes[0]) for name in store.tensors):
        return store
    return RenamedStore(store, {name.removeprefix(prefixes[0]): name for name in store.tensors})


def huggingface_view(
    model: Model, stored: Store, origin: str, account: Account, dtypes: Mapping[str, DType] | None = None
) -> Store:
    if model.arch.tied_embeddings:
        home = model.rules[0].key_prefix
        stored = account.skip_tied_copy(stored, home + HEAD_KEY, home + EMBEDDING_KEY, origin)
    layout = Layout.detect(model.rules, stored.tensors)
    correspondence = Placement(model.rules, layout).correspondence(stored.tensors).less_absent_zeros(stored.tensors)
    weights, zeros = correspondence.far_view(stored, origin, dtypes), correspondence.zeros
    for window in zeros:
        if stored.read(window.name, window.box).any():
            raise BridgeError(
                f"{origin}: {window.name} is not zero, but the model's config has no such bias, so it would be "
                f"lost. Turn the bias on in the config."
            )
    if zeros:
        account.skipped["a zero bias that only Megatron has"] = list(dict.fromkeys(w.name for w in zeros))
    if spare := dict.fromkeys(window.name for window in correspondence.spare):
        account.notes.append(f"Left out the parts of {some_of(spare)} that no layer reads.")
    account.notes += (f"Trimmed {w.size[0]} padding rows from {w.name}." for w in correspondence.padding)
    return weights


class Resumable(NamedTuple):
    """What an output gains with an optimizer's state."""

    iteration: int
    store: Store
    places: Sequence[Window]
    aliases: Mapping[str, str]
    common: Mapping[str, Any]
    args: Mapping[str, Any]
    content: Mapping[str, Any]
    files: Sequence[OutputFile]  # in the iteration's folder


def lay_out(
    model: Model,
    weights: Store,
    layout: Layout,
    companions: Sequence[OutputFile],
    max_shard_size: int,
    writers: int,
    origin: str,
    account: Account,
    resumable: Resumable | None = None,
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
    if spare := dict.fromkeys(window.name for window in correspondence.spare):
        account.notes.append(f"The parts of {some_of(spare)} that no layer reads were written as zeros.")
    common = common_state(model.arch, main_dtype(store.tensors).name, layout)
    if offsets := correspondence.offsets:
        common["args"][_ORIGINAL_DTYPES] = {name: weights.tensors[name].dtype.name for name in offsets}
        account.notes.append(f"Stored minus 1 and in float32, for Megatron's zero-centred norms: {some_of(offsets)}.")
        if rounded := rounded_by_offset(weights, offsets):
            account.warnings.append(f"Even float32 rounds {some_of(rounded)} minus 1, by at most 2^-24 of it.")
    objects = extra_state_keys(placement)
    # Unlike GPTModel, the hybrid model asks for its output layer's. Megatron-Bridge builds all with streams as that.
    if model.arch.in_hybrid_model or SPLIT_LAYERS in model.respellings or (model.arch.streams > 1 and not layout.local):
        objects.append(f"{model.rules[0].key_prefix}output_layer._extra_state/shard_0_1")
    if resumable is None:
        return store, writer.lay_out(
            store.tensors, placement.places, objects, common, companions, max_shard_size, writers
        )
    common["args"] |= resumable.args
    common["content_metadata"] |= resumable.content
    store, places = JoinedStore(store, resumable.store), [*placement.places, *resumable.places]
    folder = folders.iteration_name(resumable.iteration)
    files = [*companions, *(replace(file, name=f"{folder}/{file.name}") for file in resumable.files)]
    shape = max_shard_size, writers, resumable.iteration, resumable.aliases
    return store, writer.lay_out(store.tensors, places, objects, {**common, **resumable.common}, files, *shape)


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
    # Without it, the args would pass for those of a plainer model. A head shows in the tensors.
    if unsaid := next(core_gaps(replace(arch, head=None)), None):
        args[OWN_MODULES] = unsaid
    if arch.delta_net:
        args["mcore_bridge_dialect"] = arch.dialect
    content = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    # Megatron numbers these layers unasked, and if asked it would number a tower's layers too.
    unasked = arch.delta_net or (arch.moe and len(arch.moe.layers) < arch.layers)
    if not layout.stacked and not (arch.tower and layout.stacked_tower and unasked):
        content["non_homogeneous_layers"] = True
    return {"args": args, "checkpoint_version": 3.0, "content_metadata": content}
