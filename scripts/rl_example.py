"""A few policy-gradient steps in Megatron, which teach a model to answer with digits.

    python scripts/rl_example.py

transformers samples the answers, and gets only the values that a step changed. For an engine, see docs/rollouts.md.
"""

import argparse
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from transformers import AutoModelForCausalLM, AutoTokenizer

from mcore_bridge import Bridge, cpu_support

PROMPTS = ["The next thing in the list is", "My answer:", "What she counted was", "It comes to"]
SAMPLES, NEW_TOKENS, TEMPERATURE = 8, 4, 1.0

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--learning_rate", type=float, default=5e-5)
args = parser.parse_args()
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
prompts = tokenizer(PROMPTS * SAMPLES, padding=True, return_tensors="pt")
engine = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
bridge = Bridge.from_pretrained(args.model, torch_dtype="float32")
models = bridge.build_model(perform_initialization=False)
bridge.load_weights(models, args.model)
models = bridge.wrap(models)


def sync() -> None:
    weights = engine.state_dict()
    for name, _, indices, values in bridge.export_changes(models, device="cpu", fused_experts=True):
        weights[name].view(-1)[slice(None) if indices is None else indices] = values.flatten()


def roll_out() -> tuple[torch.Tensor, ...]:
    """The prompts with their answers, the mask of their padding, and each answer's share of digits."""
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0, "eos_token_id": []}
    ids = engine.generate(**prompts, **sampling, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.pad_token_id)
    answers = tokenizer.batch_decode(ids[:, -NEW_TOKENS:])
    rewards = torch.tensor([sum(map(str.isdigit, text)) / max(len(text), 1) for text in answers])
    return ids, torch.nn.functional.pad(prompts.attention_mask, (0, NEW_TOKENS), value=1), rewards


def forward(batches: Any, model: Any) -> Any:
    ids, mask, rewards = next(batches)
    answers = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - NEW_TOKENS, -100)

    def loss(logits: torch.Tensor) -> Any:
        log_probs, entropy = bridge.log_probs(logits, answers, temperature=TEMPERATURE)
        advantages, count = (rewards - rewards.mean()).to(logits.device), (answers >= 0).sum().int()
        return -(advantages[:, None] * log_probs).sum(), count, {"entropy": entropy.sum().item() / count.item()}

    return model(**bridge.prepare_batch(ids, mask)), loss


with cpu_support():
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=args.learning_rate, weight_decay=0.0), models)
for step in range(args.steps):
    sync()
    rollout = roll_out()
    models[0].zero_grad_buffer()
    optimizer.zero_grad()
    work = {"forward_step_func": forward, "data_iterator": iter([rollout]), "model": models, "num_microbatches": 1}
    with cpu_support():
        (report,) = get_forward_backward_func()(**work, seq_length=0, micro_batch_size=0, forward_only=False)
        optimizer.step()
    print(f"step {step}: reward {rollout[2].mean():.3f}, entropy {report['entropy']:.2f}", flush=True)
torch.distributed.destroy_process_group()
