"""A language model with transformers' own vision tower on its first stage."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.dict_utils import nested_values

from mcore_bridge.architecture.definition import Tower
from mcore_bridge.architecture.towers import LANGUAGE_MODEL
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.layout import VISUAL
from mcore_bridge.modeling.inputs import CheckedModel
from mcore_bridge.modeling.tower_modules import key_of, modules_of, without_language_model

Images = Mapping[str, torch.Tensor]
IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes", "image_position_ids")


# It needs only what `GPTModel` shares with the hybrid model.
_LanguageModel = CheckedModel if TYPE_CHECKING else object


class WithTower(_LanguageModel):  # type: ignore[misc, valid-type]
    """Adds a vision tower to the language model that follows it among a class's bases.

    `forward` takes `images`, what the model's processor returns, on every pipeline stage.
    """

    def __init__(self, *args: Any, tower: Tower, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tower = tower
        with torch.device("cpu" if self.pre_process else "meta"):
            host = without_language_model(tower, self.config.params_dtype)
        self._host = (host,)  # In a tuple, so that only the tower's parameters are this module's.
        if self.pre_process:
            self.visual = modules_of(host, tower)
        self._to_merge: list[tuple[torch.Tensor, torch.Tensor]] = []
        for layer in self.decoder.layers if tower.both_ways else ():
            if layer.layer_number - 1 not in tower.both_ways:
                layer.self_attention.core_attention.scale_mask_softmax.register_forward_pre_hook(_also_causal)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        for name in self.visual.state_dict() if self.pre_process else ():
            state[prefix + VISUAL + name].key = prefix + VISUAL + key_of(self._tower, name)
        for entry in nested_values(state):
            # An adapter's keys are whole already.
            if not entry.key.startswith((prefix + VISUAL, prefix + LANGUAGE_MODEL)):
                entry.key = prefix + LANGUAGE_MODEL + entry.key.removeprefix(prefix)
        return state

    def forward(self, *args: Any, images: Images | None = None, arrangement: Any = None, **kwargs: Any) -> Any:
        inputs, tower = self.name_inputs(*args, **kwargs), self._tower
        ids = inputs["input_ids"]
        if ids is not None and tower.stand_in is not None:
            for token in (tower.image_token, *tower.other_tokens):
                inputs["input_ids"] = inputs["input_ids"].masked_fill(ids == token, tower.stand_in)
        if not images:
            return super().forward(**inputs, arrangement=arrangement)
        self._require_supported(images, inputs)
        images = {name: images[name].to(ids.device) for name in IMAGE_INPUTS if name in images}
        images["pixel_values"] = images["pixel_values"].to(self.config.params_dtype)
        marked = ids == tower.image_token
        with ExitStack() as hooks:
            hooks.callback(self._to_merge.clear)
            if self._tower.both_ways:
                opened = partial(_with_images_open, marked)
                hooks.enter_context(self.decoder.register_forward_pre_hook(opened, with_kwargs=True))
            if self._tower.rope_axes:
                hooks.enter_context(self._place_in_rope(inputs, marked.int(), images))
            for hook in self._place(marked, images) if self.pre_process else ():
                hooks.enter_context(hook)
            return super().forward(**inputs, arrangement=arrangement)

    def _require_supported(self, images: Images, inputs: Mapping[str, Any]) -> None:
        import transformers

        if transformers.__version__.startswith("4."):
            raise BridgeError(f"Images need transformers 5, and {transformers.__version__} is installed. Upgrade it.")
        if "pixel_values" not in images or "pixel_values_videos" in images or "input_features" in images:
            raise BridgeError("`images` must hold pixel_values. Videos are not supported, and neither is sound.")
        if (grid := self._tower.sample.grid_input) not in images and self._tower.sample.grid:
            raise BridgeError(f"`images` must hold {grid} too, as the model's processor returns it.")
        cache = inputs.get("inference_context") or inputs.get("inference_params")
        if self._tower.both_ways and cache and (not cache.is_static_batching() or cache.sequence_len_offset):
            raise BridgeError("An image's tokens see each other, so images belong in the first pass of a static batch.")
        if self.config.context_parallel_size > 1 or inputs.get("packed_seq_params") is not None:
            raise BridgeError("Images need whole, padded sequences. Turn off context parallelism and packing.")
        if inputs["input_ids"] is None or inputs.get("decoder_input") is not None:
            raise BridgeError("Images are placed by their tokens. Pass input_ids on every stage, and no decoder_input.")
        real = images.get("attention_mask")
        if inputs["attention_mask"] is None and real is not None and (real[:, 1:] > real[:, :-1]).any():
            raise BridgeError("The processor padded on the left, where tokens would see it. Use padding_side='right'.")

    def _place_in_rope(self, inputs: dict[str, Any], marked: torch.Tensor, images: Images) -> Any:
        """A hook that gives the images' tokens their time, row and column in this one forward pass."""
        (host,), ids, given = self._host, inputs["input_ids"], inputs["position_ids"]
        made = int(images["image_grid_thw"].prod(-1).sum()) // host.config.vision_config.spatial_merge_size**2
        _require_tokens_for(made, marked)
        positions, _ = host.get_rope_index(ids, marked, image_grid_thw=images["image_grid_thw"])
        if given is not None and given.ndim == 3:  # Those that agree with ours become a plain count, which passes.
            inputs["position_ids"] = given[-3:] - positions + torch.arange(ids.shape[1], device=ids.device)
        axes = self._tower.rope_axes
        channels = [axis for axis in axes for _ in range(2)] if self.config.rotary_interleaved else [*axes, *axes]
        return self.rotary_pos_emb.register_forward_hook(partial(_rope_at, positions[channels]))

    def merge_images(self, _module: Any, _inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
        """A hook on the embedding, after any that scales it. Multi-token prediction's later call gets no image."""
        if not self._to_merge:
            return embeddings
        covered, features = self._to_merge.pop()
        return torch.where(covered, features.type_as(embeddings), embeddings)

    def _place(self, marked: torch.Tensor, images: Images) -> Iterator[Any]:
        """Put the images' features into this one forward pass. Yields the hooks that that takes."""
        found = self._host[0].get_image_features(**images, return_dict=True)
        self._to_merge.append((self._own_part(marked.T.unsqueeze(-1)), self._spread(found.pooler_output, marked)))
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


class VisionLanguageModel(WithTower, CheckedModel):
    pass


def _require_tokens_for(made: int, marked: torch.Tensor) -> None:
    if made != marked.sum():
        raise BridgeError(
            f"The images make {made} tokens, but the input has {int(marked.sum())} for them. "
            "Truncate no image's tokens."
        )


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


def _also_causal(_softmax: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook before the softmax of a layer in which no token sees a later one, not even within an image."""
    scores, mask, *rest = inputs
    return scores, None if mask is None else mask | _later(scores.shape[-2], scores.shape[-1], scores.device), *rest


def _later(queries: int, keys: int, device: torch.device) -> torch.Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu_(keys - queries + 1)


def _with_images_open(marked: torch.Tensor, _decoder: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """A hook that lets each run of image tokens see all of itself. The mask carries that into a recomputation."""
    mask, length = inputs["attention_mask"], marked.shape[1]
    run = torch.where(marked, (~marked).cumsum(1), -1)
    together = ((run[:, :, None] == run[:, None, :]) & marked[:, :, None])[:, None]
    later = _later(length, length, marked.device)
    hidden = later if mask is None else mask
    return args, inputs | {"attention_mask": hidden & ~(together & later & ~hidden.mT)}


def with_sample_image(tower: Tower, tokens: list[int]) -> tuple[list[int], dict[str, torch.Tensor]]:
    """The tokens with an image of seeded noise after the first, and the inputs that a processor would give for it."""
    sample, text = tower.sample, only_text(tower, tokens)
    images = {"pixel_values": torch.randn(sample.pixels, generator=torch.Generator().manual_seed(0), device="cpu")}
    if sample.grid and sample.grid_input == "image_position_ids":  # each patch's column and row
        images[sample.grid_input] = torch.cartesian_prod(*map(torch.arange, sample.grid)).flip(-1)[None]
    elif sample.grid:
        images[sample.grid_input] = torch.tensor([sample.grid])
    return [*text[:1], *[tower.image_token] * sample.tokens, *text[1:]], images


def only_text(tower: Tower, tokens: list[int]) -> list[int]:
    return [token for token in tokens if token not in (tower.image_token, *tower.other_tokens)]


def transformers_inputs(tower: Tower, ids: torch.Tensor, images: Images) -> dict[str, torch.Tensor]:
    kinds = {tower.marked_by: (ids == tower.image_token).int()} if tower.marked_by else {}
    return {name: value.to(ids.device) for name, value in images.items()} | kinds
