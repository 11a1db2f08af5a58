"""Load a Hugging Face model into Megatron, train it for a few steps, save it and generate with it.

    torchrun --nproc-per-node 2 scripts/finetune_example.py --output_dir tuned

Each rank is a pipeline stage. It runs on GPUs if there are any, and on the CPU otherwise. A rank needs a GPU of its
own, so on a machine with only one, the second rank leaves and the first trains the whole model.
"""

import argparse
import os
import sys
import warnings
from typing import Any

warnings.filterwarnings("ignore", module="megatron")  # On import, it warns of each optional package that it lacks.

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from transformers import AutoModelForCausalLM, AutoTokenizer

from mcore_bridge import Bridge, cpu_support

PROMPT, ANSWER = "The best way to move a checkpoint is", " to copy its bytes and then prove the result."


def run_schedule(model: Any, ids: torch.Tensor, step: Any, **options: Any) -> list[Any]:
    schedule = get_forward_backward_func()
    batch, length = ids.shape
    return schedule(
        forward_step_func=step,
        data_iterator=None,
        model=[model],
        num_microbatches=1,
        seq_length=length,
        micro_batch_size=batch,
        **options,
    )


def train(model: Any, text: torch.Tensor, steps: int, learning_rate: float) -> None:
    model.config.finalize_model_grads_func = finalize_model_grads
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(optimizer="adam", lr=learning_rate), [wrapped])
    ids, labels = text[:, :-1], text[:, 1:]

    def step(_: Any, chunk: Any) -> Any:
        losses = chunk(ids, None, None, labels=labels)
        return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})

    for number in range(steps):
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        for report in run_schedule(wrapped, ids, step, forward_only=False):  # Only the last stage has one.
            print(f"step {number}: loss {report['loss']:.4f}", flush=True)
        optimizer.step()


def logits_of(model: Any, ids: torch.Tensor) -> list[torch.Tensor]:
    def step(_: Any, chunk: Any) -> Any:
        return chunk(ids, None, None), lambda logits, non_loss_data: logits

    with torch.no_grad():
        return run_schedule(model.eval(), ids, step, forward_only=True, collect_non_loss_data=True)


def ranks_that_stay() -> int:
    """How many ranks train. On one machine, those for which there is no GPU end here."""
    ranks, gpus = int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.device_count()
    if not 0 < gpus < ranks or ranks != int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
        return ranks
    if (rank := int(os.environ["RANK"])) >= gpus:
        print(f"Rank {rank} leaves, since this machine has {gpus} GPU(s).", flush=True)
        sys.exit(0)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(gpus)
    return gpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    args = parser.parse_args()

    bridge = Bridge.from_pretrained(args.model, torch_dtype="float32", pipeline_model_parallel_size=ranks_that_stay())
    (model,) = bridge.build_model(perform_initialization=False)
    bridge.load_weights([model], args.model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = tokenizer(PROMPT + ANSWER, return_tensors="pt").input_ids.to(next(model.parameters()).device)
    with cpu_support():
        train(model, text, args.steps, args.learning_rate)
        outputs = logits_of(model, text)
    bridge.save_weights([model], args.output_dir)
    dist.destroy_process_group()

    for logits in outputs:  # Again only the last stage.
        served = AutoModelForCausalLM.from_pretrained(args.output_dir, dtype=torch.float32)
        with torch.no_grad():
            expected = served(text.cpu()).logits
        gap = (logits.cpu()[..., : expected.shape[-1]] - expected).abs().max() / expected.abs().max()
        print(f"largest difference from transformers, relative to the largest logit: {gap:.1e}")
        generated = served.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=10, do_sample=False)
        print(f"generated: {tokenizer.decode(generated[0])}")


if __name__ == "__main__":
    main()
