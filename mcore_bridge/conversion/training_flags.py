"""The Megatron-LM flags that train what was written."""

from dataclasses import fields
from typing import Any

from mcore_bridge.architecture.megatron_args import to_args, to_flags
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.conversion.request import Request
from mcore_bridge.mapping.store import main_dtype

_RECORDED = ("sequence_parallel", "moe_grouped_gemm", "transformer_impl", "finetune", "no_load_optim", "no_load_rng")


def training_flags(request: Request, source: Checkpoint) -> list[str]:
    writing, parallel, folder = request.writing, request.writing.parallel, str(request.folder)
    if source.model.in_dialect(writing.dialect).respellings:  # Megatron-LM would not find these keys.
        return []
    arch, dtype = source.model.arch, main_dtype(source.weights.tensors).name
    settings: dict[str, Any] = {
        **to_args(arch, parallel.tensor),
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
    }
    flag_names = {
        "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank",
        "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
        "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    }
    for option in fields(parallel):
        if (size := getattr(parallel, option.name)) != option.default:
            settings[flag_names.get(option.name, option.name)] = size
    recorded = {**writing.recorded, "transformer_impl": "local" if writing.local_spec else "transformer_engine"}
    settings |= {name: recorded[name] for name in _RECORDED}
    if source.optimizer:
        from mcore_bridge.optimizer import to_megatron  # A plain copy is spared the import.

        if not to_megatron.has_settings(source.optimizer.run):
            return []
        settings |= to_megatron.flags(source.optimizer.run, source.model, parallel.tensor)
    if source.description.tokenizer_folder:
        settings |= {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": folder}
    # Without the last flag, a mistyped path trains from random weights.
    settings |= {"ckpt_format": "torch_dist", "load": folder, "exit_on_missing_checkpoint": True}
    return to_flags(settings)
