"""What a conversion needs from one rank's model file or optimizer file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.deepspeed.partitions import Run
from mcore_bridge.formats.files import DIFFERENT_SAVES, checked_shape, parsing
from mcore_bridge.formats.pickles.archive_reader import as_tensor
from mcore_bridge.formats.safetensors import Entries, store_of
from mcore_bridge.formats.state_dict import entries_of, load_table
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.dtypes import FLOAT32


@dataclass(frozen=True)
class ModelFile:
    path: Path
    step: int | None
    stage: int | None
    world: int
    module: Entries  # under ZeRO-3 its parameters are empty, and tell only their dtype
    groups: list[dict[str, Shape]]  # the optimizer's parameters, in the order of its flat vectors
    frozen: dict[str, Shape] | None  # None if they were left out, or if this stage does not list them
    fragments: Entries  # this rank's share of each frozen parameter
    aliases: dict[str, str]  # tied parameters, and the name that each is stored under


@dataclass(frozen=True)
class OptimizerFile:
    path: Path
    step: int | None
    world: int
    partitions: list[Run]  # one for each group, or under ZeRO-3 for each sub-group
    paddings: list[list[int]] | None  # after each parameter of each group


def read_model_file(path: Path, *, with_module: bool = True) -> ModelFile:
    state = load_table(path)
    with parsing(path, "DeepSpeed model file"):
        if state.get("mp_world_size", 1) != 1:
            raise BridgeError(
                f"{path} holds one of {state['mp_world_size']} model-parallel parts, and only ZeRO's data "
                "parallelism can be read. Save the whole model's state dict from the training code."
            )
        groups, frozen = state.get("param_shapes") or [], state.get("frozen_param_shapes")
        return ModelFile(
            path,
            state.get("global_steps"),
            _stage(state.get("ds_config")),
            checked_shape([state["dp_world_size"]])[0],
            entries_of(state["module"], path) if with_module else {},
            [_shapes(group) for group in groups],
            None if frozen is None else _shapes(frozen),
            entries_of(state.get("frozen_param_fragments") or {}, path),
            dict(state.get("shared_params") or {}),
        )


def read_optimizer_file(path: Path, key: str, moment: str | None = None) -> OptimizerFile:
    """Read one rank's master weights, which this stage keeps under `key`, or else that `moment` of them."""
    saved = load_table(path)
    with parsing(path, "DeepSpeed optimizer file"):
        state = saved["optimizer_state_dict"]
        if state.get("ds_zero_partition_groups"):
            raise BridgeError(
                f"{path} has expert-parallel partitions (AutoEP), which cannot be read. "
                "Save the whole model's state dict from the training code."
            )
        vectors = dict(enumerate(state[key]))
        partitions = entries_of(
            {at: inner_optimizer(state)["state"][at][moment] for at in vectors} if moment else vectors, path
        )
        if len(partitions) != len(state[key]) or any(info.dtype != FLOAT32 for info, _ in partitions.values()):
            raise BridgeError(
                f"{path} holds no float32 master weights; they were offloaded to NVMe or kept in 16 bits. "
                "Convert the file that the engine's save_16bit_model writes."
            )
        counts = state["partition_count"]
        return OptimizerFile(
            path,
            _step(inner_optimizer(state), path),
            max(checked_shape(counts if isinstance(counts, list) else [counts])),
            [Run.of(*entry) for entry in partitions.values()],
            state.get("param_alignment_paddings"),
        )


def inner_optimizer(state: dict[str, Any]) -> Any:
    """The state dict of the optimizer that ZeRO wraps."""
    return state.get("base_optimizer_state") or state.get("optimizer_state_dict")


def require_one_save(files: Sequence[ModelFile] | Sequence[OptimizerFile], step: int | None) -> None:
    """Refuse files that belong to different saves. `step` is the likeliest to be right, which decides a tie."""
    votes = Counter((file.step, file.world) for file in files)
    usual = max(votes, key=lambda vote: (votes[vote], vote[0] == step))
    witness = next(file for file in files if (file.step, file.world) == usual)
    for file in files:
        if (file.step, file.world) != usual:
            raise BridgeError(
                f"{file.path} was saved at step {file.step} by {file.world} rank(s), but {witness.path.name} at "
                f"step {witness.step} by {witness.world}. {DIFFERENT_SAVES}"
            )


def _shapes(table: dict[str, Any]) -> dict[str, Shape]:
    return {name: checked_shape(shape) for name, shape in table.items()}


def _stage(config: Any) -> int | None:
    zero = config.get("zero_optimization", {}) if isinstance(config, dict) else None
    return zero.get("stage", 0) if isinstance(zero, dict) else None


def _step(optimizer: Any, path: Path) -> int | None:
    """The step at which an optimizer file was saved.

    DeepSpeed puts no step into an optimizer file, but Adam and its kin count their own.
    """
    if not isinstance(optimizer, dict):
        return None
    tables = [*optimizer.get("state", {}).values(), *optimizer.get("param_groups", ())]
    steps = []
    for step in (table["step"] for table in tables if "step" in table):
        if tensor := as_tensor(step, path):
            bits = store_of({"step": (tensor.info, tensor.location)}, path).read("step")
            step = bits.view(tensor.info.dtype.name).item()
        steps.append(int(step))
    return max(steps, default=None)
