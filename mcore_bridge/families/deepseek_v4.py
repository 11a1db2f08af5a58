from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.compressed_attention import with_compressed_attention
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Activation, Architecture, Routing
from mcore_bridge.architecture.family import Family, swiglu_limit
from mcore_bridge.architecture.rope import Rope
from mcore_bridge.architecture.routing import HashRouting, with_hash_routing, with_routed_experts
from mcore_bridge.architecture.streams import MtpOnStreams, with_hyper_connections
from mcore_bridge.mapping.rules import Rule

_MLP = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_POOLS = {"wkv": "kv_proj", "wgate": "gate_proj", "ape": "position_bias", "norm": "kv_norm"}
_ATTENTION = {
    **{f"indexer.compressor.{stored}": f"compressor.indexer.{loaded}" for stored, loaded in _POOLS.items()},
    **{f"compressor.{stored}": f"compressor.{loaded}" for stored, loaded in _POOLS.items()},
    "indexer.wq_b": "compressor.indexer.q_b_proj",
    "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
    "wq_a": "q_a_proj",
    "q_norm": "q_a_norm",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "attn_sink": "sinks",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
}


class DeepseekV4(Family):
    """The rules have the names of DeepSeek's release, nearly all of which transformers changes as it loads."""

    model_type = "deepseek_v4"
    model_class = "DeepseekV4ForCausalLM"
    megatron_model = "halves"
    older_rope = False
    prefix = ""
    # save_pretrained restores only some of the release's names.
    aliases = {r"^model\.": "", r"\.attn\.norm\.": ".attn.kv_norm.", r"\.attn\.indexer\.scorer\.": ".attn.indexer."}
    module_prefixes = {r"^(?=layers\.|embed|norm|hc_head)": "model."}
    renamed = {
        **{f"attn.{stored}": f"self_attn.{loaded}" for stored, loaded in _ATTENTION.items()},
        **{f"shared_experts.{stored}": f"shared_experts.{loaded}" for stored, loaded in _MLP.items()},
        **{f"hc_{part}_{kind}": f"{part}_hc.{kind}" for part in ("attn", "ffn") for kind in ("fn", "base", "scale")},
        **{f"hc_head_{kind}": f"hc_head.hc_{kind}" for kind in ("fn", "base", "scale")},
        "attn": "self_attn",
        "ffn": "mlp",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "gate.bias": "gate.e_score_correction_bias",
        "embed": "embed_tokens",
        "head": "lm_head",
    }
    synonyms = {"num_local_experts": "n_routed_experts", "intermediate_size": "moe_intermediate_size"}
    defaults = {
        "max_position_embeddings": 1048576,
        "head_dim": 512,
        "num_key_value_heads": 1,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_rope_theta": 160000.0,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "num_nextn_predict_layers": 1,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "num_hash_layers": 3,
    }
    mtp = MtpOnStreams("num_nextn_predict_layers", "mtp.{n}.", "enorm", "hnorm", "e_proj", "norm")

    def read(self, config: Config) -> Architecture:
        config.insist("mlp_bias", False)
        config.insist("n_shared_experts", 1)
        config.require("scoring_func", "sqrtsoftplus")
        config.require("norm_topk_prob", True)
        arch = super().read(config.overridden(intermediate_size=config.count("moe_intermediate_size")))
        arch = replace(arch, activation=Activation(limit=swiglu_limit(config)))
        routing = Routing(balancing_bias=True, sqrt_softplus=True)
        arch = with_hash_routing(with_routed_experts(arch, config, routing, list(range(arch.layers))), config)
        return with_hyper_connections(with_compressed_attention(arch, config), config, learned_end=True)

    def read_rope(self, config: Config) -> Rope:
        return Rope(config.number("rope_theta"))  # The attention reads the rest.

    def embedding(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.embedding(model, "embed")

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        hashed = any(isinstance(block, HashRouting) for block in layer.arch.blocks_at(layer.layer))
        router = blocks.router(layer, "ffn.gate", "ffn_norm", "ffn.gate.bias")
        yield from (rule for rule in router if not (hashed and rule.key.endswith("expert_bias")))
        yield from blocks.separate_experts(layer, "ffn.experts", list(_MLP))
        yield from blocks.with_names(
            blocks.shared_expert(layer, "ffn.shared_experts"), **{v: k for k, v in _MLP.items()}
        )

    def output(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.output(model, "norm", "head")
