"""The YAML in which Megatron-Bridge and NeMo 2 keep a run's settings, under the names of Megatron-LM's args."""

from pathlib import Path
from typing import Any

from mcore_bridge.formats.files import MAX_JSON_VALUES, decode_text, parsing, read_small, require_modest
from mcore_bridge.formats.ledger import parsed_once

FILES = ("run_config.yaml", "model.yaml")
_MAX_BYTES = 10_000_000
_RENAMED = {
    "num_moe_experts": "num_experts",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
    "scale_factor": "rope_scaling_factor",
}
# Gemma's providers apply these in layers of their own, and so do not mean what Megatron's args do.
_GEMMAS_OWN = ("window_size", "window_attn_skip_freq", "softmax_scale", "rotary_seq_len_interpolation_factor")


@parsed_once
def read_run_config(path: Path) -> dict[str, Any]:
    import yaml  # Only these two trainers need it.

    with parsing(path, "run config"):
        table = yaml.load(decode_text(read_small(path, _MAX_BYTES)), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        require_modest([table], MAX_JSON_VALUES)
        return dict(table or {})


def model_args(path: Path) -> dict[str, Any]:
    table = read_run_config(path)
    with parsing(path, "run config"):
        model = dict(table.get("model") or table.get("config") or {})
        provider = str(model.get("_target_", "")).lower()
        for part in ("transformer", "extra_checkpoint_metadata"):
            model = {**(model.get(part) or {}), **model}
        args = {key: _number_or(value) for key, value in model.items() if not isinstance(value, dict)}
        args |= {new: args[old] for old, new in _RENAMED.items() if old in args and args.get(new) is None}
        args |= _derived(model)
        args["tokenizer_model"] = (table.get("tokenizer") or {}).get("tokenizer_model")
        args["pretrained_checkpoint"] = (table.get("checkpoint") or {}).get("pretrained_checkpoint")
    if "gemma" in provider:
        args = {key: value for key, value in args.items() if key not in _GEMMAS_OWN}
    if isinstance(args.get("rotary_base"), list):  # that of the windowed layers, then that of the others
        args["rotary_base"] = args["rotary_base"][-1]
    if args.get("position_embedding_type") == "mrope":
        args["position_embedding_type"] = "rope"
    return args


def _number_or(value: Any) -> Any:
    """The number that a text spells, or else the text.

    PyYAML takes 1e-05 for text, though its writer means a number.
    """
    try:
        return float(value) if isinstance(value, str) and value[:1].isdigit() and "e" in value else value
    except ValueError:
        return value


def _derived(model: dict[str, Any]) -> dict[str, Any]:
    args: dict[str, Any] = {"rope_scaling": None}
    if "share_embeddings_and_output_weights" in model:
        args["untie_embeddings_and_output_weights"] = not model["share_embeddings_and_output_weights"]
    if "rope_scaling" in model or "scale_factor" in model:
        args["use_rope_scaling"] = model.get("rope_scaling") is True or (model.get("scale_factor") or 1) != 1
    if function := model.get("activation_func"):
        name = str(function.get("_target_") if isinstance(function, dict) else function).rpartition(".")[2]
        args["swiglu"] = name == "silu" and bool(model.get("gated_linear_unit", True))
    return args
