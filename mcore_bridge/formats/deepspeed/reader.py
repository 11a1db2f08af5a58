"""Reads a DeepSpeed checkpoint of any ZeRO stage, without torch and without deepspeed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.deepspeed import folders, universal
from mcore_bridge.formats.deepspeed.partitions import FlatStore, FlatTensor, Run, Vector
from mcore_bridge.formats.deepspeed.rank_files import (
    ModelFile,
    OptimizerFile,
    read_model_file,
    read_optimizer_file,
    require_one_save,
)
from mcore_bridge.formats.files import DIFFERENT_SAVES, parsing
from mcore_bridge.formats.safetensors import store_of
from mcore_bridge.mapping.dtypes import FLOAT32, DType
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, TensorInfo


@dataclass(frozen=True)
class Zero:
    folder: Path
    weights: Store  # under the names that were trained; a tied parameter under each of its names
    trained_in: dict[str, DType]  # for each tensor that is read from the master weights
    complete: bool  # False if frozen parameters may have been left out
    files: list[Path]
    stage: int | None
    world: int
    step: int | None


def open_zero(folder: Path, master_weights: bool) -> Zero:
    """Open a ZeRO save.

    ZeRO-3 saves only master weights. The other stages' are read if asked for and if there are any.
    """
    model, is_partitioned = first_model_file(folder)
    with parsing(folder, "ZeRO checkpoint"):
        return _open_partitioned(model) if is_partitioned else _open_unpartitioned(model, master_weights)


def first_model_file(folder: Path) -> tuple[ModelFile, bool]:
    """And whether each rank has one, as at stage 3."""
    partitioned = folders.rank_files(folder, "model")
    whole = folder / folders.UNPARTITIONED_MODEL
    if partitioned and whole.exists():
        raise BridgeError(f"{whole} is not of the same run as the ZeRO-3 files beside it. Move the stale files away.")
    return read_model_file(partitioned[min(partitioned)] if partitioned else whole), bool(partitioned)


def _open_unpartitioned(model: ModelFile, master_weights: bool) -> Zero:
    folder, module = model.path.parent, store_of(model.module, model.path)
    flat: dict[str, FlatTensor] = {}
    files: list[Path] = []
    if master_weights and any(module.tensors[name].dtype != FLOAT32 for group in model.groups for name in group):
        flat, files = flat_state(model, False)
        # The module's tensors are views, so a tied parameter is one that lies where another does.
        owners = {_place(model, name): name for name in flat}
        flat = {name: flat[owners[_place(model, name)]] for name in model.module if _place(model, name) in owners}
    weights = JoinedStore(module, FlatStore(flat, folder))
    trained_in = {name: module.tensors[name].dtype for name in flat}
    files = [model.path, *files]
    return Zero(folder, weights, trained_in, model.frozen is not None, files, model.stage, model.world, model.step)


def flat_state(
    model: ModelFile, is_partitioned: bool, moment: str | None = None
) -> tuple[dict[str, FlatTensor], list[Path]]:
    """The master weights or one of their moments, which is cut in the same way, and the files."""
    if universal.is_universal(model.path.parent):
        found = list(universal.tensors(model, moment or universal.MASTER))
        return {name: tensor for name, tensor, _ in found}, [path for _, _, path in found]
    optimizers = _read_optimizers(
        model, "fp32_flat_groups" if is_partitioned else "single_partition_of_fp32_groups", moment
    )
    cut = _cut_parameters if is_partitioned else _cut_groups
    return dict(cut(model, optimizers)), [file.path for file in optimizers]


def _place(model: ModelFile, name: str) -> tuple[TensorInfo, int]:
    info, location = model.module[name]
    return info, location.offset


def _cut_groups(model: ModelFile, optimizers: Sequence[OptimizerFile]) -> Iterator[tuple[str, FlatTensor]]:
    """Where each parameter lies at stages 1 and 2.

    Stages 1 and 2 flatten each group into one vector, and give each rank a stretch of it.
    """
    for file in optimizers:
        if len(file.partitions) != len(model.groups):
            raise BridgeError(
                f"{file.path} has {len(file.partitions)} parameter group(s), but {model.path.name} lists "
                f"{len(model.groups)}. {DIFFERENT_SAVES}"
            )
    paddings = optimizers[0].paddings or [[0] * len(group) for group in model.groups]
    for index, group in enumerate(model.groups):
        vector, start = Vector(file.partitions[index] for file in optimizers), 0
        for (name, shape), padding in zip(group.items(), paddings[index], strict=True):
            yield name, FlatTensor(TensorInfo(shape, FLOAT32), partial(vector.cut, start, math.prod(shape)))
            start += math.prod(shape) + padding
        # The vector is padded to a multiple of twice the ranks, and some optimizers save that padding.
        share = 2 * _share(start, 2 * len(optimizers))
        for rank, file in enumerate(optimizers):
            needed, length = min(max(start - rank * share, 0), share), file.partitions[index].length
            if not needed <= length <= share:
                raise _misfit(file.path, length, needed, model)


def _open_partitioned(model: ModelFile) -> Zero:
    folder = model.path.parent
    paths = folders.every_rank(folder, "model", model.world)
    models = [model, *(read_model_file(path, with_module=False) for path in paths[1:])]
    require_one_save(models, model.step)
    masters, files = flat_state(model, True) if model.groups else ({}, [])
    flat = masters | dict(_join_fragments(models))
    aliases = {name: owner for name, owner in model.aliases.items() if owner in flat and name not in flat}
    flat |= {name: flat[owner] for name, owner in aliases.items()}
    buffers = {name: entry for name, entry in model.module.items() if entry[0].shape != (0,)}
    joined = JoinedStore(store_of(buffers, model.path), FlatStore(flat, folder))
    weights = RenamedStore(joined, {name: name for name in (*model.module, *flat) if name in joined.tensors})
    trained_in = {name: model.module[name][0].dtype for name in flat if aliases.get(name, name) in masters}
    complete = model.frozen is not None and model.module.keys() <= weights.tensors.keys()
    files = [*paths, *files]
    return Zero(folder, weights, trained_in, complete, files, 3, model.world, model.step)


def _cut_parameters(model: ModelFile, optimizers: Sequence[OptimizerFile]) -> Iterator[tuple[str, FlatTensor]]:
    """Where each parameter lies at stage 3.

    Stage 3 gives each rank an equal share of each parameter, and a rank keeps its shares end to end.
    """
    vectors, start = [Vector(file.partitions) for file in optimizers], 0

    def shares(start: int, length: int) -> Iterator[Run]:
        for vector in vectors:
            yield from vector.cut(start, length)

    for name, shape in (item for group in model.groups for item in group.items()):
        length = _share(math.prod(shape), model.world)
        yield name, FlatTensor(TensorInfo(shape, FLOAT32), partial(shares, start, length))
        start += length
    for file, vector in zip(optimizers, vectors, strict=True):
        if len(vector) != start:
            raise _misfit(file.path, len(vector), start, model)


def _join_fragments(models: Sequence[ModelFile]) -> Iterator[tuple[str, FlatTensor]]:
    for name, shape in (models[0].frozen or {}).items():
        share = TensorInfo((_share(math.prod(shape), len(models)),), models[0].fragments[name][0].dtype)
        for file in models:
            if name not in file.fragments or file.fragments[name][0] != share:
                raise BridgeError(f"{file.path} lacks its share of the frozen {name}, {share}. {DIFFERENT_SAVES}")
        runs = [Run.of(*file.fragments[name]) for file in models]
        yield name, FlatTensor(TensorInfo(shape, share.dtype), runs.copy)


def _read_optimizers(model: ModelFile, key: str, moment: str | None) -> list[OptimizerFile]:
    files = [
        read_optimizer_file(path, key, moment) for path in folders.every_rank(model.path.parent, "optim", model.world)
    ]
    require_one_save(files, model.step)
    if files[0].world != model.world:
        raise BridgeError(
            f"{files[0].path} is one of {files[0].world} partitions, but {model.path.name} was saved by "
            f"{model.world} rank(s). {DIFFERENT_SAVES}"
        )
    return files


def _share(length: int, parts: int) -> int:
    return -(-length // parts)


def _misfit(path: Path, length: int, needed: int, model: ModelFile) -> BridgeError:
    return BridgeError(
        f"{path} holds {length:,} master weights where {model.path.name} calls for {needed:,}. {DIFFERENT_SAVES}"
    )
