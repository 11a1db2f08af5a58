"""Saves a real `GPTModel` as Megatron-LM does with `--ckpt-format torch`: each rank its own state dict."""

from argparse import Namespace
from pathlib import Path

import torch
from megatron.core import dist_checkpointing, parallel_state

from mcore_bridge.architecture.megatron_args import to_args
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.modeling.config import transformer_config
from mcore_bridge.modeling.cpu import cpu_support
from mcore_bridge.modeling.groups import model_parallel
from mcore_bridge.modeling.model import build_chunks


def save_legacy(checkpoint, output, options, spec="local"):
    """megatron-core's own loader fills the model from `checkpoint`, so it decides what each rank holds."""
    arch = Description.of_folder(Path(checkpoint)).model.arch
    folder = f"{checkpoint}/iter_0000001"
    with model_parallel(Parallel(**options)) as parallel, cpu_support(), torch.no_grad():
        stock = {"transformer_impl": spec, "moe_grouped_gemm": False}
        chunks = build_chunks(arch, transformer_config(arch, parallel, torch.bfloat16, stock))
        models = {f"model{at}" if len(chunks) > 1 else "model": chunk for at, chunk in enumerate(chunks)}
        metadata = dist_checkpointing.load_content_metadata(folder)
        metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        wanted = {key: model.sharded_state_dict(metadata=metadata) for key, model in models.items()}
        loaded = dist_checkpointing.load(wanted, folder)
        args = Namespace(**to_args(arch, parallel.tensor) | vars(parallel))
        state = {
            "args": args,
            "checkpoint_version": 3.0,
            "iteration": 7,
            "rng_state": [{"torch": torch.get_rng_state()}],
        }
        for key, model in models.items():
            model.load_state_dict(loaded[key])
            state[key] = model.state_dict_for_save_checkpoint()
        if parallel_state.get_data_parallel_rank() and parallel_state.get_expert_data_parallel_rank():
            return
        name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
        if parallel.pipeline_model_parallel_size > 1:
            name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
        if parallel.expert_model_parallel_size > 1:
            name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
        path = Path(output, "iter_0000007", name, "model_optim_rng.pt")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, path)
        if torch.distributed.get_rank() == 0:
            Path(output, "latest_checkpointed_iteration.txt").write_text("7")
