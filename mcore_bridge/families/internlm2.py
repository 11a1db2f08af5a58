from collections.abc import Iterator
from dataclasses import replace

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family
from mcore_bridge.mapping.rules import Rule


class InternLM2(Family):
    model_type = "internlm2"
    model_class = "InternLM2ForCausalLM"
    own_code = True

    def read(self, config: Config) -> Architecture:
        biased = config.flag("bias", True)
        return replace(super().read(config.without("head_dim")), qkv_bias=biased, attention_output_bias=biased)

    def embedding(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.embedding(model, f"{self.prefix}tok_embeddings")

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        arch, hidden = layer.arch, layer.arch.hidden_size
        # Already in Megatron's order: each group's queries, its key and its value.
        qkv = layer.linear("attention.wqkv", (arch.heads + 2 * arch.kv_heads) * arch.head_dim, hidden)
        return blocks.attention(
            layer,
            norm="attention_norm",
            qkv=[qkv],
            out=layer.linear("attention.wo", hidden, arch.heads * arch.head_dim),
        )

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        return blocks.mlp(layer, norm="ffn_norm", linears=blocks.projections(layer, "feed_forward", ("w1", "w3", "w2")))

    def output(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.output(model, f"{self.prefix}norm", "output")
