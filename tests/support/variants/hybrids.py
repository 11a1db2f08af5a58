"""Tiny models with recurrent blocks."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.variants.maker import Maker
from tests.support.variants.sizes import DELTA_NET, EXPERTS, MROPE, SHARED, YARN, rope

# A test's 16 tokens are three chunks of the scan and a bit.
NEMOTRON = {"hybrid_override_pattern": "M-M*ME", "num_hidden_layers": 6, "chunk_size": 5}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 4, "ssm_state_size": 7}
NEMOTRON |= {"n_routed_experts": 12, "num_experts_per_tok": 3}
NEMOTRON |= {"moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 40}
LATENT_EXPERTS = {"moe_latent_size": 20, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7}
MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 7, "mamba_chunk_size": 5}
GRANITE = MAMBA | EXPERTS | {"shared_intermediate_size": 40, "layer_types": ["mamba", "attention", "mamba", "mamba"]}
FALCON = MAMBA | {"mamba_d_ssm": 48}
FALCON_MULTIPLIERS = {"embedding_multiplier": 3.0, "lm_head_multiplier": 0.3, "mlp_multipliers": [0.6, 0.4]}
FALCON_MULTIPLIERS |= {"attention_in_multiplier": 1.3, "key_multiplier": 0.45, "attention_out_multiplier": 0.8}
FALCON_MULTIPLIERS |= {
    "ssm_in_multiplier": 0.7,
    "ssm_out_multiplier": 0.5,
    "ssm_multipliers": [0.9, 1.2, 0.6, 1.4, 0.3],
}


class NemotronH(Maker):
    saves_mtp = True

    def save(self, model, folder):
        """transformers has no layers for multi-token prediction. They are shaped like its last attention and MLP."""
        super().save(model, folder)
        config, tensors = model.config, load_file(folder / "model.safetensors")
        generator, hidden, shapes = torch.Generator().manual_seed(2), config.hidden_size, {}
        for n in range(0, 2 * config.num_nextn_predict_layers, 2):
            for half, letter in enumerate(config.mtp_hybrid_override_pattern):
                like = f"backbone.layers.{config.hybrid_override_pattern.rindex(letter)}."
                own = {name.removeprefix(like): t.shape for name, t in tensors.items() if name.startswith(like)}
                shapes |= {f"{n + half}.{name}": shape for name, shape in own.items()}
            shapes |= {f"{name}.weight": (hidden,) for name in (f"{n}.enorm", f"{n}.hnorm", f"{n + 1}.final_layernorm")}
            shapes[f"{n}.eh_proj.weight"] = (hidden, 2 * hidden)
        for name, shape in shapes.items():
            values = torch.randn(shape, generator=generator)
            tensors[f"mtp.layers.{name}"] = (1 + 0.3 * values if "norm" in name else 0.2 * values).to(model.dtype)
        save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


class GraniteMoeHybrid(Maker):
    def save(self, model, folder):
        super().save(model, folder)
        config = json.loads((folder / "config.json").read_text())
        config["layer_types"] = [
            "mamba" if kind == "linear_attention" else "attention" for kind in config["layer_types"]
        ]
        (folder / "config.json").write_text(json.dumps(config))


VARIANTS = {
    "qwen3_next": DELTA_NET | SHARED,
    "qwen3_next-mtp": DELTA_NET | SHARED | {"mtp_num_hidden_layers": 1} | rope(**YARN, partial_rotary_factor=0.5),
    "qwen3_5_text": DELTA_NET | rope(**MROPE),
    "qwen3_5_moe_text": DELTA_NET | SHARED | rope(**MROPE),
    "nemotron_h": NEMOTRON,
    "nemotron_h-dense": NEMOTRON | {"hybrid_override_pattern": "M-*-MM", "mlp_bias": True},
    "nemotron_h-latent": NEMOTRON
    | LATENT_EXPERTS
    | {"num_nextn_predict_layers": 1, "conv_kernel": 3, "layer_norm_epsilon": 1e-2},
    "granitemoehybrid": GRANITE,
    "granitemoehybrid-dense": GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "falcon_h1": FALCON,
    "falcon_h1-normed": FALCON | FALCON_MULTIPLIERS | {"mamba_rms_norm": True, "mamba_norm_before_gate": False},
}
COVERING = ["nemotron_h-latent", "falcon_h1-normed"]
MAKERS = {"nemotron_h": NemotronH(), "granitemoehybrid": GraniteMoeHybrid()}
