"""What a layer is made of. The plain one is attention and then an MLP, and each `Block` departs from that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from mcore_bridge.mapping.rules import Rule

if TYPE_CHECKING:
    from mcore_bridge.architecture.blocks import Scope
    from mcore_bridge.architecture.definition import Architecture

Place = Literal["attention", "mlp"]
PLACES: tuple[Place, ...] = ("attention", "mlp")
MTP = -1  # In a list of layers, it stands for those for multi-token prediction.


@dataclass(frozen=True)
class Block:
    """A part that some layers have, with all that the rest of the package needs to know of it.

    A subclass adds its sizes as fields. Fields that only name its Hugging Face tensors are not compared.
    """

    layers: tuple[int, ...]

    title: ClassVar[str]  # in messages
    # The plain part whose place it takes. None if it changes or joins the plain parts.
    replaces: ClassVar[Place | None] = None
    # Its file in `modeling`, whose `complete_layer` and `complete_model` put it into Megatron's model.
    module: ClassVar[str | None] = None
    # Its letter in the pattern of Megatron's hybrid model, for the part that it replaces or else for attention.
    letter: ClassVar[str | None] = None
    # Whether a layer with it has other parameters than one without.
    changes_parameters: ClassVar[bool] = True
    # Whether it carries each token on to all later ones of its row, whatever the mask says.
    recurrent: ClassVar[bool] = False
    # Whether it goes by a token's place in its row, and so treats a second document in a row otherwise than the first.
    counts_places: ClassVar[bool] = False
    # Whether it hands values to later layers past the residual stream, which no pipeline stage passes on.
    spans_layers: ClassVar[bool] = False
    # Whether it takes latent attention's latents after their norms, which Megatron then cannot fuse into a linear.
    reads_latents: ClassVar[bool] = False
    # What it needs that Transformer Engine's layers cannot do, to follow "cannot".
    beyond_engine: ClassVar[str | None] = None
    # Switches of Megatron's config that lead its layers around the block.
    bypassed_by: ClassVar[tuple[str, ...]] = ()
    # The fields of `Parallel` that must be 1.
    unsplit: ClassVar[tuple[str, ...]] = ()
    # The first version of megatron-core that has its modules. Files convert without them.
    needs: ClassVar[tuple[int, int]] = (0, 0)
    # Whether it looks the tokens up, which only the first pipeline stage has.
    reads_tokens: ClassVar[bool] = False
    # Whether it has values for each token that no added token could be given.
    fixes_vocabulary: ClassVar[bool] = False
    # Whether any of its rules has `in_memory`.
    joined_in_memory: ClassVar[bool] = False

    @property
    def streams(self) -> int:
        """How many residual streams pass from layer to layer."""
        return 1

    @property
    def reach(self) -> int | None:
        """The number of tokens up to which it has no effect, if there is one."""
        return None

    def unreached(self, length: int) -> Iterator[tuple[str, int]]:
        """Its parts that have no effect on so few tokens, each with the number up to which it has none."""
        yield from [(self.title, self.reach)] if self.reach is not None and length <= self.reach else ()

    def rules(self, layer: "Scope") -> Iterator[Rule]:
        """Its parameters in one of its layers."""
        return iter(())

    def model_rules(self, model: "Scope", prefix: str) -> Iterator[Rule]:
        """Its parameters outside the layers. `prefix` is that of the decoder's Hugging Face tensors."""
        return iter(())

    def unused_tensors(self, prefix: str) -> Iterator[str]:
        """Glob patterns of Hugging Face tensors that a release may hold, and that the block leaves without use."""
        return iter(())

    def megatron_args(self, arch: "Architecture") -> dict[str, Any]:
        return {}

    def provider_args(self, arch: "Architecture") -> dict[str, Any]:
        """Its settings in Megatron-Bridge's own model of the family, beyond `megatron_args`."""
        return {}

    def split_sizes(self, arch: "Architecture") -> dict[str, int]:
        """The counts that tensor parallelism must divide, by their names in messages."""
        return {}

    def gaps(self, arch: "Architecture") -> Iterator[str]:
        """What it computes that no setting of megatron-core gives: all of it, unless a subclass says otherwise."""
        yield self.title


@dataclass(frozen=True)
class NoAttention(Block):
    title = "layers without attention"
    replaces: ClassVar[Place] = "attention"
    module = "absent"

    def gaps(self, arch: "Architecture") -> Iterator[str]:
        return iter(()) if arch.hybrid else super().gaps(arch)


@dataclass(frozen=True)
class NoMlp(NoAttention):
    title = "layers without an MLP"
    replaces = "mlp"


@dataclass(frozen=True)
class Unlike:
    """Layers that have other values than the rest for some fields of the `Architecture`, such as `head_dim`."""

    layers: tuple[int, ...]
    changes: Mapping[str, Any] = field(hash=False)
