"""The gated delta net: its block in both dialects, and its settings in a config."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.layers import Block
from mcore_bridge.mapping.rules import Rule

if TYPE_CHECKING:
    from mcore_bridge.architecture.blocks import Linear, Scope
    from mcore_bridge.architecture.definition import Architecture

PARTS = ("query", "key", "value", "z", "beta", "alpha")
_NAME = "linear_attn"

# For each of the PARTS, each key head's rows of it.
Inputs = Mapping[str, Sequence["Linear"]]


@dataclass(frozen=True)
class DeltaNet(Block):
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    kernel_size: int
    by_head: bool = field(default=True, compare=False)  # the order of the rows of its Hugging Face projections
    sigmoid_gate: bool = False  # on its output, in the place of SiLU

    title = "gated delta net"
    replaces = "attention"
    module = "delta_net"
    letter = "G"
    recurrent = True

    def rules(self, layer: "Scope") -> Iterator[Rule]:
        return _delta_net(layer, _NAME, (_inputs_by_head if self.by_head else _inputs_by_part)(layer, _NAME))

    def megatron_args(self, arch: "Architecture") -> dict[str, Any]:
        return {
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": [int(layer in self.layers) for layer in range(arch.layers)],
            "linear_num_key_heads": self.key_heads,
            "linear_key_head_dim": self.key_dim,
            "linear_num_value_heads": self.value_heads,
            "linear_value_head_dim": self.value_dim,
            "linear_conv_kernel_dim": self.kernel_size,
        }

    def split_sizes(self, arch: "Architecture") -> dict[str, int]:
        return {"key heads of the delta net": self.key_heads}

    def gaps(self, arch: "Architecture") -> Iterator[str]:
        yield from ["a sigmoid for the gate of the delta net"] if self.sigmoid_gate else ()


def with_delta_net(arch: "Architecture", config: Config, by_head: bool) -> "Architecture":
    kinds = config.items("layer_types") or [
        "linear_attention" if (layer + 1) % config.count("full_attention_interval", 4) else "full_attention"
        for layer in range(arch.layers)
    ]
    if len(kinds) != arch.layers or any(kind not in ("full_attention", "linear_attention") for kind in kinds):
        config.refuse("layer_types", "It must give full_attention or linear_attention for each layer.")
    net = DeltaNet(
        layers=tuple(layer for layer, kind in enumerate(kinds) if kind == "linear_attention"),
        key_heads=config.count("linear_num_key_heads"),
        key_dim=config.count("linear_key_head_dim"),
        value_heads=config.count("linear_num_value_heads"),
        value_dim=config.count("linear_value_head_dim"),
        kernel_size=config.count("linear_conv_kernel_dim"),
        by_head=by_head,
    )
    if net.value_heads % net.key_heads:
        config.refuse("linear_num_value_heads", "It must be a multiple of linear_num_key_heads.")
    if not net.layers:
        detail = "Without a linear_attention layer, a checkpoint would not show its dialect."
        config.defer("layer_types", detail, {"layer_types": kinds})
        return arch
    return replace(arch, delta_net=net)


def write_delta_net(arch: "Architecture") -> dict[str, Any]:
    if (net := arch.delta_net) is None:
        return {}
    return {
        "layer_types": ["linear_attention" if n in net.layers else "full_attention" for n in range(arch.layers)],
        "linear_num_key_heads": net.key_heads,
        "linear_key_head_dim": net.key_dim,
        "linear_num_value_heads": net.value_heads,
        "linear_value_head_dim": net.value_dim,
        "linear_conv_kernel_dim": net.kernel_size,
    }


def _net_and_sizes(layer: "Scope") -> tuple[DeltaNet, list[int]]:
    """The delta net's settings, and the size of each of one key head's PARTS."""
    net = layer.arch.delta_net
    assert net is not None
    values = net.value_heads // net.key_heads
    return net, [net.key_dim, net.key_dim, values * net.value_dim, values * net.value_dim, values, values]


def _inputs_by_head(layer: "Scope", name: str) -> Inputs:
    """`in_proj_qkvz` and `in_proj_ba`, each with one key head's parts after another's."""
    net, sizes = _net_and_sizes(layer)
    qkvz, ba = (
        layer.linear(f"{name}.in_proj_{suffix}", net.key_heads * sum(own), layer.arch.hidden_size).chunks(net.key_heads)
        for suffix, own in (("qkvz", sizes[:4]), ("ba", sizes[4:]))
    )
    heads = [(*first.split(*sizes[:4]), *second.split(*sizes[4:])) for first, second in zip(qkvz, ba, strict=True)]
    return dict(zip(PARTS, zip(*heads, strict=True), strict=True))


def _inputs_by_part(layer: "Scope", name: str) -> Inputs:
    """`in_proj_qkv`, `_z`, `_b` and `_a`, each with all heads of one part after all heads of another."""
    net, sizes = _net_and_sizes(layer)
    totals, hidden = [net.key_heads * size for size in sizes], layer.arch.hidden_size
    linears = layer.linear(f"{name}.in_proj_qkv", sum(totals[:3]), hidden).split(*totals[:3])
    linears += (layer.linear(f"{name}.in_proj_{p}", n, hidden) for p, n in zip("zba", totals[3:], strict=True))
    return {part: linear.chunks(net.key_heads) for part, linear in zip(PARTS, linears, strict=True)}


def _delta_net(layer: "Scope", name: str, inputs: Inputs, norm: str = "input_layernorm") -> Iterator[Rule]:
    (net, sizes), arch = _net_and_sizes(layer), layer.arch
    heads, stock = range(net.key_heads), arch.dialect == "megatron"
    conv = layer.tensor(f"{name}.conv1d.weight", net.key_heads * sum(sizes[:3]), 1, net.kernel_size)
    kernels = {
        part: [conv.rows(net.key_heads * sum(sizes[:index]) + head * sizes[index], sizes[index]) for head in heads]
        for index, part in enumerate(PARTS[:3])
    }
    weights = {part: [linear.weight for linear in inputs[part]] for part in PARTS}
    if arch.norms.before:
        yield from layer.norm("self_attention.in_proj.layer_norm_", norm)
    for key, parts in (("self_attention.in_proj.weight", weights), ("self_attention.conv1d.weight", kernels)):
        if stock:
            yield from (layer.rule(f"{key}.{part}", *rows, tp_axis=0) for part, rows in parts.items())
        else:
            yield layer.rule(key, *(rows[head] for head in heads for rows in parts.values()), tp_axis=0)
    for key in ("A_log", "dt_bias"):
        yield layer.rule(f"self_attention.{key}", layer.tensor(f"{name}.{key}", net.value_heads), tp_axis=0)
    # The one norm that Hugging Face does not centre on zero. Megatron centres all or none.
    offset = -1.0 if stock and arch.norms.zero_centered else 0.0
    yield layer.rule(
        "self_attention.out_norm.weight", layer.tensor(f"{name}.norm.weight", net.value_dim), offset=offset
    )
    out = layer.linear(f"{name}.out_proj", arch.hidden_size, net.value_heads * net.value_dim)
    yield layer.rule("self_attention.out_proj.weight", out.weight, tp_axis=1)
