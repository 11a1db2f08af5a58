"""Training steps with Megatron's own schedule, DDP and optimizer, for the ranks of a test."""

from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module

from mcore_bridge.modeling.ranks import device


def schedule(models, ids, step, **options):
    """The interleaved schedule wants as many micro-batches as stages, so the batch is repeated."""
    return get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=[None] * len(models),
        model=models,
        num_microbatches=parallel_state.get_pipeline_model_parallel_world_size(),
        seq_length=ids.shape[1],
        micro_batch_size=ids.shape[0],
        **options,
    )


def _from_last_stage(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values[-1]


def forward(models, ids, **inputs):
    """The logits, or with `labels` each token's loss, on every rank."""
    ids = ids.to(device())
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    inputs = inputs or {"runtime_gather_output": True}

    def step(_, model):
        return model(ids, positions, None, **inputs), lambda output, non_loss_data: output

    with torch.no_grad():
        outputs = schedule([model.eval() for model in models], ids, step, forward_only=True, collect_non_loss_data=True)
    return _from_last_stage(outputs[0].cpu() if outputs else None)


def next_tokens(ids):
    return ids.roll(-1, dims=1).to(device())


def backward(models, ids, **inputs):
    """Gradients of the mean loss. Returns that loss."""
    ids = ids.to(device())
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)

    def step(_, model):
        output = model(ids, positions, None, labels=next_tokens(ids), **inputs)
        return output, lambda losses: (losses.mean(), {"loss": losses.mean().item()})

    for model in models:
        model.train().zero_grad_buffer()
    reports = schedule(models, ids, step, forward_only=False)
    return _from_last_stage(reports[0]["loss"] if reports else None)


def wrap(models, **options):
    config = models[0].config
    config.finalize_model_grads_func = finalize_model_grads
    halved = [Float16Module(config, model) for model in models] if config.bf16 else models
    return list(map(partial(DistributedDataParallel, config, DistributedDataParallelConfig(**options)), halved))


def adam(models, lr=1e-2):
    config, distributed = models[0].config, models[0].ddp_config.use_distributed_optimizer
    options = {"bf16": config.bf16, "params_dtype": config.params_dtype, "use_distributed_optimizer": distributed}
    return get_megatron_optimizer(OptimizerConfig(optimizer="adam", lr=lr, weight_decay=0.0, **options), models)


def train_step(models, optimizer, ids):
    optimizer.zero_grad()
    loss = backward(models, ids)
    assert optimizer.step()[0]
    return loss


def sgd(models, lr=0.05):
    """Unlike Adam it does not magnify rounding, so runs at different sizes stay together."""
    return get_megatron_optimizer(OptimizerConfig(optimizer="sgd", lr=lr, weight_decay=0.0), models)
