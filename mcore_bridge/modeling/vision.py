"""A `GPTModel` with transformers' own vision tower on its first stage."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.dict_utils import nested_values

from mcore_bridge.architecture.definition import Tower
from mcore_bridge.architecture.towers import LANGUAGE_MODEL
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.layout import VISUAL
from mcore_bridge.modeling.inputs import CheckedModel

Images = Mapping[str, torch.Tensor]
IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


class VisionLanguageModel(CheckedModel):
    """A language model with a vision tower.

    `forward` takes `images`, what the model's processor returns, on every pipeline stage.
    """

    def __init__(self, *args: Any, tower: Tower, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tower = tower
        with torch.device("cpu" if self.pre_process else "meta"):
            host = _without_language_model(tower, self.config.params_dtype)
        self._host = (host,)  # In a tuple, so that only the tower's parameters are this module's.
        if self.pre_process:
            names = dict.fromkeys(name.partition(".")[0] for name, _ in tower.tensors)
            self.visual = torch.nn.ModuleDict({name: getattr(host, name) for name in names})

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        for entry in nested_values(state):
            # An adapter's keys are whole already.
            if not entry.key.startswith((prefix + VISUAL, prefix + LANGUAGE_MODEL)):
                entry.key = prefix + LANGUAGE_MODEL + entry.key.removeprefix(prefix)
        return state

    def forward(self, *args: Any, images: Images | None = None, arrangement: Any = None, **kwargs: Any) -> Any:
        if not images:
            return super().forward(*args, arrangement=arrangement, **kwargs)
        inputs = self.name_inputs(*args, **kwargs)
        self._require_supported(images, inputs)
        ids = inputs["input_ids"]
        images = {name: images[name].to(ids.device) for name in IMAGE_INPUTS if name in images}
        with ExitStack() as hooks:
            if self._tower.rope_axes:
                hooks.enter_context(self._place_in_rope(inputs, images))
            for hook in self._place(ids, images) if self.pre_process else ():
                hooks.enter_context(hook)
            return super().forward(**inputs, arrangement=arrangement)

    def _require_supported(self, images: Images, inputs: Mapping[str, Any]) -> None:
        import transformers

        if transformers.__version__.startswith("4."):
            raise BridgeError(f"Images need transformers 5, and {transformers.__version__} is installed. Upgrade it.")
        if "pixel_values" not in images or "pixel_values_videos" in images:
            raise BridgeError("`images` must hold pixel_values. Videos are not supported.")
        if self.config.context_parallel_size > 1 or inputs.get("packed_seq_params") is not None:
            raise BridgeError("Images need whole, padded sequences. Turn off context parallelism and packing.")
        if inputs["input_ids"] is None or inputs.get("decoder_input") is not None:
            raise BridgeError("Images are placed by their tokens. Pass input_ids on every stage, and no decoder_input.")
        real = images.get("attention_mask")
        if inputs["attention_mask"] is None and real is not None and (real[:, 1:] > real[:, :-1]).any():
            raise BridgeError("The processor padded on the left, where tokens would see it. Use padding_side='right'.")

    def _place_in_rope(self, inputs: dict[str, Any], images: Images) -> Any:
        """A hook that gives the images' tokens their time, row and column in this one forward pass."""
        (host,), ids, given = self._host, inputs["input_ids"], inputs["position_ids"]
        marked = (ids == self._tower.image_token).int()
        made = int(images["image_grid_thw"].prod(-1).sum()) // host.config.vision_config.spatial_merge_size**2
        _require_tokens_for(made, marked)
        positions, _ = host.get_rope_index(ids, marked, image_grid_thw=images["image_grid_thw"])
        if given is not None and given.ndim == 3:  # Those that agree with ours become a plain count, which passes.
            inputs["position_ids"] = given[-3:] - positions + torch.arange(ids.shape[1], device=ids.device)
        return self.rotary_pos_emb.register_forward_hook(partial(_rope_at, positions[[*self._tower.rope_axes] * 2]))

    def _place(self, ids: torch.Tensor, images: Images) -> Iterator[Any]:
        """Hooks that put the images' features into this one forward pass."""
        (host,), marked = self._host, ids == self._tower.image_token
        found = host.get_image_features(**images, return_dict=True)
        features, covered = self._spread(found.pooler_output, marked), self._own_part(marked.T.unsqueeze(-1))

        def merge(_module: Any, _inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
            first_call.remove()  # Multi-token prediction embeds the tokens again, shifted.
            return torch.where(covered, features.type_as(embeddings), embeddings)

        yield (first_call := self.embedding.register_forward_hook(merge, prepend=True))
        deeper = getattr(found, "deepstack_features", None) or ()
        if deeper and (len(deeper) > len(self.decoder.layers) or self.config.recompute_granularity == "full"):
            raise BridgeError(
                f"The tower also feeds the first {len(deeper)} layers. Keep those on the first pipeline stage, "
                "and do not recompute whole layers."
            )
        for layer, more in zip(self.decoder.layers, deeper, strict=False):
            yield layer.register_forward_hook(partial(_add_to_output, self._spread(more, marked)))

    def _spread(self, features: Any, marked: torch.Tensor) -> torch.Tensor:
        """The images' features laid out as the hidden states are, with zeros for text."""
        rows = torch.cat([part.reshape(-1, self.config.hidden_size) for part in features])
        _require_tokens_for(len(rows), marked)
        spread = rows.new_zeros(*marked.shape, rows.shape[-1]).masked_scatter(marked.unsqueeze(-1), rows)
        return self._own_part(spread.transpose(0, 1))

    def _own_part(self, values: torch.Tensor) -> torch.Tensor:
        """Its backward gathers, so every rank's copy of the tower gets the whole gradient."""
        values, split = values.contiguous(), self.config.sequence_parallel
        return tensor_parallel.scatter_to_sequence_parallel_region(values) if split else values


def _require_tokens_for(made: int, marked: torch.Tensor) -> None:
    if made != marked.sum():
        raise BridgeError(
            f"The images make {made} tokens, but the input has {int(marked.sum())} for them. "
            "Truncate no image's tokens."
        )


def _without_language_model(tower: Tower, dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(**copy.deepcopy(dict(tower.config)))
    text = config.text_config
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    return AutoModel.from_config(config, dtype=dtype)


def _rope_at(positions: torch.Tensor, _module: Any, _inputs: Any, output: Any) -> Any:
    """The rope's angles at each token's positions.

    Megatron's table is [position, 1, 1, channel], and `positions` is [channel, batch, token].
    """
    table, *rest = output if isinstance(output, tuple) else (output,)
    index = positions.permute(2, 1, 0).unsqueeze(2)
    angles = table.expand(-1, index.shape[1], -1, -1).gather(0, index)
    return (angles, *rest) if rest else angles


def _add_to_output(features: torch.Tensor, _module: Any, _inputs: Any, output: Any) -> Any:
    return output[0] + features.type_as(output[0]), *output[1:]


def with_sample_image(tower: Tower, tokens: list[int]) -> tuple[list[int], dict[str, torch.Tensor]]:
    """The tokens with an image of seeded noise after the first, and the inputs that a processor would give for it."""
    sample, text = tower.sample, [token for token in tokens if token != tower.image_token]
    pixels = torch.randn(sample.pixels, generator=torch.Generator().manual_seed(0), device="cpu")
    images = {"pixel_values": pixels} | ({"image_grid_thw": torch.tensor([sample.grid])} if sample.grid else {})
    return [*text[:1], *[tower.image_token] * sample.tokens, *text[1:]], images


def transformers_inputs(tower: Tower, ids: torch.Tensor, images: Images) -> dict[str, torch.Tensor]:
    kinds = {"mm_token_type_ids": (ids == tower.image_token).int()} if tower.rope_axes else {}
    return {name: value.to(ids.device) for name, value in images.items()} | kinds
