"""An optimizer's state under the model's Hugging Face names, and the file that holds all of it but the tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import json_bytes, parsing, read_json
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store

MASTER, MOMENTS = "master", ("exp_avg", "exp_avg_sq")
ROLES = (MASTER, *MOMENTS)
FOLDER, RECORD = "optimizer_state", "optimizer_state.json"
SETTINGS = ("lr", "betas", "eps", "weight_decay")  # those that decide the next steps in any trainer
FORMAT_VERSION = 1
BRIDGES_RECORD = "optimizer.mcore_bridge_record"  # the tensor that describes an iteration of the `Bridge`


def state_key(kind: str, key: str) -> str:
    """As in Megatron's `fully_reshardable` format."""
    return f"optimizer.state.{kind}.{key}"


@dataclass(frozen=True)
class Group:
    settings: Mapping[str, Any]  # under torch's names, with any of the trainer's own
    tensors: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Run:
    """How far the training is, and with which settings."""

    step: int  # Adam's
    groups: Sequence[Group]
    other_steps: Mapping[str, int] = field(default_factory=dict)  # of tensors that have missed some
    iteration: int | None = None  # the trainer's count, which includes skipped steps
    samples: int | None = None
    megatron_schedule: Mapping[str, Any] | None = None  # its `opt_param_scheduler`, which counts samples
    torch_schedule: Mapping[str, Any] | None = None  # an `LRScheduler`'s state, which lacks the schedule's shape

    @property
    def position(self) -> int:
        """The trainer's count of steps, or Adam's if the trainer saved none."""
        return self.iteration or self.step

    @property
    def scheduler_steps(self) -> int:
        """How often a scheduler of torch's was stepped: accelerate does so for each process, some by the epoch."""
        saved = (self.torch_schedule or {}).get("last_epoch")
        return saved if isinstance(saved, int) else self.position

    def values_of(self, setting: str) -> dict[str, Any]:
        """For each tensor whose group has it."""
        held = ((group.tensors, group.settings[setting]) for group in self.groups if setting in group.settings)
        return {name: tuple(value) if setting == "betas" else value for names, value in held for name in names}

    def as_bytes(self) -> bytes:
        groups = [vars(group) for group in self.groups]
        return json_bytes({"format_version": FORMAT_VERSION, "algorithm": "adam", **vars(self), "groups": groups})

    @classmethod
    def read(cls, path: Path) -> "Run":
        table = dict(read_json(path))
        if (version := table.pop("format_version", None)) != FORMAT_VERSION:
            raise BridgeError(
                f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION}. Upgrade mcore-bridge."
            )
        with parsing(path, "record of an optimizer"):
            del table["algorithm"]
            groups = [Group(dict(group["settings"]), list(group["tensors"])) for group in table.pop("groups")]
            return cls(step=int(table.pop("step")), groups=groups, **table)


@dataclass(frozen=True)
class OptimizerState:
    stores: Mapping[str, Store]  # by role: each trained tensor in float32
    run: Run
    files: Sequence[Path]

    @property
    def by_name_and_role(self) -> Store:
        names = self.stores[MASTER].tensors
        return JoinedStore(*(RenamedStore(self.stores[role], {f"{n}/{role}": n for n in names}) for role in ROLES))
