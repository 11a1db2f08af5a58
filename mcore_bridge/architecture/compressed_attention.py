"""DeepSeek-V4's attention: one key that is also the value, seen in a window and, further back, in pools of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from mcore_bridge.architecture import hybrid
from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, LatentAttention
from mcore_bridge.architecture.layers import MTP, Block
from mcore_bridge.architecture.rope import Rope, YarnScaling, defer_scaling, read_scaling, rope_table, type_key
from mcore_bridge.mapping.rules import Rule

_CORE = "self_attention.core_attention."
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


@dataclass(frozen=True)
class OneKey(Block):
    """All heads share one key in a window. Groups of heads each have an output projection of low rank."""

    window: int
    groups: int
    rank: int

    title = "attention whose heads share one key"
    replaces = "attention"
    module = "compressed_attention"
    letter: ClassVar[str] = "W"
    ratio: ClassVar[int] = 0  # the tokens of a pool
    needs = (0, 21)
    recurrent = True  # Megatron's module takes no mask.
    unsplit = ("tensor_model_parallel_size", "context_parallel_size")
    bypassed_by = ("flash_decode",)

    def rules(self, layer: Scope) -> Iterator[Rule]:
        arch, latent, hidden = layer.arch, layer.arch.latent, layer.arch.hidden_size
        assert latent is not None and latent.q_rank is not None
        width, grouped = arch.heads * arch.head_dim, self.groups * self.rank
        yield from layer.norm("input_layernorm.", "attn_norm")
        yield _matrix(layer, "self_attention.linear_q_down_proj", "attn.wq_a", latent.q_rank, hidden)
        yield from layer.norm("self_attention.q_layernorm.", "attn.q_norm", latent.q_rank)
        yield from layer.column("self_attention.linear_q_up_proj", [layer.linear("attn.wq_b", width, latent.q_rank)])
        yield from layer.column("self_attention.linear_kv_proj", [layer.linear("attn.wkv", arch.head_dim, hidden)])
        yield from layer.norm("self_attention.kv_layernorm.", "attn.kv_norm", arch.head_dim)
        yield layer.rule(f"{_CORE}attn_sink", layer.tensor("attn.attn_sink", arch.heads), never_rounded=True)
        by_group = layer.tensor("attn.wo_a.weight", grouped, width // self.groups)
        yield layer.rule("self_attention.linear_o_group_proj", by_group)
        yield from layer.row("self_attention.linear_proj", layer.linear("attn.wo_b", hidden, grouped))

    def megatron_args(self, arch: Architecture) -> dict[str, Any]:
        ratios = {kind.letter: kind.ratio for kind in (Pools, ChosenPools)}
        letters = hybrid.pattern(arch) + hybrid.mtp_pattern(arch) * arch.mtp_layers
        return {
            "experimental_attention_variant": "dsv4_hybrid",
            "csa_compress_ratios": [ratios.get(letter, 0) for letter in letters],
            "csa_window_size": self.window,
            "output_projection_groups": self.groups,
            "output_projection_lora_rank": self.rank,
        }

    def unreached(self, length: int) -> Iterator[tuple[str, int]]:
        yield from [("the sliding window", self.window)] if length <= self.window else ()

    def gaps(self, arch: Architecture) -> Iterator[str]:
        return iter(())


@dataclass(frozen=True)
class Pools(OneKey):
    """Each query also sees a weighted mean of each earlier run of tokens. The model's rope scaling is for these."""

    rope_theta: float

    title = "heavily compressed attention"
    letter = "H"
    ratio = 128
    counts_places = True

    @property
    def reach(self) -> int:
        return self.ratio - 1

    def rules(self, layer: Scope) -> Iterator[Rule]:
        yield from super().rules(layer)
        yield from self._compressor(layer, "compressor", layer.arch.head_dim)

    def _compressor(self, layer: Scope, name: str, dim: int) -> Iterator[Rule]:
        width = 2 * dim if self.ratio == ChosenPools.ratio else dim  # Those pools overlap.
        for part in ("wkv", "wgate"):
            yield _matrix(layer, f"{_CORE}{name}.linear_{part}", f"attn.{name}.{part}", width, layer.arch.hidden_size)
        yield layer.rule(f"{_CORE}{name}.ape", layer.tensor(f"attn.{name}.ape", self.ratio, width), never_rounded=True)
        yield from layer.norm(f"{_CORE}{name}.norm.", f"attn.{name}.norm", dim)

    def megatron_args(self, arch: Architecture) -> dict[str, Any]:
        return super().megatron_args(arch) | {"csa_compress_rotary_base": self.rope_theta}

    def unreached(self, length: int) -> Iterator[tuple[str, int]]:
        yield from super().unreached(length)
        yield from Block.unreached(self, length)


