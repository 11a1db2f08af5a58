"""What a live Megatron model's parameters are called in its sharded state dict. Some formats save the live names."""

import re
from collections import defaultdict
from collections.abc import Mapping

from mcore_bridge.architecture.dialects import SPLIT_LAYERS, respellings_in
from mcore_bridge.mapping.layout import HEAD_KEY, Layout, Placement, without_part
from mcore_bridge.mapping.rules import EXPERTS, Rule
from mcore_bridge.mapping.store import TensorInfo
from mcore_bridge.registry import Model

Key = tuple[str, int | None]  # a name in the sharded state dict, and which expert

# The local layer spec's norms are modules of their own, where Transformer Engine's are part of a linear layer.
_FUSED_NORMS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "q_layernorm.weight": "linear_q_up_proj.layer_norm_weight",
    "kv_layernorm.weight": "linear_kv_up_proj.layer_norm_weight",
    "norm.weight": "mixer.in_proj.layer_norm_weight",
}
# Newer versions hold a convolution's tensors as bare parameters.
_BARE = re.compile(r"(?<=\.conv1d)_(?=weight$|bias$)")
_SEQUENTIAL = re.compile(r"(?P<layer>.*\.)mlp\.experts\.local_experts\.(?P<index>\d+)\.(?P<key>.*)")
_TE_GROUPED = re.compile(r"(?P<layer>.*\.)mlp\.experts\.(?P<key>linear_fc[12]\.(weight|bias))(?P<index>\d+)")


class LiveNames:
    def __init__(self, model: Model, stored: Mapping[str, TensorInfo]) -> None:
        if SPLIT_LAYERS in respellings_in(stored, model.arch.hybrid):
            model = model.spelled((SPLIT_LAYERS,), swift_rows=False)
        placement = Placement(model.rules, Layout(stacked=False))
        self.rules: dict[str, Rule] = {placement.place(rule).name: rule for rule in model.rules if not rule.expert}
        self.rules.setdefault(HEAD_KEY, model.rules[0])  # The last stage keeps a copy of a tied embedding.
        self._parts = defaultdict[str, dict[str, int]](dict)
        for name, rule in self.rules.items():
            if (parameter := without_part(name)) != name:
                self._parts[parameter][name] = rule.shape[0]

    def key_of(self, name: str) -> Key:
        if match := _SEQUENTIAL.fullmatch(name) or _TE_GROUPED.fullmatch(name):
            return match["layer"] + EXPERTS + match["key"], int(match["index"])
        fused = next((name.removesuffix(a) + b for a, b in _FUSED_NORMS.items() if name.endswith(f".{a}")), name)
        return fused if name not in self.rules and fused in self.rules else name, None

    def parts_of(self, name: str) -> dict[str, int]:
        """The keys and the rows of a parameter that the sharded state dict has in parts."""
        return self._parts.get(_BARE.sub(".", name), {})
