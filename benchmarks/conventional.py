"""The baseline for Granite: build the model, fill it, save it. Usage: to_mcore|to_hf SOURCE OUTPUT

It is given every advantage: no random initialisation, the stored dtype, and no transformers model.
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from safetensors.torch import load_file, save_file

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.modeling.config import transformer_config
from mcore_bridge.modeling.cpu import cpu_support
from mcore_bridge.modeling.groups import model_parallel
from mcore_bridge.modeling.model import build_chunks


def pairs(model: Any, arch: Architecture) -> Iterator[tuple[str, torch.Tensor | list[torch.Tensor]]]:
    """Each Hugging Face name with a view of the parameter that holds it, or with one per expert."""
    yield "model.embed_tokens.weight", model.embedding.word_embeddings.weight[: arch.vocab_size]
    yield "model.norm.weight", model.decoder.final_layernorm.weight
    for index, layer in enumerate(model.decoder.layers):
        prefix, experts = f"model.layers.{index}.", layer.mlp.experts.local_experts
        groups = layer.self_attention.linear_qkv.weight.view(arch.kv_heads, -1, arch.hidden_size)
        sizes = [arch.heads // arch.kv_heads * arch.head_dim, arch.head_dim, arch.head_dim]
        for name, part in zip("qkv", groups.split(sizes, dim=1), strict=True):
            yield f"{prefix}self_attn.{name}_proj.weight", part
        yield f"{prefix}self_attn.o_proj.weight", layer.self_attention.linear_proj.weight
        yield f"{prefix}input_layernorm.weight", layer.input_layernorm.weight
        yield f"{prefix}post_attention_layernorm.weight", layer.pre_mlp_layernorm.weight
        yield f"{prefix}block_sparse_moe.router.layer.weight", layer.mlp.router.weight
        yield f"{prefix}block_sparse_moe.input_linear.weight", [expert.linear_fc1.weight for expert in experts]
        yield f"{prefix}block_sparse_moe.output_linear.weight", [expert.linear_fc2.weight for expert in experts]


def main(direction: str, source: Path, output: Path) -> None:
    arch = Description.of_folder(source).model.arch
    output.mkdir()
    with model_parallel(Parallel()) as parallel, cpu_support(), torch.no_grad():
        options = {"transformer_impl": "local", "moe_grouped_gemm": False, "perform_initialization": False}
        (model,) = build_chunks(arch, transformer_config(arch, parallel, torch.bfloat16, options))
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        if direction == "to_mcore":
            tensors = load_file(source / "model.safetensors")
            for name, target in pairs(model, arch):
                many = isinstance(target, list)
                for part, values in zip(target, tensors[name], strict=True) if many else [(target, tensors[name])]:
                    part.copy_(values.view_as(part))
            dist_checkpointing.save(model.sharded_state_dict(metadata=metadata), str(output))
        else:
            wanted = model.sharded_state_dict(metadata=metadata)
            model.load_state_dict(dist_checkpointing.load(wanted, str(source / "iter_0000001")), strict=False)
            tensors = {
                name: torch.stack(part) if isinstance(part, list) else part.flatten(0, max(part.dim() - 2, 0))
                for name, part in pairs(model, arch)
            }
            save_file(tensors, output / "model.safetensors")
    shutil.copy(source / "config.json", output)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
