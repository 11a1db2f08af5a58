"""A live model over all its ranks, matched against a family's rules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.megatron_args import to_args
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.live.holdings import Holders, Holding
from mcore_bridge.live.shards import Shard
from mcore_bridge.mapping.boxes import Box, describe, find_tiling_fault
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.rounding import cast_tensors
from mcore_bridge.mapping.rules import Rule
from mcore_bridge.mapping.store import Store, TensorInfo, main_dtype

_ORIGIN = "The live model"
# Settings that change the logits and no tensor's shape.
_SHAPELESS = (
    *("layernorm_epsilon", "softmax_scale", "window_size", "window_attn_skip_freq", "rotary_interleaved"),
    *("moe_router_topk", "moe_router_pre_softmax", "moe_router_score_function", "moe_router_topk_scaling_factor"),
    *("moe_router_num_groups", "moe_router_group_topk"),
)


class Headers(Store):
    """Shapes and dtypes, which is all that planning looks at. Every value reads as zero."""

    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        self.tensors = tensors

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        out[...] = 0


class Held(NamedTuple):
    holders: Holders
    own: Shard | None  # this rank's, if it is one of them


class LiveLayout:
    """Every rank makes the same one from all ranks' shards, so that an error is the same error on all."""

    def __init__(self, rules: Sequence[Rule], holdings: Sequence[Holding], rank: int) -> None:
        self.local = [shard for holding in holdings if rank in holding.ranks for shard in holding.shards]
        self.tensors: dict[str, TensorInfo] = {s.key: s.info for holding in holdings for s in holding.shards}
        self.holders = _by_box(holdings, self.local)
        for key, info in self.tensors.items():
            if fault := find_tiling_fault(list(self.holders[key]), info.shape):
                raise BridgeError(
                    f"No rank, or more than one shard, holds {key}{describe(fault[0])} of the live model."
                )
        placement = Placement(rules, Layout.detect(rules, self.tensors))
        self.correspondence = placement.correspondence(self.tensors).less_absent_zeros(self.tensors)
        known = {window.name for window in placement.places}
        if unknown := [key for key in self.tensors if key not in known]:
            raise BridgeError(
                f"{_ORIGIN} has parameters that this model's config does not: {some_of(unknown)}. They would be "
                "left unfilled by a load and left out of an export. Build the model from the same config."
            )
        self.exported = self.correspondence.far_view(Headers(self.tensors), _ORIGIN).tensors

    def export_in_main_dtype(self, endings: tuple[str, ...]) -> None:
        """Give the dtype of the rest to the tensors whose Megatron keys end so."""
        names = {link.far.name for link in self.correspondence.links if link.near.name.endswith(endings)}
        dtype = main_dtype(self.tensors)
        self.exported = {
            name: TensorInfo(info.shape, dtype) if name in names else info for name, info in self.exported.items()
        }

    def exported_as(self, dtype: DType | None) -> dict[str, TensorInfo]:
        return cast_tensors(self.exported, dtype, self.correspondence.never_rounded)

    def local_zeros(self) -> list[Shard]:
        keys = {window.name for window in self.correspondence.zeros}
        return [shard for shard in self.local if shard.key in keys]


def _by_box(holdings: Sequence[Holding], local: Sequence[Shard]) -> dict[str, dict[Box, Held]]:
    """For each key and box, who holds it."""
    found: dict[str, dict[Box, list[int]]] = defaultdict(dict)
    for number, holding in enumerate(holdings):
        for shard in holding.shards:
            found[shard.key].setdefault(shard.box, []).append(number)

    @cache
    def holders(*numbers: int) -> Holders:
        return Holders.of(*(rank for number in numbers for rank in holdings[number].ranks))

    own = {(shard.key, shard.box): shard for shard in reversed(local)}
    return {
        key: {box: Held(holders(*numbers), own.get((key, box))) for box, numbers in boxes.items()}
        for key, boxes in found.items()
    }


def require_same_rows(arch: Architecture, config: Any) -> None:
    """Refuse a checkpoint whose heads differ from the model's.

    Other head counts can give the same shapes, with the rows in another order.
    """
    built = (config.num_attention_heads, config.num_query_groups, config.kv_channels)
    if built != (arch.heads, arch.kv_heads, arch.head_dim):
        raise BridgeError(
            f"{_ORIGIN} has (heads, query groups, head size) = {built}, but the config has "
            f"{(arch.heads, arch.kv_heads, arch.head_dim)}. Build the model from the same config."
        )
    interleaving = ["moe_mlp_glu_interleave_size"]
    if getattr(config, "use_grouped_gemm_for_shared_expert", False):
        interleaving.append("moe_shared_expert_glu_interleave_size")
    for name in interleaving:
        if getattr(config, name, None):
            raise BridgeError(f"{_ORIGIN} sets {name}, which mixes gate and up rows unseen. Build it without.")


def changed_settings(arch: Architecture, config: Any) -> list[str]:
    """Where the live model computes something else than the config that is saved with its weights."""
    expected = to_args(arch) | {"layernorm_epsilon": arch.norm_eps}
    return [
        f"{name} = {getattr(config, name)} in place of {expected[name]}"
        for name in _SHAPELESS
        if name in expected and getattr(config, name, expected[name]) != expected[name]
    ]
