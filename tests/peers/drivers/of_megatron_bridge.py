"""NVIDIA's Megatron-Bridge, through the calls that its manual shows."""

import sys
import types

# Apex's kernel for weight gradients. With Transformer Engine present, building a model insists that it imports.
sys.modules["fused_weight_gradient_mlp_cuda"] = types.ModuleType("fused_weight_gradient_mlp_cuda")

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.training import checkpointing
from megatron.bridge.training.model_load_save import load_megatron_model, temporary_distributed_context
from safetensors.torch import save_file
from serving import serve, without_fla


def import_ckpt(hf, out):
    AutoBridge.import_ckpt(hf, out)


def export_ckpt(hf, checkpoint, out):
    AutoBridge.from_hf_pretrained(hf).export_ckpt(checkpoint, out, show_progress=False)


def logits(iteration, tokens, out):
    """Those of the model that run_config.yaml alone describes, in float32."""
    with temporary_distributed_context(), torch.no_grad():
        (model,) = load_megatron_model(iteration, use_cpu_init=True)
        ids = torch.tensor(tokens)
        torch.save(model.eval()(ids, torch.arange(ids.shape[1]).expand_as(ids), None), out)


without_fla()
if __name__ == "__main__":
    serve(import_ckpt, export_ckpt, logits)
