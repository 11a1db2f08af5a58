"""Models that transformers lacks, each as a short forward pass written from its published description.

They borrow the norm and the rope's frequencies from transformers' Llama, as the descriptions do.
"""

import math

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, LlamaConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.llama.modeling_llama import LlamaRMSNorm, LlamaRotaryEmbedding, apply_rotary_pos_emb


def attend(queries, keys, values, rope):
    """Causal attention in groups. Each input is [batch, tokens, heads, channels]."""
    queries, keys = apply_rotary_pos_emb(queries, keys, *rope, unsqueeze_dim=2)
    heads = (part.transpose(1, 2) for part in (queries, keys, values))
    return (
        nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
    )


def linears(bias=False, **shapes):
    return nn.ModuleDict({name: nn.Linear(*shape, bias=bias) for name, shape in shapes.items()})


def norm(config):
    return LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)


class Described(PreTrainedModel, GenerationMixin):
    base_model_prefix = "model"

    def __init__(self, config):
        super().__init__(config)
        self.model = nn.Module()
        self.model.add_module(self.embedding, nn.Embedding(config.vocab_size, config.hidden_size))
        self.model.layers = nn.ModuleList(self.layer(config, n) for n in range(config.num_hidden_layers))
        self.model.norm = norm(config)
        self.add_module(self.head, nn.Linear(config.hidden_size, config.vocab_size, bias=False))
        self.post_init()

    def get_input_embeddings(self):
        return getattr(self.model, self.embedding)

    def get_output_embeddings(self):
        return getattr(self, self.head)

    def forward(self, input_ids, **_):
        hidden = self.get_input_embeddings()(input_ids)
        rope = LlamaRotaryEmbedding(self.config)(hidden, torch.arange(input_ids.shape[1], device=hidden.device)[None])
        for layer in self.model.layers:
            hidden = layer(hidden, rope)
        return CausalLMOutput(logits=self.get_output_embeddings()(self.model.norm(hidden)))


class InternLM2Layer(nn.Module):
    """The InternLM2 report, 2.2: Llama, with Wq, Wk and Wv in one matrix, interleaved by key-value head."""

    def __init__(self, config, _index):
        super().__init__()
        hidden, size, self.groups = config.hidden_size, config.intermediate_size, config.num_key_value_heads
        self.dim = hidden // config.num_attention_heads
        self.attention = linears(config.bias, wqkv=(hidden, hidden + 2 * self.groups * self.dim), wo=(hidden, hidden))
        self.feed_forward = linears(w1=(hidden, size), w3=(hidden, size), w2=(size, hidden))
        self.attention_norm, self.ffn_norm = norm(config), norm(config)

    def forward(self, hidden, rope):
        groups = self.attention.wqkv(self.attention_norm(hidden)).unflatten(-1, (self.groups, -1, self.dim))
        queries, keys, values = groups[..., :-2, :].flatten(2, 3), groups[..., -2, :], groups[..., -1, :]
        hidden = hidden + self.attention.wo(attend(queries, keys, values, rope))
        mlp, normed = self.feed_forward, self.ffn_norm(hidden)
        return hidden + mlp.w2(nn.functional.silu(mlp.w1(normed)) * mlp.w3(normed))


class PuzzleLayer(nn.Module):
    """The Puzzle paper, 2: a Llama layer whose attention and MLP each have a size of their own, or are gone."""

    def __init__(self, config, index):
        super().__init__()
        hidden, self.dim, own = config.hidden_size, config.head_dim, config.block_configs[index]
        if not own["attention"]["no_op"]:
            queries = config.num_attention_heads * self.dim
            keys = (hidden, queries // own["attention"]["n_heads_in_group"])
            self.input_layernorm = norm(config)
            self.self_attn = linears(q_proj=(hidden, queries), k_proj=keys, v_proj=keys, o_proj=(queries, hidden))
        if not own["ffn"]["no_op"]:
            size = 256 * math.ceil(int(own["ffn"]["ffn_mult"] * hidden * 2 / 3) / 256)
            self.post_attention_layernorm = norm(config)
            self.mlp = linears(gate_proj=(hidden, size), up_proj=(hidden, size), down_proj=(size, hidden))

    def forward(self, hidden, rope):
        if hasattr(self, "self_attn"):
            normed = self.input_layernorm(hidden)
            heads = (self.self_attn[f"{part}_proj"](normed).unflatten(-1, (-1, self.dim)) for part in "qkv")
            hidden = hidden + self.self_attn.o_proj(attend(*heads, rope))
        if hasattr(self, "mlp"):
            mlp, normed = self.mlp, self.post_attention_layernorm(hidden)
            hidden = hidden + mlp.down_proj(nn.functional.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed))
        return hidden


class InternLM2Config(LlamaConfig):
    model_type = "internlm2"


class DeciLMConfig(LlamaConfig):
    model_type = "nemotron-nas"


class InternLM2ForCausalLM(Described):
    config_class, layer, embedding, head = InternLM2Config, InternLM2Layer, "tok_embeddings", "output"


class DeciLMForCausalLM(Described):
    config_class, layer, embedding, head = DeciLMConfig, PuzzleLayer, "embed_tokens", "lm_head"


def register():
    for model in (InternLM2ForCausalLM, DeciLMForCausalLM):
        AutoConfig.register(model.config_class.model_type, model.config_class, exist_ok=True)
        AutoModelForCausalLM.register(model.config_class, model, exist_ok=True)
