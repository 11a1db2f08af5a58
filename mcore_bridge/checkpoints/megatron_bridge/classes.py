"""Megatron-Bridge's names for what it builds a model from."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from mcore_bridge.architecture.layers import Block
from mcore_bridge.architecture.saved_args import Implied
from mcore_bridge.architecture.scores import GrowingQueries

_MODELS = "megatron.bridge.models."
_TRANSFORMER = f"{_MODELS}transformer_config.TransformerConfig"


class Builder(NamedTuple):
    config: str
    builder: str
    layers: str = _TRANSFORMER  # the config of its layers
    stack: str | None = None  # a hybrid model's spec of its layers, if that is not the default


@dataclass(frozen=True)
class Modules:
    """What one family's model is built from, where that is not just `GPT`."""

    provider: str | None = None  # the older kind of config, which holds all settings at one level
    hybrid: Builder | None = None
    layer_spec: str | None = None
    implied: tuple[Implied, ...] = ()  # what that spec computes, and no setting tells
    has_blocks: bool = False  # the provider's model has the family's blocks and multipliers, set by `provider_args`
    places_windows: bool = False  # the provider has fields of its own for the windows and their rope
    blocks: tuple[type[Block], ...] = ()  # those that `layer_spec` is there for. A model without them has none.


GPT = Builder(f"{_MODELS}gpt.model_config.BridgeGPTModelConfig", f"{_MODELS}gpt.gpt_builder.GPTModelBuilder")
_HYBRID = Builder(f"{_MODELS}hybrid.model_config.BridgeHybridModelConfig", f"{_MODELS}hybrid.BridgeHybridModelBuilder")
_QWEN35 = Builder(
    f"{_MODELS}qwen.modeling_qwen35.model_config.Qwen35HybridModelConfig",
    f"{_MODELS}qwen.modeling_qwen35.model_config.Qwen35HybridModelBuilder",
    stack=f"{_MODELS}qwen.modeling_qwen35.hybrid.qwen35_hybrid_stack_spec",
)
_QWEN35_VISION = Builder(
    f"{_MODELS}qwen_vl.qwen35_vl_config.Qwen35VLModelConfig",
    f"{_MODELS}qwen_vl.qwen35_vl_builder.Qwen35VLModelBuilder",
    f"{_MODELS}qwen_vl.qwen35_vl_config.Qwen35VLTransformerConfig",
    f"{_MODELS}qwen_vl.modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec",
)
_GEMMA3 = Modules(
    provider=f"{_MODELS}gemma.gemma3_provider.Gemma3ModelProvider",
    layer_spec=f"{_MODELS}gemma.gemma3_provider.gemma3_layer_spec",
    implied=("norms_after", "scaled_embedding", "gated_gelu"),
    places_windows=True,
)
_V4 = f"{_MODELS}deepseek.deepseek_v4_config.DeepSeekV4"
_ENGINE_STACK = f"{_MODELS}hybrid.hybrid_provider.transformer_engine_hybrid_stack_spec"
MODULES = {
    "deepseek_v4": Modules(
        hybrid=Builder(f"{_V4}ModelConfig", f"{_V4}ModelBuilder", f"{_V4}TransformerConfig", _ENGINE_STACK),
        has_blocks=True,
    ),
    "falcon_h1": Modules(f"{_MODELS}falcon_h1.falconh1_provider.FalconH1ModelProvider", has_blocks=True),
    "gemma3_text": _GEMMA3,
    "gemma3": replace(_GEMMA3, provider=f"{_MODELS}gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider"),
    "glm4v_moe": Modules(f"{_MODELS}glm_vl.glm_45v_provider.GLM45VModelProvider"),
    "kimi_k25": Modules(f"{_MODELS}kimi_vl.kimi_k25_vl_provider.KimiK25VLModelProvider"),
    "mistral3": Modules(
        provider=f"{_MODELS}ministral3.ministral3_provider.Ministral3ModelProvider",
        layer_spec=f"{_MODELS}ministral3.ministral3_provider.ministral_layer_spec",
        blocks=(GrowingQueries,),
    ),
    "minimax_m2": Modules(
        layer_spec=f"{_MODELS}minimax_m2.minimax_m2_provider.minimax_m2_layer_spec", implied=("qk_across_heads",)
    ),
    "nemotron_h": Modules(hybrid=_HYBRID),
    "olmoe": Modules(layer_spec=f"{_MODELS}olmoe.olmoe_provider.olmoe_layer_spec", implied=("qk_across_heads",)),
    "qwen2_5_vl": Modules(f"{_MODELS}qwen_vl.qwen25_vl_provider.Qwen25VLModelProvider"),
    "qwen3_vl": Modules(f"{_MODELS}qwen_vl.qwen3_vl_provider.Qwen3VLModelProvider"),
    "qwen3_vl_moe": Modules(f"{_MODELS}qwen_vl.qwen3_vl_provider.Qwen3VLMoEModelProvider"),
    "qwen3_5": Modules(hybrid=_QWEN35_VISION),
    "qwen3_5_moe": Modules(hybrid=_QWEN35_VISION),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), Modules(hybrid=_QWEN35)),
}
# It has modules of its own for these, which it builds from the Hugging Face config, and our file does not name.
ONLY_AS_PRETRAINED: tuple[str, ...] = ("exaone4", "gemma4", "gemma4_text", "glm_moe_dsa", "glm5_next", "mimo_v2_flash")
ONLY_AS_PRETRAINED += ("qwen4_exp", "qwen4_exp_text")
# The configs whose class tells the family: that of a model without experts, and that of one with them.
FAMILIES_OF_CONFIGS = {_QWEN35.config: ("qwen3_5_text", "qwen3_5_moe_text")}
# Providers with this in their name apply these settings in layers of their own, and do not mean what Megatron's do.
OWN_MEANINGS = {
    "gemma": ("window_size", "window_attn_skip_freq", "softmax_scale", "rotary_seq_len_interpolation_factor"),
    "mimov2": ("window_size", "window_attn_skip_freq", "rotary_base"),
    "gemma4": ("rotary_base", "rotary_percent", "moe_router_pre_softmax"),
}

PLAIN_SPEC = f"{_MODELS}gpt_provider.default_layer_spec"
LATENT_PROVIDER = f"{_MODELS}mla_provider.MLAModelProvider"
LATENT_SPEC = f"{_MODELS}deepseek.attention.get_deepseek_decoder_block_spec"
LATENT_MTP_SPEC = f"{_MODELS}deepseek.attention.replace_mla_self_attention"
# The last parts of the names of those that compute just what the settings say.
STOCK_SPECS = (
    *("default_layer_spec", "local_layer_spec", "transformer_engine_layer_spec", "transformer_engine_full_layer_spec"),
    *("modelopt_transformer_layer_spec", "quantization_layer_spec", "get_deepseek_decoder_block_spec"),
    *("get_gpt_decoder_block_spec", "get_gpt_layer_with_transformer_engine_spec", "get_gpt_layer_local_spec"),
    "get_transformer_block_with_experimental_attention_variant_spec",
)
STOCK_STACKS = ("get_default_hybrid_stack_spec", "transformer_engine_hybrid_stack_spec", "modelopt_hybrid_stack_spec")

LORA = "megatron.bridge.peft.lora.LoRA"
TOKENIZER = "megatron.bridge.training.tokenizers.config.TokenizerConfig"


def modules_of(model_type: str | None) -> Modules:
    return MODULES.get(model_type or "", Modules())
