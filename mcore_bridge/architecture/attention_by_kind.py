"""Gemma 4 as Megatron-Bridge keeps it.

Attention with a window and attention without one are stacked apart, since their sizes differ. Each layer has rows for
keys and values, and a norm for the keys, even if it takes them from elsewhere.
"""

from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.projections import BorrowedKeys, KeysAsValues
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import LAYERS, Rule

SIGN = r"\.self_attention_(sliding|global)\."
_ATTENTION = "self_attention."
_WITH_EXPERTS = {
    "post_self_attn_layernorm.weight": f"{_ATTENTION}linear_proj.post_layernorm.weight",
    "post_mlp_layernorm.weight": "post_ffn_layernorm.weight",
}
_DENSE = {
    f"{_ATTENTION}linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}


def respelled(arch: Architecture, rule: Rule) -> Rule:
    if rule.layer is None or rule.stack != LAYERS:
        return rule
    rule = replace(rule, key=(_WITH_EXPERTS if arch.moe else _DENSE).get(rule.key, rule.key))
    if rule.key == f"{_ATTENTION}linear_qkv.weight":
        rule = _with_all_rows(arch, rule)
    return _with_its_kind(arch, rule) if rule.key.startswith(_ATTENTION) else rule


def can_be_stacked(arch: Architecture) -> bool:
    return len({own.ffn_size for own in arch.kinds_of_layer}) == 1


def unread_norms(arch: Architecture, key_prefix: str) -> Iterator[Rule]:
    for layer in (layer for block in arch.blocks if isinstance(block, BorrowedKeys) for layer in block.layers):
        norm = Window.of("", (arch.at(layer).head_dim,))
        rule = Rule(f"{_ATTENTION}k_layernorm.weight", norm.shape, (), layer, key_prefix=key_prefix, spare=(norm,))
        yield _with_its_kind(arch, rule)


def _with_its_kind(arch: Architecture, rule: Rule) -> Rule:
    sliding = arch.window.layers if arch.window else ()
    alike = tuple(layer for layer in range(arch.layers) if (layer in sliding) == (rule.layer in sliding))
    module = f"self_attention_{'sliding' if rule.layer in sliding else 'global'}."
    return replace(rule, key=module + rule.key.removeprefix(_ATTENTION), stacked_with=alike)


def _with_all_rows(arch: Architecture, rule: Rule) -> Rule:
    """What a query group lacks is always the end of its rows."""
    own = arch.at(rule.layer)
    if not isinstance(arch.block_in("attention", rule.layer), BorrowedKeys | KeysAsValues):
        return rule
    used, held = rule.shape[0] // own.kv_heads, (own.heads // own.kv_heads + 2) * own.head_dim
    whole = Window.of("", (own.kv_heads * held, *rule.shape[1:]))

    def moved(rows: range) -> Window:
        return whole.rows(rows.start // used * held + rows.start % used, len(rows))

    links = tuple(Link(moved(near.box[0]), far) for near, far in rule.links)
    spare = tuple(whole.rows(group * held + used, held - used) for group in range(own.kv_heads))
    return replace(rule, shape=whole.shape, links=links, spare=spare)
