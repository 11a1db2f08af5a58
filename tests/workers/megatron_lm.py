"""Megatron-LM's own parser, model builder and `load_checkpoint`, given only the flags that we print."""

import os
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import argument_utils, arguments, checkpointing, global_vars, training
from megatron.training.models.gpt import GPTModelBuilder

from mcore_bridge import ExportArguments, export
from mcore_bridge.modeling.cpu import cpu_support
from mcore_bridge.modeling.ranks import device
from tests.support.cases import EP2, PP2, TP2
from tests.workers.carrying import (
    BATCH,
    BETAS,
    DECAY,
    EPS,
    LR,
    SAVED_AT,
    Fsdp,
    Megatron,
    assert_goes_on,
    converted,
    without_a_fused_adam,
)
from tests.workers.gpu import eagerly

# What a user adds: the run's own sizes, and what a machine without CUDA kernels needs.
OWN_FLAGS = """
    --micro-batch-size 2 --global-batch-size 2 --seq-length 16 --train-iters 2 --lr 1e-4 --tokenizer-type NullTokenizer
    --distributed-backend gloo --use-cpu-initialization --no-persist-layer-norm --no-masked-softmax-fusion
    --no-gradient-accumulation-fusion --no-rope-fusion --eval-interval 10 --eval-iters 0
"""
OF_THE_RUN = "--micro-batch-size 1 --train-iters 99 --clip-grad 0 --moe-aux-loss-coeff 0"
OF_A_LOAD = ("--load", "--exit-on", "--ckpt-format", "--finetune", "--tokenizer")
OF_FSDP = f"""
    --use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor
    --use-distributed-optimizer --no-save-rng --init-method-std 0.1 --lr {LR} --lr-decay-style constant --adam-eps {EPS}
    --adam-beta2 {BETAS[1]} --weight-decay {DECAY} --bf16 --calculate-per-token-loss --save-interval 9
    --megatron-fsdp-main-grads-dtype fp32 --megatron-fsdp-grad-comm-dtype fp32
"""


@contextmanager
def started(*flags):
    """Yields the run's config."""
    sys.argv = ["pretrain_gpt.py", *shlex.split(OWN_FLAGS), *shlex.split(" ".join(flags))]
    with cpu_support(), mock.patch.object(arguments, "get_device_arch_version", lambda: 10):
        global_vars.unset_global_variables()
        args = arguments.parse_and_validate_args()
        config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
        global_vars.set_run_config(config)
        config.finalize()
        global_vars.initialize_runtime_services(args, training=True)
        sizes = {name: getattr(args, name) for name in TP2 | PP2 | EP2}
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**sizes)
        yield config


def load_checkpoint(flags, reference):
    ids, expected = torch.load(reference)
    with started(flags) as config, torch.no_grad():
        model = GPTModelBuilder(config.model).build_model(ProcessGroupCollection.use_mpu_process_groups(), True, True)
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
        checkpointing.load_checkpoint([model], None, None)
        logits = model.eval()(ids, torch.arange(ids.shape[1]).expand_as(ids), None)[..., : expected.shape[-1]]
    error = (logits - expected).abs().max() / expected.abs().max()
    assert error < 1e-4, error


class Pretraining(Megatron):
    """The model, the optimizer and the schedule that Megatron-LM sets up and loads."""

    def __init__(self, config):
        def load(models, optimizer, *more, **options):
            with without_a_fused_adam(optimizer), torch.no_grad():
                return checkpointing.load_checkpoint(models, optimizer, *more, **options)

        groups = ProcessGroupCollection.use_mpu_process_groups()
        with mock.patch.multiple(training, load_checkpoint=load, report_memory=mock.DEFAULT):
            self.models, self.optimizer, self.scheduler = training.setup_model_and_optimizer(
                ModelType.encoder_or_decoder, cfg_container=config, pg_collection=groups
            )
        vars(self.models[0].config).update(finalize_model_grads_func=finalize_model_grads, variable_seq_lengths=True)

    def batch(self, ids):
        ids, labels = ids[:, :-1].to(device()), ids[:, 1:].to(device())
        positions = torch.arange(ids.shape[1], device=device()).expand_as(ids)
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": None}
        return inputs | {"labels": labels, "loss_mask": torch.ones_like(labels)}


@eagerly
def resumes_a_run_of_fsdp(source, out, options):
    expected, out = Fsdp(source).saved_midway(Path(out) / "fsdp"), Path(out)
    sizes = {"global_batch_size": BATCH, "transformer_impl": "local", **options}
    flags = converted(out / "fsdp", out / "mcore", model=source, to_mcore=True, **sizes).megatron_flags
    losses = []
    for more in ("", "--no-load-optim"):
        with started(*flags, OF_THE_RUN, more) as config:
            losses.append(Pretraining(config).steps())
            state = global_vars.get_train_state()
            assert (state.iteration, state.consumed_train_samples) == (SAVED_AT, SAVED_AT * BATCH)
    assert_goes_on(losses[0], expected, losses[1])


@eagerly
def saves_with_megatron_fsdp(source, out, options):
    """It starts from Megatron's own random weights. Only its next losses say what it saved."""
    out = Path(out)
    planned = ExportArguments(model=source, output_dir=out / "none", dry_run=True, **options)
    flags = [flag for flag in export(planned).megatron_flags if not flag.startswith(OF_A_LOAD)]
    flags += [OF_THE_RUN, OF_FSDP, f"--save {out / 'run'} --padded-vocab-size 204 --vocab-size 204"]
    with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="8"), started(*flags) as config:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        (run := Pretraining(config)).steps(0, SAVED_AT)
        checkpointing.save_checkpoint(SAVED_AT, run.models, run.optimizer, run.scheduler, 0)
        expected = run.steps()
    if torch.distributed.get_rank() == 0:
        torch.save(expected, out / "losses.pt")
