from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Activation, Architecture, Multipliers, Norms, SharedExpert
from mcore_bridge.architecture.family import (
    Family,
    sliding_layers,
    with_attention_bias,
    with_experts,
    with_layers_own_sizes,
    with_moe,
    with_window,
)
from mcore_bridge.architecture.layer_ends import LayerInputs, LayerScale
from mcore_bridge.architecture.mlps import ExpertsBesideMlp
from mcore_bridge.architecture.projections import BorrowedKeys, KeysAsValues
from mcore_bridge.architecture.rope import ProportionalScaling, Rope, read_rope_of, type_key
from mcore_bridge.architecture.scores import NormedValues
from mcore_bridge.mapping.rules import Rule

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4Text(Family):
    model_type = "gemma4_text"
    model_class = "Gemma4ForCausalLM"
    defaults = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
    }
    stock = False
    older_rope = False
    experts_as_stored = True

    def read(self, config: Config) -> Architecture:
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("use_bidirectional_attention", "vision")
        config = config.overridden(rope_parameters=config.get("rope_parameters", _ROPES)).without("rope_scaling")
        arch = with_attention_bias(super().read(config.without("hidden_act", "per_layer_config")), config)
        scales = Multipliers(arch.hidden_size**0.5, logits_cap=config.optional_number("final_logit_softcapping"))
        arch = replace(
            arch,
            activation=Activation("gelu_tanh"),
            norms=Norms(after=True),
            qk_norm=True,
            softmax_scale=1.0,
            multipliers=scales,
        )
        arch, every = _with_attention(arch, config), tuple(range(arch.layers))
        if config.flag("enable_moe_block"):
            if config.flag("use_double_wide_mlp") and config.get("num_kv_shared_layers"):
                config.refuse("use_double_wide_mlp", "Beside experts, all layers need an MLP of one width.")
            routed = config.overridden(router_aux_loss_coef=0.0)
            shared = SharedExpert(config.count("intermediate_size"))
            arch = with_experts(arch, routed, "moe_intermediate_size", every, top_k_key="top_k_experts")
            arch = with_moe(arch, shared=shared).with_blocks(ExpertsBesideMlp(every))
        if dim := config.count("hidden_size_per_layer_input", 256, minimum=0):
            arch = arch.with_blocks(LayerInputs(every, dim, config.count("vocab_size_per_layer_input", 262144)))
        return arch.with_blocks(LayerScale(every))

    def read_rope(self, config: Config) -> Rope:
        return _rope_of("sliding_attention", config)

    def layer_rules(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from super().layer_rules(layer)
        yield from blocks.norms_after(layer, "post_attention_layernorm", "post_feedforward_layernorm")

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, norm="pre_feedforward_layernorm")


def _rope_of(kind: str, config: Config) -> Rope:
    table = config.section("rope_parameters").section(kind)
    if table.get(type_key(table)) != "proportional":
        return read_rope_of(kind, config, table.number("rope_theta"))
    return Rope(
        table.number("rope_theta"),
        ProportionalScaling(table.number("factor", 1.0), table.number("partial_rotary_factor", 1.0)),
    )


def _with_attention(arch: Architecture, config: Config) -> Architecture:
    every, shared_kv = range(arch.layers), config.flag("attention_k_eq_v")
    listed = sliding_layers(arch, config, [n for n in every if (n + 1) % 6])
    sliding = [n for n in listed if n != every[-1]]  # transformers gives the last layer full attention in any case.
    full = [n for n in every if n not in sliding]
    sizes = {"head_dim": config.count("global_head_dim", 512)}
    if shared_kv and config.get("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    arch = with_layers_own_sizes(with_window(arch, config, sliding), config, dict.fromkeys(full, sizes))
    arch = arch.with_unlike(full, rope=_rope_of("full_attention", config))
    owning = every[: max(arch.layers - config.count("num_kv_shared_layers", 0, minimum=0), 0)]
    borrowing, last = tuple(every[len(owning) :]), {n in sliding: n for n in owning}
    if any((n in sliding) not in last for n in borrowing):
        config.refuse("num_kv_shared_layers", "The layers before those must have each kind of attention.")
    if config.flag("use_double_wide_mlp"):
        arch = arch.with_unlike(borrowing, ffn_size=2 * config.count("intermediate_size"))
    return arch.with_blocks(
        KeysAsValues(tuple(n for n in full if shared_kv and n in owning)),
        BorrowedKeys(borrowing, tuple(last[n in sliding] for n in borrowing)),
        NormedValues(tuple(every)),
    )
