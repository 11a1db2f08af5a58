from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks, mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family, listed_sparse_layers
from mcore_bridge.architecture.routing import with_sigmoid_experts
from mcore_bridge.families.exaone4 import Exaone4, with_exaone_attention
from mcore_bridge.mapping.rules import Rule


class ExaoneMoe(Family):
    model_type = "exaone_moe"
    model_class = "ExaoneMoeForCausalLM"
    defaults = {
        **Exaone4.defaults,
        "first_k_dense_replace": 1,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "moe_intermediate_size": 1024,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    }
    synonyms = {"num_shared_experts": "n_shared_experts"}
    renamed = {"mlp.e_score_correction_bias": "mlp.gate.e_score_correction_bias"}
    mtp = replace(mtp.IN_A_MODULE, count_key="num_nextn_predict_layers")

    def read(self, config: Config) -> Architecture:
        arch = with_exaone_attention(super().read(config), config)
        return with_sigmoid_experts(arch, config, listed_sparse_layers(arch, config))

    def read_mtp(self, arch: Architecture, config: Config) -> Architecture:
        if any(kind != "full_attention" for kind in config.items("mtp_layer_types")):
            config.defer("mtp_layer_types", "Supported: full_attention.")
        return mtp.with_mtp_like(arch, next(iter(arch.rope.skipped_layers), None), config.count("intermediate_size"))

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "mlp.gate", balancing_bias="mlp.e_score_correction_bias")
        yield from blocks.separate_experts(layer, "mlp.experts")
        yield from blocks.shared_expert(layer, "mlp.shared_experts")
