from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Activation, Architecture, LatentAttention, Tower
from mcore_bridge.architecture.encoders import IN_PATCHES, patch_of, patch_tower
from mcore_bridge.architecture.family import listed_sparse_layers, swiglu_limit
from mcore_bridge.architecture.kimi_delta import with_kimi_delta
from mcore_bridge.architecture.latent import latent_attention
from mcore_bridge.architecture.pooled_indexers import with_weighted_indexer
from mcore_bridge.architecture.rope import Rope
from mcore_bridge.architecture.routing import with_sigmoid_experts
from mcore_bridge.architecture.streams import with_hyper_connections
from mcore_bridge.architecture.towers import biased, gated_mlp, known, plain, stack
from mcore_bridge.architecture.vision_family import VisionFamily, mtp_under
from mcore_bridge.families.glm_moe_dsa import GlmMoeDsa
from mcore_bridge.mapping.rules import Rule

_TOWER = {**IN_PATCHES, "depth": 24, "hidden_size": 1024, "patch_size": 14, "out_hidden_size": 1536}
_TOWER |= {"intermediate_size": 4096, "projection_intermediate_size": 10240, "rms_norm_eps": 1e-5}
_FORGET_GATE = ("f_a_proj", "f_b_proj", "dt_bias", "A_log")


class Glm5Next(VisionFamily):
    model_type = "glm5_next"
    model_class = "Glm5NextForConditionalGeneration"
    megatron_model = "halves"
    older_rope = False
    decoders = ()
    renamed = {
        **{f"self_attn.{name}": f"self_attn.forget_gate.{name}" for name in _FORGET_GATE},
        **{f"hc_{part}_{kind}": f"{part}_hc.{kind}" for part in ("attn", "ffn") for kind in ("fn", "base", "scale")},
    }
    synonyms = {"num_local_experts": "n_routed_experts"}
    defaults = {**GlmMoeDsa.defaults, "max_position_embeddings": 1048576, "num_nextn_predict_layers": 0}
    defaults |= {"q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "index_kpool": 16}
    defaults |= {"linear_num_heads": 64, "linear_head_dim": 128, "linear_conv_kernel_dim": 4, "linear_lower_bound": -5}
    defaults |= {"n_routed_experts": 288, "swiglu_limit": 10.0, "router_aux_loss_coef": 0.001}
    mtp = mtp_under(VisionFamily.prefix, GlmMoeDsa.mtp)

    def read(self, config: Config) -> Architecture:
        config.insist("attention_bias", False)
        config.insist("qk_rope_head_dim", 0)
        arch = super().read(config.overridden(head_dim=config.count("v_head_dim"), num_key_value_heads=None))
        q_rank, kv_rank, dim = map(config.count, ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"))
        latent = LatentAttention(q_rank, kv_rank, dim, 0, arch.norm_eps)
        arch = replace(arch, latent=latent, activation=Activation(limit=swiglu_limit(config)))
        sparse = listed_sparse_layers(arch, config)
        arch = with_sigmoid_experts(arch, config, list(range(3, arch.layers)) if sparse is None else sparse)
        arch = with_weighted_indexer(with_kimi_delta(arch, config), config)
        return with_hyper_connections(arch, config, learned_end=False)

    def read_rope(self, config: Config) -> Rope:
        return Rope(10000.0, skipped_layers=tuple(range(config.count("num_hidden_layers"))))

    def read_mtp(self, arch: Architecture, config: Config) -> Architecture:
        return arch

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        vision = known(
            config.section("vision_config"), **_TOWER, hidden_act="silu", attention_bias=True, swiglu_limit=10
        )
        hidden, out, merged = map(vision.count, ("hidden_size", "out_hidden_size", "spatial_merge_size"))
        bias = vision.flag("attention_bias")
        attention = {"qkv": biased(3 * hidden, hidden, when=bias), "proj": biased(hidden, hidden, when=bias)}
        attention["{q,k}_norm"] = plain(hidden // vision.count("num_heads"))
        mlp = gated_mlp(hidden, vision.count("intermediate_size"), bias)
        merger = gated_mlp(out, vision.count("projection_intermediate_size"))
        visual = {
            "patch_embed.proj": biased(hidden, *patch_of(vision)),
            "blocks": stack(vision.count("depth"), {"norm{1,2}": plain(hidden), "attn": attention, "mlp": mlp}),
            "post_layernorm": plain(hidden),
            "downsample": biased(out, hidden, merged, merged),
            "merger": {"proj": plain(out, out), "post_projection_norm": biased(out), **merger},
        }
        return replace(patch_tower(config, vision, "model.", visual, (), 154854), marked_by=None)

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return latent_attention(layer)
