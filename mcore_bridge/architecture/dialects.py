"""Where ms-swift and Megatron-Bridge name a model's tensors otherwise than we do, and which models each of them has."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from mcore_bridge.architecture import attention_by_kind
from mcore_bridge.architecture.blocks import interleave
from mcore_bridge.architecture.definition import Architecture, Dialect
from mcore_bridge.architecture.hybrid import in_hybrid_model
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.layout import MEGATRON_TOWER, TOWERS_AT_THE_TOP, VISUAL
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import EXPERTS, Rule, stack_rows


@dataclass(frozen=True)
class Respelling:
    """One way in which a tool's keys depart from ours. It changes no value."""

    sign: str  # a regular expression that only the names of such a checkpoint match
    apply: Callable[[Architecture, Rule], Rule]
    # The parameters that only the tool's model has, from what the language model's keys start with.
    more: Callable[[Architecture, str], Iterable[Rule]] = lambda _arch, _prefix: ()


def _renamed(keys: Mapping[str, str], arch: Architecture, rule: Rule) -> Rule:
    """`keys` has the starts of our keys, each with the tool's."""
    for ours, theirs in keys.items():
        if rule.key.startswith(ours):
            return replace(rule, key=theirs + rule.key.removeprefix(ours))
    return rule


def _renaming(keys: Mapping[str, str]) -> Respelling:
    return Respelling("|".join(re.escape(f".{theirs}") for theirs in keys.values()), partial(_renamed, keys))


def _bare_tower(arch: Architecture, rule: Rule) -> Rule:
    return replace(rule, key=rule.key.removeprefix("visual.")) if rule.key_prefix == VISUAL else rule


def _tower_at_the_top(arch: Architecture, rule: Rule) -> Rule:
    if rule.key_prefix != VISUAL or not rule.key.startswith(TOWERS_AT_THE_TOP):
        return rule
    module, _, key = rule.key.partition(".")
    return replace(rule, key_prefix=f"{module}.", key=key.removeprefix("vision_model."))


def _megatron_projector(arch: Architecture, rule: Rule) -> Rule:
    """Gemma 3's projector as Megatron modules. transformers holds its matrix as [inputs, outputs]."""
    if rule.key != "mm_input_projection_weight":
        return _renamed({"mm_soft_emb_norm.": "mm_soft_embed_norm."}, arch, rule)
    shape = rule.shape[::-1]
    link = Link(Window.of("", shape), rule.links[0].far._replace(axes=(1, 0)))
    return replace(rule, key="proj.weight", shape=shape, links=(link,))


# ms-swift gives Gemma 4's own modules transformers' names, and has the experts in a second MLP.
_GEMMA4_KEYS = {
    "post_self_attn_layernorm.": "post_attention_layernorm.",
    "post_mlp_layernorm.": "post_feedforward_layernorm.",
    "per_layer_embedding.": "embed_tokens_per_layer.",
    "per_layer_model_proj.": "per_layer_model_projection.",
    "per_layer_proj_norm.": "per_layer_projection_norm.",
    "pre_shared_expert_layernorm.": "mlp.linear_fc1.layer_norm_",
    "mlp.shared_experts.": "mlp.",
    "mlp.post_shared_expert_layernorm.": "post_feedforward_layernorm_1.",
    "mlp.post_moe_layernorm.": "post_feedforward_layernorm_2.",
    "pre_mlp_layernorm.": "experts_mlp.pre_feedforward_layernorm_2.",
    "mlp.router.weight": "experts_mlp.router.weight",
    "mlp.router.": "experts_mlp.",
}


def _experts_in_a_second_mlp(arch: Architecture, rule: Rule) -> Rule:
    return _renamed(_GEMMA4_KEYS, arch, rule) if rule.expert is None else replace(rule, experts=f"experts_{EXPERTS}")


