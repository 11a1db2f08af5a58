"""Runs a Megatron checkpoint in megatron-core's real model, through its own loader."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.moe import moe_utils

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints import megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.formats.torch_dist.reader import open_torch_dist
from mcore_bridge.live import stock_loader
from mcore_bridge.live.loadable import loadable
from mcore_bridge.mapping.layout import VISUAL, Layout
from mcore_bridge.modeling.config import transformer_config
from mcore_bridge.modeling.cpu import cpu_support
from mcore_bridge.modeling.engine import default_spec
from mcore_bridge.modeling.groups import model_parallel
from mcore_bridge.modeling.model import build_chunks
from mcore_bridge.modeling.ranks import device
from mcore_bridge.variables import variables
from mcore_bridge.verify import other_keys
from mcore_bridge.verify.coverage import Choices
from mcore_bridge.verify.router_ties import RouterTies, router_of
from mcore_bridge.verify.streamed_megatron import hollow_matrices, load_in_stages
from mcore_bridge.verify.trace import (
    EMBEDDING,
    LOGITS,
    Run,
    Subject,
    Trace,
    collecting_only_the_new,
    flatten,
    layer_name,
    record,
    round_weights,
)

# Megatron sets these as it builds a model, and refuses the values that a model with another attention backend left.
_ATTENTION_BACKENDS = dict.fromkeys(("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"))
# With zero-centred norms Megatron holds this one minus 1, and a cast rounds the Hugging Face value.
_SHIFTED = "self_attention.out_norm.weight"


def usual_spec(checkpoint: Checkpoint, arch: Architecture) -> str:
    """The layer spec that this checkpoint would be trained with on this machine."""
    saved = open_torch_dist(checkpoint.path)
    names = megatron.without_prefix(saved.weights).tensors
    rules = checkpoint.model.spelled(checkpoint.respellings, swift_rows=False).rules
    # A dense model whose layers are stacked has the same names in both.
    local = saved.args.get("transformer_impl") == "local" or Layout.detect(rules, names).local
    return "local" if local else default_spec(arch)


def trace_megatron(
    subject: Subject, arch: Architecture, run: Run, parallel: Parallel, spec: str, ties: RouterTies | None
) -> tuple[Trace, Choices]:
    """Run the model in megatron-core, and record each layer's output.

    Every rank must call it. Each gets the whole trace, and the choices of its own layers and tokens.
    """
    tokens = run.tokens
    grouped = arch.moe is not None and spec != "local"
    options = {"transformer_impl": spec, "moe_grouped_gemm": grouped, "perform_initialization": False}
    with model_parallel(parallel) as parallel, cpu_support(), _for_one_pass(run), _loader(subject) as load:
        # Pipeline stages would wait for one another inside the loader.
        streamed = run.streamed and parallel.pipeline_model_parallel_size == 1
        with hollow_matrices() if streamed else nullcontext():
            config = transformer_config(arch, parallel, run.dtype, options)
            chunks = [chunk.eval() for chunk in build_chunks(arch, config)]
        if streamed:
            load_in_stages(chunks[0], partial(load, chunks))
        else:
            load(chunks, None)
        # Sequence parallelism needs a length that divides. Attention is causal, so the filler has no effect.
        filled = tokens + tokens[-1:] * (-len(tokens) % parallel.tensor)
        choices = _watch_routers(chunks, len(tokens))
        with collecting_only_the_new() if streamed else nullcontext():
            trace = _run_pipeline(chunks, torch.tensor([filled], device=device()), ties, run)
        if dist.get_world_size() > 1:
            parts: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(parts, trace if _speaks_for_stage() else {})
            trace = {name: hidden for part in parts for name, hidden in part.items()}
    trace[LOGITS] = trace[LOGITS][:, : arch.vocab_size]
    return {name: hidden[: len(tokens)] for name, hidden in trace.items()}, choices


@contextmanager
def _for_one_pass(run: Run) -> Iterator[None]:
    """No gradients, no compiling, and nothing left behind for the caller's next model."""
    # The router calls Transformer Engine in any layer spec.
    router = mock.patch.object(moe_utils, "te_general_gemm", None) if run.engine_rounds else nullcontext()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), variables(**_ATTENTION_BACKENDS), router:
        yield


