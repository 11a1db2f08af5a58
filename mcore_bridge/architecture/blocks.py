"""The blocks that families are made of. Each gives the rules of one part of a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.mapping.layout import EMBEDDING_KEY, HEAD_KEY
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import Rule, stack_rows

GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")


class Linear(NamedTuple):
    """A Hugging Face linear layer, or some of its rows. The bias is where it would be, if there is one."""

    weight: Window  # [outputs, inputs]
    bias: Window

    @property
    def size(self) -> Shape:
        return self.weight.size

    def rows(self, start: int, count: int, step: int = 1) -> "Linear":
        return Linear(self.weight.rows(start, count, step), self.bias.rows(start, count, step))

    def split(self, *counts: int) -> list["Linear"]:
        return [self.rows(sum(counts[:index]), count) for index, count in enumerate(counts)]

    def chunks(self, count: int) -> list["Linear"]:
        size = self.size[0] // count
        return [self.rows(index * size, size) for index in range(count)]


Rows = TypeVar("Rows", Window, Linear)


@dataclass(frozen=True)
class Scope:
    """Where rules are being written: the whole model, or a layer and its prefix in Hugging Face."""

    arch: Architecture
    prefix: str = ""
    layer: int | None = None
    key_prefix: str = ""  # Megatron's prefix, for a layer outside the decoder

    def has_experts(self) -> bool:
        """Whether the layer is a mixture of experts. A layer outside the decoder is like its last."""
        return self.arch.has_experts(self.arch.layers - 1 if self.layer is None else self.layer)

    def tensor(self, name: str, *shape: int) -> Window:
        return Window.of(self.prefix + name, shape)

    def linear(self, name: str, outputs: int, inputs: int, *, transposed: bool = False) -> Linear:
        """A linear layer of the Hugging Face model.

        `transposed` says that its weight is stored as [inputs, outputs].
        """
        key = f"{name}.weight"
        weight = self.tensor(key, inputs, outputs).transposed() if transposed else self.tensor(key, outputs, inputs)
        return Linear(weight, self.tensor(f"{name}.bias", outputs))

    def rule(self, key: str, *pieces: Window, **traits: Any) -> Rule:
        """The Megatron parameter `key` is these pieces of Hugging Face tensors, one below the other."""
        shape, links = stack_rows(pieces)
        return Rule(key, shape, links, self.layer, key_prefix=self.key_prefix, **traits)

    def bias(self, key: str, pieces: Sequence[Window], present: bool, **traits: Any) -> Iterator[Rule]:
        """A linear layer's bias. Where only Megatron has one, it is zero."""
        if present:
            yield self.rule(key, *pieces, **traits)
        elif self.arch.all_linears_biased:
            yield Rule(
                key, (sum(piece.size[0] for piece in pieces),), (), self.layer, key_prefix=self.key_prefix, **traits
            )

    def column(self, module: str, parts: Sequence[Linear], biased: bool = False, **traits: Any) -> Iterator[Rule]:
        """A linear layer whose outputs tensor parallelism splits."""
        yield self.rule(f"{module}.weight", *(part.weight for part in parts), tp_axis=0, **traits)
        yield from self.bias(f"{module}.bias", [part.bias for part in parts], biased, tp_axis=0, **traits)

    def row(self, module: str, linear: Linear, biased: bool = False, **traits: Any) -> Iterator[Rule]:
        """A linear layer whose inputs tensor parallelism splits."""
        yield self.rule(f"{module}.weight", linear.weight, tp_axis=1, **traits)
        yield from self.bias(f"{module}.bias", [linear.bias], biased, **traits)

    def norm(self, stem: str, name: str, size: int | None = None, local: str | None = None) -> Iterator[Rule]:
        """The rules for a norm.

        `stem` is Megatron's key up to `weight`, and `local` the local layer spec's, where that differs.
        """
        for kind in ("weight", "bias") if self.arch.norms.layer_norm else ("weight",):
            tensor = self.tensor(f"{name}.{kind}", size or self.arch.hidden_size)
            yield self.rule(stem + kind, tensor, local_key=local and local + kind)


