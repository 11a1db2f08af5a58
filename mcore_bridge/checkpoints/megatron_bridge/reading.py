"""The model in the YAML of Megatron-Bridge or NeMo 2, under the names of Megatron-LM's args."""

from pathlib import Path
from typing import Any

from mcore_bridge.architecture.config import MOST_LAYERS
from mcore_bridge.architecture.saved_args import IMPLIED, MODEL_TYPE, OWN_MODULES, WINDOW_THETA
from mcore_bridge.checkpoints.megatron_bridge import classes
from mcore_bridge.formats.files import parsing
from mcore_bridge.formats.run_config import read_run_config

_RENAMED = {
    "num_moe_experts": "num_experts",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
    "scale_factor": "rope_scaling_factor",
}
_GATED = "gated_residual"


def model_args(path: Path) -> dict[str, Any]:
    table = read_run_config(path)
    with parsing(path, "run config"):
        model = dict(table.get("model") or table.get("config") or {})
        provider = _name(model)
        for part in ("transformer", "extra_checkpoint_metadata"):
            model = {**(model.get(part) or {}), **model}
        args = {key: _number_or(value) for key, value in model.items() if not isinstance(value, dict)}
        args |= {new: args[old] for old, new in _RENAMED.items() if old in args and args.get(new) is None}
        args |= _derived(model) | _of_its_modules(model, provider)
        args["tokenizer_model"] = (table.get("tokenizer") or {}).get("tokenizer_model")
        args["pretrained_checkpoint"] = (table.get("checkpoint") or {}).get("pretrained_checkpoint")
        if unlike := [key for word, keys in classes.OWN_MEANINGS.items() if word in provider.lower() for key in keys]:
            own = _own_windows(args) if classes.modules_of(args.get(MODEL_TYPE)).places_windows else {}
            args = {key: value for key, value in args.items() if key not in unlike} | own
    if isinstance(args.get("rotary_base"), list):  # that of the windowed layers, then that of the others
        args["rotary_base"] = args["rotary_base"][-1]
    if args.get("position_embedding_type") == "mrope":
        args["position_embedding_type"] = "rope"
    return args


def _name(target: Any) -> str:
    """The last part of the name of a class or a function, which may be given as text or as an object to build."""
    return str((target.get("_target_") if isinstance(target, dict) else target) or "").rpartition(".")[2]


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
    if model.get("mhc_variant") == _GATED:  # Each letter of its pattern is a whole layer, with an MLP.
        args["hybrid_layer_pattern"] = None
    if function := _name(model.get("activation_func")):
        gated = bool(model.get("gated_linear_unit", True))
        args |= {"swiglu": function == "silu" and gated, "quick_geglu": function == "quick_gelu" and gated}
        args["squared_relu"] = function in ("squared_relu", "relu2")
    return args


def _of_its_modules(model: dict[str, Any], provider: str) -> dict[str, Any]:
    """The family whose modules the run used, or else the name of modules that we do not know."""
    spec = _name(model.get("transformer_layer_spec"))
    if model.get("vision_config") or model.get("image_token_id") is not None:
        return {OWN_MODULES: "a vision tower"}
    if model.get("mhc_variant") == _GATED:
        return {OWN_MODULES: "gated residual streams"}
    for config, (dense, sparse) in classes.FAMILIES_OF_CONFIGS.items():
        if provider == _name(config):
            return {MODEL_TYPE: sparse if model.get("num_moe_experts") else dense}
    for model_type, modules in classes.MODULES.items():
        if modules.has_blocks and provider and provider == _name(modules.provider):
            return {OWN_MODULES: f"the layers of {provider}"}
        if spec and spec == _name(modules.layer_spec):
            return {MODEL_TYPE: model_type, IMPLIED: modules.implied}
    if (stack := _name(model.get("hybrid_stack_spec"))) and stack not in classes.STOCK_STACKS:
        return {OWN_MODULES: stack}
    return {OWN_MODULES: spec} if spec and spec not in classes.STOCK_SPECS else {}


def _own_windows(args: dict[str, Any]) -> dict[str, Any]:
    pattern = args["interleaved_attn_pattern"]  # each layer's kind, or how many with a window precede how many without
    if isinstance(pattern[0], str):
        sliding = [int(kind == "sliding_attention") for kind in pattern]
    else:
        sliding = [int(layer % sum(pattern) < pattern[0]) for layer in range(min(args["num_layers"], MOST_LAYERS))]
    return {
        "window_size": [args["window_size"] - 1, 0],
        "window_attn_skip_freq": sliding,
        WINDOW_THETA: args["rotary_base"][0],
        "softmax_scale": args.get("softmax_scale"),
        "rotary_seq_len_interpolation_factor": args.get("rope_scaling_factor"),
    }
