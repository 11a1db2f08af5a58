"""MindFormers' Llama, Qwen2 and Mixtral weights under Hugging Face's names."""

import re
from collections.abc import Collection, Iterator, Mapping

from mcore_bridge.architecture.blocks import interleave
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.mapping.correspondence import MappedStore
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.store import Store, TensorInfo
from mcore_bridge.mapping.tuning import MERGE_FIRST, added_by_tuning

FUSED_LAYOUTS = ("concatenated", "interleaved")

_OUTSIDE_LAYERS = {
    "model.tok_embeddings.embedding_weight": "model.embed_tokens.weight",
    "model.norm_out.weight": "model.norm.weight",
    "lm_head.weight": "lm_head.weight",
}
_ROUTER = "feed_forward.router.dense"
_MODULES = {
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    _ROUTER: "block_sparse_moe.gate",
}
# Each stack of experts, and its axis that is as long as the hidden state.
_EXPERTS = {"feed_forward.ffn.w1": 2, "feed_forward.ffn.w3": 2, "feed_forward.ffn.w2": 1}
_QKV, _GATE_UP = "attention.w_qkv", "feed_forward.w_gate_hidden"
_IN_LAYER = re.compile(r"(model\.layers\.[0-9]+\.)(.+)\.(weight|bias)")

# Optimizers and gradient accumulators put a prefix before the parameter's name.
_STATE_PREFIXES = ("adam_m.", "adam_v.", "moment1.", "moment2.", "moments.", "exp_avg.", "exp_avg_sq.", "accu_grads.")
_CACHES = (".key_past", ".value_past", ".key_cache", ".value_cache")


def are_mindformers(names: Collection[str]) -> bool:
    """Whether a file with these tensors is MindFormers'. InternLM2 and DeepSeek-V4 share some of its names."""
    theirs = (".attention.wqkv.", ".attn_norm.")
    other = any(name == "model.tok_embeddings.weight" or any(part in name for part in theirs) for name in names)
    return not other and any(map(is_mindformers_name, names))


def is_mindformers_name(name: str) -> bool:
    """Whether a tensor's name is one of MindFormers' that Hugging Face does not use too."""
    match = _IN_LAYER.fullmatch(name)
    if match:
        return match[2] in (*_MODULES, *_EXPERTS, _QKV, _GATE_UP)
    return _OUTSIDE_LAYERS.get(name, name) != name


def is_linear(module: str) -> bool:
    match = _IN_LAYER.fullmatch(f"{module}.weight")
    return match[2] in (*_MODULES, _QKV, _GATE_UP) if match else module == "lm_head"


def is_training_state(name: str) -> bool:
    """Whether a tensor is the trainer's. A name without a dot is a counter, a learning rate or a loss scale."""
    return "." not in name or name.startswith(_STATE_PREFIXES) or name.endswith(_CACHES)


def huggingface_view(stored: Store, description: Description | None, fused_layout: str | None, origin: str) -> Store:
    """MindFormers' tensors under their Hugging Face names. Only a fused QKV needs the description."""
    tensors = stored.tensors
    if unknown := [name for name in tensors if not is_mindformers_name(name) and name not in _OUTSIDE_LAYERS]:
        skip = "Leave them out with --skip PATTERN if the model does not need them."
        raise BridgeError(
            f"{origin} holds tensors that MindFormers' Llama, Qwen2 and Mixtral do not have: {some_of(unknown)}. "
            f"{MERGE_FIRST if added_by_tuning(unknown) else skip}"
        )
    if not tensors:
        raise BridgeError(f"{origin} holds no model weights. Name the checkpoint that does.")
    links: list[Link] = []
    makers: dict[str, str] = {}
    for name in tensors:
        for link in _links(name, tensors, description, fused_layout, origin):
            if makers.setdefault(link.near.name, name) != name:
                raise BridgeError(
                    f"{origin} holds {link.near.name} twice, in {makers[link.near.name]} and in {name}. "
                    "Leave one out with --skip."
                )
            links.append(link)
    return MappedStore(stored, links, origin)


def _links(
    name: str, tensors: Mapping[str, TensorInfo], description: Description | None, layout: str | None, origin: str
) -> Iterator[Link]:
    stored = Window.of(name, tensors[name].shape)
    if not stored.shape or 0 in stored.shape:
        raise BridgeError(f"{origin}: {name} has shape {list(stored.shape)}, which no weight has. Use another save.")
    match = _IN_LAYER.fullmatch(name)
    if match is None:
        yield Link(Window.of(_OUTSIDE_LAYERS[name], stored.shape), stored)
        return
    layer, module, kind = match.groups()
    if module in _MODULES:
        yield Link(Window.of(f"{layer}{_MODULES[module]}.{kind}", stored.shape), stored)
    elif module in _EXPERTS:
        _require_expert_stack(stored, _EXPERTS[module], tensors.get(f"{layer}{_ROUTER}.weight"), origin)
        for expert in range(stored.shape[0]):
            own = f"{layer}block_sparse_moe.experts.{expert}.{module.rpartition('.')[2]}.{kind}"
            yield Link(Window.of(own, stored.shape[1:]), stored.at(expert))
    else:
        yield from _unfuse(stored, layer, module, kind, description, layout, origin)


def _require_expert_stack(stack: Window, hidden_axis: int, router: TensorInfo | None, origin: str) -> None:
    if router is None:
        raise BridgeError(f"{origin} holds {stack.name} without its layer's {_ROUTER}.weight. Use a complete save.")
    if len(stack.shape) != 3 or (stack.shape[0], stack.shape[hidden_axis]) != router.shape:
        raise BridgeError(
            f"{origin}: {stack.name} has shape {list(stack.shape)}, which is not [experts, out, in] for a router of "
            f"shape {list(router.shape)}. Weights that were transposed for inference (use_gmm) are not supported, "
            "and one rank's slices need the others and --strategy_dir."
        )


def _unfuse(
    stored: Window, layer: str, module: str, kind: str, description: Description | None, layout: str | None, origin: str
) -> Iterator[Link]:
    if layout not in FUSED_LAYOUTS:
        raise BridgeError(
            f"{origin}: {stored.name} is fused, and MindFormers has used two row orders under that name and shape. "
            "Which version saved it? Pass --fused_layout concatenated (as in 1.3.2) or "
            "--fused_layout interleaved (as in 1.6.0)."
        )
    total, *columns = stored.shape
    if module == _GATE_UP:
        rows, groups = dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), total // 2), total // 2
    elif description is None:
        raise BridgeError(f"{origin}: {stored.name} can only be split with the model's head counts. Pass --model.")
    else:
        arch = description.model.arch
        heads = {"q": arch.heads, "k": arch.kv_heads, "v": arch.kv_heads}
        rows, groups = {f"self_attn.{p}_proj": n * arch.head_dim for p, n in heads.items()}, arch.kv_heads
    if sum(rows.values()) != total:
        raise BridgeError(
            f"{origin}: {stored.name} has {total} rows, which are not {' + '.join(map(str, rows.values()))}. "
            "Check that the config belongs to these weights."
        )
    parts = [Window.of(f"{layer}{name}.{kind}", (count, *columns)) for name, count in rows.items()]
    if layout == "interleaved" and module == _GATE_UP:
        yield from (Link(part, stored.rows(first, groups, step=2)) for first, part in enumerate(parts))
        return
    start = 0
    for piece in interleave(parts, groups if layout == "interleaved" else 1):
        yield Link(piece, stored.rows(start, piece.size[0]))
        start += piece.size[0]
