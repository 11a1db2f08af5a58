"""Takes a tower's modules from transformers."""

import copy
from functools import partial
from typing import Any

import torch

from mcore_bridge.architecture.definition import FusedQkv, Tower
from mcore_bridge.errors import BridgeError, some_of


def without_language_model(tower: Tower, dtype: torch.dtype) -> Any:
    """transformers' base model, with a language model of no layers."""
    import transformers

    settings = copy.deepcopy(dict(tower.config))
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise BridgeError(
            f"The tower is transformers' own module, and transformers {transformers.__version__} has no "
            f"{settings['model_type']}. Upgrade it, or convert the model with --text_only."
        )
    for section in (part for part in settings.values() if isinstance(part, dict)):
        section.pop("_attn_implementation", None)  # A release may ask for a kernel that is not installed.
    config = transformers.AutoConfig.for_model(**settings)
    text = config.text_config
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    text.hidden_size_per_layer_input = 0  # The other table that a language model may have.
    return transformers.AutoModel.from_config(config, dtype=dtype)


def modules_of(host: Any, tower: Tower) -> torch.nn.ModuleDict:
    """The host's modules that make up the tower, with just the tensors that the family gives it."""
    names = dict.fromkeys(name.partition(".")[0] for name, _ in tower.tensors)
    modules = torch.nn.ModuleDict({name: getattr(host, name) for name in names})
    for name in tower.idle:
        modules[name].requires_grad_(False)  # With no gradient, only weight decay would move it.
    if fused := tower.fused:
        path = f".{fused.parts[0]}"
        for layer in [name.removesuffix(path) for name, _ in modules.named_modules() if name.endswith(path)]:
            _fuse(modules.get_submodule(layer), fused)
    built = {(key_of(tower, name), tuple(tensor.shape)) for name, tensor in modules.state_dict().items()}
    if unlike := dict(sorted(built ^ {*tower.tensors})):
        raise BridgeError(
            f"transformers builds this model's tower with other tensors than its config calls for: {some_of(unlike)}. "
            "Check that the tower's output is as wide as the language model, or use another version of transformers."
        )
    return modules


def key_of(tower: Tower, name: str) -> str:
    """The key of one of the modules' tensors. It follows the files, whatever a version of transformers calls it."""
    return tower.published(f"model.{name}").removeprefix(tower.prefix or "model.")


def _fuse(layer: Any, fused: FusedQkv) -> None:
    """Give the layer one linear layer as the files have it, and let transformers' three read their rows of it."""
    first = layer.get_submodule(fused.parts[0])
    whole = torch.nn.Linear(first.in_features, 3 * first.out_features, dtype=first.weight.dtype)
    layer.add_module(fused.name, whole)
    for part, spans in fused.rows().items():
        owner, _, name = part.rpartition(".")
        rows = [row for span in spans for row in span]
        setattr(layer.get_submodule(owner), name, _Rows(partial(whole), rows))


class _Rows(torch.nn.Module):
    """Some of a linear layer's outputs. It calls the layer, since Megatron's wrappers wait for weights in that call."""

    def __init__(self, linear: partial[torch.Tensor], rows: list[int]) -> None:
        super().__init__()
        self._linear = linear  # Wrapped, so that its parameters are not this module's too.
        self.rows = torch.nn.Buffer(torch.tensor(rows), persistent=False)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self._linear(states)[..., self.rows]
