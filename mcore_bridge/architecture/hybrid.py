"""Megatron's hybrid model, in which attention and the MLP are a layer each, and a letter tells each layer's kind."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.config import MOST_LAYERS, Config
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.layers import PLACES, NoAttention, Place
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.layout import MEGATRON_TOWER
from mcore_bridge.mapping.rules import Rule

ATTENTION, MLP, EXPERTS = "*", "-", "E"
_FINAL_NORM, _IN_MTP, _CONNECTION = "decoder.final_layernorm.", "transformer_layer.", "hyper_connection."


def halves(arch: Architecture) -> Iterator[tuple[int, Place]]:
    """For each layer of the hybrid model, the architecture's layer and the part of it that it starts with."""
    for layer in range(arch.layers):
        places = [place for place in PLACES if not arch.lacks(place, layer)]
        yield from ((layer, place) for place in (places[:1] if arch.hybrid else places))


def letter(arch: Architecture, layer: int | None, place: Place) -> str:
    if (block := arch.block_in(place, layer)) and block.letter:
        return block.letter
    if place == "attention":
        return next((block.letter for block in arch.blocks_at(layer) if block.letter and not block.replaces), ATTENTION)
    return EXPERTS if arch.has_experts(arch.layers - 1 if layer is None else layer) else MLP


def pattern(arch: Architecture) -> str:
    return "".join(letter(arch, *half) for half in halves(arch))


def mtp_pattern(arch: Architecture) -> str:
    return "".join(letter(arch, None, place) for place in PLACES)


def hybrid_args(arch: Architecture) -> dict[str, Any]:
    """Megatron-LM's arguments for an architecture that is built as the hybrid model."""
    letters = "/".join([pattern(arch), *[mtp_pattern(arch)] * arch.mtp_layers])
    args: dict[str, Any] = {"is_hybrid_model": True, "hybrid_override_pattern": letters}
    if arch.halved:
        args |= {"num_layers": 2 * arch.layers, "moe_layer_freq": [int(kind == EXPERTS) for kind in pattern(arch)]}
    no_rope = len(arch.rope.skipped_layers) == arch.layers
    return args | ({"position_embedding_type": "none", "no_rope_freq": None} if no_rope else {})


def _is_of_the_mlp(key: str) -> bool:
    """The MLP's own module has that word in its name, and so have the norms and any other parts around it."""
    return "mlp" in key.partition(".")[0].split("_")


def hybrid_key(key: str) -> str:
    """The hybrid model's name for one of `GPTModel`'s, but for the numbers of the decoder's layers."""
    before, in_mtp, rest = key.partition(f".{_IN_MTP}")
    if in_mtp:
        return f"{before}.mtp_model_layer.layers.{int(_is_of_the_mlp(rest))}.{rest}"
    return key.replace(_FINAL_NORM, "decoder.final_norm.")


def in_hybrid_model(arch: Architecture, rule: Rule) -> Rule:
    """The rule with the hybrid model's key. Layer i of a plain decoder becomes layers 2i and 2i + 1."""
    if rule.key_prefix == MEGATRON_TOWER:
        return rule
    second = rule.expert is not None or _is_of_the_mlp(rule.key)
    in_mtp = rule.key_prefix.endswith(f".{_IN_MTP}")
    if arch.halved and (arch.streams_in_mtp if in_mtp else arch.streams > 1 and rule.layer is not None):
        _, own, rest = rule.key.partition(_CONNECTION)  # Each of its layers is inside that layer's hyper-connection.
        rule = replace(rule, key=own + rest) if own else replace(rule, inside="inner_layer.")
    if in_mtp:
        return replace(rule, key_prefix=rule.key_prefix.replace(_IN_MTP, f"mtp_model_layer.layers.{int(second)}."))
    if rule.layer is None:
        return replace(rule, key=hybrid_key(rule.key)) if rule.key.startswith(_FINAL_NORM) else rule
    if arch.hybrid:
        return rule
    number = 2 * rule.layer + second
    absent = (
        2 * layer + (block.replaces == "mlp")
        for block in arch.more_blocks
        if isinstance(block, NoAttention)
        for layer in block.layers
    )
    return replace(rule, layer=number - sum(0 <= half < number for half in absent))


def stated_pattern(args: Mapping[str, Any]) -> str:
    """The letters of the decoder's layers in saved args, or none."""
    letters = args.get("hybrid_layer_pattern") or args.get("hybrid_override_pattern") or ""
    return str(letters).partition("/")[0].replace("|", "")


def with_layers_joined(args: Mapping[str, Any], claimed: Architecture | None, origin: str) -> dict[str, Any]:
    """A hybrid model's args as those of a `GPTModel` that computes the same. `claimed` is the config's model."""
    joined, letters = dict(args), stated_pattern(args)
    if letters:
        joined |= _for_each_layer(Config(args, origin), letters, _paired(letters, claimed, origin))
    if args.get("position_embedding_type") == "none":
        joined |= {"position_embedding_type": "rope", "no_rope_freq": 1}
    return joined


def _paired(letters: str, claimed: Architecture | None, origin: str) -> list[tuple[int, Place]]:
    parts = [(layer, place) for layer in range(min(len(letters) // 2, MOST_LAYERS)) for place in PLACES]
    wanted = "attention and an MLP in turn"
    if claimed and (claimed.hybrid or any(isinstance(block, NoAttention) for block in claimed.blocks)):
        parts, wanted = list(halves(claimed)), f"the config's {pattern(claimed)}"
    if [place == "mlp" for _, place in parts] != [kind in (MLP, EXPERTS) for kind in letters]:
        raise BridgeError(
            f"{origin} describe a hybrid model with the layers {letters}, which are not {wanted}. Pass --model with "
            "the Hugging Face model that this one was trained from."
        )
    return parts


def _for_each_layer(args: Config, letters: str, parts: list[tuple[int, Place]]) -> dict[str, Any]:
    layers = parts[-1][0] + 1

    def marks(place: Place, marked: list[Any]) -> list[int]:
        chosen = {layer for (layer, own), mark in zip(parts, marked, strict=False) if own == place and mark}
        return [int(layer in chosen) for layer in range(layers)]

    changes = {
        "num_layers": layers,
        "moe_layer_freq": marks("mlp", [kind == EXPERTS for kind in letters]),
        "linear_attention_freq": marks("attention", [kind == "G" for kind in letters]),
        # It runs one stored layer several times in training, and the weights tell how many are stored.
        "mtp_use_repeated_layer": None,
    }
    for key, marks_each_nth in (("no_rope_freq", True), ("window_attn_skip_freq", False)):
        if isinstance(args.get(key), list):
            changes[key] = marks("attention", args.items(key))
        elif period := args.count(key, 0, minimum=0):
            changes[key] = marks("attention", [((n + 1) % period == 0) == marks_each_nth for n in range(len(letters))])
    return changes
