"""Vision towers. Each stays the transformers module, whole on every rank, under ms-swift's key names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.config import MOST_CHANNELS, MOST_LAYERS, Config
from mcore_bridge.architecture.definition import Architecture, SampleImage, Tower
from mcore_bridge.architecture.rope import rope_table
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.layout import VISUAL
from mcore_bridge.mapping.rules import Rule

LANGUAGE_MODEL = "language_model."

Tensors = Iterator[tuple[str, Shape]]


def with_tower(rules: Iterable[Rule], arch: Architecture) -> Iterator[Rule]:
    """The language model's `rules`, with those for the vision tower."""
    assert arch.tower is not None
    yield from (replace(rule, key_prefix=LANGUAGE_MODEL + rule.key_prefix) for rule in rules)
    scope = Scope(arch, arch.tower.prefix, key_prefix=VISUAL)
    yield from (scope.rule(name, scope.tensor(name, *shape)) for name, shape in arch.tower.tensors)


def _biased(name: str, *shape: int) -> Tensors:
    """A linear layer, a convolution or a LayerNorm."""
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1]


def _settings(vision: Config, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the keys of `defaults`, in one spelling."""
    spellings = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}
    values = {key: vision.get(key, default) for key, default in defaults.items()}
    values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
    return values | {"hidden_act": spellings.get(str(values["hidden_act"]), values["hidden_act"])}


def _qwen_tower(
    config: Config, vision: Config, prefix: str, tensors: Tensors, axes: tuple[int, ...], defaults: Mapping[str, Any]
) -> Tower:
    """The vision tower of a Qwen model. `defaults` are those of the settings that only this kind of tower has."""
    settings = _settings(vision, {"num_heads": 16, "spatial_merge_size": 2, **defaults})
    settings["num_heads"] = vision.get("num_attention_heads", settings["num_heads"])
    settings["rope_theta"] = rope_table(vision).number("rope_theta", 10000.0)
    merged = vision.count("spatial_merge_size")
    channels, *patch = _patch(vision)
    values = channels * patch[0] * patch[1] * patch[2]
    sample = SampleImage((6 * merged**2, values), tokens=6, grid=(1, 2 * merged, 3 * merged))
    own = tuple((f"visual.{name}", shape) for name, shape in tensors)
    return Tower(prefix, own, config.count("image_token_id", 151655), axes, sample, config.values, settings)


def _patch(vision: Config) -> Shape:
    size = vision.count("patch_size")
    return vision.count("in_channels", 3), vision.count("temporal_patch_size", 2), size, size


def _sections(text: Config, default: list[int]) -> list[int]:
    table = rope_table(text)
    sections = table.items("mrope_section") or default
    if len(sections) != 3 or not all(type(size) is int and 0 <= size <= MOST_CHANNELS for size in sections):
        table.refuse("mrope_section", "It must give three counts: time, height and width.")
    return sections


def qwen2_5_tower(config: Config, text: Config, arch: Architecture) -> Tower:
    defaults = {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14, "spatial_merge_size": 2}
    vision = config.section("vision_config").with_defaults(defaults)
    hidden, size = vision.count("hidden_size"), vision.count("intermediate_size")
    merged = hidden * vision.count("spatial_merge_size") ** 2

    def tensors() -> Tensors:
        yield "patch_embed.proj.weight", (hidden, *_patch(vision))
        for block in (f"blocks.{index}" for index in range(vision.count("depth"))):
            yield from ((f"{block}.{norm}.weight", (hidden,)) for norm in ("norm1", "norm2"))
            yield from _biased(f"{block}.attn.qkv", 3 * hidden, hidden)
            yield from _biased(f"{block}.attn.proj", hidden, hidden)
            yield from _biased(f"{block}.mlp.gate_proj", size, hidden)
            yield from _biased(f"{block}.mlp.up_proj", size, hidden)
            yield from _biased(f"{block}.mlp.down_proj", hidden, size)
        yield "merger.ln_q.weight", (hidden,)
        yield from _biased("merger.mlp.0", merged, merged)
        yield from _biased("merger.mlp.2", arch.hidden_size, merged)

    axes = tuple(axis for axis, count in enumerate(_sections(text, [16, 24, 24])) for _ in range(count))
    if 2 * len(axes) != arch.head_dim:
        rope_table(text).refuse("mrope_section", "It must add up to half of a head's channels.")
    own = {"hidden_act": "silu", "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 4}
    return _qwen_tower(config, vision, "", tensors(), axes, own)


def qwen3_tower(config: Config, text: Config, arch: Architecture, taps: list[int], sections: list[int]) -> Tower:
    """The vision tower of Qwen3-VL and Qwen3.5.

    `taps` and `sections` are the defaults of `deepstack_visual_indexes` and `mrope_section`.
    """
    defaults = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16, "spatial_merge_size": 2}
    vision = config.section("vision_config").with_defaults({**defaults, "deepstack_visual_indexes": taps})
    hidden, size = vision.count("hidden_size"), vision.count("intermediate_size")
    merged = hidden * vision.count("spatial_merge_size") ** 2

    if len(vision.items("deepstack_visual_indexes")) > MOST_LAYERS:
        vision.refuse("deepstack_visual_indexes", "It may have an entry for each of the tower's layers at most.")

    def merger(name: str, normed: int) -> Tensors:
        yield from _biased(f"{name}.norm", normed)
        yield from _biased(f"{name}.linear_fc1", merged, merged)
        yield from _biased(f"{name}.linear_fc2", arch.hidden_size, merged)

    def tensors() -> Tensors:
        yield from _biased("patch_embed.proj", hidden, *_patch(vision))
        yield "pos_embed.weight", (vision.count("num_position_embeddings", 2304), hidden)
        for block in (f"blocks.{index}" for index in range(vision.count("depth"))):
            yield from (*_biased(f"{block}.norm1", hidden), *_biased(f"{block}.norm2", hidden))
            yield from _biased(f"{block}.attn.qkv", 3 * hidden, hidden)
            yield from _biased(f"{block}.attn.proj", hidden, hidden)
            yield from _biased(f"{block}.mlp.linear_fc1", size, hidden)
            yield from _biased(f"{block}.mlp.linear_fc2", hidden, size)
        yield from merger("merger", hidden)
        for index in range(len(vision.items("deepstack_visual_indexes"))):
            yield from merger(f"deepstack_merger_list.{index}", merged)

    # Time, height and width take turns, and time has the frequencies that are left.
    counts, frequencies = _sections(text, sections), range(int(arch.head_dim * arch.rope.fraction) // 2)
    axes = tuple(index % 3 if index < 3 * counts[index % 3] else 0 for index in frequencies)
    own = {"hidden_act": "gelu_pytorch_tanh", "deepstack_visual_indexes": taps}
    return _qwen_tower(config, vision, "model.", tensors(), axes, own)


def idefics3_tower(config: Config, arch: Architecture) -> Tower:
    vision = config.section("vision_config")
    hidden, size = vision.count("hidden_size", 1152), vision.count("intermediate_size", 3072)
    channels, side, patch = (
        vision.count("num_channels", 3),
        vision.count("image_size", 224),
        vision.count("patch_size", 32),
    )
    patches, merged = (side // patch) ** 2, config.count("scale_factor", 2) ** 2

    def tensors() -> Tensors:
        yield from _biased("vision_model.embeddings.patch_embedding", hidden, channels, patch, patch)
        yield "vision_model.embeddings.position_embedding.weight", (patches, hidden)
        for block in (f"vision_model.encoder.layers.{index}" for index in range(vision.count("num_hidden_layers", 12))):
            yield from (*_biased(f"{block}.layer_norm1", hidden), *_biased(f"{block}.layer_norm2", hidden))
            for part in ("q", "k", "v", "out"):
                yield from _biased(f"{block}.self_attn.{part}_proj", hidden, hidden)
            yield from _biased(f"{block}.mlp.fc1", size, hidden)
            yield from _biased(f"{block}.mlp.fc2", hidden, size)
        yield from _biased("vision_model.post_layernorm", hidden)
        yield "connector.modality_projection.proj.weight", (arch.hidden_size, hidden * merged)

    sample = SampleImage((1, 1, channels, side, side), tokens=patches // merged)
    settings = _settings(vision, {"num_attention_heads": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6})
    return Tower(
        "model.", tuple(tensors()), config.count("image_token_id", 128257), (), sample, config.values, settings
    )
