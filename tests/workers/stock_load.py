"""Loads our checkpoints as training code does: megatron-core's loader, then its own schedule."""

from pathlib import Path

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.pipeline_parallel import get_forward_backward_func

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.modeling.config import transformer_config
from mcore_bridge.modeling.cpu import cpu_support
from mcore_bridge.modeling.groups import model_parallel
from mcore_bridge.modeling.model import build_chunks


def load_and_run(checkpoint, reference, options, engine_keys):
    arch = Description.of_folder(Path(checkpoint)).model.arch
    folder = f"{checkpoint}/iter_0000001"
    ids, expected = torch.load(reference)
    with model_parallel(Parallel(**options)) as parallel, cpu_support(), torch.no_grad():
        stock = {"transformer_impl": "local", "moe_grouped_gemm": False}
        (model,) = build_chunks(arch, transformer_config(arch, parallel, torch.float32, stock))
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
        metadata = dist_checkpointing.load_content_metadata(folder)
        metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        wanted = model.sharded_state_dict(metadata=metadata)
        if engine_keys and arch.moe:
            for entry in nested_values(wanted):
                entry.key = entry.key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
        # With the local names there is not one key too many or too few, _extra_state included.
        strict = "raise_unexpected" if engine_keys else "raise_all"
        model.load_state_dict(dist_checkpointing.load({"model": wanted}, folder, strict=strict)["model"])
        assert not any(parameter.isnan().any() for parameter in model.parameters())

        def step(_, chunk):
            positions = torch.arange(ids.shape[1]).expand_as(ids)
            return chunk(ids, positions, None, runtime_gather_output=True), lambda logits, non_loss_data: logits

        outputs = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=None,
            model=model.eval(),
            num_microbatches=1,
            seq_length=ids.shape[1],
            micro_batch_size=ids.shape[0],
            forward_only=True,
            collect_non_loss_data=True,
        )
        if model.post_process:
            error = (outputs[0][..., : arch.vocab_size] - expected).abs().max() / expected.abs().max()
            assert error < 1e-4, error
