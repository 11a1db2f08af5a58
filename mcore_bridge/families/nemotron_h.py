from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks, hybrid
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Activation, Architecture, SharedExpert
from mcore_bridge.architecture.family import Family, with_moe
from mcore_bridge.architecture.layers import NoAttention, NoMlp
from mcore_bridge.architecture.mamba import Mamba, read_kinds, read_sizes
from mcore_bridge.architecture.mtp import MtpNames
from mcore_bridge.architecture.rope import Rope
from mcore_bridge.architecture.routing import with_sigmoid_experts
from mcore_bridge.mapping.rules import Rule

_LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
_SIZES = {"heads": "mamba_num_heads", "head_dim": "mamba_head_dim", "state_size": "ssm_state_size"}
_SIZES |= {"groups": "n_groups", "kernel_size": "conv_kernel", "chunk_size": "chunk_size"}
# Keys of the first releases, which win in transformers.
_OLDER = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_chunk_size": "chunk_size"}
_OLDER |= {"mamba_dt_limit": "time_step_limit", "mamba_conv_bias": "use_conv_bias"}


class NemotronH(Family):
    """Each layer is one of a Mamba mixer, attention without a rope, an MLP and experts. It is the layer's `mixer`."""

    model_type = "nemotron_h"
    model_class = "NemotronHForCausalLM"
    megatron_model = "hybrid"
    prefix = "backbone."
    renamed = {"backbone": "model"}
    aliases = {r"^backbone\.embedding\.": "backbone.embeddings."}  # as some versions of transformers save it
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "chunk_size": 128,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
    }
    mtp = MtpNames(
        count_key="num_nextn_predict_layers",
        layer="mtp.layers.{even}.",
        embedding_norm="mtp.layers.{even}.enorm",
        hidden_norm="mtp.layers.{even}.hnorm",
        projection="mtp.layers.{even}.eh_proj",
        final_norm="mtp.layers.{odd}.final_layernorm",
        second_half="mtp.layers.{odd}.",
    )

    def read(self, config: Config) -> Architecture:
        older = {new: config.get(old) for old, new in _OLDER.items() if old in config.values}
        config = config.holding({**config.values, **older})
        config.require("mlp_hidden_act", "relu2")
        config.require("mamba_hidden_act", "silu", "swish")
        config.insist("use_conv_bias", True)
        config.insist("use_bias", False)
        letters = _letters(config, "layer_types" if config.get("layer_types") else "layers_block_type", "", "ME*-")

        def layers(kinds: str) -> tuple[int, ...]:
            return tuple(layer for layer, letter in enumerate(letters) if letter in kinds)

        usual = {"num_hidden_layers": len(letters), "rms_norm_eps": config.number("layer_norm_epsilon")}
        arch = super().read(config.without(*usual, "hidden_act").with_defaults(usual))
        arch = replace(arch, activation=Activation("relu2", gated=False), mlp_bias=config.flag("mlp_bias"))
        if layers("E"):
            config.insist("mlp_bias", False)
            latent = config.count("moe_latent_size") if config.get("moe_latent_size") else None
            shared = SharedExpert(config.count("moe_shared_expert_intermediate_size"))
            arch = with_moe(with_sigmoid_experts(arch, config, list(layers("E"))), shared=shared, latent_size=latent)
        mtp = _letters(config, "mtp_layers_block_type", "mtp_", "*E")
        if config.get("num_nextn_predict_layers") and mtp != hybrid.mtp_pattern(arch):
            detail = f"Its layers are {mtp}, and only attention and then the last layer's kind of MLP is supported."
            config.refuse("num_nextn_predict_layers", detail)
        mamba = Mamba(layers("M"), **read_sizes(config, **_SIZES), name="mixer", norm="norm")
        return arch.with_blocks(mamba, NoAttention(layers("-E")), NoMlp(layers("M*")))

    def read_rope(self, config: Config) -> Rope:
        return Rope(10000.0, skipped_layers=tuple(range(config.count("num_hidden_layers"))))

    def read_mtp(self, arch: Architecture, config: Config) -> Architecture:
        return arch  # Their attention has no rope either.

    def embedding(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.embedding(model, "backbone.embeddings")

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.attention(layer, "mixer", "norm")

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(self.mtp.mlp_of(layer), "mixer", "norm")

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        layer = self.mtp.mlp_of(layer)
        yield from blocks.router(layer, "mixer.gate", "norm")
        yield from blocks.latent_projections(layer, "mixer")
        yield from blocks.separate_experts(layer, "mixer.experts")
        yield from blocks.shared_expert(layer, "mixer.shared_experts")

    def output(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.output(model, "backbone.norm_f")


def _letters(config: Config, key: str, prefix: str, default: str) -> str:
    """A letter for each layer, from the list of their kinds or else from the older pattern."""
    listed = "".join(_LETTERS[kind] for kind in read_kinds(config, key, *_LETTERS))
    older = f"{prefix}hybrid_override_pattern"
    letters = listed or str(config.get(older) or default)
    if set(letters) - set(_LETTERS.values()):
        config.refuse(older, "It must give M, *, - or E for each layer.")
    return letters