def embedding(model: Scope, name: str = "model.embed_tokens") -> Iterator[Rule]:
    weight = model.tensor(f"{name}.weight", model.arch.vocab_size, model.arch.hidden_size)
    yield model.rule(EMBEDDING_KEY, weight, tp_axis=0, vocabulary=True)


def positions(model: Scope, name: str) -> Iterator[Rule]:
    weight = model.tensor(f"{name}.weight", model.arch.max_positions, model.arch.hidden_size)
    yield model.rule("embedding.position_embeddings.weight", weight)


def output(model: Scope, norm: str | None = "model.norm", head: str = "lm_head") -> Iterator[Rule]:
    arch = model.arch
    if norm:
        yield from model.norm("decoder.final_layernorm.", norm)
    if arch.head:
        yield model.rule(HEAD_KEY, model.tensor("score.weight", arch.head.labels, arch.hidden_size))
        if arch.head.per_token:
            yield model.rule("output_layer.bias", model.tensor("score.bias", arch.head.labels))
    elif not arch.tied_embeddings:
        weight = model.tensor(f"{head}.weight", arch.vocab_size, arch.hidden_size)
        yield model.rule(HEAD_KEY, weight, tp_axis=0, vocabulary=True)


def with_copies(rules: Iterable[Rule], copies: Mapping[str, Sequence[str]]) -> Iterator[Rule]:
    """The rules, with further tensors that repeat some of their values.

    `copies` names, for a Megatron key, the further Hugging Face tensors that hold the same.
    """
    return (replace(rule, copies=tuple(copies.get(rule.key, ()))) for rule in rules)


def with_names(rules: Iterable[Rule], **names: str) -> Iterator[Rule]:
    """The rules, with other words for these parts of their Hugging Face tensors' names."""
    for rule in rules:
        links = ((near, far, (names.get(part, part) for part in far.name.split("."))) for near, far in rule.links)
        yield replace(rule, links=tuple(Link(near, far._replace(name=".".join(parts))) for near, far, parts in links))


def attention(
    layer: Scope,
    name: str = "self_attn",
    norm: str = "input_layernorm",
    qkv: Sequence[Linear] | None = None,
    out: Linear | None = None,
) -> Iterator[Rule]:
    """The rules for one layer's attention.

    `qkv` and `out` are for projections that are not `q_proj`, `k_proj`, `v_proj` and `o_proj`.
    """
    arch, hidden = layer.arch, layer.arch.hidden_size
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    if arch.norms.before:
        yield from layer.norm("self_attention.linear_qkv.layer_norm_", norm)
    sizes = {"q": 2 * queries if arch.scores.output_gate else queries, "k": keys, "v": keys}
    parts = interleave(qkv or [layer.linear(f"{name}.{p}_proj", n, hidden) for p, n in sizes.items()], arch.kv_heads)
    if arch.scores.output_gate and arch.dialect == "megatron":
        parts = list(_gates_after_queries(parts, arch.head_dim))
    yield from layer.column("self_attention.linear_qkv", parts, arch.qkv_bias)
    for part, channels in (("q", queries), ("k", keys)) if arch.qk_norm else ():
        size, axis = (channels, 0) if arch.norms.qk_across_heads else (arch.head_dim, None)
        weight = layer.tensor(f"{name}.{part}_norm.weight", size)
        yield layer.rule(f"self_attention.{part}_layernorm.weight", weight, tp_axis=axis)
    if arch.scores.sinks:
        offsets = layer.tensor(f"{name}.sinks", arch.heads)
        yield layer.rule("self_attention.core_attention.softmax_offset", offsets, tp_axis=0)
    out = out or layer.linear(f"{name}.o_proj", hidden, queries)
    yield from layer.row("self_attention.linear_proj", out, arch.attention_output_bias)


def fused_qkv(layer: Scope, name: str, *, transposed: bool = False) -> list[Linear]:
    """One projection that holds all queries, then all keys, then all values."""
    arch = layer.arch
    sizes = [heads * arch.head_dim for heads in (arch.heads, arch.kv_heads, arch.kv_heads)]
    return layer.linear(name, sum(sizes), arch.hidden_size, transposed=transposed).split(*sizes)


