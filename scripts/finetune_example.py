"""Fine-tune a Hugging Face model in Megatron, with new tokens, packing and padding. Run again, it resumes.

torchrun --nproc-per-node 2 scripts/finetune_example.py --output_dir tuned
"""

import argparse
import os
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from transformers import AutoTokenizer, DataCollatorWithFlattening, pipeline

from mcore_bridge import Bridge, cpu_support

TEXTS = [
    "<|ask|>The best way to move a checkpoint is<|answer|> to copy its bytes and then prove the result.",
    "<|ask|>A run that was killed<|answer|> goes on from its last save.",
    "<|ask|>Packed documents<|answer|> never see each other.",
]
DEFAULTS = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "steps": 8, "learning_rate": 1e-4, "save_every": 4}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output_dir", required=True, help="for the model; the run's saves go into OUTPUT_DIR-run")
for name, default in (DEFAULTS | {"tensor_parallel": 1, "bucket_size": 40_000_000}).items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
args = parser.parse_args()
run, rate, ranks = f"{args.output_dir}-run", args.learning_rate, int(os.environ.get("WORLD_SIZE", 1))
if 0 < (gpus := torch.cuda.device_count()) < ranks == int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(ranks := gpus)
    if int(os.environ["RANK"]) >= gpus:
        parser.exit(message=f"Rank {os.environ['RANK']} leaves, since this machine has {gpus} GPU(s).\n")

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.add_tokens(["<|ask|>", "<|answer|>"])
tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
stages = ranks // args.tensor_parallel
sizes = {"tensor_model_parallel_size": args.tensor_parallel, "pipeline_model_parallel_size": stages}
bridge = Bridge.from_pretrained(args.model, torch_dtype="float32", tokenizer=tokenizer, **sizes)
models = bridge.build_model(perform_initialization=False)
bridge.load_weights(models, args.model)
models = bridge.wrap(models, use_distributed_optimizer=True, overlap_grad_reduce=True, bucket_size=args.bucket_size)


def forward(batches: Any, model: Any) -> Any:
    batch = bridge.prepare_batch(**next(batches))
    count = batch["loss_mask"].sum().int()
    return model(**batch), lambda losses: (losses.sum(), count, {"loss": (losses.sum() / count).item()})


with cpu_support():
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=rate, min_lr=0.0, use_distributed_optimizer=True), models)
    scheduler = OptimizerParamScheduler(optimizer, rate, rate, 0.0, 0, 1000, "cosine", 0.01, 0.01, 1000, "constant")
    state = {"optimizer": optimizer, "scheduler": scheduler}
    for step in range(start := bridge.load_checkpoint(models, run, **state, missing_ok=True), args.steps):
        packed = DataCollatorWithFlattening()([tokenizer(text) for text in TEXTS])
        padded = tokenizer([TEXTS[0], TEXTS[1 + step % 2]], padding=True)
        batches = iter([packed, {**padded, "labels": padded.input_ids}])
        models[0].zero_grad_buffer()
        optimizer.zero_grad()
        work = {"forward_step_func": forward, "data_iterator": batches, "model": models, "num_microbatches": 2}
        reports = get_forward_backward_func()(**work, seq_length=0, micro_batch_size=0, forward_only=False)
        optimizer.step()
        scheduler.step(1)
        if torch.distributed.get_rank() == ranks - 1:  # Only the last stage has the loss.
            print(f"step {step}: loss {reports[0]['loss']}", flush=True)
        if (step + 1) % args.save_every == 0:
            bridge.save_checkpoint(models, run, iteration=step + 1, **state)
bridge.save_weights(models, args.output_dir, exist_ok=start > 0)
torch.distributed.destroy_process_group()

if int(os.environ.get("RANK", 0)) == 0:
    generate, prompt = pipeline("text-generation", args.output_dir, device="cpu"), TEXTS[0].partition(" to copy")[0]
    print("generated:", generate(prompt, max_new_tokens=10, do_sample=False)[0]["generated_text"])
