"""Experts as DeepSeek's configs describe them, and those of the models that followed it."""

from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, ExpertGroups, Routing, SharedExpert
from mcore_bridge.architecture.family import with_experts, with_moe, write_experts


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
    arch = with_experts(arch, config, "moe_intermediate_size", layers, normalize_top_k=routing.sigmoid)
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
