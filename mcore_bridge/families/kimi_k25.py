from mcore_bridge.architecture import mtp
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, FusedQkv, SampleImage, Tower
from mcore_bridge.architecture.towers import biased, known, mlp, plain, stack, tensors_of, two_counts
from mcore_bridge.architecture.vision_family import NestedFamily, moves, mtp_under
from mcore_bridge.families.deepseek_v3 import DeepseekV3

_SIZES = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
_POSITIONS = {"pos_emb_height": 64, "pos_emb_width": 64, "pos_emb_time": 4}
_OTHERS = {"patch_size": 14, "merge_kernel_size": [2, 2], "hidden_act": "gelu_pytorch_tanh", "rope_theta": 1e4}
_BLOCK = {"norm0": "norm1", "norm1": "norm2", "mlp.fc0": "mlp.fc1", "mlp.fc1": "mlp.fc2", "wo": "attn.proj"}
# The files' names, each with transformers' own.
_MOVED = {
    **{f"vision_tower.encoder.blocks.*.{stored}": f"vision_tower.layers.*.{held}" for stored, held in _BLOCK.items()},
    "vision_tower.encoder.blocks": "vision_tower.layers",
    "vision_tower.encoder.final_layernorm": "vision_tower.final_layernorm",
    "vision_tower.patch_embed.pos_emb.weight": "vision_tower.patch_embed.pos_emb.position_embeddings",
    "mm_projector.proj.0": "mm_projector.in_proj",
    "mm_projector.proj.2": "mm_projector.out_proj",
}
# transformers saves these names, which are neither.
_AS_SAVED = {
    "language_model.model.blocks": "language_model.model.layers",
    "vision_tower.blocks": "vision_tower.layers",
    "vision_tower.encoder.patch_embed": "vision_tower.patch_embed",
}


class KimiK25(NestedFamily, DeepseekV3):
    model_type = "kimi_k25"
    model_class = "Kimi_K25ForConditionalGeneration"
    aliases = {**NestedFamily.aliases, **moves(_AS_SAVED | {held: stored for stored, held in _MOVED.items()})}
    module_prefixes = {**moves(_MOVED), **NestedFamily.module_prefixes}
    mtp = mtp_under(NestedFamily.prefix, mtp.AFTER_THE_DECODER)
    decoders = (DeepseekV3,)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower:
        text.insist("model_type", "deepseek_v3", "kimi_k2")
        vision = known(section := config.section("vision_config"), **_SIZES, **_POSITIONS, **_OTHERS)
        outer = known(config, projection_hidden_size=1152, projection_layer_norm_eps=1e-5)
        # The release's own code reads these keys, and transformers does not. Both must mean the same model.
        for key in _SIZES:
            section.insist(f"vt_{key}", vision.get(key))
        for key in _POSITIONS:
            section.insist(f"init_{key}", vision.get(key))
        section.insist("projector_ln_eps", outer.get("projection_layer_norm_eps"))
        config.insist("media_placeholder_token_id", token := config.count("image_token_id", 163605))
        hidden, heads, patch = map(vision.count, ("hidden_size", "num_attention_heads", "patch_size"))
        if hidden % (2 * heads):
            vision.refuse("num_attention_heads", "It must divide hidden_size into heads of an even size.")
        rows, columns = two_counts(vision, "merge_kernel_size")
        merged = hidden * rows * columns
        block = {"norm{0,1}": biased(hidden), "wqkv": biased(3 * hidden, hidden), "wo": biased(hidden, hidden)}
        block["mlp"] = mlp(hidden, vision.count("intermediate_size"), "fc0", "fc1")
        modules = {
            "vision_tower.patch_embed.proj": biased(hidden, 3, patch, patch),
            "vision_tower.patch_embed.pos_emb": plain(*map(vision.count, ("pos_emb_height", "pos_emb_width")), hidden),
            "vision_tower.encoder.blocks": stack(vision.count("num_hidden_layers"), block),
            "vision_tower.encoder.final_layernorm": biased(hidden),
            "mm_projector.pre_norm": biased(outer.count("projection_hidden_size")),
            "mm_projector.proj": {"0": biased(merged, merged), "2": biased(arch.hidden_size, merged)},
        }
        return Tower(
            "",
            tensors_of(modules),
            token,
            (),
            SampleImage((6 * rows * columns, 3, patch, patch), 6, grid=(1, 2 * rows, 3 * columns)),
            config.values,
            {**vision.values, **outer.values},
            other_tokens=(config.count("video_token_id", 163840),),
            stand_in=0,
            fused=FusedQkv("wqkv", ("attn.q_proj", "attn.k_proj", "attn.v_proj"), heads, hidden),
        )
