"""The makers of the decoders that transformers does not have under their own model_type."""

import json

from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from mcore_bridge.verify.transformers_side import language_model_of
from tests.support.variants.maker import Maker


class Alias(Maker):
    """A model that computes what `other` does. Its files have its own model_type."""

    def __init__(self, own, other):
        self.own, self.other = own, other

    def config(self, model_type, settings):
        return super().config(self.other, settings)

    def save(self, model, folder):
        super().save(model, folder)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"model_type": self.own}))

    def load(self, folder, config, auto_class=AutoModelForCausalLM, **options):
        known = AutoConfig.for_model(**config | {"model_type": self.other})
        return auto_class.from_pretrained(folder, config=known, output_loading_info=True, **options)


class Described(Maker):
    """One of `described.py`."""

    def __init__(self, model_type):
        self.model_type = model_type

    def config(self, model_type, settings):
        return super().config(self.model_type, settings)


class Step(Maker):
    """transformers has Step 3.5 only as the language model of Step 3.7."""

    def build(self, config, auto_class):
        whole = AutoModelForImageTextToText.from_config(self._around(config.to_dict()))
        return language_model_of(whole, {"missing_keys": []})[0]

    def in_memory(self, model):
        """Its own code holds the tensors as the files do."""
        tensors = {}
        for name, tensor in model.state_dict().items():
            for held, stored in self._STORED.items():
                name = name.replace(held, stored)
            if name.endswith("mlp.experts.gate_up_proj"):
                for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                    tensors[name.replace("mlp.experts.gate_up_proj", f"moe.{part}_proj.weight")] = half.contiguous()
            else:
                tensors[name] = tensor
        return tensors

    def save(self, model, folder):
        model.config.architectures, model.config.dtype = ["Step3p5ForCausalLM"], model.dtype
        model.config.save_pretrained(folder)
        save_file(self.in_memory(model), folder / "model.safetensors", {"format": "pt"})

    def load(self, folder, config, auto_class=AutoModelForCausalLM, **options):
        whole = AutoModelForImageTextToText.from_pretrained(
            folder, config=self._around(config), output_loading_info=True, **options
        )
        return language_model_of(*whole)

    _STORED = {
        "mlp.gate.e_score_correction_bias": "moe.router_bias",
        "mlp.gate.": "moe.gate.",
        "mlp.shared_experts": "share_expert",
        "mlp.experts.down_proj": "moe.down_proj.weight",
    }

    def _around(self, text):
        tower = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1}
        return AutoConfig.for_model("step3p7", text_config=dict(text), vision_config=tower)
