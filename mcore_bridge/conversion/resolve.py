"""Turns `ExportArguments` into a `Request`. Nothing after this step reads the arguments."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.arguments import CHECK, INHERITED, PARALLEL, RECORDED, ExportArguments, Origins
from mcore_bridge.checkpoints.checkpoint import OpenOptions
from mcore_bridge.conversion.request import Checking, Reading, Request, Writing
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.paths import absolute, path_of
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.sizes import parse_size

# Every other setting is taken to change the bytes that are written, so a new one cannot resume onto other bytes.
NOT_SHAPING = (
    *("output_dir", "exist_ok", "push_to_hub", "dry_run", "threads", "max_memory"),
    *(option.name for option in fields(ExportArguments) if option.metadata["group"] == CHECK),
)


def resolve(args: ExportArguments) -> Request:
    origins, folder = args._origins, path_of(str(args.output_dir))
    checking = Checking(
        dtype=args.test_convert_dtype,
        messages=args.messages,
        report=args.report,
        trust_remote_code=args.trust_remote_code,
    )
    return Request(
        reading=_reading(args, origins),
        writing=_writing(args, origins, folder),
        checking=checking if args.test_convert_precision else None,
        folder=folder,
        exist_ok=args.exist_ok,
        dry_run=args.dry_run,
        repository=args.push_to_hub,
        threads=args.threads,
        max_memory=args.max_memory,
        shaping=_shaping(args, origins),
        ledger=origins.ledger.handed_on(origins.inherited_from),
    )


def _reading(args: ExportArguments, origins: Origins) -> Reading:
    # With an adapter, the labels are those of its head. A config that the checkpoint carries has its own.
    carries_config = (root_of(absolute(origins.source)) / CONFIG).exists() and not origins.named_model
    inherited = args.task_type in ("seq_cls", "reranker") and not carries_config
    classifier = ("num_labels" in origins.given or inherited) and not origins.adapters
    options = OpenOptions(
        origins.named_model,
        fallback=origins.model if origins.adapters and origins.model != origins.source else None,
        skip=args.skip or (),
        num_labels=args.num_labels if classifier else None,
        dequantise_to=args.torch_dtype,
        master_weights=args.torch_dtype == "float32",
        strategy_dir=args.strategy_dir,
        file_suffix=args.file_suffix,
        fused_layout=args.fused_layout,
        adapter_config=args.adapter_config,
        config_from=args.config_from,
        tokenizer=args.tokenizer,
        vocab_size=args.vocab_size,
    )
    return Reading(
        source=origins.source,
        options=options,
        base_is_named="model" in origins.given,
        adapters=origins.adapters,
        given=origins.given,
        model=origins.model or args.model,
        mcore_model=args.mcore_model,
        settings_folder=origins.settings_folder,
        optimizer_state=args.optimizer_state,
        global_batch_size=args.global_batch_size,
        lr_limits={name: rate for name, rate in (("max_lr", args.lr), ("min_lr", args.min_lr)) if rate is not None},
    )


def _writing(args: ExportArguments, origins: Origins, folder: Path) -> Writing:
    kept = (option.name for option in fields(args) if option.metadata["group"] in (INHERITED, RECORDED, PARALLEL))
    sizes = dict(vars(args))
    if origins.adapters and not args.merge_lora and args.expert_tensor_parallel_size is None:
        sizes["expert_tensor_parallel_size"] = 1  # The only one at which ms-swift adapts experts.
    return Writing(
        target="megatron" if args.to_mcore else "huggingface",
        merges=bool(args.merge_lora),
        dtype=DTYPES.get(args.torch_dtype or ""),
        text_only=args.text_only,
        for_deepspeed=args.to_deepspeed,
        quant_method=args.quant_method,
        shard_size=parse_size(args.max_shard_size, "max_shard_size"),
        local_spec=args.transformer_impl == "local",
        layer_keys=args.layer_keys,
        dialect=args.dialect,
        folder=folder,
        base_model=None if args.text_only else origins.model or args.model,
        extra_files=args.additional_saved_files or (),
        stop_words=args.stop_words or (),
        via_model=args.via == "model",
        parallel=Parallel.from_options(sizes),
        recorded={name: getattr(args, name) for name in kept},
    )


def _shaping(args: ExportArguments, origins: Origins) -> dict[str, Any]:
    """A setting that was given may win where the same one, inherited, would not."""
    names = (f.name for f in fields(args) if f.name not in NOT_SHAPING)
    settings = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return settings | {"given": [*origins.given, *(["model"] if origins.named_model else [])]}
