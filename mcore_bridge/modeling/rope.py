"""Ropes that only some layers have, and those that Megatron lacks."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
from megatron.core.transformer.attention import SelfAttention

from mcore_bridge.architecture.rope import LinearScaling, Llama3Scaling, ProportionalScaling, Rope, YarnScaling
from mcore_bridge.architecture.scores import LongRope
from mcore_bridge.modeling.blocks import Layer


def rotary_module(rope: Rope, config: Any) -> RotaryEmbedding:
    """Megatron's module for a rope, in full: its own ignore a part of llama3's settings, and YaRN's fraction."""
    channels, scaling = int(config.kv_channels * rope.fraction), rope.scaling
    settings = {"rotary_interleaved": rope.interleaved, "rotary_base": rope.theta}
    settings["use_cpu_initialization"] = config.use_cpu_initialization
    if isinstance(scaling, YarnScaling):
        own = asdict(scaling)
        own["scaling_factor"], own["correction_range_round_to_int"] = own.pop("factor"), own.pop("truncate")
        return YarnRotaryEmbedding(channels, **settings, **own)
    module = RotaryEmbedding(channels, 1.0, **settings)
    if isinstance(scaling, Llama3Scaling):
        module.inv_freq = module._apply_scaling(module.inv_freq, **asdict(scaling))
    elif isinstance(scaling, LinearScaling | ProportionalScaling):
        module.inv_freq /= scaling.factor
    if isinstance(scaling, ProportionalScaling):
        module.inv_freq[int(scaling.share * channels // 2) :] = 0
    return module


class AttentionWithOwnRope(SelfAttention):
    """Uses `rope` in the place of the model's."""

    def __init__(self, config: Any, *args: Any, rope: Rope, **kwargs: Any) -> None:
        if hasattr(config, "yarn_rotary_scaling_factor") and not isinstance(rope.scaling, YarnScaling):
            config = copy.copy(config)
            del config.yarn_rotary_scaling_factor  # It would scale the scores.
        super().__init__(config, *args, **kwargs)
        self.own_rope = rotary_module(rope, config)

    def forward(self, hidden_states: torch.Tensor, *args: Any, rotary_pos_emb: torch.Tensor, **kwargs: Any) -> Any:
        packed = getattr(kwargs.get("packed_seq_params"), "qkv_format", None) == "thd"
        length = len(rotary_pos_emb) * (1 if packed else self.config.context_parallel_size)
        used = length
        if cache := kwargs.get("inference_context"):  # The model's rope is as long as the cache.
            split = self.config.tensor_model_parallel_size if self.config.sequence_parallel else 1
            used = cache.sequence_len_offset + len(hidden_states) * split
        angles = self.rope_for(used)(length, packed_seq=packed)
        angles = angles[0] if isinstance(angles, tuple) else angles  # Attention works out YaRN's factor itself.
        return super().forward(hidden_states, *args, rotary_pos_emb=angles, **kwargs)

    def rope_for(self, length: int) -> RotaryEmbedding:
        return self.own_rope


class AttentionWithLongRope(AttentionWithOwnRope):
    def __init__(self, config: Any, *args: Any, rope: Rope, block: LongRope, **kwargs: Any) -> None:
        super().__init__(config, *args, rope=rope, **kwargs)
        self.long_rope, self._block = rotary_module(rope, config), block
        for module, factors in ((self.own_rope, block.short), (self.long_rope, block.long)):
            module.inv_freq /= module.inv_freq.new_tensor(factors)
        self._turned = int(config.kv_channels * rope.fraction)

    def rope_for(self, length: int) -> RotaryEmbedding:
        return self.long_rope if length > self._block.original else self.own_rope

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> Any:
        """The attention factor scales the channels that turn, and so may as well come before the rope."""
        query, key, value = super().get_query_key_value_tensors(*args, **kwargs)
        gains = query.new_ones(query.shape[-1], dtype=torch.float32)
        gains[: self._turned] = self._block.attention_factor
        return (query * gains).type_as(query), (key * gains).type_as(key), value


def complete_layer(block: LongRope, layer: Layer) -> None:
    attention = layer.parts.self_attention
    attention.module = AttentionWithLongRope
    attention.params |= {"rope": layer.arch.rope, "block": block}
