from collections.abc import Iterator

from mcore_bridge.architecture import blocks, mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Routing, SharedExpert
from mcore_bridge.architecture.family import with_experts, with_moe
from mcore_bridge.architecture.layers import MTP
from mcore_bridge.families.ernie4_5 import Ernie45
from mcore_bridge.mapping.rules import Rule

_BIAS = "moe_statics.e_score_correction_bias"


class Ernie45Moe(Ernie45):
    model_type = "ernie4_5_moe"
    model_class = "Ernie4_5_MoeForCausalLM"
    defaults = {
        **Ernie45.defaults,
        "num_key_value_heads": 4,
        "head_dim": None,
        "moe_intermediate_size": 1536,
        "n_shared_experts": 2,
        "moe_num_experts": 64,
        "moe_k": 6,
    }
    synonyms = {
        "num_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_k",
        "moe_num_shared_experts": "n_shared_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    }
    stock = False
    renamed = {"mlp.moe_statics": "mlp.gate.moe_statics"}
    mtp = mtp.MtpNames(
        "num_nextn_predict_layers",
        "model.mtp_block.{n}.",
        "model.mtp_emb_norm.{n}",
        "model.mtp_hidden_norm.{n}",
        "model.mtp_linear_proj.{n}",
        final_norm=None,
    )

    def read(self, config: Config) -> Architecture:
        config.insist("use_bias", False)
        config.insist("moe_use_aux_free", True)
        config.require("moe_gate_act", "softmax")
        config.require("moe_norm_min", 1e-12)
        arch, interval = super().read(config), config.count("moe_layer_interval", 1)
        first, last = (
            config.count("moe_layer_start_index", 1, minimum=0),
            config.count("moe_layer_end_index", -1, minimum=-1),
        )
        layers = [n for n in range(first, arch.layers) if (n + 1) % interval == 0 and (n <= last or last == -1)]
        config = config.overridden(num_experts=config.count("moe_num_experts"))
        arch = with_experts(arch, config, "moe_intermediate_size", layers, top_k_key="moe_k")
        shared = config.count("n_shared_experts", minimum=0) * config.count("moe_intermediate_size")
        return with_moe(arch, routing=Routing(balancing_bias=True), shared=SharedExpert(shared) if shared else None)

    def read_mtp(self, arch: Architecture, config: Config) -> Architecture:
        return mtp.with_mtp_like(arch, None, config.count("intermediate_size")).with_blocks(
            mtp.DecodersFinalNorm((MTP,))
        )

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        assert layer.arch.moe is not None
        yield from blocks.router(
            layer, "mlp.gate", balancing_bias=layer.tensor(f"mlp.{_BIAS}", 1, layer.arch.moe.experts).at(0)
        )
        yield from blocks.separate_experts(layer, "mlp.experts")
        yield from blocks.shared_expert(layer, "mlp.shared_experts")
