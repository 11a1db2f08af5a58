"""For a family whose files fuse the queries, keys and values, and whose modules in transformers 5 do not."""

from dataclasses import replace

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import Rule


def parts_of(name: str, family: Family, arch: Architecture) -> dict[str, range]:
    """If a tensor or a module is such a fused one: the name of each part, with its rows."""
    fused = family.qkv_apart_in_memory
    if not fused or f".{fused}." not in f"{name}.":
        return {}
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    ends = (0, queries, queries + keys, queries + 2 * keys)
    return {name.replace(fused, f"self_attn.{part}_proj"): range(*ends[n : n + 2]) for n, part in enumerate("qkv")}


def with_parts(rule: Rule, family: Family, arch: Architecture) -> Rule:
    """The rule in the modules' spelling. One that has no fused tensor comes back as it is."""
    parts = parts_of(rule.links[0].far.name, family, arch) if rule.links else {}

    def in_its_part(far: Window) -> Window:
        name, rows = next((name, rows) for name, rows in parts.items() if far.box[0].start in rows)
        return Window.of(name, (len(rows), *far.shape[1:])).rows(far.box[0].start - rows.start, far.size[0])

    return replace(rule, links=tuple(Link(near, in_its_part(far)) for near, far in rule.links)) if parts else rule
