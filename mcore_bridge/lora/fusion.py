"""One pair of factors for a matrix that fuses several sites, such as q, k and v."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from mcore_bridge.errors import BridgeError
from mcore_bridge.lora.adapter import Factor, common_dtype
from mcore_bridge.lora.sites import Linear
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.links import Window


@dataclass(frozen=True)
class Group:
    """Sites that share a block of rows of the fused A, and so of columns of the fused B."""

    sites: tuple[Window, ...]
    start: int
    rank: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.rank)


def groups_of(linear: Linear, factors: Mapping[Window, Factor]) -> list[Group]:
    """Group the sites of a fused layer by their A.

    Sites with different A's get blocks of their own, so the fused adapter is exact, at a higher rank.
    """
    adapted = [site for site in linear.sites if site in factors]
    by_a: dict[object, list[Window]] = {}
    for site in adapted:
        by_a.setdefault(factors[site].a().tobytes() if len(adapted) > 1 else None, []).append(site)
    groups, start = [], 0
    for sites in by_a.values():
        groups.append(Group(tuple(sites), start, factors[sites[0]].rank))
        start += groups[-1].rank
    return groups


def fused_rank(groups: list[Group]) -> int:
    return sum(group.rank for group in groups)


def fused_a(linear: Linear, groups: list[Group], factors: Mapping[Window, Factor], rank: int) -> np.ndarray:
    a = np.zeros((rank, linear.rule.shape[1]), np.float32)
    for group in groups:
        factor = factors[group.sites[0]]
        a[group.span][: factor.rank] = factor.a()
    return a


def fused_b(
    linear: Linear, groups: list[Group], factors: Mapping[Window, Factor], rank: int, scales: float | list[float]
) -> np.ndarray:
    """The fused B in Megatron's row order, for a consumer that applies `scales`: one for all groups, or one each."""
    b = np.zeros((linear.rule.shape[0], rank), np.float32)
    for number, group in enumerate(groups):
        applied = scales[number] if isinstance(scales, list) else scales
        for site in group.sites:
            factor = factors[site]
            folded = factor.b() if factor.scale == applied else factor.b() * np.float32(factor.scale / applied)
            b[linear.rows(site), group.start : group.start + factor.rank] = folded
    return b


def common_scale(factors: list[Factor]) -> float | None:
    """The scale that all share. None if they differ, so that each has to be folded into its B."""
    scales = {factor.scale for factor in factors}
    return scales.pop() if len(scales) == 1 else None


def alpha_for(scale: float, rank: int) -> int | float:
    alpha = scale * rank
    return round(alpha) if round(alpha) / rank == scale else alpha


def one_below_the_other(parts: Sequence[tuple[Sequence[int], Factor]], rows: int) -> Factor:
    """The factor of a matrix of `rows`, from the factors of some of them. Parts with one A share it."""
    first, scale = parts[0][1], common_scale([factor for _, factor in parts])
    if any(factor.magnitude for _, factor in parts):
        raise BridgeError(f"{first.name} is DoRA's, for a part of a matrix that the files fuse. Merge it with peft.")
    distinct = {factor.a().tobytes(): factor for _, factor in parts}
    starts = dict(zip(distinct, accumulate((factor.rank for factor in distinct.values()), initial=0), strict=False))
    rank = sum(factor.rank for factor in distinct.values())

    def b() -> np.ndarray:
        whole = np.zeros((rows, rank), np.float32)
        for own, factor in parts:
            start = starts[factor.a().tobytes()]
            whole[own, start : start + factor.rank] = factor.b() * np.float32(1.0 if scale else factor.scale)
        return whole

    dtype = common_dtype([factor for _, factor in parts]) if scale else FLOAT32
    return Factor(lambda: np.concatenate([f.a() for f in distinct.values()]), b, rank, scale or 1.0, dtype, first.name)
