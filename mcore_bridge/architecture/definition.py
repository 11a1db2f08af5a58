"""What a model computes, in terms that belong to neither format."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from mcore_bridge.architecture.delta_net import DeltaNet
from mcore_bridge.architecture.layers import MTP, Block, NoAttention, Place, Unlike
from mcore_bridge.architecture.rope import Rope
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.boxes import Shape

Dialect = Literal["megatron", "swift", "megatron-bridge"]


@dataclass(frozen=True)
class ExpertGroups:
    """A token may go only to experts of the `chosen` best groups."""

    count: int
    chosen: int
    judged_by: int  # a group's score is the sum of this many of its best experts' scores


@dataclass(frozen=True)
class Routing:
    sigmoid: bool = False  # in the place of a softmax
    balancing_bias: bool = False  # added to the scores only to choose the experts
    scale: float = 1.0
    groups: ExpertGroups | None = None
    sqrt_softplus: bool = False  # in the place of a softmax

    @property
    def softmax(self) -> bool:
        return not (self.sigmoid or self.sqrt_softplus)


@dataclass(frozen=True)
class SharedExpert:
    ffn_size: int
    gated: bool = False  # its output is scaled by a sigmoid of the token


@dataclass(frozen=True)
class Moe:
    experts: int
    top_k: int
    ffn_size: int
    layers: tuple[int, ...]  # the layers that have experts; the others have a plain MLP
    normalize_top_k: bool = True  # the chosen experts' weights sum to one
    aux_loss_coeff: float = field(default=0.0, compare=False)
    routing: Routing = Routing()
    shared: SharedExpert | None = None
    biased: bool = False  # the router and the experts
    latent_size: int | None = None  # set if the routed experts work on tokens that are projected to this width


@dataclass(frozen=True)
class LatentAttention:
    """The sizes of multi-head latent attention.

    Queries and keys have `plain_dim + rope_dim` channels a head. Values have the architecture's `head_dim`.
    """

    q_rank: int | None
    kv_rank: int
    plain_dim: int
    rope_dim: int
    norm_eps: float = 1e-6  # of the two latents; transformers does not take it from the config


@dataclass(frozen=True)
class Scores:
    """What attention does besides a softmax of scaled products."""

    sinks: bool = False  # a learned score for each head that attends to nothing
    cap: float | None = None
    output_gate: bool = False


@dataclass(frozen=True)
class Norms:
    layer_norm: bool = False  # with a mean and a bias, in the place of RMSNorm
    zero_centered: bool = False  # scales by 1 + weight
    before: bool = True  # on the input of attention and of the MLP
    after: bool = False  # on their output, before it joins the residual
    qk_across_heads: bool = False  # one norm of all heads' channels, rather than one of each head's


@dataclass(frozen=True)
class Activation:
    function: Literal["silu", "gelu_tanh", "quick_gelu", "relu2"] = "silu"
    gated: bool = True
    limit: float | None = None  # clamps the gate from above, and the other half on both sides
    offset: float = 0.0  # added to that other half


@dataclass(frozen=True)
class SlidingWindow:
    size: int  # counts the current token
    layers: tuple[int, ...]
    rope_theta: float | None = None  # set if these layers have an unscaled rope of their own


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0
    logits_divisor: float = 1.0
    logits_cap: float | None = None


@dataclass(frozen=True)
class Head:
    """A value or classification head, in the place of the language-model head."""

    labels: int
    per_token: bool = False  # transformers' token classifier, which has a bias


@dataclass(frozen=True)
class SampleImage:
    """The sizes of a small input that the tower takes."""

    pixels: Shape
    tokens: int
    grid: Shape | None = None  # of its patches, or of its pixels
    grid_input: str = field(default="image_grid_thw", compare=False)  # the processor's name for that


@dataclass(frozen=True)
class FusedQkv:
    """A tower's linear layer that transformers holds as three, with each head's queries and keys in another order."""

    name: str
    parts: tuple[str, str, str]
    heads: int
    width: int  # of each part

    def holds(self, name: str) -> bool:
        """Whether a name is that of such a layer, or of one of its tensors."""
        return f".{self.name}." in f"{name}."

    def rows(self) -> dict[str, list[range]]:
        """Each part's rows in the whole. The files pair neighbours for the rope, and transformers a head's halves."""
        size, head = self.width, self.width // self.heads
        halves = [range(start + odd, start + head, 2) for start in range(0, 2 * size, head) for odd in (0, 1)]
        spans = halves[: 2 * self.heads], halves[2 * self.heads :], [range(2 * size, 3 * size)]
        return dict(zip(self.parts, spans, strict=True))


@dataclass(frozen=True)
class Tower:
    """The modules of transformers' base model that turn images into tokens."""

    prefix: str  # of their tensors' names in a Hugging Face checkpoint
    tensors: tuple[tuple[str, Shape], ...] = field(repr=False)
    image_token: int
    rope_axes: tuple[int, ...]  # for each frequency, whether it counts time, height or width; empty for a plain rope
    sample: SampleImage
    config: Mapping[str, Any] = field(compare=False, repr=False)  # the whole config.json
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)  # of the tower itself, for `verify`
    # The rest follow from the family and from those settings.
    both_ways: tuple[int, ...] = field(default=(), compare=False)  # the layers in which an image sees all of itself
    marked_by: str | None = field(default=None, compare=False)  # transformers' input that tells an image's tokens
    other_tokens: tuple[int, ...] = field(default=(), compare=False)  # those that stand for a video or for sound
    stand_in: int | None = field(default=None, compare=False)  # the token that is looked up for any of those
    idle: tuple[str, ...] = field(default=(), compare=False)  # the modules that are carried, and never run
    fused: FusedQkv | None = field(default=None, compare=False)
    published: Callable[[str], str] = field(default=str, compare=False, repr=False)  # as the family's