# transformers' stacks of modules in Qwen3's tower, and Megatron's.
_TOWER_STACKS = {"blocks": "decoder.layers.", "deepstack_merger_list": "decoder.deepstack_merger_list."}
_TOWER_KEYS = {
    "norm1.": "self_attention.linear_qkv.layer_norm_",
    "attn.qkv.": "self_attention.linear_qkv.",
    "attn.proj.": "self_attention.linear_proj.",
    "norm2.": "mlp.linear_fc1.layer_norm_",
    "norm.": "patch_norm.",
    "merger.norm.": "merger.patch_norm.",
}


def _megatron_tower(arch: Architecture, rule: Rule) -> Rule:
    """Qwen3's tower as Megatron modules, whose attention has each head's query, key and value together."""
    if arch.tower is None or rule.key_prefix != VISUAL:
        return rule
    rule = replace(rule, key=rule.key.removeprefix("visual."), key_prefix=MEGATRON_TOWER)
    stack, _, rest = rule.key.partition(".")
    if stack in _TOWER_STACKS:
        layer, _, key = rest.partition(".")
        rule = replace(rule, key=key, layer=int(layer), stack=_TOWER_STACKS[stack])
    if rule.key.startswith("attn.qkv."):
        fused, size = rule.links[0].far, rule.shape[0] // 3
        parts = interleave([fused.rows(part * size, size) for part in range(3)], arch.tower.settings["num_heads"])
        rule = replace(rule, links=stack_rows(parts)[1])
    return _renamed(_TOWER_KEYS, arch, rule)


NORMS_IN_THEIR_BLOCKS = _renaming(
    {
        "post_self_attn_layernorm.": "self_attention.post_self_attn_layernorm.",
        "post_mlp_layernorm.": "mlp.post_mlp_layernorm.",
    }
)
NORMS_IN_THEIR_LINEARS = _renaming(
    {
        "post_self_attn_layernorm.": "self_attention.linear_proj.post_layernorm.",
        "post_mlp_layernorm.": "mlp.linear_fc2.post_layernorm.",
    }
)
QK_NORMS = _renaming(
    {"self_attention.q_layernorm.": "self_attention.q_norm.", "self_attention.k_layernorm.": "self_attention.k_norm."}
)
GEMMA4_IN_SWIFT = Respelling(
    r"decoder\.layers\.(\d+\.)?(post_feedforward_layernorm|experts_mlp)\.", _experts_in_a_second_mlp
)
BARE_TOWER = Respelling(r"^visual\.(blocks|merger|patch_embed)\.", _bare_tower)
TOWER_IN_MEGATRON = Respelling(f"^{re.escape(MEGATRON_TOWER)}", _megatron_tower)
TOWER_AT_THE_TOP = Respelling(r"^vision_tower\.", _tower_at_the_top)
PROJECTOR_IN_MEGATRON = Respelling(r"^multi_modal_projector\.mm_soft_embed_norm\.", _megatron_projector)
ATTENTION_BY_KIND = Respelling(attention_by_kind.SIGN, attention_by_kind.respelled, attention_by_kind.unread_norms)
SPLIT_LAYERS = Respelling(r"(^|\.)decoder\.final_norm\.(weight|bias)", in_hybrid_model)
NORM_BEFORE_THE_MIXER = Respelling(
    r"(?s)\A(?=.*\.mixer\.)(?=.*\.layers\.\d+\.norm\.weight$)",
    partial(_renamed, {"mixer.in_proj.layer_norm_": "norm."}),
)
_NORMS = (NORMS_IN_THEIR_BLOCKS, NORMS_IN_THEIR_LINEARS, QK_NORMS, NORM_BEFORE_THE_MIXER)
_OF_TOWERS = (BARE_TOWER, TOWER_IN_MEGATRON, TOWER_AT_THE_TOP, PROJECTOR_IN_MEGATRON)
_ALL = (*_NORMS, *_OF_TOWERS, GEMMA4_IN_SWIFT, ATTENTION_BY_KIND, SPLIT_LAYERS)


@dataclass(frozen=True)
class Tool:
    name: str
    version: str  # the one that the table was taken from
    models: Mapping[str, tuple[Respelling, ...]]  # by model_type


