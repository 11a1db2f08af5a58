"""Two tiny models, which transformers makes from a seed."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mcore_bridge.architecture.parallel import Parallel

VOCABULARY, _EXPERTS = 256, 12
# Widths that every fused kernel takes.
_SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_SIZES |= {"intermediate_size": 128, "vocab_size": VOCABULARY, "max_position_embeddings": 64}
_ROUTED = {"num_experts": _EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "router_aux_loss_coef": 0.0}
KINDS: dict[str, dict[str, Any]] = {"dense": {"model_type": "qwen3"}, "MoE": {"model_type": "qwen3_moe", **_ROUTED}}


def split(kind: str, ranks: int) -> Parallel:
    """Sizes that use all ranks, and as many kinds of communication as they allow. Data parallelism takes the rest."""
    if kind == "MoE":
        tensor = 2 if ranks % 4 == 0 else 1
        return Parallel(tensor, expert_model_parallel_size=math.gcd(ranks // tensor, _EXPERTS))
    tensor = math.gcd(ranks, 2)
    return Parallel(tensor, next(stages for stages in (2, 3, 1) if ranks // tensor % stages == 0))


def make(kind: str, parallel: Parallel) -> Any:
    """In float32 on the CPU, with values that bfloat16 holds too."""
    layers = max(parallel.pipeline_model_parallel_size, 2)
    config = AutoConfig.for_model(**KINDS[kind], **_SIZES, num_hidden_layers=layers)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.1 * values if "norm" in name else values if "embed" in name else 0.05 * values)
        if kind == "MoE":
            _settle_routing(model)
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
    return model


def files_of(model: Any) -> dict[str, bytes]:
    """The model as transformers saves it, which it does only on rank 0."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _settle_routing(model: Any) -> None:
    """Each token's embedding names two experts so clearly that no rounding makes a router choose others."""
    tokens = torch.arange(VOCABULARY)
    for step in (0, 1 + tokens // _EXPERTS % (_EXPERTS - 1)):
        model.get_input_embeddings().weight[tokens, (tokens + step) % _EXPERTS] += 12
    for layer in model.model.layers:
        router = layer.mlp.gate.weight
        router.copy_(0.1 * router + 0.3 * torch.eye(*router.shape))
