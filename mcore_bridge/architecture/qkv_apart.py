"""For a family whose files fuse tensors that its modules in transformers 5 hold apart, or the reverse."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mcore_bridge.architecture.definition import Architecture, FusedQkv
from mcore_bridge.architecture.family import Family
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import Rule


def fused_qkv_of(family: Family, arch: Architecture) -> str:
    """The name of such a module in the decoder or in the tower, if there is one."""
    return arch.tower.fused.name if arch.tower and arch.tower.fused else family.qkv_apart_in_memory


def parts_of(name: str, family: Family, arch: Architecture) -> Mapping[str, Sequence[int]]:
    """If a tensor or a module is such a fused one: the name of each part, with its rows."""
    if arch.tower and (fused := arch.tower.fused) and fused.holds(name):
        return {
            family.with_module_prefix(name.replace(fused.name, part)): [row for span in spans for row in span]
            for part, spans in fused.rows().items()
        }
    return _in_the_decoder(name, family, arch)


def _in_the_decoder(name: str, family: Family, arch: Architecture) -> dict[str, range]:
    fused = family.qkv_apart_in_memory
    if not fused or f".{fused}." not in f"{name}.":
        return {}
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    ends = (0, queries, queries + keys, queries + 2 * keys)
    return {name.replace(fused, f"self_attn.{part}_proj"): range(*ends[n : n + 2]) for n, part in enumerate("qkv")}


def with_parts(rule: Rule, family: Family, arch: Architecture) -> Rule:
    """The rule in the modules' spelling. One that has no fused tensor comes back as it is."""
    if rule.in_memory:
        return replace(rule, links=(Link(Window.of("", rule.shape), rule.in_memory),))
    if arch.tower and arch.tower.fused and arch.tower.fused.holds(rule.key):
        return _in_the_tower(rule, arch.tower.prefix, arch.tower.fused)
    parts = _in_the_decoder(rule.links[0].far.name, family, arch) if rule.links else {}

    def in_its_part(far: Window) -> Window:
        name, rows = next((name, rows) for name, rows in parts.items() if far.box[0].start in rows)
        return Window.of(name, (len(rows), *far.shape[1:])).rows(far.box[0].start - rows.start, far.size[0])

    return replace(rule, links=tuple(Link(near, in_its_part(far)) for near, far in rule.links)) if parts else rule


def _in_the_tower(rule: Rule, prefix: str, fused: FusedQkv) -> Rule:
    whole, links = Window.of("", rule.shape), []
    for part, spans in fused.rows().items():
        apart = Window.of(prefix + rule.key.replace(fused.name, part), (fused.width, *rule.shape[1:]))
        for index, span in enumerate(spans):
            links.append(Link(whole.rows(span.start, len(span), span.step), apart.rows(index * len(span), len(span))))
    return replace(rule, links=tuple(links))
