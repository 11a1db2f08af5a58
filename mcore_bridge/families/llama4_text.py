from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture, Routing, SharedExpert
from mcore_bridge.architecture.family import Family, layers_of_kind, with_attention_bias, with_experts, with_moe
from mcore_bridge.architecture.mlps import WeightedInputs
from mcore_bridge.architecture.scores import Chunks, GrowingQueries, NormedQueriesAndKeys
from mcore_bridge.mapping.rules import Rule


class Llama4Text(Family):
    model_type = "llama4_text"
    model_class = "Llama4ForCausalLM"
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "attention_chunk_size": 8192,
    }
    stock = False
    experts_as_stored = misleads_peft = True

    def read(self, config: Config) -> Architecture:
        arch = with_attention_bias(super().read(config), config)
        step, size = config.count("interleave_moe_layer_step", 1), config.count("intermediate_size")
        sparse = (
            config.items("moe_layers") if config.get("moe_layers") is not None else range(step - 1, arch.layers, step)
        )
        layers = [layer for layer in range(arch.layers) if layer in sparse]
        arch = replace(_with_attention(arch, config), ffn_size=config.count("intermediate_size_mlp", 16384))
        arch = with_experts(arch, config, "intermediate_size", layers, normalize_top_k=False)
        return with_moe(arch, routing=Routing(sigmoid=True), shared=SharedExpert(size)).with_blocks(
            WeightedInputs(tuple(layers))
        )

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, "feed_forward")

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "feed_forward.router")
        yield from blocks.fused_experts(
            layer, "feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj", transposed=True
        )
        yield from blocks.shared_expert(layer, "feed_forward.shared_expert")


def _with_attention(arch: Architecture, config: Config) -> Architecture:
    every, interval = range(arch.layers), config.count("no_rope_layer_interval", 4)
    marked = layers_of_kind(arch, config, "no_rope_layers", (1, 0))  # Despite its name, it marks those with a rope.
    rotated = tuple(n for n in every if (n + 1) % interval) if marked is None else tuple(marked)
    skipped = tuple(n for n in every if n not in rotated)
    arch = replace(arch, rope=replace(arch.rope, interleaved=True, skipped_layers=skipped))
    if config.flag("use_qk_norm", True):
        arch = arch.with_blocks(NormedQueriesAndKeys(rotated))
    if config.get("attn_temperature_tuning", True):  # The first releases have a number here.
        arch = arch.with_blocks(
            GrowingQueries(skipped, config.number("attn_scale", 0.1), config.count("floor_scale", 8192), first=1)
        )
    if config.get("attention_chunk_size") is None:
        return arch
    chunked = layers_of_kind(arch, config, "layer_types", ("chunked_attention", "full_attention"))
    return arch.with_blocks(
        Chunks(rotated if chunked is None else tuple(chunked), config.count("attention_chunk_size"))
    )