_IN_BOTH = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "gpt_oss")
# Both tools list these models' layers with experts, and Megatron then numbers the layers even if all are alike.
ALWAYS_NUMBERED: tuple[str, ...] = ("deepseek_v2", "deepseek_v3", "kimi_k2", "dots1", "glm4_moe", "glm4_moe_lite")
ALWAYS_NUMBERED += ("glm4v_moe", "kimi_k25")
TOOLS: dict[Dialect, Tool] = {
    "swift": Tool(
        "ms-swift",
        "4.6",
        {
            **dict.fromkeys((*_IN_BOTH, *ALWAYS_NUMBERED, "qwen2_moe"), ()),
            **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ()),
            **dict.fromkeys(("qwen2_vl", "internvl", "llama4"), ()),
            **dict.fromkeys(("glm4", "glm4v"), (NORMS_IN_THEIR_BLOCKS,)),
            "gemma4": (GEMMA4_IN_SWIFT,),
            "nemotron_h": (NORM_BEFORE_THE_MIXER,),
            **dict.fromkeys(("internlm3", "mimo", "ernie4_5", "hy_v3", "bailing_moe"), ()),
            **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), ()),
            "olmoe": (QK_NORMS,),
            "minimax_m2": (QK_NORMS,),
        },
    ),
    "megatron-bridge": Tool(
        "Megatron-Bridge",
        "0.8",
        {
            **dict.fromkeys((*_IN_BOTH, "mistral", "olmoe", "minimax_m2"), ()),
            **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe", "glm4_moe_lite"), ()),
            **dict.fromkeys(("nemotron_h", "falcon_h1", "deepseek_v4", "qwen4_exp_text"), ()),
            **dict.fromkeys(("mimo", "mimo_v2_flash", "ernie4_5_moe", "hy_v3", "exaone_moe"), ()),
            **dict.fromkeys(("bailing_moe", "bailing_moe_v2", "sarvam_moe", "sarvam_mla"), ()),
            "glm_moe_dsa": (SPLIT_LAYERS,),
            "gemma4_text": (ATTENTION_BY_KIND,),
            "gemma4": (ATTENTION_BY_KIND, TOWER_AT_THE_TOP),
            "exaone4": (NORMS_IN_THEIR_LINEARS,),
            "gemma3_text": (NORMS_IN_THEIR_LINEARS,),
            "gemma3": (NORMS_IN_THEIR_LINEARS, TOWER_AT_THE_TOP, PROJECTOR_IN_MEGATRON),
            **dict.fromkeys(("qwen2_5_vl", "glm4v_moe", "glm5_next"), (BARE_TOWER,)),
            **dict.fromkeys(("mistral3", "kimi_k25"), (TOWER_AT_THE_TOP,)),
            **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen4_exp"), (TOWER_IN_MEGATRON,)),
            **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), (SPLIT_LAYERS,)),
            **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), (TOWER_IN_MEGATRON, SPLIT_LAYERS)),
        },
    ),
}


def respellings_for(dialect: Dialect, model_type: str) -> tuple[Respelling, ...]:
    return TOOLS[dialect].models.get(model_type, ()) if dialect in TOOLS else ()


def respellings_in(names: Iterable[str], hybrid: bool = False) -> tuple[Respelling, ...]:
    """Those that a checkpoint's names show. Each is found by itself, since a tool's versions combine them otherwise.

    `hybrid`: the family's own keys are those of the hybrid model.
    """
    lines, possible = "\n".join(names), (one for one in _ALL if not (hybrid and one is SPLIT_LAYERS))
    return tuple(respelling for respelling in possible if re.search(respelling.sign, lines, re.MULTILINE))


def dialect_of(respellings: Iterable[Respelling]) -> Dialect | None:
    """That of the tool which uses any of these."""
    used = set(respellings)
    return next((name for name, tool in TOOLS.items() if any(used & set(own) for own in tool.models.values())), None)


def require_runnable(respellings: Iterable[Respelling], way_out: str) -> None:
    """Refuse keys under which megatron-core's loader cannot fill our model, since the tensors have other shapes."""
    if ATTENTION_BY_KIND in respellings:
        raise BridgeError(f"Only Megatron-Bridge's own modules can load Gemma 4 in its dialect. {way_out}")
