import math

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, SampleImage, Tower
from mcore_bridge.architecture.encoders import SIGLIP, siglip, square_image
from mcore_bridge.architecture.towers import Modules, biased, known, mlp, tensors_of
from mcore_bridge.architecture.vision_family import NestedFamily
from mcore_bridge.families.gemma2 import Gemma3Text


class Gemma3(NestedFamily, Gemma3Text):
    model_type = "gemma3"
    model_class = "Gemma3ForConditionalGeneration"
    defaults = {**Gemma3Text.defaults, "vocab_size": 262208, "num_attention_heads": 8}  # The releases omit these.
    aliases = {**NestedFamily.aliases, r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."}
    module_prefixes = {r"^vision_tower\.vision_model\.": "vision_tower.", **NestedFamily.module_prefixes}
    decoders = (Gemma3Text,)

    def read(self, config: Config) -> Architecture:
        config.require("final_logit_softcapping")  # Beside a tower, transformers would not apply it.
        return super().read(config)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        (section := config.section("vision_config")).insist("model_type", "siglip_vision_model")
        vision = known(section, **SIGLIP, hidden_size=768, patch_size=16, num_attention_heads=12, vision_use_head=True)
        outer, hidden = known(config, image_token_index=262144, mm_tokens_per_image=256), vision.count("hidden_size")
        head: Modules = {
            "probe": (1, 1, hidden),
            "attention": {"in_proj_weight": (3 * hidden, hidden), "in_proj_bias": (3 * hidden,)},
            "attention.out_proj": biased(hidden, hidden),
            "layernorm": biased(hidden),
            "mlp": mlp(hidden, vision.count("intermediate_size")),
        }
        projector = {"mm_input_projection_weight": (hidden, arch.hidden_size), "mm_soft_emb_norm.weight": (hidden,)}
        encoder = {**siglip(vision), "head": head if vision.flag("vision_use_head") else None}
        return Tower(
            "",
            tensors_of({"vision_tower.vision_model": encoder, "multi_modal_projector": projector}),
            token := outer.count("image_token_index"),
            (),
            SampleImage(square_image(vision), math.isqrt(outer.count("mm_tokens_per_image")) ** 2),
            config.values,
            {**vision.values, "mm_tokens_per_image": outer.get("mm_tokens_per_image")},
            both_ways=tuple(range(arch.layers)),
            marked_by="token_type_ids",
            stand_in=0 if token >= arch.vocab_size else None,
        )
