"""The blocks that families are made of. Each gives the rules of one part of a model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mcore_bridge.families.architecture import Architecture
from mcore_bridge.mapping.links import Window
from mcore_bridge.mapping.rules import Rule, stack_rows

GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Scope:
    """Where rules are being written: the whole model, or a layer and its prefix in Hugging Face."""

    arch: Architecture
    prefix: str = ""
    layer: int | None = None

    def tensor(self, name: str, *shape: int) -> Window:
        return Window.of(self.prefix + name, shape)

    def rule(self, key: str, *pieces: Window, **traits: Any) -> Rule:
        """The Megatron parameter `key` is these pieces of Hugging Face tensors, one below the other."""
        shape, links = stack_rows(pieces)
        return Rule(key, shape, links, self.layer, **traits)

    def bias(self, key: str, pieces: Sequence[Window], present: bool, **traits: Any) -> Iterator[Rule]:
        """A linear layer's bias. Where only Megatron has one, it is zero."""
        if present:
            yield self.rule(key, *pieces, **traits)
        elif self.arch.all_linears_biased:
            yield Rule(key, (sum(piece.size[0] for piece in pieces),), (), self.layer, **traits)


def embedding(model: Scope, name: str = "model.embed_tokens") -> Iterator[Rule]:
    weight = model.tensor(f"{name}.weight", model.arch.vocab_size, model.arch.hidden_size)
    yield model.rule("embedding.word_embeddings.weight", weight, tp_axis=0, vocabulary=True)


def output(model: Scope, norm: str = "model.norm", head: str = "lm_head") -> Iterator[Rule]:
    arch = model.arch
    yield model.rule("decoder.final_layernorm.weight", model.tensor(f"{norm}.weight", arch.hidden_size))
    if arch.head:
        yield model.rule("output_layer.weight", model.tensor("score.weight", arch.head.labels, arch.hidden_size))
        if arch.head.per_token:
            yield model.rule("output_layer.bias", model.tensor("score.bias", arch.head.labels))
    elif not arch.tied_embeddings:
        weight = model.tensor(f"{head}.weight", arch.vocab_size, arch.hidden_size)
        yield model.rule("output_layer.weight", weight, tp_axis=0, vocabulary=True)


def attention(layer: Scope, name: str = "self_attn", norm: str = "input_layernorm") -> Iterator[Rule]:
    arch, hidden = layer.arch, layer.arch.hidden_size
    yield layer.rule("self_attention.linear_qkv.layer_norm_weight", layer.tensor(f"{norm}.weight", hidden))

    def qkv(kind: str, *columns: int) -> list[Window]:
        heads = {"q": arch.heads, "k": arch.kv_heads, "v": arch.kv_heads}
        tensors = [layer.tensor(f"{name}.{p}_proj.{kind}", n * arch.head_dim, *columns) for p, n in heads.items()]
        return interleave(tensors, arch.kv_heads)

    yield layer.rule("self_attention.linear_qkv.weight", *qkv("weight", hidden), tp_axis=0)
    yield from layer.bias("self_attention.linear_qkv.bias", qkv("bias"), arch.qkv_bias, tp_axis=0)
    if arch.qk_norm:
        for part in "qk":
            weight = layer.tensor(f"{name}.{part}_norm.weight", arch.head_dim)
            yield layer.rule(f"self_attention.{part}_layernorm.weight", weight)
    weight = layer.tensor(f"{name}.o_proj.weight", hidden, arch.heads * arch.head_dim)
    yield layer.rule("self_attention.linear_proj.weight", weight, tp_axis=1)
    bias = layer.tensor(f"{name}.o_proj.bias", hidden)
    yield from layer.bias("self_attention.linear_proj.bias", [bias], arch.attention_output_bias)


def interleave(tensors: Iterable[Window], groups: int) -> list[Window]:
    """Each tensor's share of the first group, then each one's share of the second, and so on."""
    shares = [(tensor, tensor.size[0] // groups) for tensor in tensors]
    return [tensor.rows(group * share, share) for group in range(groups) for tensor, share in shares]


def mlp(layer: Scope, name: str = "mlp", norm: str = "post_attention_layernorm") -> Iterator[Rule]:
    arch = layer.arch
    assert arch.ffn_size is not None
    yield layer.rule("mlp.linear_fc1.layer_norm_weight", layer.tensor(f"{norm}.weight", arch.hidden_size))
    weights = _projections(layer, name, GATE_UP_DOWN, arch.ffn_size)
    yield from _gated_mlp(layer, "mlp.", weights, biased=arch.mlp_bias)


def router(layer: Scope, name: str, norm: str = "post_attention_layernorm") -> Iterator[Rule]:
    arch = layer.arch
    assert arch.moe is not None
    weight = layer.tensor(f"{norm}.weight", arch.hidden_size)
    yield layer.rule("pre_mlp_layernorm.weight", weight, local_key="mlp.linear_fc1.layer_norm_weight")
    yield layer.rule("mlp.router.weight", layer.tensor(f"{name}.weight", arch.moe.experts, arch.hidden_size))
    yield from layer.bias("mlp.router.bias", [layer.tensor(f"{name}.bias", arch.moe.experts)], False)


def separate_experts(layer: Scope, name: str, projections: Sequence[str] = GATE_UP_DOWN) -> Iterator[Rule]:
    """Experts with three tensors each, `<name>.<expert>.<projection>.weight`."""
    assert layer.arch.moe is not None
    size = layer.arch.moe.ffn_size
    yield from _experts(layer, lambda expert: _projections(layer, f"{name}.{expert}", projections, size))


def fused_experts(layer: Scope, gate_up: str, down: str) -> Iterator[Rule]:
    """All experts in two tensors: [experts, gate rows + up rows, hidden] and [experts, hidden, ffn]."""
    moe, hidden = layer.arch.moe, layer.arch.hidden_size
    assert moe is not None
    size = moe.ffn_size
    first = layer.tensor(gate_up, moe.experts, 2 * size, hidden)
    second = layer.tensor(down, moe.experts, hidden, size)
    yield from _experts(layer, lambda e: (first.at(e).rows(0, size), first.at(e).rows(size, size), second.at(e)))


def _experts(layer: Scope, weights_of: Callable[[int], Sequence[Window]]) -> Iterator[Rule]:
    assert layer.arch.moe is not None
    for expert in range(layer.arch.moe.experts):
        yield from _gated_mlp(layer, "", weights_of(expert), biased=False, expert=expert)


def _projections(layer: Scope, name: str, projections: Sequence[str], size: int) -> list[Window]:
    hidden = layer.arch.hidden_size
    shapes = ((size, hidden), (size, hidden), (hidden, size))
    return [layer.tensor(f"{name}.{p}.weight", *shape) for p, shape in zip(projections, shapes, strict=True)]


def _gated_mlp(
    layer: Scope, key: str, weights: Sequence[Window], biased: bool, expert: int | None = None
) -> Iterator[Rule]:
    gate, up, down = weights
    yield layer.rule(f"{key}linear_fc1.weight", gate, up, expert=expert, tp_axis=0, gated=True)
    yield layer.rule(f"{key}linear_fc2.weight", down, expert=expert, tp_axis=1)
    if layer.arch.all_linears_biased:
        gate, up, down = (Window.of(w.name.removesuffix("weight") + "bias", w.size[:1]) for w in weights)
        yield from layer.bias(f"{key}linear_fc1.bias", [gate, up], biased, expert=expert, tp_axis=0, gated=True)
        yield from layer.bias(f"{key}linear_fc2.bias", [down], biased, expert=expert)
