"""Holds a forward pass's inputs against what the model can compute. Megatron would ignore many of them in silence."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, NoReturn

import torch
from megatron.core.models.gpt import GPTModel

from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.arrangement import Arrangement

_FORWARD = inspect.signature(GPTModel.forward)
_MASKS_TAKEN = (
    "Pass None for causal attention, which also suits padding on the right, or a bool tensor "
    "[batch or 1, 1, queries, keys] that is True where a query must not see a key."
)
_ONE_BY_ONE = "Give each document a row of its own, padded on the right."


class CheckedModel(GPTModel):
    """A `GPTModel` that computes what its mask and positions ask for, or raises."""

    @wraps(GPTModel.forward)  # Trainers read its signature.
    def forward(self, *args: Any, arrangement: Arrangement | None = None, **kwargs: Any) -> Any:
        """`arrangement` comes with a batch that `Bridge.prepare_batch` made."""
        return run_checked(self, super().forward, self.name_inputs(*args, **kwargs), arrangement)

    def name_inputs(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The arguments of `forward`, all by name."""
        return dict(list(_FORWARD.bind(self, *args, **kwargs).arguments.items())[1:])

    def build_schedule_plan(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of `forward` where communication among experts overlaps the computation."""
        plan = super().build_schedule_plan
        _checked_mask(self, inspect.signature(plan).bind(*args, **kwargs).arguments)
        return plan(*args, **kwargs)


def run_checked(
    model: Any, forward: Callable[..., Any], inputs: dict[str, Any], arrangement: Arrangement | None
) -> Any:
    """Call Megatron's `forward` of the model, once its inputs have passed."""
    inputs["attention_mask"] = _checked_mask(model, inputs, is_prepared=arrangement is not None)
    if arrangement is None:
        return forward(**inputs)
    if model.config.sequence_parallel and not model.pre_process and "padding_mask" in inputs:
        ranks = model.pg_collection.tp  # Megatron splits this mask only where it embeds the tokens.
        inputs["padding_mask"] = inputs["padding_mask"].chunk(ranks.size(), 1)[ranks.rank()]
    output = forward(**inputs)
    if not model.post_process:
        return output
    if inputs.get("labels") is not None:
        return output * inputs["loss_mask"]
    return arrangement.restore(output, model.pg_collection.cp)


@dataclass(frozen=True)
class _Tokens:
    batch: int
    places: torch.Tensor  # of this rank's queries, among the keys
    keys: int  # cached ones and other ranks' too


def _checked_mask(model: GPTModel, inputs: Mapping[str, Any], is_prepared: bool = False) -> torch.Tensor | None:
    """The mask to compute with, once all of the inputs have passed."""
    mask, positions, packing = inputs["attention_mask"], inputs["position_ids"], inputs.get("packed_seq_params")
    cache = inputs.get("inference_context") or inputs.get("inference_params")
    _require_supported(model, inputs)
    if cache is not None and not cache.is_static_batching():
        if mask is not None:
            raise BridgeError("Dynamic batching ignores attention_mask. Pass None.")
        if block := next((block for block in model.architecture.more_blocks if block.bypassed_by), None):
            raise BridgeError(f"Dynamic batching would leave out this model's {block.title}. Use static batching.")
        return None
    # A sequence in packed_seq_params has a rope of its own, which counts from its start.
    counted = positions is not None and model.position_embedding_type != "learned_absolute" and packing is None
    counted = counted and not is_prepared  # Its positions were checked before its padding was added.
    if (mask is None and not counted) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return mask  # While a CUDA graph is captured no value can be read. Its warm-up passes were checked.
    tokens = _tokens_of(model, inputs, cache.sequence_len_offset if cache else 0)
    if mask is not None:
        mask = _in_four_axes(mask, tokens, model.config).to(tokens.places.device)
        _require_meaning(mask, tokens, model)
    if counted:
        if model.architecture.blocks and positions.ndim < 3 and (positions[..., 0] != tokens.places[0]).any():
            _require_within_reach(model, max(tokens.keys, int(positions.max()) + 1))
        _require_same_distances(positions.to(tokens.places.device), mask, tokens)
    fused = model.config.masked_softmax_fusion and model.config.transformer_impl == "local"
    if fused and mask is not None and cache is None and (mask == _later(tokens)).all():
        return None  # The fused softmax is causal by itself, and any mask would turn it off.
    return mask


def _require_supported(model: GPTModel, inputs: Mapping[str, Any]) -> None:
    local, packing = model.config.transformer_impl == "local", inputs.get("packed_seq_params")
    recurrent = model.architecture.recurrent_block
    if packing is not None and local:
        raise BridgeError(
            "packed_seq_params needs Transformer Engine, and this model has the local layer spec. "
            + (_ONE_BY_ONE if recurrent else "Keep the documents apart with attention_mask.")
        )
    if packing is not None and packing.cu_seqlens_q is not None and packing.qkv_format != "thd":
        raise BridgeError(f"With qkv_format={packing.qkv_format!r} the documents would see each other. Use 'thd'.")
    if packing is not None and packing.max_seqlen_q:
        _require_within_reach(model, int(packing.max_seqlen_q))
    bias = (inputs.get("extra_block_kwargs") or {}).get("attention_bias")
    if bias is not None and (local or model.config.multi_latent_attention or recurrent):
        raise BridgeError(
            "attention_bias needs Transformer Engine, and a model with neither latent attention nor a recurrent block. "
            "To hide tokens, use attention_mask."
        )
    embeds = model.pre_process and inputs.get("decoder_input") is None
    if embeds and model.position_embedding_type == "learned_absolute" and inputs["position_ids"] is None:
        raise BridgeError("This model has learned positions. Pass position_ids, counted from 0 in each document.")


def _tokens_of(model: GPTModel, inputs: Mapping[str, Any], cached: int) -> _Tokens:
    config = model.config
    states = inputs.get("decoder_input") if model.pre_process else model.decoder.input_tensor
    if states is None:
        (batch, count), device = inputs["input_ids"].shape, inputs["input_ids"].device
    else:
        split = config.tensor_model_parallel_size if config.sequence_parallel else 1
        batch, count, device = states.shape[1], len(states) * split, states.device
    ranks = config.context_parallel_size
    places = torch.arange(cached, cached + count * ranks, device=device)
    if ranks > 1:  # Each rank has a piece from the front, and its mirror image from the back.
        pieces, rank = places.tensor_split(2 * ranks), model.pg_collection.cp.rank()
        places = torch.cat([pieces[rank], pieces[-1 - rank]])
    return _Tokens(batch, places, cached + count * ranks)


def _refuse_mask(problem: str) -> NoReturn:
    raise BridgeError(f"attention_mask {problem}. {_MASKS_TAKEN}")


def _in_four_axes(mask: Any, tokens: _Tokens, config: Any) -> torch.Tensor:
    if not isinstance(mask, torch.Tensor):
        _refuse_mask(f"is a {type(mask).__name__}")
    shape, matrix = tuple(mask.shape), (len(tokens.places), tokens.keys)
    heads = config.num_attention_heads // config.tensor_model_parallel_size
    outer = [(), (1,), *((batch, head) for batch in (1, tokens.batch) for head in (1, heads))]
    if mask.dtype != torch.bool or shape[-2:] != matrix or shape[:-2] not in outer:
        found = f"{str(mask.dtype).removeprefix('torch.')}{list(shape)}"
        _refuse_mask(f"is {found}, where these inputs call for bool{[tokens.batch, 1, *matrix]}")
    return mask[(None,) * (4 - mask.ndim)]


def _later(tokens: _Tokens) -> torch.Tensor:
    """The causal mask."""
    return torch.arange(tokens.keys, device=tokens.places.device) > tokens.places[:, None]


def _padding_in(mask: torch.Tensor, tokens: _Tokens) -> torch.Tensor:
    """The queries that are hidden from themselves, as [batch, heads, queries]."""
    return mask[..., torch.arange(len(tokens.places), device=mask.device), tokens.places]


def _require_meaning(mask: torch.Tensor, tokens: _Tokens, model: GPTModel) -> None:
    config, padding, later = model.config, _padding_in(mask, tokens), _later(tokens)
    if (padding & ~mask.all(-2)[..., tokens.places]).any():
        _refuse_mask("hides a token from itself but not from all others, as an inverted mask does")
    if mask.all(-1).all(-1).any() and len(tokens.places) == tokens.keys:
        _refuse_mask("leaves a whole sequence nothing to see")
    changed = (mask != later) & ~padding[..., None]
    if not changed.any():
        return
    if recurrent := model.architecture.recurrent_block:
        raise BridgeError(
            f"attention_mask is not plain causal, but this model's {recurrent.title} carries every token on to all "
            f"later ones. {_ONE_BY_ONE}"
        )
    if (changed & ~later).any():
        _require_within_reach(model, tokens.keys)
    if config.transformer_impl != "local":
        raise BridgeError(
            "attention_mask is not plain causal, and Transformer Engine's kernels would ignore it. Pad on the "
            "right, pack documents with packed_seq_params, or build the model with transformer_impl='local'."
        )
    if config.window_size and (changed & later).any():
        _refuse_mask("lets a token see later ones, but this model's sliding window only looks back")


def _require_within_reach(model: GPTModel, length: int) -> None:
    """Refuse documents that do not start with their row, where a block would count from the row's start."""
    if block := model.architecture.counting_block(length):
        raise BridgeError(
            f"Past {block.reach:,} tokens, this model has {block.title}, for which it counts from the start of a "
            f"row. These rows have {length:,}. {_ONE_BY_ONE} Count its position_ids from 0."
        )


def _require_same_distances(positions: torch.Tensor, mask: torch.Tensor | None, tokens: _Tokens) -> None:
    """The rope counts the tokens and never reads `positions`. Only the distances between tokens that meet matter."""
    count = len(tokens.places)
    if positions.shape[-1:] not in ((count,), (tokens.keys,)):
        raise BridgeError(f"position_ids has shape {list(positions.shape)}, but the sequences have {count} tokens.")
    positions = torch.atleast_2d(positions if positions.shape[-1] == count else positions[..., tokens.places])
    shifts = positions - tokens.places
    moved = shifts != shifts[..., :1]
    if not moved.any() or (positions.diff() == 1).all():  # A context-parallel rank may count only its own tokens.
        return
    if mask is not None:
        meet = ~mask[..., tokens.places] & ~_padding_in(mask, tokens)[..., None]
        moved = ((shifts[..., None, :, None] != shifts[..., None, None, :]) & meet).any(-1).any(-2)
    if (moved & ~_filler_in(positions)).any():
        raise BridgeError(
            "position_ids restart or skip among tokens that see each other, but this model's rope only counts "
            "tokens. Keep packed documents apart with attention_mask (under Transformer Engine, with "
            "packed_seq_params), or pass position_ids=None to count straight through."
        )


def _filler_in(positions: torch.Tensor) -> torch.Tensor:
    """The positions of padding on the right, which stand still to the end: usually at 0 or 1."""
    last = positions[..., -1:]
    tail = (positions == last).flip(-1).cumprod(-1).flip(-1).bool()
    return tail & ~tail[..., :1] & (tail[..., -2:-1] | (last <= 1))
