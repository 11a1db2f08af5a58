"""A conversion's settings once they are resolved: plain values, from which no default or inheritance is left."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mcore_bridge.architecture.definition import Dialect
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints.checkpoint import OpenOptions
from mcore_bridge.conversion.followed import Followed
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.mapping.dtypes import DType

TargetName = Literal["huggingface", "megatron"]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What to open."""

    source: str  # a path or a hub id
    options: OpenOptions
    adapters: Sequence[str]  # applied in this order
    given: Mapping[str, Any]  # the settings of an adapter or a head that the user named, and that so win
    model: str | None  # the Hugging Face model, named or inherited; it may be the source
    base_is_named: bool
    mcore_model: str | None
    settings_folder: Path | None  # of the adapter whose args.json counts
    optimizer_state: bool
    global_batch_size: int | None
    lr_limits: Mapping[str, float]  # those that were given, as `max_lr` and `min_lr`

    @property
    def source_is_model(self) -> bool:
        return self.source == self.model


@dataclass(frozen=True, kw_only=True)
class Writing:
    """What the output is to be."""

    target: TargetName
    merges: bool  # else adapters are written alone
    dtype: DType | None
    text_only: bool
    for_deepspeed: bool  # An optimizer's state is then a universal checkpoint.
    quant_method: str | None
    shard_size: int
    local_spec: bool
    layer_keys: str | None
    dialect: Dialect
    # For a run_config.yaml, which names both.
    folder: Path
    base_model: str | None
    extra_files: Sequence[str]
    stop_words: Sequence[str]
    via_model: bool
    parallel: Parallel
    recorded: Mapping[str, Any]  # for the output's args.json, and the printed flags


@dataclass(frozen=True, kw_only=True)
class Checking:
    dtype: str
    messages: str | None
    report: str | None
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class Request:
    reading: Reading
    writing: Writing
    checking: Checking | None
    folder: Path
    exist_ok: bool
    dry_run: bool
    repository: str | None  # to push to
    threads: int | None
    max_memory: int | str | None
    shaping: Mapping[str, Any]  # every setting that decides which bytes are written
    ledger: Ledger  # the files that were read, beginning with those that resolving took
    averaged: Sequence[tuple[Reading, float]] = ()  # each source and its weight, of which `reading` is the first
    followed: Followed | None = None

    @property
    def needs_model(self) -> bool:
        return self.checking is not None or self.writing.via_model
