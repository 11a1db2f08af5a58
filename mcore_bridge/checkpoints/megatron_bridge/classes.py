"""Megatron-Bridge's names for what it builds a model from."""

_MODELS = "megatron.bridge.models."

TRANSFORMER = f"{_MODELS}transformer_config.TransformerConfig"
# A model's config, its builder, and the config of its layers.
GPT = f"{_MODELS}gpt.model_config.BridgeGPTModelConfig", f"{_MODELS}gpt.gpt_builder.GPTModelBuilder", TRANSFORMER
QWEN35 = (
    f"{_MODELS}qwen.modeling_qwen35.model_config.Qwen35HybridModelConfig",
    f"{_MODELS}qwen.modeling_qwen35.model_config.Qwen35HybridModelBuilder",
    TRANSFORMER,
)
QWEN35_VISION = (
    f"{_MODELS}qwen_vl.qwen35_vl_config.Qwen35VLModelConfig",
    f"{_MODELS}qwen_vl.qwen35_vl_builder.Qwen35VLModelBuilder",
    f"{_MODELS}qwen_vl.qwen35_vl_config.Qwen35VLTransformerConfig",
)
QWEN35_STACK = f"{_MODELS}qwen.modeling_qwen35.hybrid.qwen35_hybrid_stack_spec"
QWEN35_VISION_STACK = f"{_MODELS}qwen_vl.modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec"

# A provider is the older kind, which holds all settings at one level.
LATENT_PROVIDER = f"{_MODELS}mla_provider.MLAModelProvider"
PROVIDERS = {
    "gemma3_text": f"{_MODELS}gemma.gemma3_provider.Gemma3ModelProvider",
    "qwen2_5_vl": f"{_MODELS}qwen_vl.qwen25_vl_provider.Qwen25VLModelProvider",
    "qwen3_vl": f"{_MODELS}qwen_vl.qwen3_vl_provider.Qwen3VLModelProvider",
    "qwen3_vl_moe": f"{_MODELS}qwen_vl.qwen3_vl_provider.Qwen3VLMoEModelProvider",
}

# Layers that compute what no setting tells.
LAYER_SPECS = {
    "gemma3_text": f"{_MODELS}gemma.gemma3_provider.gemma3_layer_spec",
    "olmoe": f"{_MODELS}olmoe.olmoe_provider.olmoe_layer_spec",
    "minimax_m2": f"{_MODELS}minimax_m2.minimax_m2_provider.minimax_m2_layer_spec",
}
LATENT_SPEC = f"{_MODELS}deepseek.attention.get_deepseek_decoder_block_spec"
LATENT_MTP_SPEC = f"{_MODELS}deepseek.attention.replace_mla_self_attention"
# The last parts of the names of those that compute just what the settings say.
STOCK_SPECS = (
    *("default_layer_spec", "local_layer_spec", "transformer_engine_layer_spec", "transformer_engine_full_layer_spec"),
    *("modelopt_transformer_layer_spec", "quantization_layer_spec", "get_deepseek_decoder_block_spec"),
    *("get_gpt_decoder_block_spec", "get_gpt_layer_with_transformer_engine_spec", "get_gpt_layer_local_spec"),
    "get_transformer_block_with_experimental_attention_variant_spec",
)

LORA = "megatron.bridge.peft.lora.LoRA"
TOKENIZER = "megatron.bridge.training.tokenizers.config.TokenizerConfig"
