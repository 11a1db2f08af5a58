"""What to tell of a Megatron output: whether ms-swift and Megatron-Bridge load it, and else which flag would do."""

from mcore_bridge.architecture import hybrid
from mcore_bridge.architecture.dialects import ALWAYS_NUMBERED, TOOLS
from mcore_bridge.architecture.megatron_args import stock_gaps
from mcore_bridge.checkpoints.checkpoint import Account
from mcore_bridge.checkpoints.megatron_bridge.classes import ONLY_AS_PRETRAINED
from mcore_bridge.checkpoints.megatron_bridge.writing import gaps
from mcore_bridge.conversion.request import Writing
from mcore_bridge.mapping.layout import Layout
from mcore_bridge.registry import Model

_SOMETHING_ELSE = "It would load these weights and compute something else."


def tell_of_model(model: Model, layout: Layout, writing: Writing, account: Account) -> None:
    """`model` is in the output's dialect."""
    model_type, tool = model.family.model_type, TOOLS.get(writing.dialect)
    if writing.dialect == "megatron-bridge":
        if model_type in ONLY_AS_PRETRAINED:
            account.warnings.append(
                "Give Megatron-Bridge this output as `pretrained_checkpoint`. Its export_ckpt and load_megatron_model "
                "build the model from run_config.yaml, which does not name this model's own modules."
            )
        elif lacking := gaps(model):
            account.warnings.append(f"Megatron-Bridge's model lacks {'; and '.join(lacking)}. {_SOMETHING_ELSE}")
        if model_type == "llama" and (model.arch.qkv_bias or model.arch.mlp_bias):
            account.warnings.append("Megatron-Bridge's export_ckpt has no mapping for a Llama's biases.")
        if model.arch.norms.after and model.arch.norm_eps != 1e-5:
            account.notes.append("Megatron-Bridge's norms after attention and the MLP have an epsilon of 1e-5.")
    elif (tool is None or model_type not in tool.models or model.arch.hybrid) and (lacking := stock_gaps(model.arch)):
        account.warnings.append(
            f"Stock Megatron lacks {'; and '.join(lacking)}. {_SOMETHING_ELSE} A model from Bridge.build_model has "
            "all of it."
        )
    if tool is None:
        account.notes += _flags_that_would_do(model, layout)
    elif model_type not in tool.models:
        only = " Only its load_megatron_model can open the output." if writing.dialect == "megatron-bridge" else ""
        account.warnings.append(f"{tool.name} {tool.version} converts no {model_type} model to or from Megatron.{only}")
    elif _has_local_keys(model, layout):
        account.warnings.append(f"{tool.name} cannot load the keys of the local layer spec. Drop --transformer_impl.")
    elif writing.dialect == "swift" and model.arch.hybrid and hybrid.MLP in hybrid.pattern(model.arch):
        account.warnings.append(
            f"{tool.name} {tool.version} leaves a hybrid's layers with a plain MLP out of its imports and exports. "
            "Convert what it trains with mcore-bridge."
        )


def tell_of_adapter(model: Model, writing: Writing, account: Account) -> None:
    if writing.dialect == "megatron" and model.family.model_type in TOOLS["megatron-bridge"].models:
        account.notes.append("The factors have ms-swift's names. For Megatron-Bridge, add --dialect megatron-bridge.")
    if writing.dialect != "megatron-bridge" and model.arch.moe and writing.parallel.expert_tensor > 1:
        account.warnings.append(
            "ms-swift adapts experts only at an expert TP of 1, and would mix up the rows of any that this output "
            "adapts. Leave --expert_tensor_parallel_size out."
        )


def _has_local_keys(model: Model, layout: Layout) -> bool:
    return layout.local and any(rule.local_key for rule in model.rules)


def _flags_that_would_do(model: Model, layout: Layout) -> list[str]:
    model_type, notes = model.family.model_type, []
    local = _has_local_keys(model, layout)
    for dialect, tool in TOOLS.items():
        if model_type not in tool.models or (model.arch.head and dialect == "megatron-bridge"):
            continue
        way_out = f"Add --dialect {dialect}{', and drop --transformer_impl' if local else ''}."
        other_rows = dialect == "swift" and model.arch.delta_net is not None
        if local or other_rows or tool.models[model_type] or (layout.stacked and model_type in ALWAYS_NUMBERED):
            notes.append(f"{tool.name} has other keys for this model, and cannot load the output. {way_out}")
        elif dialect == "megatron-bridge":
            notes.append(f"{tool.name}'s export_ckpt and load_megatron_model need a run_config.yaml. {way_out}")
    return notes