def interleave(tensors: Iterable[Rows], groups: int) -> list[Rows]:
    """Each tensor's share of the first group, then each one's share of the second, and so on."""
    shares = [(tensor, tensor.size[0] // groups) for tensor in tensors]
    return [tensor.rows(group * share, share) for group in range(groups) for tensor, share in shares]


def _gates_after_queries(parts: Sequence[Linear], head_dim: int) -> Iterator[Linear]:
    """Lays out a query projection that also holds the output gates.

    Hugging Face follows each query head with its gate. Megatron has a group's queries, then their gates.
    """
    for gated, key, value in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        heads = gated.chunks(gated.size[0] // head_dim)
        yield from (*heads[::2], *heads[1::2], key, value)


def norms_after(layer: Scope, attention_norm: str, mlp_norm: str) -> Iterator[Rule]:
    yield from layer.norm("post_self_attn_layernorm.", attention_norm)
    yield from layer.norm("post_mlp_layernorm.", mlp_norm)


def mlp(
    layer: Scope, name: str = "mlp", norm: str = "post_attention_layernorm", linears: Sequence[Linear] | None = None
) -> Iterator[Rule]:
    """The rules for a dense MLP.

    `linears` are the gate, if there is one, the up and the down projection, where they have other names.
    """
    arch = layer.arch
    assert arch.ffn_size is not None
    if arch.norms.before:
        yield from layer.norm("mlp.linear_fc1.layer_norm_", norm, local="pre_mlp_layernorm." if arch.latent else None)
    yield from _mlp(layer, "mlp.", linears or _projections(layer, name, GATE_UP_DOWN, arch.ffn_size), arch.mlp_bias)


def fused_gate_up(layer: Scope, name: str = "mlp") -> list[Linear]:
    """The linears of an `mlp` whose `gate_up_proj` holds all gate rows, then all up rows."""
    size, hidden = layer.arch.ffn_size, layer.arch.hidden_size
    assert size is not None
    gate_up = layer.linear(f"{name}.gate_up_proj", 2 * size, hidden)
    return [*gate_up.chunks(2), layer.linear(f"{name}.down_proj", hidden, size)]


def router(
    layer: Scope, name: str, norm: str = "post_attention_layernorm", balancing_bias: str | Window | None = None
) -> Iterator[Rule]:
    arch, moe = layer.arch, layer.arch.moe
    assert moe is not None
    if arch.norms.before:
        yield from layer.norm("pre_mlp_layernorm.", norm, local=None if arch.latent else "mlp.linear_fc1.layer_norm_")
    gate = layer.linear(name, moe.experts, arch.hidden_size)
    yield layer.rule("mlp.router.weight", gate.weight)
    yield from layer.bias("mlp.router.bias", [gate.bias], moe.biased)
    if moe.routing.balancing_bias:
        bias = balancing_bias or f"{name}.e_score_correction_bias"
        bias = layer.tensor(bias, moe.experts) if isinstance(bias, str) else bias
        yield layer.rule("mlp.router.expert_bias", bias, never_rounded=True)


def latent_projections(layer: Scope, name: str) -> Iterator[Rule]:
    """The rules for the projections before and after the routed experts, if those work at a width of their own."""
    if latent := layer.arch.moe and layer.arch.moe.latent_size:
        shape = (latent, layer.arch.hidden_size)
        for module, own in (("fc1_latent_proj", shape), ("fc2_latent_proj", shape[::-1])):
            yield layer.rule(f"mlp.{module}.weight", layer.linear(f"{name}.{module}", *own).weight)


def shared_expert(layer: Scope, name: str, linears: Sequence[Linear] | None = None) -> Iterator[Rule]:
    """The rules for the shared expert, if the model has one. Its gate is `<name>_gate`. `linears` are as in `mlp`."""
    if shared := layer.arch.moe and layer.arch.moe.shared:
        linears = linears or _projections(layer, name, GATE_UP_DOWN, shared.ffn_size)
        yield from _mlp(layer, "mlp.shared_experts.", linears, False)
        if shared.gated:
            gate = layer.tensor(f"{name}_gate.weight", 1, layer.arch.hidden_size)
            yield layer.rule("mlp.shared_experts.gate_weight", gate)


def separate_experts(layer: Scope, name: str, projections: Sequence[str] = GATE_UP_DOWN) -> Iterator[Rule]:
    """The rules for experts with a tensor for each projection, `<name>.<expert>.<projection>.weight`."""
    assert layer.arch.moe is not None
    size, width = layer.arch.moe.ffn_size, layer.arch.moe.latent_size
    yield from _experts(layer, lambda expert: _projections(layer, f"{name}.{expert}", projections, size, width))


def fused_experts(
    layer: Scope, gate_up: str, down: str, *, transposed: bool = False, interleaved: bool = False
) -> Iterator[Rule]:
    """All experts in two tensors: [experts, gate rows + up rows, hidden] and [experts, hidden, ffn].

    `transposed` swaps the last two axes, and with `interleaved` gate and up rows alternate.
    """
    moe = layer.arch.moe
    assert moe is not None
    size, count, hidden = moe.ffn_size, moe.experts, moe.latent_size or layer.arch.hidden_size

    def linear(name: str, expert: int, *shape: int) -> Linear:
        weight = layer.tensor(name, count, *(shape[::-1] if transposed else shape)).at(expert)
        bias = layer.tensor(f"{name}_bias", count, shape[0]).at(expert)
        return Linear(weight.transposed() if transposed else weight, bias)

    def linears_of(expert: int) -> list[Linear]:
        if not layer.arch.activation.gated:
            return [linear(gate_up, expert, size, hidden), linear(down, expert, hidden, size)]
        first = linear(gate_up, expert, 2 * size, hidden)
        halves = [first.rows(0, size, 2), first.rows(1, size, 2)] if interleaved else first.chunks(2)
        return [*halves, linear(down, expert, hidden, size)]

    yield from _experts(layer, linears_of)


def stacked_experts(layer: Scope, name: str) -> Iterator[Rule]:
    """All experts in three tensors of [experts, outputs, inputs], as `<name>.gate_proj.weight`."""
    moe = layer.arch.moe
    assert moe is not None

    def linears_of(expert: int) -> list[Linear]:
        plain = _projections(layer, name, GATE_UP_DOWN, moe.ffn_size)
        return [Linear(Window.of(own.weight.name, (moe.experts, *own.size)).at(expert), own.bias) for own in plain]

    yield from _experts(layer, linears_of)


def _experts(layer: Scope, linears_of: Callable[[int], Sequence[Linear]]) -> Iterator[Rule]:
    assert layer.arch.moe is not None
    for expert in range(layer.arch.moe.experts):
        yield from _mlp(layer, "", linears_of(expert), layer.arch.moe.biased, expert)


def projections(layer: Scope, name: str, modules: Sequence[str]) -> list[Linear]:
    """The linears of an `mlp` whose modules have these names. The last is the down projection."""
    assert layer.arch.ffn_size is not None
    return _projections(layer, name, modules, layer.arch.ffn_size)


def _projections(
    layer: Scope, name: str, projections: Sequence[str], size: int, width: int | None = None
) -> list[Linear]:
    hidden = width or layer.arch.hidden_size
    *first, down = projections if layer.arch.activation.gated else projections[-2:]
    return [*(layer.linear(f"{name}.{p}", size, hidden) for p in first), layer.linear(f"{name}.{down}", hidden, size)]


def _mlp(layer: Scope, key: str, linears: Sequence[Linear], biased: bool, expert: int | None = None) -> Iterator[Rule]:
    *first, down = linears
    yield from layer.column(f"{key}linear_fc1", first, biased, expert=expert, gated=layer.arch.activation.gated)
    yield from layer.row(f"{key}linear_fc2", down, biased, expert=expert)
