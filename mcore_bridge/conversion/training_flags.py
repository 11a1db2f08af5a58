"""The Megatron-LM flags that train what was written."""

from dataclasses import fields
from typing import Any

from mcore_bridge.arguments import ExportArguments
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.families.megatron_args import to_args, to_flags
from mcore_bridge.families.parallel import Parallel
from mcore_bridge.mapping.store import Store, main_dtype


def training_flags(args: ExportArguments, source: Checkpoint, store: Store, parallel: Parallel) -> list[str]:
    arch, dtype = source.model.arch, main_dtype(store.tensors).name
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
    for name in (
        "sequence_parallel",
        "moe_grouped_gemm",
        "transformer_impl",
        "finetune",
        "no_load_optim",
        "no_load_rng",
    ):
        settings[name] = getattr(args, name)
    if source.description.tokenizer_folder:
        settings |= {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": args.output_dir}
    # Without the last flag, a mistyped path trains from random weights.
    settings |= {"ckpt_format": "torch_dist", "load": args.output_dir, "exit_on_missing_checkpoint": True}
    return to_flags(settings)
