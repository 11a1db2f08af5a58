"""Layers for multi-token prediction, which Megatron keeps beside the decoder."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from mcore_bridge.architecture.blocks import Scope
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.mapping.layout import EMBEDDING_KEY, HEAD_KEY
from mcore_bridge.mapping.rules import Rule


@dataclass(frozen=True)
class MtpNames:
    """Where a family keeps its layers for multi-token prediction.

    In a name, `{n}` counts these layers from 0, and `{after}` counts on from the decoder's.
    """

    count_key: str  # in the config
    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    embedding_copy: str | None = None
    head_copy: str | None = None

    def layers(self, arch: Architecture) -> Iterator[Scope]:
        for n in range(arch.mtp_layers):
            yield Scope(arch.at(None), _name(self.layer, arch, n), key_prefix=f"mtp.layers.{n}.transformer_layer.")

    def rules(self, arch: Architecture) -> Iterator[Rule]:
        """The rules for the norms and the projection around each such layer."""
        hidden = arch.hidden_size
        for n in range(arch.mtp_layers):
            scope = Scope(arch, key_prefix=f"mtp.layers.{n}.")
            yield from scope.norm("enorm.", _name(self.embedding_norm, arch, n))
            yield from scope.norm("hnorm.", _name(self.hidden_norm, arch, n))
            projection = scope.linear(_name(self.projection, arch, n), hidden, 2 * hidden)
            yield scope.rule("eh_proj.weight", projection.weight, tp_axis=0)
            yield from scope.norm("final_layernorm.", _name(self.final_norm, arch, n))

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
        return next(n for n in count() if _name(f"{self.layer}input_layernorm.weight", arch, n) not in names)


def count_in_megatron(names: Iterable[str]) -> int:
    return sum(name.endswith(".enorm.weight") for name in names)


def _name(pattern: str, arch: Architecture, n: int) -> str:
    return pattern.format(n=n, after=arch.layers + n)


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
