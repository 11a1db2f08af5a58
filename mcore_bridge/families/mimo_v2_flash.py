from collections.abc import Iterator

from mcore_bridge.architecture import blocks, mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Scores
from mcore_bridge.architecture.family import Family, layers_of_kind, listed_sparse_layers, sliding_layers, with_window
from mcore_bridge.architecture.layers import MTP
from mcore_bridge.architecture.projections import NarrowValues
from mcore_bridge.architecture.rope import Rope, read_rope_of
from mcore_bridge.architecture.routing import with_sigmoid_experts
from mcore_bridge.architecture.scores import ScaledValues
from mcore_bridge.mapping.rules import Rule

_SWITCHES = {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False, "attention_bias": False}


class MimoV2Flash(Family):
    model_type = "mimo_v2_flash"
    model_class = "MiMoV2FlashForCausalLM"
    defaults = {
        "num_key_value_heads": 4,
        "head_dim": 192,
        "v_head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e6,
        "partial_rotary_factor": 0.334,
        "sliding_window": 129,
        "attention_value_scale": 0.707,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "norm_topk_prob": True,
    }
    synonyms = {"layernorm_epsilon": "rms_norm_eps"}
    stock = False
    older_rope = False
    renamed = {"attention_sink_bias": "sinks"}
    aliases = {r"^(model\.mtp\.layers\.\d+)\.post_attention_layernorm": r"\1.pre_mlp_layernorm"}
    mtp = mtp.MtpNames(
        "num_nextn_predict_layers",
        "model.mtp.layers.{n}.",
        "model.mtp.layers.{n}.enorm",
        "model.mtp.layers.{n}.hnorm",
        "model.mtp.layers.{n}.eh_proj",
        "model.mtp.layers.{n}.final_layernorm",
    )

    def read(self, config: Config) -> Architecture:
        for key, value in _SWITCHES.items():
            config.insist(key, value)
        for key in ("num_attention_heads", "head_dim", "v_head_dim"):
            config.insist(f"swa_{key}", config.count(key))
        arch = super().read(config)
        every, dim = range(arch.layers), config.count("v_head_dim")
        if dim > arch.head_dim:
            config.refuse("v_head_dim", "It must be at most head_dim.")
        if config.get("sliding_window_size"):  # It leaves out the token itself.
            config = config.overridden(sliding_window=config.count("sliding_window_size") + 1)
        marked = layers_of_kind(arch, config, "hybrid_layer_pattern", (1, 0))
        sliding = sliding_layers(arch, config, [n for n in every if n and (n + 1) % 6] if marked is None else marked)
        arch = with_window(arch, config, sliding).with_unlike(
            sliding,
            kv_heads=config.count("swa_num_key_value_heads", 2 * arch.kv_heads),
            rope=read_rope_of("sliding_attention", config, config.number("swa_rope_theta", 10000.0), partial=True),
            scores=Scores(sinks=True),
        )
        arch = arch.with_blocks(NarrowValues((*every, MTP), dim, "attention_sink_bias"))
        if (scale := config.number("attention_value_scale", 1.0)) != 1:
            arch = arch.with_blocks(ScaledValues((*every, MTP), scale))
        sparse = listed_sparse_layers(arch, config)
        sparse = layers_of_kind(arch, config, "moe_layer_freq", (1, 0)) if sparse is None else sparse
        return with_sigmoid_experts(arch, config.without("moe_layer_freq").overridden(first_k_dense_replace=1), sparse)

    def read_rope(self, config: Config) -> Rope:
        return read_rope_of("full_attention", config.without("rope_scaling"), config.number("rope_theta"), partial=True)

    def read_mtp(self, arch: Architecture, config: Config) -> Architecture:
        return mtp.with_mtp_like(
            arch, arch.window.layers[0] if arch.window else None, config.count("intermediate_size")
        )

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, norm="pre_mlp_layernorm" if layer.layer is None else "post_attention_layernorm")
