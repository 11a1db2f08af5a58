"""The single settings in which two architectures compute differently, in words for people."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from itertools import groupby
from typing import Any

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.rope import LinearScaling, ProportionalScaling, Rope, Scaling, YarnScaling

# These only say which tensors there are, and how large. With a copied head, a zero bias or padded rows, two
# models that differ in them compute the same, so their tensors or their logits must decide.
_SHOWN_BY_TENSORS = {
    *("tied_embeddings", "qkv_bias", "attention_output_bias", "mlp_bias", "mtp_layers"),
    *("ffn_size", "moe.ffn_size", "moe.shared.ffn_size", "tower.prefix", "tower.tensors", "tower.sample"),
}
_FLOAT32_ROUNDING = 2e-7


def differing_settings(first: Architecture, second: Architecture) -> dict[str, tuple[Any, Any]]:
    """Both values of each setting, such as `window.size`, that gives the same weights another function."""
    reach = max(longest_sequence(first), longest_sequence(second))
    towers = first.tower and second.tower  # Without one, the two are compared as language models.
    one, two = (_plainest(arch if towers else replace(arch, tower=None), reach) for arch in (first, second))
    leaves = _differing_leaves("", one, two)
    return {
        name.removeprefix("deferred.").removeprefix("more_blocks."): (ours, theirs) for name, ours, theirs in leaves
    }


def longest_sequence(arch: Architecture) -> int:
    """A config may leave `max_position_embeddings` at the length that its rope scaling starts from."""
    scaling = arch.rope.scaling
    if isinstance(scaling, YarnScaling):
        return max(arch.max_positions, int(scaling.original_max_position_embeddings * scaling.factor))
    return int(arch.max_positions * max(scaling.factor if isinstance(scaling, LinearScaling) else 1, 1))


def in_words(value: Any) -> str:
    if isinstance(value, tuple):
        ascending = all(type(item) is int for item in value) and list(value) == sorted(set(value))
        return f"[{ranges_of(value) if ascending else ', '.join(map(str, value))}]"
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def ranges_of(numbers: Iterable[int]) -> str:
    """Ascending numbers, as in `0-3, 7`."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _plainest(arch: Architecture, reach: int) -> Architecture:
    """One spelling for all that compute the same on sequences of up to `reach` tokens."""
    rope, window, moe = _plainest_rope(arch), arch.window, arch.moe
    if window and window.rope_theta and len(window.layers) == arch.layers:
        rope, window = replace(rope, theta=window.rope_theta, scaling=None), replace(window, rope_theta=None)
    if window and window.size >= reach:
        window = replace(window, size=reach) if window.rope_theta else None
    if moe and moe.top_k == moe.experts and not moe.routing.sigmoid:
        moe = replace(moe, normalize_top_k=True)
    scale = arch.softmax_scale
    if scale and not arch.latent and _same(scale, arch.head_dim**-0.5):
        scale = None
    blocks: Any = {type(block).__name__: block for block in arch.more_blocks}  # So that each setting has a name.
    unlike: Any = {str(n): changes for n in range(arch.layers) if (changes := _own_settings(arch, n))}
    return replace(arch, rope=rope, window=window, moe=moe, softmax_scale=scale, more_blocks=blocks, unlike=unlike)


def _own_settings(arch: Architecture, layer: int) -> dict[str, Any]:
    return {name: value for own in arch.unlike if layer in own.layers for name, value in own.changes.items()}


def _plainest_rope(arch: Architecture) -> Rope:
    if arch.learned_positions or len(arch.rope.skipped_layers) == arch.layers:
        return Rope(0.0, skipped_layers=tuple(range(arch.layers)))
    scaling = arch.rope.scaling
    if scaling and scaling.factor == 1 and not isinstance(scaling, ProportionalScaling):
        scaling = None
    elif isinstance(scaling, YarnScaling) and scaling.factor > 1 and not arch.latent:
        # Only latent attention uses the two numbers apart from the attention factor that they give.
        mscale = round((scaling.attention_factor - 1) / (0.1 * math.log(scaling.factor)), 6)
        scaling = replace(scaling, mscale=mscale, mscale_all_dim=0.0)
    return replace(arch.rope, scaling=scaling, fraction=int(arch.head_dim * arch.rope.fraction) / arch.head_dim)


def _differing_leaves(name: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    if name in _SHOWN_BY_TENSORS or ours == theirs:
        return
    if not (is_dataclass(ours) or is_dataclass(theirs) or isinstance(ours, Mapping) or isinstance(theirs, Mapping)):
        if not _same(ours, theirs):
            yield name, ours, theirs
        return
    alike = type(ours) is type(theirs)
    if not alike and (isinstance(ours, Scaling) or isinstance(theirs, Scaling)):
        yield f"{name}.type", ours and type(ours).__name__, theirs and type(theirs).__name__
    one, two = _parts(ours, alike), _parts(theirs, alike)
    if not alike and (one.keys() | two.keys()) <= {"ffn_size"}:  # A shared expert, which has no other setting.
        yield name, ours is not None, theirs is not None
    for key in one | two:
        yield from _differing_leaves(f"{name}.{key}".removeprefix("."), one.get(key), two.get(key))


def _parts(value: Any, with_defaults: bool) -> dict[str, Any]:
    """A block that one side lacks is told by the settings that it cannot do without."""
    if not is_dataclass(value):
        return dict(value or {})
    chosen = (part for part in fields(value) if part.compare and (with_defaults or part.default is MISSING))
    return {part.name: getattr(value, part.name) for part in chosen}


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=_FLOAT32_ROUNDING)
    return ours == theirs