@dataclass(frozen=True)
class ChosenPools(Pools):
    """The pools are small, and an indexer chooses among them."""

    heads: int
    dim: int
    kept: int  # pools for each query

    title = "compressed sparse attention"
    letter = "C"
    ratio = 4

    def rules(self, layer: Scope) -> Iterator[Rule]:
        arch, latent = layer.arch, layer.arch.latent
        assert latent is not None and latent.q_rank is not None
        yield from super().rules(layer)
        yield from self._compressor(layer, "indexer.compressor", self.dim)
        shapes = {"wq_b": (self.heads * self.dim, latent.q_rank), "weights_proj": (self.heads, arch.hidden_size)}
        for name, shape in shapes.items():
            yield _matrix(layer, f"{_CORE}indexer.linear_{name}", f"attn.indexer.{name}", *shape)

    def megatron_args(self, arch: Architecture) -> dict[str, Any]:
        sizes = {"dsa_indexer_n_heads": self.heads, "dsa_indexer_head_dim": self.dim, "dsa_indexer_topk": self.kept}
        return super().megatron_args(arch) | sizes

    def unreached(self, length: int) -> Iterator[tuple[str, int]]:
        yield from super().unreached(length)
        yield from [("the indexer", reach)] if length <= (reach := (self.kept + 1) * self.ratio - 1) else ()


def _matrix(layer: Scope, module: str, name: str, *shape: int) -> Rule:
    return layer.rule(f"{module}.weight", layer.tensor(f"{name}.weight", *shape))


def with_compressed_attention(arch: Architecture, config: Config) -> Architecture:
    config.insist("num_key_value_heads", 1)
    rope, pools_theta, rope_dim = _read_ropes(arch, config)
    latent = LatentAttention(
        config.count("q_lora_rank"), arch.head_dim - rope_dim, arch.head_dim - rope_dim, rope_dim, arch.norm_eps
    )
    sizes = config.count("sliding_window"), config.count("o_groups"), config.count("o_lora_rank")
    if arch.heads * arch.head_dim % sizes[1]:
        config.refuse("o_groups", "It must divide num_attention_heads * head_dim.")
    indexer = config.count("index_n_heads"), config.count("index_head_dim"), config.count("index_topk")
    if indexer[1] < rope_dim:
        config.refuse("index_head_dim", "It must be at least qk_rope_head_dim.")
    ratios = _read_ratios(arch, config)

    def layers(kind: type[OneKey]) -> tuple[int, ...]:
        return tuple(layer for layer, ratio in enumerate(ratios) if ratio == kind.ratio)

    return replace(arch, latent=latent, rope=rope).with_blocks(
        OneKey((*layers(OneKey), MTP), *sizes),
        Pools(layers(Pools), *sizes, pools_theta),
        ChosenPools(layers(ChosenPools), *sizes, pools_theta, *indexer),
    )


def _read_ratios(arch: Architecture, config: Config) -> list[int]:
    """For each layer, the tokens of a pool. The release lists them, and transformers 5 names the layers' kinds."""
    rates = config.section("compress_rates")
    for kind, older in zip(list(_RATIOS)[1:], ("compress_rate_csa", "compress_rate_hca"), strict=True):
        rates.insist(kind, _RATIOS[kind])
        config.insist(older, _RATIOS[kind])
    key = "layer_types" if config.get("layer_types") else "compress_ratios"
    usual = [4 if layer > 1 and layer % 2 else 128 for layer in range(arch.layers)]
    ratios: list[Any] = [_RATIOS.get(str(kind), kind) for kind in config.items(key)] or usual
    if len(ratios) < arch.layers or any(ratio not in _RATIOS.values() for ratio in ratios):
        config.refuse(key, f"It must give one of {', '.join(map(str, [*_RATIOS, *_RATIOS.values()]))} for each layer.")
    if any(config.items("compress_ratios")[arch.layers :][: config.count("num_nextn_predict_layers", 0, minimum=0)]):
        config.refuse("compress_ratios", "Layers for multi-token prediction must have 0.")
    return ratios[: arch.layers]


def _read_ropes(arch: Architecture, config: Config) -> tuple[Rope, float, int]:
    """The rope as Megatron has it, the base of the layers with pools, and the number of channels that turn."""
    table, share = rope_table(config), config.count("qk_rope_head_dim", arch.head_dim // 8) / arch.head_dim
    share = config.number("partial_rotary_factor", share)
    if table.get("main") and table.get("compress"):
        main, pools = table.section("main"), table.section("compress")
        for own in (main, pools):
            own.with_defaults({"partial_rotary_factor": 1.0}).require("partial_rotary_factor", share)
    else:
        main = table.holding({"rope_theta": config.number("rope_theta")})
        pools = table.overridden(rope_theta=config.number("compress_rope_theta"))
        pools = pools.with_defaults({"attention_factor": 1.0})
    main.require(type_key(main), "default")
    scaling = read_scaling(pools, config)
    if isinstance(scaling, YarnScaling):
        pools.require("truncate", True)
        if scaling.attention_factor != 1:
            pools.defer("attention_factor", "Give it as 1, since Megatron scales nothing in this attention.")
        scaling = replace(scaling, mscale=1.0, mscale_all_dim=1.0)
    elif scaling:
        defer_scaling(pools, config, pools.get(type_key(pools)), "Compressed attention takes only yarn.")
    if not 0 < (turning := int(arch.head_dim * share)) < arch.head_dim or turning % 2:
        config.refuse("partial_rotary_factor" if config.get("partial_rotary_factor") else "qk_rope_head_dim")
    return Rope(main.number("rope_theta"), scaling), pools.number("rope_theta"), turning