@dataclass(frozen=True)
class Architecture:
    """What a model computes. Two equal architectures compute the same function of the same weights.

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
    norms: Norms = Norms()
    activation: Activation = Activation()
    scores: Scores = Scores()
    latent: LatentAttention | None = None
    delta_net: DeltaNet | None = None
    tower: Tower | None = None
    learned_positions: bool = False
    mtp_layers: int = 0  # for multi-token prediction: each is like the last layer, with full attention
    dialect: Dialect = field(default="megatron", compare=False)  # whose order of rows, where two are in use
    max_positions: int = field(default=2048, compare=False)
    attention_dropout: float = field(default=0.0, compare=False)
    # The rest are internal: a family outside the package must not depend on them.
    # The config's settings that Megatron lacks. The other fields then describe the tensors, but not all the function.
    deferred: Mapping[str, Any] = field(default_factory=dict, hash=False)
    refusal: str = field(default="", compare=False)  # the error that names the first of those
    more_blocks: tuple[Block, ...] = ()  # those that have no field of their own
    unlike: tuple[Unlike, ...] = ()
    hybrid: bool = field(default=False, compare=False)  # Megatron's model for it has one block to a layer
    halved: bool = field(default=False, compare=False)  # it is that model too, with two layers for each of these

    def require_megatron(self) -> None:
        """Refuse the settings that Megatron lacks. Each job that reads, writes or builds a Megatron model calls it."""
        if self.refusal:
            raise BridgeError(self.refusal)

    @property
    def all_linears_biased(self) -> bool:
        """Whether all linear layers have biases.

        Megatron has one switch for QKV's bias, and one for the biases of all linear layers together.
        """
        return self.attention_output_bias or self.mlp_bias or (self.moe is not None and self.moe.biased)

    @property
    def uniform_layers(self) -> bool:
        """Whether all layers have the same parameters, so that Megatron can stack them."""
        partial = (len({*block.layers} - {MTP}) < self.layers for block in self.blocks if block.changes_parameters)
        mixed = self.moe is not None and len(self.moe.layers) < self.layers
        return not (self.delta_net or self.hybrid or self.halved or self.unlike or mixed or any(partial))

    def has_experts(self, layer: int) -> bool:
        return self.moe is not None and layer in self.moe.layers

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.delta_net, *self.more_blocks) if self.delta_net else self.more_blocks

    def with_blocks(self, *blocks: Block) -> "Architecture":
        """The architecture with these blocks too, less those that are in no layer."""
        return replace(self, more_blocks=(*self.more_blocks, *(block for block in blocks if block.layers)))

    def with_unlike(self, layers: Iterable[int], **changes: Any) -> "Architecture":
        """The architecture with other values for these fields in these layers."""
        changes = {name: value for name, value in changes.items() if value != getattr(self, name)}
        own = Unlike(tuple(layers), changes)
        return replace(self, unlike=(*self.unlike, own)) if own.layers and changes else self

    def blocks_at(self, layer: int | None) -> list[Block]:
        """None stands for the layers for multi-token prediction, here and below."""
        return [block for block in self.blocks if (MTP if layer is None else layer) in block.layers]

    def block_in(self, place: Place, layer: int | None) -> Block | None:
        """The block that takes a plain part's place in a layer."""
        return next((block for block in self.blocks_at(layer) if block.replaces == place), None)

    def lacks(self, place: Place, layer: int | None) -> bool:
        return isinstance(self.block_in(place, layer), NoAttention)

    def at(self, layer: int | None) -> "Architecture":
        """The architecture with one layer's own sizes and settings."""
        own = [unlike.changes for unlike in self.unlike if (MTP if layer is None else layer) in unlike.layers]
        return replace(self, **{name: value for changes in own for name, value in changes.items()}) if own else self

    @property
    def kinds_of_layer(self) -> list["Architecture"]:
        """`at` for all layers, with each result once."""
        return list(dict.fromkeys(map(self.at, (*range(self.layers), None)))) if self.unlike else [self]

    @property
    def streams(self) -> int:
        return max((block.streams for block in self.more_blocks), default=1)

    @property
    def streams_in_mtp(self) -> bool:
        return any(block.streams > 1 for block in self.blocks_at(None))

    @property
    def in_hybrid_model(self) -> bool:
        return self.hybrid or self.halved

    @property
    def recurrent_block(self) -> Block | None:
        return next((block for block in self.blocks if block.recurrent), None)

    def counting_block(self, length: int) -> Block | None:
        """A block that, in a row of this length, depends on where in the row a token is."""
        return next((block for block in self.blocks if block.counts_places and length > (block.reach or 0)), None)

    def differences(self, other: "Architecture") -> dict[str, tuple[Any, Any]]:
        pairs = {f.name: (getattr(self, f.name), getattr(other, f.name)) for f in fields(self) if f.compare}
        return {name: pair for name, pair in pairs.items() if not _equal(*pair)}


def _equal(ours: Any, theirs: Any) -> bool:
    """Two ways to work out one number, as for `1 / sqrt(n)`, may differ in its last digit."""
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-14)
    return bool(ours == theirs)
