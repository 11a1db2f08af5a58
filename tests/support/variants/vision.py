"""Tiny models with a vision tower."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.variants import decoders
from tests.support.variants.maker import Maker
from tests.support.variants.sizes import (
    DELTA_NET,
    LATENT,
    MROPE,
    QWEN_EXPERTS,
    SHARED,
    SIGMOID,
    WINDOWS,
    YARN,
    rope,
    two_ropes,
)

QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "num_heads": 4,
    "intermediate_size": 28,
    "patch_size": 3,
    "out_hidden_size": 32,
}
QWEN2_VISION = {"vision_config": QWEN_TOWER | {"fullatt_block_indexes": [1], "window_size": 12}}
QWEN35_VISION = {"vision_config": QWEN_TOWER | {"num_position_embeddings": 25}}
QWEN3_VISION = {"vision_config": QWEN35_VISION["vision_config"] | {"deepstack_visual_indexes": [0, 1]}}
SIGLIP = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 28}
SIGLIP |= {"image_size": 12, "patch_size": 3}

QWEN2_TOWER = {"depth": 2, "embed_dim": 16, "num_heads": 4, "patch_size": 3, "hidden_size": 32}
GLM_VISION = {"vision_config": QWEN_TOWER | {"image_size": 15}}
GEMMA3 = {"vision_config": SIGLIP, "outer": {"mm_tokens_per_image": 4}}  # That is more than its window.
GLM_ROPE = rope(mrope_section=[1, 2, 1], partial_rotary_factor=0.5)
INTERN = SIGLIP | {"attention_bias": True}
INTERN_6B = SIGLIP | {"use_qk_norm": True, "norm_type": "rms_norm", "use_mask_token": True, "use_mean_pooling": False}
MOON = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 28, "patch_size": 3}
MOON |= {"pos_emb_height": 5, "pos_emb_width": 5}
KIMI = {"vision_config": MOON, "outer": {"projection_hidden_size": 16, "video_token_id": 201}}
LLAMA4 = SIGLIP | {"num_attention_heads": 2, "intermediate_size": 64, "vision_output_dim": 20}
LLAMA4 |= {"projector_input_dim": 20, "projector_output_dim": 20}
GEMMA4 = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
GEMMA4 |= {"intermediate_size": 28, "patch_size": 3, "position_embedding_size": 11}
SOUND = {"num_hidden_layers": 1, "hidden_size": 12, "num_attention_heads": 2, "output_proj_dims": 14}
SOUND |= {"subsampling_conv_channels": [8, 6]}
GEMMA4_TOKENS = {"video_token_id": 201, "audio_token_id": 200}

VARIANTS = {
    "qwen2_vl": {"vision_config": QWEN2_TOWER, "num_attention_heads": 4, "head_dim": 8} | rope(mrope_section=[1, 2, 1]),
    "qwen2_5_vl": QWEN2_VISION | {"num_attention_heads": 4, "head_dim": 8} | rope(mrope_section=[2, 1, 1]),
    "qwen3_vl": QWEN3_VISION | {"head_dim": 12, "tie_word_embeddings": True} | rope(mrope_section=[3, 2, 1]),
    "qwen3_vl_moe": QWEN3_VISION | QWEN_EXPERTS | rope(**YARN, mrope_section=[1, 1, 1]),
    "qwen3_5": QWEN35_VISION | DELTA_NET | rope(**MROPE),
    "qwen3_5_moe": QWEN35_VISION | DELTA_NET | SHARED | rope(**MROPE),
    "idefics3": {"vision_config": SIGLIP},
    "gemma3": GEMMA3 | WINDOWS | two_ropes() | {"tie_word_embeddings": True, "sliding_window": 3},
    "glm4v": GLM_VISION | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16} | GLM_ROPE,
    "glm4v_moe": GLM_VISION | SIGMOID | {"head_dim": 16} | GLM_ROPE,
    "internvl": {"vision_config": INTERN},
    "internvl-moe": {"vision_config": INTERN_6B, "model_type": "qwen3_moe"} | QWEN_EXPERTS,
    "kimi_k25": KIMI | SIGMOID | LATENT,
    "mistral3": decoders.VARIANTS["ministral3"] | {"vision_config": SIGLIP, "model_type": "ministral3"},
    "mistral3-small": {"vision_config": SIGLIP, "outer": {"multimodal_projector_bias": True}} | {"sliding_window": 5},
    "llama4": decoders.VARIANTS["llama4_text"] | {"vision_config": LLAMA4},
    # As the small releases, with sound and inputs for each layer, and as the large ones.
    "gemma4": decoders.VARIANTS["gemma4_text"]
    | {"vision_config": GEMMA4 | {"use_clipped_linears": True}, "outer": GEMMA4_TOKENS | {"audio_config": SOUND}}
    | {"tie_word_embeddings": True, "pad_token_id": 8},
    "gemma4-moe": decoders.VARIANTS["gemma4_text-moe"]
    | {"vision_config": GEMMA4 | {"standardize": True}, "outer": GEMMA4_TOKENS}
    | {"use_bidirectional_attention": "vision", "sliding_window": 3},
}
COVERING = ["qwen3_5_moe", "qwen3_vl_moe"]  # The second for its transposed tensors.


class FusedExperts(Maker):
    def save(self, model, folder):
        model.save_pretrained(folder, save_original_format=False)


class TransposedExperts(Maker):
    def save(self, model, folder):
        state = {name: t.mT.contiguous() if ".experts." in name else t for name, t in model.state_dict().items()}
        model.save_pretrained(folder, state_dict=state, save_original_format=False)


class Respelled(Maker):
    """For a family that transformers saves under other names than it was published with."""

    def __init__(self, starts):
        self.starts = starts

    def save(self, model, folder):
        model.save_pretrained(folder)
        tensors = load_file(file := folder / "model.safetensors")
        for old, new in self.starts.items():
            tensors = {new + n.removeprefix(old) if n.startswith(old) else n: t.clone() for n, t in tensors.items()}
        save_file(tensors, file, {"format": "pt"})


class WithTowersBuffers(Maker):
    """They get distinct values too. The bounds of a clipped linear layer are close enough to bite."""

    def build(self, config, auto_class):
        model, generator = super().build(config, auto_class), torch.Generator().manual_seed(3)
        for name, buffer in model.named_buffers():
            if name.endswith(("_min", "_max", "std_bias", "std_scale")):
                buffer.copy_((0.5 + torch.rand(buffer.shape, generator=generator)) * (-1 if "_min" in name else 1))
        return model


KIMIS_NAMES = {
    "language_model.model.blocks.": "language_model.model.layers.",
    "model.mm_projector.": "mm_projector.",
    "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
}
MAKERS = {
    "gemma3": Respelled({"vision_tower.": "vision_tower.vision_model."}),
    "gemma4": WithTowersBuffers(),
    "kimi_k25": Respelled(KIMIS_NAMES),
    "qwen3_5_moe": FusedExperts(),
    "qwen3_vl_moe": TransposedExperts(),
}
