"""What run_config.yaml says of a tower. Each of Megatron-Bridge's models has fields of its own for that."""

from collections.abc import Callable, Mapping
from typing import Any

from mcore_bridge.architecture.definition import Tower

Settings = Callable[[Tower, str], dict[str, Any]]  # of a tower, and of the name of the model that it came from

_QWENS_TOKENS = ("video_token_id", "vision_start_token_id", "vision_end_token_id")
_GLMS_TOKENS = (
    "video_token_id",
    *(f"{kind}_{end}_token_id" for kind in ("image", "video") for end in ("start", "end")),
)


def _config(module: str, name: str, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """One of transformers' configs."""
    kept = {key: value for key, value in (settings or {}).items() if "dtype" not in key}
    return {"_target_": f"transformers.models.{module}.configuration_{module}.{name}Config", **kept}


def _in_patches(module: str, name: str, tokens: tuple[str, ...] = _QWENS_TOKENS, in_megatron: bool = True) -> Settings:
    """For a tower whose tokens have a row and a column in the rope. It is of Megatron's modules, or transformers'."""
    return lambda tower, _: {
        "position_embedding_type": "mrope",
        "mrope_section": [tower.rope_axes.count(axis) for axis in range(3)],
        "vision_config": _config(module, f"{name}Vision", tower.config.get("vision_config")),
        **{key: tower.config[key] for key in tokens if tower.config.get(key) is not None},
        **({"spatial_merge_size": tower.settings["spatial_merge_size"]} if in_megatron else {}),
    }


def _pooled(tower: Tower, _: str) -> dict[str, Any]:
    own, (hidden, width) = tower.settings, dict(tower.tensors)["multi_modal_projector.mm_input_projection_weight"]
    return {
        "vision_config": _config("siglip", "SiglipVision", tower.config.get("vision_config")),
        "mm_tokens_per_image": own["mm_tokens_per_image"],
        "vision_projector_config": {
            "_target_": "megatron.bridge.models.gemma_vl.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig",
            "input_size": hidden,
            "hidden_size": width,
            "num_attention_heads": 1,  # It has no attention, but must divide the width.
            "image_size": own["image_size"],
            "patch_dim": own["patch_size"],
            "tokens_per_image": own["mm_tokens_per_image"],
            "layernorm_epsilon": own["layer_norm_eps"],
        },
    }


SETTINGS: dict[str, Settings] = {
    "gemma3": _pooled,
    "glm4v_moe": _in_patches("glm4v_moe", "Glm4vMoe", _GLMS_TOKENS, in_megatron=False),
    "kimi_k25": lambda tower, source: {"hf_model_path": source, "media_placeholder_token_id": tower.image_token},
    "mistral3": lambda tower, _: {"hf_config": _config("mistral3", "Mistral3", tower.config)},
    "qwen2_5_vl": _in_patches("qwen2_5_vl", "Qwen2_5_VL", in_megatron=False),
    "qwen3_vl": _in_patches("qwen3_vl", "Qwen3VL"),
    "qwen3_vl_moe": _in_patches("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen3_5": _in_patches("qwen3_5", "Qwen3_5"),
    "qwen3_5_moe": _in_patches("qwen3_5_moe", "Qwen3_5Moe"),
}


def settings_of(tower: Tower, model_type: str, source: str) -> dict[str, Any]:
    shared = {"scatter_embedding_sequence_parallel": False, "image_token_id": tower.image_token}
    return shared | (SETTINGS[model_type](tower, source) if model_type in SETTINGS else {})
