"""A live model over all its ranks, matched against a family's rules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.megatron_args import to_args
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.live.shards import Shard
from mcore_bridge.mapping.boxes import Box, describe, find_tiling_fault
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.rules import Rule
from mcore_bridge.mapping.store import Store, TensorInfo, main_dtype

_ORIGIN = "The live model"
# Settings that change the logits and no tensor's shape.
_SHAPELESS = (
    *("layernorm_epsilon", "softmax_scale", "window_size", "window_attn_skip_freq", "rotary_interleaved"),
    *("moe_router_topk", "moe_router_pre_softmax", "moe_router_score_function", "moe_router_topk_scaling_factor"),
    *("moe_router_num_groups", "moe_router_group_topk"),
)


class _Headers(Store):
    """Shapes and dtypes, which is all that planning looks at."""

    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        self.tensors = tensors

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        raise TypeError("a live model's values move through an Exchange")


class LiveLayout:
    """Every rank makes the same one from all ranks' shards, so that an error is the same error on all."""

    def __init__(self, rules: Sequence[Rule], shards_by_rank: Sequence[Sequence[Shard]], rank: int) -> None:
        self.local = shards_by_rank[rank]
        self.tensors: dict[str, TensorInfo] = {}
        # For each key and box, the shard of each rank that holds it.
        self.holders: dict[str, dict[Box, dict[int, Shard]]] = defaultdict(dict)
        for holder, shards in enumerate(shards_by_rank):
            for shard in shards:
                self.tensors[shard.key] = shard.info
                self.holders[shard.key].setdefault(shard.box, {}).setdefault(holder, shard)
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
        self.exported = self.correspondence.far_view(_Headers(self.tensors), _ORIGIN).tensors

    def export_in_main_dtype(self, endings: tuple[str, ...]) -> None:
        """Give the dtype of the rest to the tensors whose Megatron keys end so."""
        names = {link.far.name for link in self.correspondence.links if link.near.name.endswith(endings)}
        dtype = main_dtype(self.tensors)
        self.exported = {
            name: TensorInfo(info.shape, dtype) if name in names else info for name, info in self.exported.items()
        }

    def local_zeros(self) -> list[Shard]:
        keys = {window.name for window in self.correspondence.zeros}
        return [shard for shard in self.local if shard.key in keys]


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
