"""Megatron-LM's own parser, model builder and `load_checkpoint`, given only the flags that we print."""

import shlex
import sys

import torch
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import argument_utils, arguments, checkpointing, global_vars
from megatron.training.models.gpt import GPTModelBuilder

from mcore_bridge.modeling.cpu import cpu_support

# What a user adds: the run's own sizes, and what a machine without CUDA kernels needs.
OWN_FLAGS = """
    --micro-batch-size 2 --global-batch-size 2 --seq-length 16 --train-iters 2 --lr 1e-4 --tokenizer-type NullTokenizer
    --distributed-backend gloo --use-cpu-initialization --no-persist-layer-norm --no-masked-softmax-fusion
    --no-gradient-accumulation-fusion --no-rope-fusion --eval-interval 10 --eval-iters 0
"""


def load_checkpoint(flags, reference):
    ids, expected = torch.load(reference)
    sys.argv = ["pretrain_gpt.py", *shlex.split(OWN_FLAGS), *shlex.split(flags)]
    with cpu_support(), torch.no_grad():
        args = arguments.parse_and_validate_args()
        config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
        global_vars.set_run_config(config)
        config.finalize()
        global_vars.initialize_runtime_services(args, training=True)
        parallel_state.initialize_model_parallel()
        model = GPTModelBuilder(config.model).build_model(ProcessGroupCollection.use_mpu_process_groups(), True, True)
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
        checkpointing.load_checkpoint([model], None, None)
        logits = model.eval()(ids, torch.arange(ids.shape[1]).expand_as(ids), None)[..., : expected.shape[-1]]
    global_vars.unset_global_variables()
    error = (logits - expected).abs().max() / expected.abs().max()
    assert error < 1e-4, error
