"""Layers for multi-token prediction as each release stores them. transformers has none, so the tests make them."""

from dataclasses import dataclass, field

import torch

from tests.support.variants.sizes import SIZES


@dataclass(frozen=True)
class Stored:
    """In a name, `{n}` counts these layers and `{after}` counts on from the decoder's. A leading dot is the layer."""

    layer: str = "model.layers.{after}."
    around: tuple = (".enorm", ".hnorm", ".eh_proj", ".shared_head.norm")  # two norms, the projection, the last norm
    like: int = SIZES["num_hidden_layers"] - 1  # the tiny decoder's layer that is of the same kind
    copies: bool = False
    head: str | None = None
    hidden_first: bool = False
    zero_centered: bool = False
    renamed: dict = field(default_factory=dict)  # from the decoder's names

    def name(self, pattern, n):
        pattern = self.layer + pattern[1:] if pattern.startswith(".") else pattern
        return pattern.format(n=n, after=SIZES["num_hidden_layers"] + n)

    def weights_around(self, n):
        return [f"{self.name(pattern, n)}.weight" for pattern in self.around]

    def twins(self, tensors, n):
        """The names in the decoder's layer of the same kind, each with its name in this one."""
        parts = {name: name.partition(f".layers.{self.like}.") for name in tensors}
        own = {name: rest for name, (start, _, rest) in parts.items() if rest and "mtp" not in start}
        return {name: self.name(self.layer, n) + self.renamed.get(rest, rest) for name, rest in own.items()}


_IN_A_MODULE = "mtp.layers.{n}.", ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_PLAIN = ".enorm", ".hnorm", ".eh_proj", ".final_layernorm"
_ERNIE = *(f"model.mtp_{part}.{{n}}" for part in ("emb_norm", "hidden_norm", "linear_proj")), "model.norm"
_MIMO = ".token_layernorm", ".hidden_layernorm", ".input_proj", ".final_layernorm"
_STEP = *_PLAIN[:3], ".transformer.shared_head.norm"
_STORED = {
    **dict.fromkeys(("hy_v3", "sarvam_moe", "bailing_moe"), Stored(around=_PLAIN)),
    "glm_moe_dsa": Stored(),
    "ernie4_5_moe": Stored("model.mtp_block.{n}.", _ERNIE, like=0),
    "exaone_moe": Stored(*_IN_A_MODULE, like=0),
    "mimo": Stored("model.mtp_layers.{n}.", _MIMO, hidden_first=True),
    "mimo_v2_flash": Stored(
        "model.mtp.layers.{n}.", _PLAIN, like=1, renamed={"post_attention_layernorm.weight": "pre_mlp_layernorm.weight"}
    ),
    "step3p5": Stored(around=_STEP, like=0, head=".transformer.shared_head.output", zero_centered=True),
}


def stored_by(model_type):
    usual = Stored(*_IN_A_MODULE, zero_centered=True) if model_type.startswith("qwen") else Stored(copies=True)
    return _STORED.get(model_type, usual)


def add_mtp_layers(tensors, count, stored):
    generator, hidden, head = torch.Generator().manual_seed(2), SIZES["hidden_size"], tensors["lm_head.weight"]
    for n in range(count):
        shapes = {name: tensors[twin].shape for twin, name in stored.twins(tensors, n).items()}
        around = zip(stored.weights_around(n), [(hidden,), (hidden,), (hidden, 2 * hidden), (hidden,)], strict=True)
        shapes |= {name: shape for name, shape in around if name not in tensors}
        if stored.head:
            shapes[f"{stored.name(stored.head, n)}.weight"] = head.shape
        for name, shape in shapes.items():
            values = torch.randn(shape, generator=generator)
            tensors[name] = (1 + 0.3 * values if "norm" in name else 0.2 * values).to(head.dtype)
        if stored.copies:
            tensors[stored.name(".embed_tokens.weight", n)] = tensors["model.embed_tokens.weight"].clone()
            tensors[stored.name(".shared_head.head.weight", n)] = head.clone()
