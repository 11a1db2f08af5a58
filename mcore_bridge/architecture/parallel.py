"""Parallel sizes, and whether a model and a world can be divided that way."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.errors import BridgeError, some_of


@dataclass(frozen=True)
class Parallel:
    """How a model is split over ranks. The fields are those of Megatron's `TransformerConfig`."""

    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    virtual_pipeline_model_parallel_size: int | None = None
    context_parallel_size: int = 1
    expert_model_parallel_size: int = 1
    expert_tensor_parallel_size: int | None = None  # None: as the tensor-parallel size
    num_layers_in_first_pipeline_stage: int | None = None
    num_layers_in_last_pipeline_stage: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (type(value) is not int or value < 1):
                raise BridgeError(f"{name} is {value!r}, but it must be a whole number of at least 1.")

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Parallel":
        return cls(**{f.name: options[f.name] for f in fields(cls) if options.get(f.name) is not None})

    @property
    def tensor(self) -> int:
        return self.tensor_model_parallel_size

    @property
    def virtual(self) -> int | None:
        """The number of virtual stages as Megatron takes it: None, not 1, if there are none."""
        return self.virtual_pipeline_model_parallel_size if self.virtual_pipeline_model_parallel_size != 1 else None

    @property
    def expert_tensor(self) -> int:
        return self.expert_tensor_parallel_size or self.tensor

    @property
    def smallest_world(self) -> int:
        dense = self.tensor * self.context_parallel_size
        sparse = self.expert_tensor * self.expert_model_parallel_size
        return self.pipeline_model_parallel_size * math.lcm(dense, sparse)

    def check_world(self, world_size: int) -> None:
        needed = self.smallest_world
        if world_size % needed:
            sizes = ", ".join(
                f"{name}={size}" for name, size in vars(self).items() if "parallel" in name and (size or 1) > 1
            )
            raise BridgeError(
                f"{sizes} cannot be laid over {world_size} process(es). Start {needed} or a multiple of it "
                f"(torchrun --nproc-per-node {needed}), or choose sizes whose product divides {world_size}."
            )

    def check_model(self, arch: Architecture, *, custom_pipeline: bool = False) -> None:
        """Refuse sizes that do not divide the model.

        `custom_pipeline`: other options place the layers, and Megatron checks those itself.
        """
        for block in arch.blocks:
            for name in (name for name in block.unsplit if getattr(self, name) > 1):
                raise BridgeError(f"This model has {block.title}, which cannot be split that way. Set {name}=1.")
        for own in arch.kinds_of_layer:
            _require_divisor("tensor_model_parallel_size", self.tensor, self._split_sizes(own))
        if arch.moe:
            _require_divisor(
                "expert_model_parallel_size", self.expert_model_parallel_size, {"experts": arch.moe.experts}
            )
            _require_divisor("expert_tensor_parallel_size", self.expert_tensor, {"expert channels": arch.moe.ffn_size})
            if arch.all_linears_biased and self.expert_tensor > 1:
                raise BridgeError("Megatron cannot split experts that have biases. Set expert_tensor_parallel_size=1.")
        elif self.expert_model_parallel_size > 1:
            raise BridgeError("This model has no experts. The expert_model_parallel_size that works is 1.")
        if (self.virtual_pipeline_model_parallel_size or 1) > 1 and self.pipeline_model_parallel_size == 1:
            raise BridgeError("virtual_pipeline_model_parallel_size needs a pipeline_model_parallel_size of 2 or more.")
        for block in arch.blocks if self.pipeline_model_parallel_size > 1 else ():
            if block.spans_layers:
                raise BridgeError(
                    f"This model has {block.title}, whose values cannot pass from one pipeline stage to the next. "
                    "Set pipeline_model_parallel_size=1."
                )
        if not custom_pipeline:
            self._check_pipeline(2 * arch.layers if arch.halved else arch.layers)
            self._check_first_stage(arch)

    def _check_first_stage(self, arch: Architecture) -> None:
        parts, last = 2 if arch.halved else 1, self.num_layers_in_last_pipeline_stage or 0
        usual = (parts * arch.layers - last) // max(self.pipeline_model_parallel_size - bool(last), 1)
        held = (self.num_layers_in_first_pipeline_stage or usual) // (self.virtual or 1)
        for block in (block for block in arch.blocks if block.reads_tokens and self.pipeline_model_parallel_size > 1):
            if held < (needed := parts * (max(block.layers) + 1)):
                raise BridgeError(
                    f"This model has {block.title}, and only the first pipeline stage has the tokens. Set "
                    f"num_layers_in_first_pipeline_stage to at least {needed * (self.virtual or 1)}."
                )

    def _split_sizes(self, arch: Architecture) -> dict[str, int]:
        split = {"MLP channels": arch.ffn_size or 0}
        # Ranks may share a query group, which then gather its rows. That has run only with plain attention.
        if self.tensor % arch.kv_heads or arch.scores.output_gate or arch.norms.qk_across_heads:
            split = {"query groups": arch.kv_heads} | split
        else:
            split |= {"heads": arch.heads, "rows of q, k and v": (arch.heads + 2 * arch.kv_heads) * arch.head_dim}
        if arch.moe and arch.moe.shared:
            split["shared expert's channels"] = arch.moe.shared.ffn_size
        if latent := arch.latent:
            split |= {"query latents": latent.q_rank or 0, "key-value latents": latent.kv_rank + latent.rope_dim}
        for block in arch.blocks:
            split |= block.split_sizes(arch)
        return split

    def _check_pipeline(self, layers: int) -> None:
        ends = [n for n in (self.num_layers_in_first_pipeline_stage, self.num_layers_in_last_pipeline_stage) if n]
        stages, rest = self.pipeline_model_parallel_size - len(ends), layers - sum(ends)
        if not ends:
            hint = " Or set num_layers_in_first_pipeline_stage or num_layers_in_last_pipeline_stage."
            _require_divisor("pipeline_model_parallel_size", stages, {"layers": layers}, hint)
        elif stages < 0 or rest < stages or (rest % stages if stages else rest):
            fitting = [str(len(ends) + n) for n in _divisors(rest)] if rest else [str(len(ends))]
            way_out = f"Sizes that work: {some_of(fitting, 12)}." if fitting else "Give those stages fewer layers."
            raise BridgeError(
                f"The uneven stages hold {sum(ends)} of the {layers} layers, and the rest cannot be shared evenly "
                f"at pipeline_model_parallel_size={self.pipeline_model_parallel_size}. {way_out}"
            )
        per_stage = math.gcd(*ends, rest // stages if stages else 0)
        virtual = self.virtual_pipeline_model_parallel_size or 1
        _require_divisor("virtual_pipeline_model_parallel_size", virtual, {"layers of a stage": per_stage})


def _require_divisor(option: str, size: int, counts: Mapping[str, int], hint: str = "") -> None:
    for what, count in counts.items():
        if count % size:
            fitting = some_of(map(str, _divisors(math.gcd(*counts.values()))), 12)
            raise BridgeError(f"{option}={size} does not divide the {count} {what}. Sizes that work: {fitting}.{hint}")


def _divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]
