"""The run_config.yaml from which Megatron-Bridge builds a model. What it leaves out has that tool's defaults."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.architecture import hybrid
from mcore_bridge.architecture.definition import Activation, Architecture, Multipliers
from mcore_bridge.architecture.dialects import ALWAYS_NUMBERED, SPLIT_LAYERS, TOOLS
from mcore_bridge.architecture.family import layer_types
from mcore_bridge.architecture.layers import Block
from mcore_bridge.architecture.megatron_args import VOCAB_MULTIPLE, core_gaps, to_args
from mcore_bridge.architecture.rope import LinearScaling, Llama3Scaling, YarnScaling
from mcore_bridge.checkpoints.megatron_bridge import classes, towers
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats import run_config
from mcore_bridge.formats.huggingface.hub import split_revision
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.formats.torch_dist.folders import iteration_name
from mcore_bridge.formats.torch_dist.writer import ITERATION
from mcore_bridge.registry import Model

_TOOL = TOOLS["megatron-bridge"]
# Megatron-LM's args that are no fields of the layers' config, or that are given below under other names.
_NOT_OF_THE_LAYERS = (
    *("group_query_attention", "max_position_embeddings", "vocab_size", "padded_vocab_size", "norm_epsilon", "swiglu"),
    *("make_vocab_size_divisible_by", "untie_embeddings_and_output_weights", "add_position_embedding", "num_experts"),
    *("position_embedding_type", "rotary_base", "rotary_percent", "rotary_seq_len_interpolation_factor", "quick_geglu"),
    *("use_rope_scaling", "rope_scaling_factor", "apply_layernorm_1p", "bias_swiglu_fusion", "bias_gelu_fusion"),
    *("squared_relu", "hybrid_override_pattern"),
)
_YARN = ("rotary_scaling_factor", "mscale", "mscale_all_dim")
_ACTIVATIONS = {
    "silu": "torch.nn.functional.silu",
    "gelu_tanh": "megatron.core.activations.fast_gelu",
    "quick_gelu": "megatron.core.fusions.fused_bias_geglu.quick_gelu",
    "relu2": "megatron.core.activations.squared_relu",
}


def require_buildable(model: Model) -> None:
    """Refuse a model that has tensors for which Megatron-Bridge has no modules."""
    arch, model_type = model.arch, model.family.model_type
    if arch.head:
        raise BridgeError(f"{_TOOL.name}'s models have no classification or value head. Leave --dialect out.")
    if model_type not in _TOOL.models and (arch.tower or arch.norms.after or arch.norms.qk_across_heads):
        raise BridgeError(f"{_TOOL.name} {_TOOL.version} has no modules for a {model_type} model. Leave --dialect out.")
    if model_type not in _TOOL.models and (blocks := _beyond_our_file(model)):
        raise BridgeError(
            f"No run_config.yaml is written from which {_TOOL.name} would build this model's {blocks[0].title}. "
            "Leave --dialect out."
        )


def _beyond_our_file(model: Model) -> list[Block]:
    """The blocks that would be missing from its model. Only its hybrid model's own layers are chosen by a setting."""
    modules = classes.modules_of(model.family.model_type)
    by_letter = model.arch.hybrid and modules.hybrid
    others = (block for block in model.arch.more_blocks if type(block) not in modules.blocks)
    return [block for block in others if not (modules.has_blocks or (by_letter and block.replaces))]


