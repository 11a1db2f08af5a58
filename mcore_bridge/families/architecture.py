"""What a model computes, in terms that belong to neither format."""

from dataclasses import dataclass, field, fields
from typing import Any

from mcore_bridge.families.rope import Rope


@dataclass(frozen=True)
class Moe:
    experts: int
    top_k: int
    ffn_size: int
    layers: tuple[int, ...]  # the layers that have experts; the others have a plain MLP
    normalize_top_k: bool = True  # the chosen experts' weights sum to one
    aux_loss_coeff: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class SlidingWindow:
    size: int  # counts the current token
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0
    logits_divisor: float = 1.0


@dataclass(frozen=True)
class Head:
    """A value or classification head, in the place of the language-model head."""

    labels: int
    per_token: bool = False  # transformers' token classifier, which has a bias


@dataclass(frozen=True)
class Architecture:
    """Two equal architectures compute the same function of the same weights.

    Settings that only matter to training are left out of the comparison.
    """

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_size: int | None  # None if no layer has a plain MLP
    vocab_size: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    softmax_scale: float | None = None  # None: 1 / sqrt(head_dim)
    window: SlidingWindow | None = None
    moe: Moe | None = None
    head: Head | None = None
    multipliers: Multipliers = Multipliers()
    max_positions: int = field(default=2048, compare=False)
    attention_dropout: float = field(default=0.0, compare=False)

    @property
    def all_linears_biased(self) -> bool:
        """Megatron has one switch for QKV's bias, and one for the biases of all linear layers together."""
        return self.attention_output_bias or self.mlp_bias

    @property
    def uniform_layers(self) -> bool:
        return self.moe is None or len(self.moe.layers) == self.layers

    def has_experts(self, layer: int) -> bool:
        return self.moe is not None and layer in self.moe.layers

    def differences(self, other: "Architecture") -> dict[str, tuple[Any, Any]]:
        pairs = {f.name: (getattr(self, f.name), getattr(other, f.name)) for f in fields(self) if f.compare}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
