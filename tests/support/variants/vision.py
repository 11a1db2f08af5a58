"""Tiny models with a vision tower."""

from tests.support.variants.maker import Maker
from tests.support.variants.sizes import (
    DELTA_NET,
    MROPE,
    QWEN_EXPERTS,
    SHARED,
    YARN,
    rope,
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

VARIANTS = {
    "qwen2_5_vl": QWEN2_VISION | {"num_attention_heads": 4, "head_dim": 8} | rope(mrope_section=[2, 1, 1]),
    "qwen3_vl": QWEN3_VISION | {"head_dim": 12, "tie_word_embeddings": True} | rope(mrope_section=[3, 2, 1]),
    "qwen3_vl_moe": QWEN3_VISION | QWEN_EXPERTS | rope(**YARN, mrope_section=[1, 1, 1]),
    "qwen3_5": QWEN35_VISION | DELTA_NET | rope(**MROPE),
    "qwen3_5_moe": QWEN35_VISION | DELTA_NET | SHARED | rope(**MROPE),
    "idefics3": {"vision_config": SIGLIP},
}
COVERING = ["qwen3_5_moe", "qwen3_vl_moe"]  # The second for its transposed tensors.


class FusedExperts(Maker):
    def save(self, model, folder):
        model.save_pretrained(folder, save_original_format=False)


class TransposedExperts(Maker):
    def save(self, model, folder):
        state = {name: t.mT.contiguous() if ".experts." in name else t for name, t in model.state_dict().items()}
        model.save_pretrained(folder, state_dict=state, save_original_format=False)


MAKERS = {"qwen3_5_moe": FusedExperts(), "qwen3_vl_moe": TransposedExperts()}
