"""What every family shares: the plain decoder, from which each one states how it departs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from mcore_bridge.errors import BridgeError
from mcore_bridge.families import blocks
from mcore_bridge.families.architecture import Architecture, Head, Moe, SlidingWindow
from mcore_bridge.families.config import Config
from mcore_bridge.families.rope import read_rope, write_rope
from mcore_bridge.mapping.rules import Rule

# Settings that transformers honours in any model, and the values at which they do nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "per_layer_config": ({},),
}


class Family:
    model_type: ClassVar[str]
    model_class: ClassVar[str]
    # transformers' values for what a config.json may leave out.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # A published model whose real weights passed the logits check.
    checked_on: ClassVar[str | None] = None
    # Whether stock Megatron can train it, and so whether its saved args can describe it.
    stock: ClassVar[bool] = True

    def architecture(self, config: Config) -> Architecture:
        shared = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "max_position_embeddings": 2048}
        arch = self.read(config.with_defaults({**shared, **self.defaults}))
        if arch.heads % arch.kv_heads:
            raise BridgeError(
                f"{config.origin}: {arch.kv_heads} key-value heads do not divide {arch.heads} attention heads."
            )
        head = _read_head(config)
        return replace(arch, head=head, tied_embeddings=False) if head else arch

    def read(self, config: Config) -> Architecture:
        for key, allowed in _NEUTRAL.items():
            config.require(key, *allowed)
        if config.get("quantization_config"):
            config.refuse("quantization_config", "Convert the model's unquantised release.")
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        return Architecture(
            layers=config.count("num_hidden_layers"),
            hidden_size=hidden,
            heads=heads,
            kv_heads=config.count("num_key_value_heads", heads),
            head_dim=config.count("head_dim", hidden // heads),
            ffn_size=config.count("intermediate_size"),
            vocab_size=config.count("vocab_size"),
            norm_eps=config.number("rms_norm_eps"),
            rope=read_rope(config),
            tied_embeddings=config.flag("tie_word_embeddings"),
            max_positions=config.count("max_position_embeddings"),
            attention_dropout=config.number("attention_dropout", 0.0),
        )

    def write(self, arch: Architecture) -> dict[str, Any]:
        """The nearest config of this family. Reading it back tells whether it is the same model."""
        return {
            "architectures": [self.model_class],
            "model_type": self.model_type,
            "num_hidden_layers": arch.layers,
            "hidden_size": arch.hidden_size,
            "num_attention_heads": arch.heads,
            "num_key_value_heads": arch.kv_heads,
            "head_dim": arch.head_dim,
            "intermediate_size": arch.ffn_size or (arch.moe and arch.moe.ffn_size),
            "hidden_act": "silu",
            "vocab_size": arch.vocab_size,
            "rms_norm_eps": arch.norm_eps,
            "tie_word_embeddings": arch.tied_embeddings,
            "max_position_embeddings": arch.max_positions,
            "attention_dropout": arch.attention_dropout,
            **write_rope(arch.rope),
        }

    def rules(self, arch: Architecture) -> Iterator[Rule]:
        model = blocks.Scope(arch)
        yield from blocks.embedding(model)
        for index in range(arch.layers):
            layer = blocks.Scope(arch, f"model.layers.{index}.", index)
            yield from self.attention(layer)
            yield from self.experts(layer) if arch.has_experts(index) else blocks.mlp(layer)
        yield from blocks.output(model)

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.attention(layer)

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "mlp.gate")
        yield from blocks.separate_experts(layer, "mlp.experts")


def _read_head(config: Config) -> Head | None:
    model_class = str(next(iter(config.items("architectures")), ""))
    if not model_class.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return None
    labels = config.count("num_labels", len(config.section("id2label").values) or 2)
    return Head(labels, per_token=model_class.endswith("ForTokenClassification"))


def with_attention_bias(arch: Architecture, config: Config) -> Architecture:
    biased = config.flag("attention_bias")
    return replace(arch, qkv_bias=biased, attention_output_bias=biased)


def with_window(arch: Architecture, config: Config, layers: range | list[int]) -> Architecture:
    if config.get("sliding_window") is None or not layers:
        return arch
    return replace(arch, window=SlidingWindow(config.count("sliding_window"), tuple(layers)))


def sliding_layers(arch: Architecture, config: Config, default: range) -> range | list[int]:
    """The layers that `layer_types` gives a window, or `default` if the config has no such list."""
    kinds = config.items("layer_types")
    if not kinds:
        return default
    if len(kinds) != arch.layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        config.refuse("layer_types", "It must give full_attention or sliding_attention for each layer.")
    return [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]


def with_experts(
    arch: Architecture, config: Config, size_key: str, layers: range | list[int], normalize_top_k: bool = True
) -> Architecture:
    if not layers:
        return arch
    # Published configs use either name, and transformers 5 renames one to the other on saving.
    experts = config.count("num_experts" if config.get("num_experts") else "num_local_experts")
    top_k = config.count("num_experts_per_tok")
    if top_k > experts:
        raise BridgeError(f"{config.origin}: num_experts_per_tok is {top_k}, but there are {experts} experts.")
    if top_k == 1 and normalize_top_k:
        config.refuse("num_experts_per_tok", "Megatron refuses to normalise the weight of a single expert.")
    aux_loss = config.number("router_aux_loss_coef", 0.001)
    moe = Moe(experts, top_k, config.count(size_key), tuple(layers), normalize_top_k, aux_loss)
    return replace(arch, moe=moe, ffn_size=None if len(layers) == arch.layers else arch.ffn_size)


def write_experts(arch: Architecture, count_key: str, size_key: str) -> dict[str, Any]:
    if arch.moe is None:
        return {}
    return {
        count_key: arch.moe.experts,
        size_key: arch.moe.ffn_size,
        "num_experts_per_tok": arch.moe.top_k,
        "router_aux_loss_coef": arch.moe.aux_loss_coeff,
    }
