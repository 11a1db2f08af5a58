"""The vision towers that several families share."""

from typing import Any

from mcore_bridge.architecture.config import MOST_LAYERS, Config
from mcore_bridge.architecture.definition import Architecture, SampleImage, Tower
from mcore_bridge.architecture.towers import Modules, biased, known, mlp, plain, rope_sections, stack, tensors_of
from mcore_bridge.mapping.boxes import Shape

# The defaults of the towers that take an image of any size as a list of patches, as Qwen2-VL's first did.
IN_PATCHES = {"in_channels": 3, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_heads": 16, "rope_theta": 1e4}
SIGLIP: dict[str, Any] = {"num_hidden_layers": 12, "intermediate_size": 3072, "num_channels": 3, "image_size": 224}
SIGLIP |= {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}


def patch_of(vision: Config) -> Shape:
    size = vision.count("patch_size")
    return vision.count("in_channels"), vision.count("temporal_patch_size"), size, size


def patch_tower(
    config: Config, vision: Config, prefix: str, visual: Modules, axes: tuple[int, ...], image_token: int = 151655
) -> Tower:
    """A tower with the settings of `IN_PATCHES`, whose tokens have a row and a column in the rope."""
    merged, (channels, frames, height, width) = vision.count("spatial_merge_size"), patch_of(vision)
    sample = SampleImage((6 * merged**2, channels * frames * height * width), 6, grid=(1, 2 * merged, 3 * merged))
    tensors, token = tensors_of({"visual": visual}), config.count("image_token_id", image_token)
    return Tower(prefix, tensors, token, axes, sample, config.values, vision.values, marked_by="mm_token_type_ids")


def qwen3_tower(config: Config, text: Config, arch: Architecture, taps: list[int], sections: list[int]) -> Tower:
    """The vision tower of Qwen3-VL and Qwen3.5.

    `taps` and `sections` are the defaults of `deepstack_visual_indexes` and `mrope_section`.
    """
    sizes = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    own = {"num_position_embeddings": 2304, "hidden_act": "gelu_pytorch_tanh", "deepstack_visual_indexes": taps}
    vision = known(config.section("vision_config"), **IN_PATCHES, **sizes, **own)
    hidden, tapped = vision.count("hidden_size"), len(vision.items("deepstack_visual_indexes"))
    if tapped > MOST_LAYERS:
        vision.refuse("deepstack_visual_indexes", "It may have an entry for each of the tower's layers at most.")
    merged = hidden * vision.count("spatial_merge_size") ** 2
    merger = {"linear_fc1": biased(merged, merged), "linear_fc2": biased(arch.hidden_size, merged)}
    block = {
        "norm{1,2}": biased(hidden),
        "attn": {"qkv": biased(3 * hidden, hidden), "proj": biased(hidden, hidden)},
        "mlp": mlp(hidden, vision.count("intermediate_size"), "linear_fc1", "linear_fc2"),
    }
    visual = {
        "patch_embed.proj": biased(hidden, *patch_of(vision)),
        "pos_embed": plain(vision.count("num_position_embeddings"), hidden),
        "blocks": stack(vision.count("depth"), block),
        "merger": {"norm": biased(hidden), **merger},
        "deepstack_merger_list": stack(tapped, {"norm": biased(merged), **merger}),
    }
    # Time, height and width take turns, and time has the frequencies that are left.
    counts, frequencies = rope_sections(text, sections), range(int(arch.head_dim * arch.rope.fraction) // 2)
    axes = tuple(index % 3 if index < 3 * counts[index % 3] else 0 for index in frequencies)
    return patch_tower(config, vision, "model.", visual, axes)


def siglip(vision: Config) -> Modules:
    hidden, patch = vision.count("hidden_size"), vision.count("patch_size")
    layer = {
        "layer_norm{1,2}": biased(hidden),
        "self_attn.{q,k,v,out}_proj": biased(hidden, hidden),
        "mlp": mlp(hidden, vision.count("intermediate_size")),
    }
    return {
        "embeddings.patch_embedding": biased(hidden, vision.count("num_channels"), patch, patch),
        "embeddings.position_embedding": plain(patches_in(vision), hidden),
        "encoder.layers": stack(vision.count("num_hidden_layers"), layer),
        "post_layernorm": biased(hidden),
    }


def patches_in(vision: Config) -> int:
    """For a tower that takes square images of one size."""
    return (vision.count("image_size") // vision.count("patch_size")) ** 2


def square_image(vision: Config) -> Shape:
    return 1, vision.count("num_channels"), vision.count("image_size"), vision.count("image_size")