def gaps(model: Model) -> list[str]:
    """What this model computes, and the one that Megatron-Bridge builds from our file does not."""
    arch, modules = model.arch, classes.modules_of(model.family.model_type)
    own = [block.title for block in _beyond_our_file(model) if not any(block.gaps(arch))]
    if SPLIT_LAYERS in model.respellings and not modules.hybrid:
        own.append("the hybrid model's layers, whose keys the output has")
    if arch.tower and arch.tower.rope_axes and arch.rope.scaling:
        own.append("scaling of a multimodal rope")
    arch = replace(arch, more_blocks=tuple(block for block in arch.more_blocks if type(block) not in modules.blocks))
    if modules.places_windows:
        if not isinstance(arch.rope.scaling, LinearScaling | None):
            own.append("any but linear rope scaling beside windows with a rope of their own")
        arch = replace(arch, window=None)
    if modules.has_blocks:
        if isinstance(arch.rope.scaling, Llama3Scaling | YarnScaling) and not modules.hybrid:
            own.append("any but linear rope scaling")
        arch = replace(arch, multipliers=Multipliers())
    if "scaled_embedding" in modules.implied:
        arch = replace(arch, multipliers=replace(arch.multipliers, embedding=1.0))
    norms = replace(
        arch.norms,
        after=arch.norms.after and "norms_after" not in modules.implied,
        qk_across_heads=arch.norms.qk_across_heads and "qk_across_heads" not in modules.implied,
    )
    tower = None if model.family.model_type in towers.SETTINGS else arch.tower
    lacking = core_gaps(replace(arch, tower=tower, norms=norms, activation=Activation()))
    built = tuple(block.title for block in arch.more_blocks if modules.has_blocks)
    return [*own, *(gap for gap in lacking if not gap.endswith(built))]


def lay_out(
    model: Model, dtype: str, base: str | None, folder: Path, has_tokenizer: bool, lora: Mapping[str, Any] | None = None
) -> OutputFile:
    """The file for an output in `folder`, which was made from the Hugging Face model `base`."""
    name, revision = split_revision(base) if base else (str(folder), None)
    tokenizer = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(folder) if has_tokenizer else name}
    document = {
        "model": _model(model, dtype, {"hf_model_id": name, "hf_model_revision": revision}),
        "checkpoint": {
            "ckpt_format": "torch_dist",
            "save_optim": False,
            "save_rng": False,
            "fully_parallel_save": True,
        },
        "tokenizer": {"_target_": classes.TOKENIZER, **tokenizer},
        "peft": lora and {"_target_": classes.LORA, **lora},
    }
    return OutputFile.holding(f"{iteration_name(ITERATION)}/{run_config.FILES[0]}", run_config.as_bytes(document))


def _named(target: str) -> dict[str, Any]:
    """An object that is looked up, and not called."""
    return {"_target_": target, "_call_": False}


def _with_engine(spec: str) -> dict[str, Any]:
    return {"_target_": spec, "_partial_": True, "use_transformer_engine": True}


def _model(model: Model, dtype: str, source: Mapping[str, Any]) -> dict[str, Any]:
    arch, model_type = model.arch, model.family.model_type
    modules = classes.modules_of(model_type)
    layers, outer = _layers(arch, model_type, dtype), _around_the_layers(arch)
    if arch.tower:
        outer |= towers.settings_of(arch.tower, model_type, source["hf_model_id"])
    if modules.layer_spec:
        needed = arch.more_blocks or not modules.blocks
        outer["transformer_layer_spec"] = _named(modules.layer_spec if needed else classes.PLAIN_SPEC)
    if arch.latent and not modules.hybrid:
        layers["q_lora_rank"] = arch.latent.q_rank  # None is not its default.
        layers["kv_channels"] = arch.latent.rope_dim  # Its export makes that the config's head_dim.
        outer["transformer_layer_spec"] = _with_engine(classes.LATENT_SPEC)
        outer["mtp_layer_spec_transform"] = _named(classes.LATENT_MTP_SPEC)
    if provider := modules.provider or (arch.latent and not modules.hybrid and classes.LATENT_PROVIDER):
        own = _own_windows(arch) if modules.places_windows else {}
        if modules.has_blocks:
            outer = _without_llama3_scaling(outer)
            own |= {key: value for block in arch.blocks for key, value in block.provider_args(arch).items()}
        return {"_target_": provider, **layers, **outer, **own, **source}
    config, builder, of_layers, stack = modules.hybrid or classes.GPT
    if modules.hybrid:
        layers, outer = _as_hybrid(arch, layers, outer | ({"hybrid_stack_spec": _named(stack)} if stack else {}))
    # A builder's config names its activation by a word.
    layers["activation_func"] = _ACTIVATIONS[arch.activation.function].rpartition(".")[2]
    transformer = {"_target_": of_layers, **layers}
    return {"_target_": config, "_builder_": builder, "transformer": transformer, **outer} | {
        "extra_checkpoint_metadata": {key: value for key, value in source.items() if value}
    }


