"""What every family shares: the plain decoder, from which each one states how it departs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.counts import require_modest
from mcore_bridge.architecture.definition import Architecture, Head, Moe, SlidingWindow, Tower
from mcore_bridge.architecture.hybrid import in_hybrid_model
from mcore_bridge.architecture.layers import PLACES
from mcore_bridge.architecture.mtp import MtpNames, with_mtp_like
from mcore_bridge.architecture.rope import Rope, YarnScaling, defer_scaling, read_rope, rope_table, write_rope
from mcore_bridge.architecture.towers import with_tower
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.rules import Rule

# Settings that transformers honours in any model, and the values at which they do nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "per_layer_config": ({},),
}
_OWN_SIZES = {"head_dim": "head_dim", "num_attention_heads": "heads", "num_key_value_heads": "kv_heads"}
# transformers 5 calls such a block `mlp` in any model.
_SPARSE_BLOCK = re.compile(r"\.block_sparse_moe\.(?=gate\b|experts\b|e_score)")


class Family:
    """Describes a kind of Hugging Face model.

    Subclass it: `read` says what the model computes, and the methods that give rules name its tensors.
    """

    model_type: ClassVar[str]
    model_class: ClassVar[str]
    # transformers' values for what a config.json may leave out.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # Other keys that transformers takes for those that `read` asks for. Where a config has both, these win.
    synonyms: ClassVar[Mapping[str, str]] = {}
    # Whether stock Megatron can train it, and so whether its saved args can describe it.
    stock: ClassVar[bool] = True
    # For a model_type that transformers lacks, the one whose code computes the same.
    runs_as: ClassVar[str | None] = None
    # For a model_type that transformers has only as the language model of another, that one.
    runs_inside: ClassVar[str | None] = None
    # Whether transformers has no code that computes it, so that only the model's own does.
    own_code: ClassVar[bool] = False
    # Whether an output's rope is restated for transformers 4. Those keys would undo some families' own in 5.
    older_rope: ClassVar[bool] = True
    # What the names of the decoder's tensors start with.
    prefix: ClassVar[str] = "model."
    # Other spellings of tensor names, as a regular expression and what the published checkpoints have for it.
    aliases: ClassVar[Mapping[str, str]] = {}
    # The reverse, where transformers' modules have other prefixes than the files. Adapters have the modules' names.
    module_prefixes: ClassVar[Mapping[str, str]] = {}
    # Parts of names that transformers 5 renames as it loads, each with its modules' spelling. Either one is read.
    renamed: ClassVar[Mapping[str, str]] = {}
    # The end of an expert's name, as a regular expression, and the module that transformers 5 and servers have for it.
    expert_module: ClassVar[tuple[str, str]] = (r"\.experts\..*", ".experts")
    # Whether the model holds its experts in memory as its files do, and so has no other spelling of them.
    experts_as_stored: ClassVar[bool] = False
    # The module of the files that transformers 5 splits into `self_attn.q_proj`, `k_proj` and `v_proj` as it loads.
    qkv_apart_in_memory: ClassVar[str] = ""
    # Glob patterns of stored buffers that the model computes itself.
    buffers: ClassVar[tuple[str, ...]] = ()
    # Whether attention honours partial_rotary_factor.
    partial_rope: ClassVar[bool] = False
    # How its layers for multi-token prediction are stored, if it can have any.
    mtp: ClassVar[MtpNames | None] = None
    # Whether its published checkpoints stack the experts as [experts, inputs, outputs], and transformers 5 does not.
    transposed_experts: ClassVar[bool] = False
    # Whether transformers 5 holds them so too, and does not tell peft, which then takes their inputs for outputs.
    misleads_peft: ClassVar[bool] = False
    # The section of the config that describes the language model, if that is not the top level.
    section: ClassVar[str | None] = None
    # Megatron's class for it: `GPTModel`, or the hybrid model, which has one block to a layer. "halves" is that one
    # for a family whose own layers have both attention and an MLP.
    megatron_model: ClassVar[Literal["gpt", "hybrid", "halves"]] = "gpt"

    def for_config(self, config: Config) -> "Family":
        """The family that reads this config: itself, unless the config chooses among several language models."""
        return self

    def architecture(self, config: Config) -> Architecture:
        if config.get("quantization_config"):
            config.refuse("quantization_config", "Convert the model's unquantised release.")
        shared = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "max_position_embeddings": 2048}
        nested = self.section and config.get(self.section)
        text = config.section(str(self.section)) if nested else config
        given = {key: text.get(other) for other, key in self.synonyms.items() if text.get(other) is not None}
        text = text.holding({**shared, **self.defaults, **text.values, **given})
        arch = replace(self.read(text), hybrid=self.megatron_model == "hybrid", halved=self.megatron_model == "halves")
        arch = replace(arch, tower=self.read_tower(config, text, arch))
        for own in arch.kinds_of_layer:
            if own.heads % own.kv_heads:
                raise BridgeError(
                    f"{config.origin}: {own.kv_heads} key-value heads do not divide {own.heads} attention heads."
                )
        _defer_what_does_not_combine(arch, text)
        head = _read_head(config)
        mtp_layers = text.count(self.mtp.count_key, 0, minimum=0) if self.mtp and not head else 0
        require_modest(replace(arch, mtp_layers=mtp_layers), config.origin)
        if head:
            return replace(arch, head=head, tied_embeddings=False)
        tied = config.flag("tie_word_embeddings", arch.tied_embeddings) if nested else arch.tied_embeddings
        arch = replace(arch, tied_embeddings=tied, mtp_layers=mtp_layers)
        return self.read_mtp(arch, text) if mtp_layers else arch

    def read(self, config: Config) -> Architecture:
        for key, allowed in _NEUTRAL.items():
            config.require(key, *allowed)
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
            rope=self.read_rope(config),
            tied_embeddings=config.flag("tie_word_embeddings"),
            max_positions=config.count("max_position_embeddings"),
            attention_dropout=config.number("attention_dropout", 0.0),
        )

    def read_rope(self, config: Config) -> Rope:
        return read_rope(config, partial=self.partial_rope)

    def read_mtp(self, arch: Architecture, config: Config) -> Architecture:
        """The architecture, with all in which its layers for multi-token prediction differ from its last."""
        return with_mtp_like(arch, None)

    def read_tower(self, config: Config, text: Config, arch: Architecture) -> Tower | None:
        """The vision tower, if there is one.

        `config` is the whole one, and `text` its section for the language model.
        """
        return None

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
            **write_rope(arch.rope, partial=self.partial_rope),
        }

    def config_to_run(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The config under which transformers computes this model, for the check."""
        if self.runs_inside:
            tower = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1}  # never used
            return {"model_type": self.runs_inside, "text_config": dict(config), "vision_config": tower}
        if not self.runs_as:
            return dict(config)
        return {**({} if self.section else self.defaults), **config, "model_type": self.runs_as}

    def published(self, name: str) -> str:
        """The files' spelling of a tensor's name."""
        for pattern, published in self.aliases.items():
            name = re.sub(pattern, published, name)
        for stored, loaded in self.renamed.items():
            name = name if f".{stored}." in f".{name}." else _with_part(name, loaded, stored)
        return name

    def with_module_prefix(self, name: str) -> str:
        for pattern, prefix in self.module_prefixes.items():
            name = re.sub(pattern, prefix, name)
        return name

    def in_memory(self, name: str) -> str:
        """transformers 5's spelling of a name of the files, but for its prefix and the stacking of experts."""
        for stored, loaded in self.renamed.items():
            name = _with_part(name, stored, loaded)
        return _SPARSE_BLOCK.sub(".mlp.", name)

    def module_in_memory(self, name: str) -> str:
        """As `in_memory`, but an expert's tensor stands for the module that holds all experts."""
        return re.sub(*self.expert_module, self.in_memory(name))

    def older_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Those of this family's own settings that transformers 4 reads under other names, under these."""
        return {}

    def output_warnings(self, arch: Architecture) -> list[str]:
        """What the user of a Hugging Face output must know."""
        return []

    def rules(self, arch: Architecture) -> Iterator[Rule]:
        rules = self._language_model(arch)
        rules = (in_hybrid_model(arch, rule) for rule in rules) if arch.in_hybrid_model else rules
        return with_tower(rules, arch) if arch.tower else rules

    def _language_model(self, arch: Architecture) -> Iterator[Rule]:
        model = blocks.Scope(arch)
        copies = self.mtp.copies(arch) if self.mtp else {}
        yield from blocks.with_copies(self.embedding(model), copies)
        for layer in self.layers(arch):
            yield from self.layer_rules(layer)
        for block in arch.blocks:
            yield from block.model_rules(model, self.prefix)
        yield from blocks.with_copies(self.output(model), copies)
        if self.mtp:
            yield from self.mtp.rules(arch)

    def layer_rules(self, layer: blocks.Scope) -> Iterator[Rule]:
        arch, index = layer.arch, layer.layer
        plain = {"attention": self.attention, "mlp": self.experts if layer.has_experts() else self.mlp}
        for place in PLACES:
            block = arch.block_in(place, index)
            yield from block.rules(layer) if block else plain[place](layer)
        for block in arch.blocks_at(index):
            yield from () if block.replaces else block.rules(layer)

    def layers(self, arch: Architecture) -> Iterator[blocks.Scope]:
        yield from (blocks.Scope(arch.at(n), f"{self.prefix}layers.{n}.", n) for n in range(arch.layers))
        if self.mtp:
            yield from self.mtp.layers(arch)

    def embedding(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.embedding(model, f"{self.prefix}embed_tokens")

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.attention(layer)

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer)

    def experts(self, layer: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.router(layer, "mlp.gate")
        yield from blocks.separate_experts(layer, "mlp.experts")
        yield from blocks.shared_expert(layer, "mlp.shared_experts")

    def output(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.output(model, f"{self.prefix}norm")


def _with_part(name: str, old: str, new: str) -> str:
    return f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]


def _defer_what_does_not_combine(arch: Architecture, config: Config) -> None:
    if arch.moe and arch.moe.shared and arch.all_linears_biased:
        key = next((key for key in ("attention_bias", "mlp_bias", "use_bias") if config.get(key)), "attention_bias")
        config.defer(key, "Megatron has one switch for those biases, and its shared experts refuse it.")
    if arch.rope.interleaved and not arch.latent and isinstance(arch.rope.scaling, YarnScaling):
        defer_scaling(rope_table(config), config, "yarn", "Megatron has no YaRN for an interleaved rope.")


def _read_head(config: Config) -> Head | None:
    model_class = str(next(iter(config.items("architectures")), ""))
    if not model_class.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return None
    labels = config.count("num_labels", len(config.section("id2label").values) or 2)
    return Head(labels, per_token=model_class.endswith("ForTokenClassification"))


def swiglu_limit(config: Config, default: float | None = None) -> float:
    if (limit := config.number("swiglu_limit", default)) <= 0:
        config.defer("swiglu_limit", "transformers clamps to it, and other code takes 0 for none. Give a positive one.")
    return limit


def with_attention_bias(arch: Architecture, config: Config) -> Architecture:
    biased = config.flag("attention_bias")
    return replace(arch, qkv_bias=biased, attention_output_bias=biased)


def with_window(arch: Architecture, config: Config, layers: range | list[int]) -> Architecture:
    if config.get("sliding_window") is None or not layers:
        return arch
    return replace(arch, window=SlidingWindow(config.count("sliding_window"), tuple(layers)))


def with_window_rope(arch: Architecture, config: Config, rope: Rope) -> Architecture:
    """The architecture with `rope` for its layers that have a window."""
    if arch.window is None or rope == arch.rope:
        return arch
    if rope.scaling:
        detail = "Layers with a window may have a rope of their own only if it is unscaled."
        config.defer("rope_parameters", detail, {"window.rope_scaling": repr(rope.scaling)})
    return replace(arch, window=replace(arch.window, rope_theta=rope.theta))


def sliding_layers(arch: Architecture, config: Config, default: range | list[int]) -> range | list[int]:
    """The layers that `layer_types` gives a window, or `default` if the config has no such list."""
    kinds = config.items("layer_types")
    if not kinds:
        return default
    detail = "It must give full_attention or sliding_attention for each layer."
    if len(kinds) != arch.layers:
        config.refuse("layer_types", detail)
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        config.defer("layer_types", detail)
    return [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]


def layers_of_kind(arch: Architecture, config: Config, key: str, kinds: tuple[Any, Any]) -> list[int] | None:
    """The layers for which the list `key` gives the first of these two kinds, or None if there is no such list."""
    listed = config.items(key)
    if listed and (len(listed) != arch.layers or any(kind not in kinds for kind in listed)):
        config.refuse(key, f"It must give {' or '.join(map(str, kinds))} for each layer.")
    return [layer for layer, kind in enumerate(listed) if kind == kinds[0]] if listed else None


def listed_sparse_layers(arch: Architecture, config: Config) -> list[int] | None:
    return layers_of_kind(arch, config, "mlp_layer_types", ("sparse", "dense"))


def with_layers_own_sizes(arch: Architecture, config: Config, default: Mapping[int, Mapping[str, Any]]) -> Architecture:
    """The architecture with the sizes of `per_layer_config`, or of `default` if the config has no such table."""
    usual = config.holding({str(layer): sizes for layer, sizes in default.items()})
    table = config.section("per_layer_config") if "per_layer_config" in config.values else usual
    groups: dict[tuple[tuple[str, int], ...], list[int]] = {}
    for key in table.values:
        own = table.section(key)
        if not str(key).isdigit() or int(key) >= arch.layers or own.values.keys() - _OWN_SIZES.keys():
            config.refuse("per_layer_config", f"It may give only {', '.join(_OWN_SIZES)}, by a layer's number.")
        groups.setdefault(tuple((_OWN_SIZES[name], own.count(name)) for name in sorted(own.values)), []).append(
            int(key)
        )
    for sizes, layers in groups.items():
        arch = arch.with_unlike(sorted(layers), **dict(sizes))
    return arch


def layer_types(arch: Architecture) -> list[str]:
    """Each layer's kind of attention, as a config lists them."""
    sliding = arch.window.layers if arch.window else ()
    return ["sliding_attention" if n in sliding else "full_attention" for n in range(arch.layers)]


def with_experts(
    arch: Architecture,
    config: Config,
    size_key: str,
    layers: Sequence[int],
    normalize_top_k: bool = True,
    top_k_key: str = "num_experts_per_tok",
) -> Architecture:
    if not layers:
        return arch
    # Published configs use either name, and transformers 5 renames one to the other on saving.
    names = ("num_experts", "num_local_experts", "n_routed_experts")
    experts = config.count(next((name for name in names if config.get(name)), "num_local_experts"))
    top_k = config.count(top_k_key)
    if top_k > experts:
        raise BridgeError(f"{config.origin}: {top_k_key} is {top_k}, but there are {experts} experts.")
    if top_k == 1 and normalize_top_k:
        config.defer(top_k_key, "Megatron refuses to normalise the weight of a single expert.")
    aux_loss = config.number("router_aux_loss_coef", 0.001)
    moe = Moe(experts, top_k, config.count(size_key), tuple(layers), normalize_top_k, aux_loss)
    return replace(arch, moe=moe, ffn_size=None if len(layers) == arch.layers else arch.ffn_size)


def with_moe(arch: Architecture, **changes: Any) -> Architecture:
    return replace(arch, moe=replace(arch.moe, **changes)) if arch.moe else arch


def sparse_layers(arch: Architecture, config: Config) -> list[int]:
    """The layers with experts, as Qwen's configs give them."""
    step, dense = config.count("decoder_sparse_step", 1), config.items("mlp_only_layers")
    return [layer for layer in range(step - 1, arch.layers, step) if layer not in dense]


def write_experts(arch: Architecture, count_key: str, size_key: str) -> dict[str, Any]:
    if arch.moe is None:
        return {}
    return {
        count_key: arch.moe.experts,
        size_key: arch.moe.ffn_size,
        "num_experts_per_tok": arch.moe.top_k,
        "router_aux_loss_coef": arch.moe.aux_loss_coeff,
    }
