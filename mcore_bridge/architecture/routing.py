"""Experts as DeepSeek's configs describe them, and those of the models that followed it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, ExpertGroups, Routing, SharedExpert
from mcore_bridge.architecture.family import layers_of_kind, with_experts, with_moe, write_experts
from mcore_bridge.architecture.layers import Block
from mcore_bridge.mapping.rules import Rule


@dataclass(frozen=True)
class HashRouting(Block):
    """In the first layers a table names each token's experts. The router only weighs them, and has no bias."""

    title = "experts that a table chooses by the token"
    module = "router"
    needs = (0, 21)
    reads_tokens = True
    fixes_vocabulary = True

    def rules(self, layer: Scope) -> Iterator[Rule]:
        assert layer.arch.moe is not None
        table = layer.tensor("ffn.gate.tid2eid", layer.arch.vocab_size, layer.arch.moe.top_k)
        yield layer.rule("mlp.router.tid2eid", table)

    def megatron_args(self, arch: Architecture) -> dict[str, Any]:
        return {"moe_num_hash_layers": len(self.layers), "hash_moe_vocab_size": arch.vocab_size}

    def gaps(self, arch: Architecture) -> Iterator[str]:
        return iter(())


def with_hash_routing(arch: Architecture, config: Config) -> Architecture:
    layers = layers_of_kind(arch, config, "mlp_layer_types", ("hash_moe", "moe"))
    layers = list(range(min(config.count("num_hash_layers", minimum=0), arch.layers))) if layers is None else layers
    if layers != list(range(len(layers))):
        config.defer("mlp_layer_types", "Megatron routes by a table only in the first layers.")
    return arch.with_blocks(HashRouting(tuple(layers)))


def with_sigmoid_experts(arch: Architecture, config: Config, layers: list[int] | None = None) -> Architecture:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    if not config.flag("norm_topk_prob"):
        config.defer("norm_topk_prob", "Megatron always normalises sigmoid scores.", {"norm_topk_prob": False})
    routing = Routing(sigmoid=True, balancing_bias=True, groups=read_groups(config, judged_by=2))
    return with_routed_experts(arch, config, routing, layers)


def with_routed_experts(
    arch: Architecture, config: Config, routing: Routing, layers: list[int] | None = None
) -> Architecture:
    """The architecture with its routed experts. `layers` default to all after `first_k_dense_replace`."""
    config.insist("moe_layer_freq", 1)
    if layers is None:
        layers = list(range(config.count("first_k_dense_replace", 0, minimum=0), arch.layers))
    config = config.with_defaults({"router_aux_loss_coef": config.number("aux_loss_alpha", 0.0)})
    arch = with_experts(arch, config, "moe_intermediate_size", layers, normalize_top_k=not routing.softmax)
    if arch.moe is None:
        return arch
    if (groups := routing.groups) and (
        arch.moe.experts % groups.count or arch.moe.experts // groups.count * groups.chosen < arch.moe.top_k
    ):
        config.refuse("n_group", "It must divide the experts, and the chosen groups must hold enough of them.")
    shared = config.count("n_shared_experts", 0, minimum=0) * arch.moe.ffn_size
    routing = replace(routing, scale=config.number("routed_scaling_factor", 1.0))
    return with_moe(arch, routing=routing, shared=SharedExpert(shared) if shared else None)


def read_groups(config: Config, judged_by: int) -> ExpertGroups | None:
    count, chosen = config.count("n_group", 1), config.count("topk_group", 1)
    return ExpertGroups(count, chosen, judged_by) if chosen < count else None


def write_routed_experts(arch: Architecture) -> dict[str, Any]:
    if (moe := arch.moe) is None:
        return {"first_k_dense_replace": arch.layers}
    groups = moe.routing.groups
    return write_experts(arch, "n_routed_experts", "moe_intermediate_size") | {
        "first_k_dense_replace": moe.layers[0],
        "n_shared_experts": moe.shared.ffn_size // moe.ffn_size if moe.shared else 0,
        "routed_scaling_factor": moe.routing.scale,
        "n_group": groups.count if groups else 1,
        "topk_group": groups.chosen if groups else 1,
    }
