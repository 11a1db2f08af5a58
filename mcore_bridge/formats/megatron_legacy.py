"""Reads Megatron's legacy format: `mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt`, each a rank's own state dict."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import DIFFERENT_SAVES, parsing
from mcore_bridge.formats.pickles.inert import attributes
from mcore_bridge.formats.safetensors import Entries
from mcore_bridge.formats.state_dict import entries_of, load_table
from mcore_bridge.formats.torch_dist.folders import iteration_folder

FILE = "model_optim_rng.pt"

_RANK_FOLDER = re.compile(r"mp_rank_\d+(_\d+){0,2}")
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")


class Sizes(NamedTuple):
    tensor: int
    pipeline: int
    expert: int
    expert_tensor: int

    def folder_of(self, stage: int, rank: int) -> str:
        """The name of one rank's folder.

        `rank` counts within the pipeline stage. Megatron leaves a size of one out of the name.
        """
        name = f"mp_rank_{rank % self.tensor:02d}" + (f"_{stage:03d}" if self.pipeline > 1 else "")
        return name + (f"_{rank // self.expert_tensor % self.expert:03d}" if self.expert > 1 else "")


class RankFile(NamedTuple):
    path: Path
    iteration: Any
    sizes: tuple[Any, ...]  # as its args state them
    chunks: list[Entries]  # one for each virtual stage


class Shard(NamedTuple):
    """One rank's tensors, with the layers numbered through the whole model."""

    path: Path
    entries: Entries


@dataclass(frozen=True)
class Legacy:
    folder: Path
    args: dict[str, Any]
    iteration: Any
    sizes: Sizes
    virtual_stages: int
    # For each pipeline stage its first ranks, as many as hold distinct parts. Rank r has part r of a dense
    # tensor, and part r % expert_tensor of the experts of the expert-parallel rank r // expert_tensor.
    stages: list[list[Shard]]

    @property
    def shards(self) -> list[Shard]:
        return [shard for stage in self.stages for shard in stage]


def is_legacy(path: Path) -> bool:
    with suppress(BridgeError):  # A root with a bad tracker is of neither format; the usual reader reports it.
        return any(_iteration_of(path).glob(f"mp_rank_*/{FILE}"))
    return False


def open_legacy(path: Path) -> Legacy:
    folder = _iteration_of(path)
    present = sorted(file.parent.name for file in folder.glob(f"mp_rank_*/{FILE}"))
    present = [name for name in present if _RANK_FOLDER.fullmatch(name)] or ["mp_rank_00"]
    args = attributes(load_table(folder / present[0] / FILE).get("args"))
    sizes = _sizes(args, present, folder / present[0] / FILE)
    ranks = range(max(sizes.tensor, sizes.expert * sizes.expert_tensor))
    files = [[_read(folder / sizes.folder_of(s, r) / FILE, sizes) for r in ranks] for s in range(sizes.pipeline)]
    _require_one_save([file for stage in files for file in stage])
    return Legacy(folder, args, files[0][0].iteration, sizes, len(files[0][0].chunks), _number_layers(files))


def _iteration_of(path: Path) -> Path:
    path = path.parent if path.name == FILE else path
    return path.parent if _RANK_FOLDER.fullmatch(path.name) else iteration_folder(path)


def _stated_sizes(args: dict[str, Any]) -> tuple[Any, ...]:
    kinds = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    return tuple(args.get(f"{kind}_parallel_size") for kind in kinds)


def _sizes(args: dict[str, Any], present: list[str], path: Path) -> Sizes:
    tensor, pipeline, expert, expert_tensor = _stated_sizes(args)
    if tensor is None or pipeline is None:
        if any(name.count("_") > 2 for name in present):
            raise BridgeError(
                f"{path} has no args with the parallel sizes, and the folders' names do not tell how the "
                "ranks were cut. Save it with Megatron-LM's args in each file."
            )
        tensor, pipeline = 1 + max(int(name.rpartition("_")[2]) for name in present), 1
    sizes = Sizes(tensor, pipeline, expert or 1, (args.get("num_experts", True) and expert_tensor) or tensor)
    if not all(type(size) is int and size > 0 for size in sizes):
        raise BridgeError(f"{path} has impossible parallel sizes in its args: {tuple(sizes)}. Use another checkpoint.")
    if sizes.tensor % sizes.expert_tensor or args.get("moe_extended_tp"):
        raise BridgeError(
            f"{path} splits its experts over more ranks than its tensor parallelism has, which this format's "
            "file names cannot tell apart. Save it with --ckpt-format torch_dist."
        )
    return sizes


def _read(path: Path, sizes: Sizes) -> RankFile:
    if not path.exists():
        raise BridgeError(
            f"{path} is missing, and a save at TP {sizes.tensor}, PP {sizes.pipeline} and EP {sizes.expert} has it. "
            "Gather the files of every node into this folder, or use another iteration."
        )
    state = load_table(path)
    with parsing(path, "Megatron checkpoint file"):
        virtual = sum(bool(re.fullmatch(r"model\d+", key)) for key in state)
        models = [state[f"model{stage}"] for stage in range(virtual)] or [state["model"]]
        if any("language_model" in model for model in models):
            raise BridgeError(
                f"{path} holds Megatron-LM's model from before megatron-core (--use-legacy-models). "
                "Turn it into a core model with Megatron-LM's tools/checkpoint/convert.py first."
            )
        chunks = [entries_of({k: v for k, v in m.items() if "_extra_state" not in k}, path) for m in models]
        iteration = state.get("iteration")
        stated = _stated_sizes(attributes(state.get("args")))
        return RankFile(path, iteration if isinstance(iteration, int | str) else None, stated, chunks)


def _require_one_save(files: list[RankFile]) -> None:
    def traits(file: RankFile) -> str:
        return f"iteration {file.iteration}, parallel sizes {file.sizes} and {len(file.chunks)} virtual stage(s)"

    ((usual, _),) = Counter(map(traits, files)).most_common(1)
    witness = next(file for file in files if traits(file) == usual)
    for file in files:
        if traits(file) != usual:
            raise BridgeError(f"{file.path} has {traits(file)}, but {witness.path} has {usual}. {DIFFERENT_SAVES}")


def _number_layers(files: list[list[RankFile]]) -> list[list[Shard]]:
    """Each chunk counts its layers from zero. However they were dealt out, a token passes them in this order."""
    stages = [[Shard(file.path, {}) for file in stage] for stage in files]
    first = 0
    for virtual in range(len(files[0][0].chunks)):
        for stage, shards in zip(files, stages, strict=True):
            layers = 0
            for file, shard in zip(stage, shards, strict=True):
                for name, entry in file.chunks[virtual].items():
                    if match := _LAYER.fullmatch(name):
                        name = f"decoder.layers.{first + int(match[1])}.{match[2]}"
                        layers = max(layers, int(match[1]) + 1)
                    shard.entries[name] = entry
            first += layers
    return stages
