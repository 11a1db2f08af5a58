"""Layers for multi-token prediction, which Megatron keeps beside the decoder."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import MTP, Block
from mcore_bridge.mapping.layout import EMBEDDING_KEY, HEAD_KEY
from mcore_bridge.mapping.links import Link
from mcore_bridge.mapping.rules import Rule


@dataclass(frozen=True)
class MtpNames:
    """Where a family keeps its layers for multi-token prediction.

    In a name, `{n}` counts these layers from 0, and `{after}` counts on from the decoder's. Where attention and
    the MLP are numbered as a layer each, `{even}` is the first and `{odd}` the second.
    """

    count_key: str  # in the config
    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str | None  # None: it takes the decoder's
    embedding_copy: str | None = None
    head_copy: str | None = None
    head: str | None = None  # if it has one of its own
    hidden_first: bool = False  # in the projection's inputs; Megatron has the embedding first
    second_half: str | None = None  # the MLP's prefix, if it is not `layer`

    def layers(self, arch: Architecture) -> Iterator[Scope]:
        for n in range(arch.mtp_layers):
            yield Scope(arch.at(None), _name(self.layer, arch, n), key_prefix=f"mtp.layers.{n}.transformer_layer.")

    def mlp_of(self, layer: Scope) -> Scope:
        """The scope of a layer's MLP."""
        if layer.layer is not None or self.second_half is None:
            return layer
        prefixes = (_name(self.layer, layer.arch, n) for n in count())
        n = next(n for n, prefix in enumerate(prefixes) if prefix == layer.prefix)
        return replace(layer, prefix=_name(self.second_half, layer.arch, n))

    def rules(self, arch: Architecture) -> Iterator[Rule]:
        """The rules for the norms and the projection around each such layer."""
        hidden = arch.hidden_size
        for n in range(arch.mtp_layers):
            scope = Scope(arch, key_prefix=f"mtp.layers.{n}.")
            yield from scope.norm("enorm.", _name(self.embedding_norm, arch, n))
            yield from scope.norm("hnorm.", _name(self.hidden_norm, arch, n))
            projection = scope.linear(_name(self.projection, arch, n), hidden, 2 * hidden)
            rule = scope.rule("eh_proj.weight", projection.weight, tp_axis=0)
            yield _with_halves_swapped(rule) if self.hidden_first else rule
            if self.final_norm:
                yield from scope.norm("final_layernorm.", _name(self.final_norm, arch, n))
            if self.head:
                head = scope.linear(_name(self.head, arch, n), arch.vocab_size, hidden)
                yield scope.rule("own_head.weight", head.weight, tp_axis=0, vocabulary=True)

    def copies(self, arch: Architecture) -> dict[str, list[str]]:
        """Each layer shares the model's embedding and head, and some formats store them again."""
        embeddings, heads = (
            [_name(f"{name}.weight", arch, n) for n in range(arch.mtp_layers) if name]
            for name in (self.embedding_copy, self.head_copy)
        )
        if arch.tied_embeddings:
            embeddings += heads
        return {EMBEDDING_KEY: embeddings, HEAD_KEY: heads}

    def outer_tensors(self, arch: Architecture) -> list[str]:
        """One that tells where these layers lie, whether or not the config counts any."""
        return [_name(f"{self.projection}.weight", arch, 0)]

    def count_in(self, names: Container[str], arch: Architecture) -> int:
        """How many of these layers a Hugging Face checkpoint holds."""
        sign = f"{self.projection}.weight" if self.second_half else f"{self.layer}input_layernorm.weight"
        return next(n for n in count() if _name(sign, arch, n) not in names)


@dataclass(frozen=True)
class DecodersFinalNorm(Block):
    title = "layers for multi-token prediction that end with the decoder's norm"
    module = "mtp"
    changes_parameters = False


@dataclass(frozen=True)
class OwnHeads(Block):
    title = "layers for multi-token prediction that have heads of their own"
    module = "mtp"
    changes_parameters = False


def with_mtp_like(arch: Architecture, layer: int | None, dense_size: int | None = None) -> Architecture:
    """The architecture, with the attention of a decoder's `layer` in its layers for multi-token prediction.

    None stands for full attention with a rope. With `dense_size` they have a plain MLP.
    """
    own, every = arch if layer is None else arch.at(layer), tuple(range(arch.layers))
    changes = {name: getattr(own, name) for unlike in arch.unlike for name in unlike.changes}
    # Megatron looks these layers up in its lists for the decoder's, so all entries must agree.
    changes["window"] = replace(own.window, layers=every) if own.window and layer in own.window.layers else None
    changes["rope"] = replace(own.rope, skipped_layers=every if layer in own.rope.skipped_layers else ())
    return arch.with_unlike([MTP], **changes | ({"moe": None, "ffn_size": dense_size} if dense_size else {}))


def _with_halves_swapped(rule: Rule) -> Rule:
    ((near, far),), half = rule.links, rule.shape[1] // 2
    ours, theirs = ([side.transposed().rows(at, half).transposed() for at in (0, half)] for side in (near, far))
    return replace(rule, links=tuple(map(Link, ours, theirs[::-1])))


def count_in_megatron(names: Iterable[str]) -> int:
    return sum(name.endswith(".enorm.weight") for name in names)


def _name(pattern: str, arch: Architecture, n: int) -> str:
    return pattern.format(n=n, after=arch.layers + n, even=2 * n, odd=2 * n + 1)


AFTER_THE_DECODER = MtpNames(
    count_key="num_nextn_predict_layers",
    layer="model.layers.{after}.",
    embedding_norm="model.layers.{after}.enorm",
    hidden_norm="model.layers.{after}.hnorm",
    projection="model.layers.{after}.eh_proj",
    final_norm="model.layers.{after}.shared_head.norm",
    embedding_copy="model.layers.{after}.embed_tokens",
    head_copy="model.layers.{after}.shared_head.head",
)
IN_A_MODULE = MtpNames(
    count_key="mtp_num_hidden_layers",
    layer="mtp.layers.{n}.",
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    final_norm="mtp.norm",
)
# As DeepSeek's, with another name for the last norm and no copies.
WITHOUT_COPIES = replace(
    AFTER_THE_DECODER, final_norm="model.layers.{after}.final_layernorm", embedding_copy=None, head_copy=None
)