def _layers(arch: Architecture, model_type: str, dtype: str) -> dict[str, Any]:
    args = to_args(arch)
    layers = {key: value for key, value in args.items() if key not in _NOT_OF_THE_LAYERS and value is not None}
    if model_type in ALWAYS_NUMBERED and arch.moe:
        layers["moe_layer_freq"] = [int(arch.has_experts(layer)) for layer in range(arch.layers)]
    if isinstance(arch.rope.scaling, YarnScaling) and not arch.latent:
        layers |= {f"yarn_{key}": layers.pop(key) for key in _YARN}
    if arch.moe:
        layers |= {
            "num_moe_experts": arch.moe.experts,
            "moe_grouped_gemm": True,
            "moe_token_dispatcher_type": "alltoall",
        }
    if arch.moe and arch.moe.routing.sigmoid and model_type in ALWAYS_NUMBERED:  # Their configs need numbers.
        layers = {"moe_router_num_groups": 1, "moe_router_group_topk": 1, "mtp_num_layers": 0} | layers
    return layers | {
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "layernorm_epsilon": arch.norm_eps,
        "gated_linear_unit": arch.activation.gated,
        "activation_func": _named(_ACTIVATIONS[arch.activation.function]),
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
        "params_dtype": _named(f"torch.{dtype}"),
        "autocast_dtype": _named(f"torch.{dtype}"),
    }


def _around_the_layers(arch: Architecture) -> dict[str, Any]:
    args, scaling = to_args(arch), arch.rope.scaling
    return {
        "vocab_size": arch.vocab_size,
        "should_pad_vocab": False,
        # What a larger tensor-parallel size may pad it to.
        "make_vocab_size_divisible_by": math.gcd(arch.vocab_size, VOCAB_MULTIPLE),
        "seq_length": arch.max_positions,
        "share_embeddings_and_output_weights": arch.tied_embeddings,
        **{key: args[key] for key in ("position_embedding_type", "rotary_base", "rotary_percent")},
        "rope_scaling": isinstance(scaling, Llama3Scaling),
        "rope_scaling_factor": scaling.factor if isinstance(scaling, Llama3Scaling) else 1.0,
        "seq_len_interpolation_factor": args["rotary_seq_len_interpolation_factor"],
    }


def _without_llama3_scaling(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Only the configs of `GPTModel` have these fields."""
    return {key: value for key, value in settings.items() if not key.startswith("rope_scaling")}


def _own_windows(arch: Architecture) -> dict[str, Any]:
    window, scaling = arch.window, arch.rope.scaling
    return {
        "window_size": window.size if window else arch.max_positions,
        "window_attn_skip_freq": None,
        "interleaved_attn_pattern": layer_types(arch),
        "rotary_base": [(window and window.rope_theta) or arch.rope.theta, arch.rope.theta],
        "rope_scaling_factor": scaling.factor if isinstance(scaling, LinearScaling) else 1.0,
        "seq_len_interpolation_factor": None,
    }


def _as_hybrid(
    arch: Architecture, layers: Mapping[str, Any], outer: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings for the hybrid model, in which each layer's kind is a letter."""
    letters, mtp = hybrid.pattern(arch), hybrid.mtp_pattern(arch)
    changes = {
        "num_layers": len(letters),
        "is_hybrid_model": True,
        "moe_layer_freq": [int(letter == hybrid.EXPERTS) for letter in letters],
        "mtp_hybrid_override_pattern": mtp,
    }
    if arch.latent:
        changes["dsa_kernel_backend"] = "none"  # The default is refused on a machine without its kernels.
    if arch.delta_net:
        changes["linear_attention_freq"] = [int(letter == arch.delta_net.letter) for letter in letters]
    around = _without_llama3_scaling(outer)
    around["hybrid_layer_pattern"] = f"{letters}/" + "/".join([mtp] * arch.mtp_layers)
    if arch.tower:  # This config has them among the layers' settings.
        changes |= {key: around.pop(key) for key in ("mrope_section", "spatial_merge_size")}
    return {**layers, **changes}, around
