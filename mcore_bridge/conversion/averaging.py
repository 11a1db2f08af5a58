"""`average`: several opened models as one source."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint
from mcore_bridge.checkpoints.side_files import same_vocabulary
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.huggingface.tokenizer_facts import TokenizerFacts
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.rounding import cast_tensors
from mcore_bridge.mapping.rules import never_rounded
from mcore_bridge.mapping.store import RenamedStore, Store, TensorInfo
from mcore_bridge.transforms.average import Averaged, Term
from mcore_bridge.verify.settings import compare_settings

_ONE_ARCHITECTURE = "Only models of one architecture can be averaged."


def averaged(
    models: Sequence[Checkpoint],
    names: Sequence[object],
    stored: Sequence[Store],
    weights: Sequence[float],
    dtype: DType | None,
) -> Checkpoint:
    """The first model, with the mean of all as its weights. `stored` are theirs before any adapter was merged."""
    first = models[0]
    for other in models[1:]:
        _require_one_architecture(first, other)
    account = sum((model.account for model in models), Account())
    account.warnings += (warning for other in models[1:] for warning in _tokenizer_warnings(first, other))
    shares = (f"{name} ({weight / sum(weights):.4g})" for name, weight in zip(names, weights, strict=True))
    account.notes.append(f"Averaged {some_of(shares, 12)}. The config and the tokenizer are those of the first.")
    wanted = cast_tensors(_common_tensors(models, stored, dtype), dtype, never_rounded(first.model.rules))
    terms = [Term(model.all_tensors, weight, str(model.path)) for model, weight in zip(models, weights, strict=True)]
    mean = Averaged(terms, wanted)
    inside, outside = (
        own and RenamedStore(mean, {name: name for name in own.tensors}) for own in (first.weights, first.outside_model)
    )
    assert inside is not None
    files = [file for model in models for file in model.files]
    return replace(first, weights=inside, outside_model=outside, account=account, files=files)


def _require_one_architecture(first: Checkpoint, other: Checkpoint) -> None:
    ours, theirs = (model.model.family.model_type for model in (first, other))
    if ours != theirs:
        raise BridgeError(f"{first.path} is a {ours} model, and {other.path} a {theirs} model. {_ONE_ARCHITECTURE}")
    if differences := compare_settings(first, other):
        raise BridgeError(
            f"The models compute differently: {some_of(map(str, differences), 3)}. {_ONE_ARCHITECTURE} If a config "
            "is wrong, correct it."
        )
    one, two = first.all_tensors.tensors, other.all_tensors.tensors
    if alone := sorted(one.keys() ^ two.keys()):
        raise BridgeError(f"Only one of {first.path} and {other.path} has {some_of(alone, 3)}. {_ONE_ARCHITECTURE}")
    for name, info in one.items():
        if info.shape != two[name].shape or (
            info != two[name] and not (info.dtype.is_float and two[name].dtype.is_float)
        ):
            raise BridgeError(f"{name} is {info} in {first.path}, and {two[name]} in {other.path}. {_ONE_ARCHITECTURE}")


def _common_tensors(
    models: Sequence[Checkpoint], stored: Sequence[Store], dtype: DType | None
) -> dict[str, TensorInfo]:
    """Each tensor in the dtype that all have saved it in. Where that differs, the wider one, if `dtype` decides."""
    tensors: dict[str, TensorInfo] = {}
    for model, saved in zip(models, stored, strict=True):
        fallback = next(iter(saved.tensors.values()))
        for name, merged in model.all_tensors.tensors.items():
            own = saved.tensors.get(name, fallback if name in model.weights.tensors else merged)
            info = TensorInfo(merged.shape, own.dtype)
            if tensors.setdefault(name, info) != info and dtype is None:
                raise BridgeError(
                    f"{name} is {tensors[name].dtype} in {models[0].path}, and {info.dtype} in {model.path}. Choose "
                    "the output's dtype with --torch_dtype."
                )
            tensors[name] = max(tensors[name], info, key=lambda own: own.dtype.itemsize)
    return tensors


def _tokenizer_warnings(first: Checkpoint, other: Checkpoint) -> Iterator[str]:
    """Rows of one size may stand for other tokens."""
    ours, theirs = first.description, other.description
    if ours.tokenizer_folder and theirs.tokenizer_folder and not same_vocabulary(ours.assets, theirs.assets):
        one, two = (TokenizerFacts(description.assets).tokens for description in (ours, theirs))
        if moved := [one[id_] for id_ in one.keys() & two.keys() if one[id_] != two[id_]]:
            yield (
                f"The tokenizer of {other.path} has other tokens in the place of {some_of(map(repr, moved), 3)}, so "
                "those rows are means of unlike tokens."
            )
