"""Single rows of a frozen embedding or head, trained in the place of the base's, as peft's trainable tokens are."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from mcore_bridge.errors import BridgeError
from mcore_bridge.live.shards import Shard
from mcore_bridge.lora.live_plan import Tokens
from mcore_bridge.modeling.gradients import with_summed_gradient


class TrainedRows(torch.nn.Module):
    """Every tensor-parallel rank has all of the rows.

    With `has_twin`, the first and the last pipeline stage each have them, and `is_twin` on the last.
    """

    def __init__(self, tokens: Tokens, shard: Shard, base: torch.Tensor, has_twin: bool, is_twin: bool) -> None:
        super().__init__()
        self.key, self.shard, self.has_twin, self.is_twin = tokens.rows_key, shard, has_twin, is_twin
        self.enabled, self.twins_meet = True, False
        indices, span = torch.tensor(tokens.indices, device=base.device), shard.box[0]
        own = ((indices >= span.start) & (indices < span.stop)).nonzero()[:, 0]
        slots = torch.full(shard.info.shape[:1], -1, device=base.device)
        slots[indices] = torch.arange(len(indices), device=base.device)
        self.indices: torch.Tensor
        self.own: torch.Tensor  # the rows whose tokens are in this rank's part of the vocabulary
        self.slots: torch.Tensor  # each token's row, or -1
        self.initial: torch.Tensor
        for name, buffer in {"indices": indices, "own": own, "slots": slots}.items():
            self.register_buffer(name, buffer, persistent=False)
        self.register_buffer("initial", self._rows_of(base), persistent=False)
        self.rows = torch.nn.Parameter(self.initial.clone())
        # As on Megatron's own tied weight: a bucket of their own on both stages, and counted once in the norm.
        vars(self.rows).update(shared_embedding=has_twin, shared=is_twin)

    @property
    def _local(self) -> torch.Tensor:
        return self.indices[self.own] - self.shard.box[0].start

    def _rows_of(self, base: torch.Tensor) -> torch.Tensor:
        rows = base.new_zeros(len(self.indices), base.shape[1]).index_copy_(0, self.own, base.detach()[self._local])
        return tensor_parallel.reduce_from_tensor_model_parallel_region(rows)

    def follow(self, base: torch.Tensor) -> None:
        """Start from the rows of a base that was loaded anew, unless these were trained or loaded."""
        rows, bits = self._rows_of(base), torch.uint8
        if torch.equal(self.rows.detach().view(bits), self.initial.view(bits)):
            self.rows.detach().copy_(rows)
        self.initial.copy_(rows)

    def merge_into(self, weight: torch.Tensor) -> None:
        weight.index_copy_(0, self._local, self.rows.detach()[self.own].to(weight.dtype))

    def forward(self, layer: Any, given: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """The layer's output, as if it had these rows."""
        if self.has_twin and not self.twins_meet and self.training and torch.is_grad_enabled():
            raise BridgeError(
                "The trained tokens are on the first and the last pipeline stage, whose gradients must be added. "
                "Wrap the model with Bridge.wrap."
            )
        return self._logits(layer, given, output) if given.is_floating_point() else self._embed(layer, given, output)

    def _embed(self, layer: Any, ids: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self.rows
        if layer.reduce_scatter_embeddings:  # The output is this rank's part of the sequence, which comes first.
            ids, rows = ids.T.chunk(layer.tp_group.size())[layer.tp_group.rank()], with_summed_gradient(rows)
        slots = self.slots[ids]
        return torch.where(slots[..., None] >= 0, torch.nn.functional.embedding(slots.clamp(min=0), rows), output)

    def _logits(self, layer: Any, hidden: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        is_whole = output.shape[-1] == len(self.slots)  # Then every rank gets the whole gradient.
        if layer.sequence_parallel:
            logits = torch.nn.functional.linear(hidden, with_summed_gradient(self.rows))
            logits = tensor_parallel.gather_from_sequence_parallel_region(logits, not is_whole)
        else:
            logits = torch.nn.functional.linear(hidden, self.rows)
            logits = logits if is_whole else with_summed_gradient(logits)
        if is_whole:
            return output.index_copy(-1, self.indices, logits)
        return output.index_copy(-1, self._local, logits[..., self.own])

    def add_twins_gradient(self) -> None:
        dist.all_reduce(vars(self.rows)["main_grad"], group=parallel_state.get_embedding_group())

    def sharded_state_dict(self, prefix: str) -> dict[str, Any]:
        ranks = parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_data_parallel_rank(True)
        return {
            f"{prefix}rows": ShardedTensor.from_rank_offsets(self.key, self.rows, replica_id=(self.is_twin, *ranks))
        }


def replace_output(rows: TrainedRows, layer: Any, inputs: Any, output: Any) -> Any:
    """A hook on an embedding or an output layer."""
    if not rows.enabled:
        return output
    return (
        (rows(layer, inputs[0], output[0]), *output[1:])
        if isinstance(output, tuple)
        else rows(layer, inputs[0], output)
    )