def _watch_routers(chunks: Sequence[Any], tokens: int) -> Choices:
    """A record of the routers' choices, which is filled as the model runs."""
    choices: Choices = {}

    def note(layer: int, router: Any, _inputs: Any, output: Any) -> None:
        sent = output[1]  # [token, expert]
        start = parallel_state.get_tensor_model_parallel_rank() * len(sent) if router.config.sequence_parallel else 0
        choices[layer] = set(sent[: max(tokens - start, 0)].nonzero()[:, 1].tolist())

    for index, layer in (numbered for chunk in chunks for numbered in _last_parts(chunk)):
        if router := router_of(layer):
            router.register_forward_hook(partial(note, index))
    return choices


def _last_parts(chunk: Any) -> Iterator[tuple[int, Any]]:
    """Megatron's layers with which those of the architecture end, each with that one's index."""
    parts = 2 if chunk.architecture.halved else 1
    ends = (layer for layer in chunk.decoder.layers if layer.layer_number % parts == 0)
    return ((layer.layer_number // parts - 1, layer) for layer in ends)


def _speaks_for_stage() -> bool:
    return parallel_state.get_tensor_model_parallel_rank() == 0 and parallel_state.get_data_parallel_rank() == 0


@contextmanager
def _loader(subject: Subject) -> Iterator[Callable[..., None]]:
    saved = open_torch_dist(subject.checkpoint.path)
    names = megatron.without_prefix(saved.weights).tensors
    prefix = next(iter(saved.weights.tensors)).removesuffix(next(iter(names)))
    layout = Layout.detect([], names)
    content = {"non_homogeneous_layers": not layout.stacked, "singleton_local_shards": layout.singleton}
    shifted = subject.checkpoint.model.arch.norms.zero_centered
    kept = tuple({rule.key for rule in subject.checkpoint.model.rules if rule.never_rounded})
    keys, tower_apart = (
        other_keys.stored_keys(subject.checkpoint, layout),
        other_keys.has_megatron_tower(subject.checkpoint),
    )

    def load(chunks: Sequence[Any], chosen: Callable[[str], bool] | None) -> None:
        stock_loader.load(chunks, ready, names, content, prefix, chosen, keys, with_tower=not tower_apart)
        if tower_apart and (not chosen or chosen(VISUAL)):
            other_keys.fill_tower(chunks, subject.checkpoint)
        if not subject.round_to:
            return
        for name, parameter in (named for chunk in chunks for named in chunk.named_parameters()):
            if (not chosen or chosen(name)) and not name.endswith(kept):
                round_weights([parameter], subject.round_to, -1.0 if shifted and name.endswith(_SHIFTED) else 0.0)

    with loadable(saved.folder) as ready:
        yield load


def _run_pipeline(chunks: Sequence[Any], ids: torch.Tensor, ties: RouterTies | None, run: Run) -> Trace:
    trace: Trace = {}
    extra = {"images": {name: value.to(ids.device) for name, value in run.images.items()}} if run.images else {}
    config = chunks[0].config
    collect = tensor_parallel.gather_from_sequence_parallel_region if config.sequence_parallel else None
    length = ids.shape[1] // (config.tensor_model_parallel_size if config.sequence_parallel else 1)
    positions = torch.arange(ids.shape[1], device=ids.device).unsqueeze(0)
    for chunk in chunks:
        for index, layer in _last_parts(chunk):
            if ties:
                ties.watch(layer, index, parallel_state.get_tensor_model_parallel_rank() * length if collect else 0)
            record(trace, layer_name(index), layer, collect)
        if chunk.pre_process:
            record(trace, EMBEDDING, chunk.embedding, collect)
        else:
            width = chunk.architecture.streams * config.hidden_size
            hidden = torch.empty(length, 1, width, dtype=config.params_dtype, device=ids.device)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        output = chunk(ids, positions, None, runtime_gather_output=True, **extra)
        if chunk.post_process:
            trace[LOGITS] = flatten(output)
        else:
            dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return trace
