"""What a checkpoint is, from its headers alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcore_bridge.architecture.config import CountError
from mcore_bridge.architecture.dialects import dialect_of, respellings_in
from mcore_bridge.checkpoints import args_file, huggingface, megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint, Description, OpenOptions, PeftTensors
from mcore_bridge.checkpoints.record import read_record
from mcore_bridge.checkpoints.sources import detect_format, find, open_checkpoint, survey_checkpoint, two_models
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import folder_of
from mcore_bridge.formats.huggingface.assets import GENERATION_CONFIG
from mcore_bridge.formats.huggingface.hub import is_hub_id
from mcore_bridge.formats.torch_dist.folders import iteration_folder
from mcore_bridge.formats.torch_dist.reader import TorchDist, open_torch_dist
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.mapping.store import TensorInfo, total_bytes
from mcore_bridge.mapping.tuning import added_by_tuning

_SAVED_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")


def summarise(name: str, options: OpenOptions) -> dict[str, Any]:
    """A checkpoint that is sound but cannot be converted as it is gets a `problem`, not an error."""
    summary: dict[str, Any] = {"format": detect_format(name), "family": None, "problem": None, "warnings": []}
    summary |= {"found": {}, "notes": list(find(name, weights=True).notes)}
    if summary["format"] != huggingface.FORMAT and (both := two_models(find(name, weights=True).path)):
        summary["warnings"].append(f"{both} The Megatron checkpoint is shown.")
    if summary["format"] == megatron.FORMAT:
        saved = open_torch_dist(iteration_folder(find(name, weights=True).path))
        summary |= _contents(saved.folder, saved.weights.tensors, saved.files) | {"layout": _layout(saved)}
        try:
            checkpoint = open_checkpoint(name, options)
            summary |= _record(checkpoint, summary["warnings"]) | {"family": checkpoint.model.family.model_type}
        except CountError:
            raise
        except BridgeError as error:
            summary["problem"] = str(error)
        return summary
    if survey := survey_checkpoint(name, options):
        summary["layout"] = {key: value for key, value in survey.layout.items() if isinstance(value, int | str)}
    try:
        checkpoint = open_checkpoint(name, options)
    except BridgeError as error:
        if survey is None or isinstance(error, CountError):
            raise
        return summary | _contents(survey.path, survey.tensors, survey.files) | {"problem": str(error)}
    summary |= _contents(checkpoint.path, checkpoint.weights.tensors, checkpoint.files)
    summary |= _record(checkpoint, summary["warnings"])
    layout = summary.setdefault("layout", {"shards": len(checkpoint.files)})
    if isinstance(checkpoint.adapter, PeftTensors):
        layout["adapter_tensors"] = len(checkpoint.adapter.tensors.tensors)
    if checkpoint.outside_model:
        layout["tensors_outside_model"] = len(checkpoint.outside_model.tensors)
    try:
        summary["family"] = checkpoint.model.family.model_type
        if refusal := checkpoint.model.arch.refusal:
            summary["warnings"].append(f"It converts only to Hugging Face, not to Megatron. {refusal}")
        checkpoint.require_fit()
    except BridgeError as error:
        summary["problem"] = str(error)
    return summary


def _record(checkpoint: Checkpoint, warnings: Sequence[str]) -> dict[str, Any]:
    """What was found around the weights, and where each setting comes from."""
    description, found = checkpoint.known_description, {}
    if description:
        recorded = description.as_trained
        found = {
            "config": description.origin,
            "tokenizer": description.tokenizer_folder,
            "chat template": description.assets.get("chat_template.jinja"),
            "generation config": description.assets.get(GENERATION_CONFIG),
            "record of the run": recorded and recorded.origin,
            "args.json": args_file.path_for(checkpoint.path),
            "adapter": checkpoint.adapter and checkpoint.adapter.origin,
            **description.taken_from,
        }
    account = checkpoint.account
    return {
        "found": {name: str(origin) for name, origin in found.items() if origin},
        "notes": account.notes,
        "warnings": [*warnings, *(warning for warning in account.warnings if "holds two models" not in warning)],
    }


def _contents(path: Path, tensors: Mapping[str, TensorInfo], files: Any) -> dict[str, Any]:
    return {
        "path": str(path),
        "tensors": len(tensors),
        "parameters": sum(math.prod(info.shape) for info in tensors.values()),
        "bytes": total_bytes(tensors),
        "dtypes": dict(Counter(info.dtype.name for info in tensors.values())),
        "files": len(files),
    }


def _layout(saved: TorchDist) -> dict[str, Any]:
    names = megatron.without_prefix(saved.weights).tensors
    layout = {
        "layer_keys": "stacked" if Layout.detect([], names).stacked else "numbered",
        "dialect": "swift" if megatron.has_swift_rows(names) else dialect_of(respellings_in(names)),
        "iteration": saved.common.get("iteration"),
        "adapter_tensors": len(added_by_tuning(names)) or None,
        "training_state_tensors": len(saved.training_state),
        **{key: saved.args.get(key) for key in _SAVED_SIZES},
    }
    # The two specs name a dense model's tensors alike.
    if any("mlp.router." in name for name in names):
        engine = any(name.endswith("pre_mlp_layernorm.weight") for name in names)
        layout["transformer_impl"] = "transformer_engine" if engine else "local"
    return {key: value for key, value in layout.items() if isinstance(value, int | str)}


def has_experts(name: str, model: str | None) -> bool:
    """False too where it cannot be told. The conversion itself then reports why."""
    with suppress(BridgeError, OSError):
        folder = (
            None if model or is_hub_id(name) else read_record(folder_of(find(name, weights=False).path)).config_folder
        )
        return Description.of_model(model or str(folder or name)).model.arch.moe is not None
    with suppress(BridgeError, OSError):
        if detect_format(name) != huggingface.FORMAT:
            return any(".experts." in tensor for tensor in _stored_names(name))
    return False


def _stored_names(name: str) -> Mapping[str, TensorInfo]:
    if detect_format(name) == megatron.FORMAT:
        return open_torch_dist(iteration_folder(find(name, weights=False).path)).weights.tensors
    survey = survey_checkpoint(name, OpenOptions())
    return survey.tensors if survey else open_checkpoint(name).weights.tensors
