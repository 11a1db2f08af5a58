"""Tiny models with more than one residual stream."""

import re

import torch
from safetensors.torch import load_file, save_file

from tests.support.variants.maker import Maker
from tests.support.variants.sizes import DELTA_NET, MROPE, SHARED, SIGMOID, YARN, rope
from tests.support.variants.vision import QWEN35_VISION, QWEN_TOWER

SEPARATOR = 94  # twice among a test's tokens
# A test's 16 tokens are four small pools, of which the indexer keeps two. With many heads, none of its scores tie at 0.
V4 = {"head_dim": 16, "num_key_value_heads": 1, "q_lora_rank": 20, "qk_rope_head_dim": 6, "sliding_window": 5}
V4 |= {"o_groups": 2, "o_lora_rank": 10, "index_n_heads": 24, "index_head_dim": 8, "index_topk": 2}
V4 |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "num_hash_layers": 1}
V4 |= {"compress_ratios": [0, 4, 128, 4], "num_nextn_predict_layers": 0, "rms_norm_eps": 1e-6}
V4_SETTINGS = {"hc_mult": 3, "hc_sinkhorn_iters": 4, "swiglu_limit": 1.5, "routed_scaling_factor": 1.7}
V4_SETTINGS |= {"rope_theta": 300.0, "compress_rope_theta": 900.0, "rope_parameters": YARN}
# The indexer keeps two pools of three. The n-grams' tables have a short last shard.
QWEN4 = DELTA_NET | SHARED | {"hc_count": 3, "hc_lowrank": 7, "indexer_n_heads": 24, "indexer_kv_heads": 1}
QWEN4 |= {"indexer_head_dim": 18, "indexer_budget": 6, "indexer_compress_ratio": 3, "ple_layer_ids": [1]}
QWEN4 |= {"ngram_vocab_size_base": 40, "split_ngram_parts": 11, "eos_token_id": [SEPARATOR, 2]}
QWEN4_SETTINGS = {"output_gate_type": "sigmoid", "ngram_size": 4, "heads_per_ngram": 2, "ple_embed_dim": 30, "seed": 5}
QWEN4_SETTINGS |= {"ple_conv_kernel_size": 3, "make_ngram_vocab_size_divisible_by": 8, "norm_topk_prob": False}
QWEN4_SETTINGS |= {"layer_types": ["linear_attention"] * 2 + ["indexed_attention"] * 2, "ple_layer_ids": [1, 2]}
QWEN4_SETTINGS |= rope(**YARN, partial_rotary_factor=0.5)
QWEN4_VISION = QWEN4 | QWEN35_VISION | rope(**MROPE, partial_rotary_factor=0.25)
GLM5 = {"vision_config": QWEN_TOWER | {"projection_intermediate_size": 20}, "pad_token_id": None}
GLM5 |= {"num_key_value_heads": 8, "q_lora_rank": 20, "kv_lora_rank": 12, "qk_nope_head_dim": 10, "v_head_dim": 14}
GLM5 |= {"index_n_heads": 24, "index_head_dim": 8, "index_topk": 6, "index_kpool": 3, "linear_num_heads": 6}
GLM5 |= {"linear_head_dim": 10, "n_routed_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 12}
GLM5_SETTINGS = SIGMOID | {"hc_mult": 3, "hc_sinkhorn_iters": 4, "swiglu_limit": 1.5, "num_nextn_predict_layers": 1}
GLM5_SETTINGS |= {"layer_types": ["linear_attention", "full_attention"] * 2}
GLM5_SETTINGS |= {"mlp_layer_types": ["dense", *["sparse"] * 3]}
GLM5_SETTINGS |= {"linear_attn_config": {"num_heads": 4, "short_conv_kernel_size": 3, "gate_lower_bound": -2.0}}


def random_like(name, shape, dtype, generator):
    values = torch.randn(shape, generator=generator)
    return (1 + 0.3 * values if "norm" in name else 0.2 * values).to(dtype)


class DeepseekV4(Maker):
    saves_mtp = True
    # save_pretrained restores the release's names but for these.
    RELEASED = {r"^model\.": "", "^embed_tokens": "embed", r"^hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm"}
    FLOAT32 = re.compile(r"hc_|attn_sink|\.ape$|gate\.bias")

    def config(self, model_type, settings):
        del settings["intermediate_size"]  # It would stand for the experts' size.
        return super().config(model_type, settings)

    def build(self, config, auto_class):
        model, generator = super().build(config, auto_class), torch.Generator().manual_seed(3)
        for table in (buffer for name, buffer in model.named_buffers() if name.endswith("tid2eid")):
            table.copy_(torch.rand(len(table), config.n_routed_experts, generator=generator).topk(table.shape[1])[1])
        return model

    def save(self, model, folder):
        """With the release's names and dtypes. Its layers for multi-token prediction have a window and a router."""
        super().save(model, folder)
        tensors, generator, config = {}, torch.Generator().manual_seed(2), model.config
        for name, tensor in load_file(folder / "model.safetensors").items():
            for pattern, released in self.RELEASED.items():
                name = re.sub(pattern, released, name)
            tensors[name] = tensor.clone()
        last, hidden = f"layers.{config.num_hidden_layers - 1}.", config.hidden_size
        shapes = {name.removeprefix(last): t.shape for name, t in tensors.items() if name.startswith((last, "hc_"))}
        shapes = {name: shape for name, shape in shapes.items() if not re.search("compressor|indexer", name)}
        shapes |= {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "norm")}
        shapes |= {f"{name}.weight": (hidden, hidden) for name in ("e_proj", "h_proj")}
        for name, shape in (
            (f"mtp.{n}.{k}", v) for n in range(config.num_nextn_predict_layers) for k, v in shapes.items()
        ):
            tensors[name] = random_like(name, shape, tensors["embed.weight"].dtype, generator)
        tensors |= {name: tensor.float() * 1.001 for name, tensor in tensors.items() if self.FLOAT32.search(name)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class Qwen4(Maker):
    saves_mtp = True

    def save(self, model, folder):
        """The release with a tower stacks its experts. Its layer for multi-token prediction is like the last one."""
        super().save(model, folder)
        tensors, config = load_file(folder / "model.safetensors"), model.config.get_text_config()
        if config is not model.config:
            tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
            tensors |= {name: tensor for name, tensor in model.state_dict().items() if ".experts." in name}
        like = re.compile(rf"^model\.(language_model\.)?(layers\.{config.num_hidden_layers - 1}(?=\.)|(?=hyper))")
        shapes = {
            like.sub("mtp.layers.0" if "layers" in name else "mtp.", name): tensor.shape
            for name, tensor in tensors.items()
            if like.search(name)
        }
        hidden, generator = config.hidden_size, torch.Generator().manual_seed(2)
        for half, width in (("embedding", hidden), ("hidden", config.hc_count * hidden)):
            shapes |= {f"mtp.pre_fc_norm_{half}.weight": (width,), f"mtp.fc_{half}.weight": (hidden, hidden)}
        for name, shape in shapes.items() if getattr(config, "mtp_num_hidden_layers", 0) else ():
            tensors[name] = random_like(name, shape, model.dtype, generator)
        save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


class Glm5Next(Maker):
    saves_mtp = True
    FLOAT32 = re.compile(r"hc_\w+_(base|scale)|A_log|dt_bias")

    def save(self, model, folder):
        """Its layer for multi-token prediction is like the last one, but for the hyper-connections."""
        super().save(model, folder)
        tensors, config = load_file(folder / "model.safetensors"), model.config.text_config
        last, after = (f"model.language_model.layers.{config.num_hidden_layers - back}." for back in (1, 0))
        shapes = {n.removeprefix(last): t.shape for n, t in tensors.items() if n.startswith(last) and ".hc_" not in n}
        hidden, generator = config.hidden_size, torch.Generator().manual_seed(2)
        shapes |= {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
        shapes["eh_proj.weight"] = hidden, 2 * hidden
        for name, shape in shapes.items() if getattr(config, "num_nextn_predict_layers", 0) else ():
            tensors[after + name] = random_like(name, shape, model.dtype, generator)
        tensors = {n: t.float() * 1.001 if self.FLOAT32.search(n) else t.clone() for n, t in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def load(self, folder, config, *args, **options):
        """transformers passes over that layer only under the release's number."""
        model, info = super().load(folder, config, *args, **options)
        after = f".layers.{model.config.text_config.num_hidden_layers}."
        return model, info | {"unexpected_keys": [key for key in info["unexpected_keys"] if after not in key]}


VARIANTS = {
    "deepseek_v4": V4,
    "deepseek_v4-drafting": V4 | V4_SETTINGS | {"num_nextn_predict_layers": 1},
    "qwen4_exp_text": QWEN4,
    "qwen4_exp_text-drafting": QWEN4 | QWEN4_SETTINGS | {"mtp_num_hidden_layers": 1},
    "qwen4_exp": QWEN4_VISION,
    "qwen4_exp-drafting": QWEN4_VISION | {"mtp_num_hidden_layers": 1},
    "glm5_next": GLM5,
    "glm5_next-drafting": GLM5 | GLM5_SETTINGS,
}
COVERING = ["deepseek_v4-drafting", "qwen4_exp_text-drafting", "glm5_next-drafting"]
ONLY_IN_NEWER = ("deepseek_v4", "glm5_next")  # megatron-core 0.21 builds them
MAKERS = {"deepseek_v4": DeepseekV4(), "qwen4_exp": Qwen4(), "qwen4_exp_text": Qwen4(), "glm5_next": Glm5Next()}
