"""One step of Adam in Megatron, held against the same step in transformers on the CPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from safetensors.torch import load, load_file
from transformers import AutoModelForCausalLM

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.bridge import Bridge
from mcore_bridge.doctor.specimens import VOCABULARY, files_of
from mcore_bridge.formats.huggingface.reader import SINGLE_FILE
from mcore_bridge.modeling.cpu import cpu_support
from mcore_bridge.modeling.groups import model_parallel
from mcore_bridge.modeling.ranks import device
from mcore_bridge.transfer.ranks import Ranks

# With such an epsilon a step is in proportion to the gradient, and with such a rate the weights' rounding hides none.
_EPSILON, _RATE, _CLIP = 1.0, 1e4, 1.0
_SEQUENCES, _LENGTH = 2, 64
_TOLERANCES = {"float32": 1e-3, "bfloat16": 1e-1}


@dataclass(frozen=True)
class Step:
    dtype: str
    error: float  # of the worst tensor's change, as a fraction of that change
    tensor: str  # that tensor's name
    tolerance: float
    passed: bool

    def __str__(self) -> str:
        outcome = "agrees with transformers'" if self.passed else f"differs from transformers', most in {self.tensor}"
        return f"A step in {self.dtype} {outcome}: relative error {self.error:.1e} (tolerance {self.tolerance:.0e})."


def train_step(source: Path, parallel: Parallel, ranks: Ranks) -> Step:
    """Each rank compares all tensors, and the worst outcome counts."""
    # Training on a GPU is in bfloat16, which has kernels of its own.
    halved = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8
    dtype = "bfloat16" if halved else "float32"
    with model_parallel(parallel), cpu_support():
        shape = parallel_state.get_data_parallel_world_size(), _SEQUENCES, _LENGTH + 1
        text = torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(1))
        bridge = Bridge.from_pretrained(source, torch_dtype=dtype)
        models = bridge.build_model(perform_initialization=False)
        bridge.load_weights(models, source)
        norm = _step_in_megatron(models[0], text[parallel_state.get_data_parallel_rank()].to(device()))
        actual = dict(bridge.export_weights(models, device="cpu", dtype="float32"))

    stepped, expected_norm = ranks.first(lambda: _step_in_transformers(source, text.flatten(0, 1)))

    def compare() -> tuple[float, str]:
        before, expected = load_file(source / SINGLE_FILE), load(stepped)
        errors = [(_error(before[name], expected[name], actual[name]), name) for name in expected]
        # Clipping hides gradients that are all too large.
        return max(
            [*errors, (_error(torch.zeros(()), torch.tensor(expected_norm), torch.tensor(norm)), "the gradient norm")]
        )

    error, tensor = max(ranks.each(compare))
    return Step(dtype, error, tensor, _TOLERANCES[dtype], error <= _TOLERANCES[dtype])


def _step_in_megatron(model: Any, text: torch.Tensor) -> float:
    """Returns the gradient norm."""
    config = model.config
    config.finalize_model_grads_func = finalize_model_grads
    halved = Float16Module(config, model) if config.bf16 else model
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), halved)
    options = {"lr": _RATE, "adam_eps": _EPSILON, "clip_grad": _CLIP, "weight_decay": 0.0}
    settings = OptimizerConfig(optimizer="adam", bf16=config.bf16, params_dtype=config.params_dtype, **options)
    optimizer = get_megatron_optimizer(settings, [wrapped])
    ids, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()

    def forward(_: Any, chunk: Any) -> Any:
        return chunk(ids, None, None, labels=labels), lambda losses: (losses.mean(), {})

    wrapped.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=[wrapped],
        num_microbatches=1,
        seq_length=_LENGTH,
        micro_batch_size=_SEQUENCES,
        forward_only=False,
    )
    return float(optimizer.step()[1])


def _step_in_transformers(source: Path, text: torch.Tensor) -> tuple[bytes, float]:
    """The file of the weights after the step, and the gradient norm."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    logits = model(text[:, :-1], use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), _CLIP)
    torch.optim.Adam(model.parameters(), lr=_RATE, eps=_EPSILON).step()
    return files_of(model)[SINGLE_FILE], norm.item()


def _error(before: torch.Tensor, expected: torch.Tensor, actual: torch.Tensor) -> float:
    error = (actual - expected).norm() / (expected - before).norm().clamp_min(1e-30)
    return error.nan_to_num(torch.inf, torch.inf).item()
