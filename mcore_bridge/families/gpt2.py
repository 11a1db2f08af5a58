from collections.abc import Iterator

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.definition import Activation, Architecture, Norms
from mcore_bridge.architecture.family import Family
from mcore_bridge.architecture.rope import Rope
from mcore_bridge.mapping.rules import Rule


class Gpt2(Family):
    model_type = "gpt2"
    model_class = "GPT2LMHeadModel"
    aliases = {r"^(h|wte|wpe|ln_f)\.": r"transformer.\1."}
    buffers = ("*.attn.bias", "*.attn.masked_bias")

    def read(self, config: Config) -> Architecture:
        config.require("activation_function", "gelu_new", "gelu_pytorch_tanh")
        config.require("scale_attn_weights", True)
        config.require("scale_attn_by_inverse_layer_idx", False)
        config.insist("add_cross_attention", False)
        hidden, heads = config.count("n_embd", 768), config.count("n_head", 12)
        return Architecture(
            layers=config.count("n_layer", 12),
            hidden_size=hidden,
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            ffn_size=config.count("n_inner", 4 * hidden),
            vocab_size=config.count("vocab_size"),
            norm_eps=config.number("layer_norm_epsilon", 1e-5),
            rope=Rope(10000.0),  # unused
            learned_positions=True,
            tied_embeddings=config.flag("tie_word_embeddings", True),
            qkv_bias=True,
            attention_output_bias=True,
            mlp_bias=True,
            norms=Norms(layer_norm=True),
            activation=Activation("gelu_tanh", gated=False),
            max_positions=config.count("n_positions", 1024),
            attention_dropout=config.number("attn_pdrop", 0.1),
        )

    def layers(self, arch: Architecture) -> Iterator[blocks.Scope]:
        return (blocks.Scope(arch, f"transformer.h.{index}.", index) for index in range(arch.layers))

    def embedding(self, model: blocks.Scope) -> Iterator[Rule]:
        yield from blocks.embedding(model, "transformer.wte")
        yield from blocks.positions(model, "transformer.wpe")

    def attention(self, layer: blocks.Scope) -> Iterator[Rule]:
        hidden = layer.arch.hidden_size
        qkv = blocks.fused_qkv(layer, "attn.c_attn", transposed=True)
        return blocks.attention(
            layer, "attn", "ln_1", qkv, layer.linear("attn.c_proj", hidden, hidden, transposed=True)
        )

    def mlp(self, layer: blocks.Scope) -> Iterator[Rule]:
        hidden, size = layer.arch.hidden_size, layer.arch.ffn_size
        assert size is not None
        up = layer.linear("mlp.c_fc", size, hidden, transposed=True)
        return blocks.mlp(layer, norm="ln_2", linears=[up, layer.linear("mlp.c_proj", hidden, size, transposed=True)])

    def output(self, model: blocks.Scope) -> Iterator[Rule]:
        return blocks.output(model, "transformer.ln_f")
