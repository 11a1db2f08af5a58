"""A diff as one HTML page: a heat map of the layers by the kind of tensor."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from mcore_bridge.verify.changes import Changes, Sums
from mcore_bridge.verify.page import facts_table, save_page

_LISTED = 20
_DECADES = 4  # the most that the colours span
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
# From the least change to the most. Their lightness falls steadily, so they read without colour too.
_COLOURS = ((255, 247, 204), (253, 200, 100), (238, 116, 50), (178, 36, 48), (80, 12, 66))
_STYLE = """
body { max-width: 1180px; }
.wide { overflow-x: auto; }
.map { border-collapse: separate; border-spacing: 2px; font-size: 12px; }
.map th { padding: 0 .5rem 0 0; text-align: right; vertical-align: middle; opacity: .85; }
.map thead th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; padding: .4rem 0 0; }
.map td { min-width: 3.6rem; text-align: center; white-space: nowrap; border-radius: 2px; }
.still { background: #8882; } .broken { background: #1457d0; color: #fff; font-weight: 600; }
.key span { display: inline-block; padding: 0 .6rem; border-radius: 2px; font-size: 13px; }
.ranked td, .ranked th { padding: 0 1.5rem 0 0; } .ranked td + td { white-space: nowrap; }
"""

Cells = dict[tuple[int, str], list[str]]  # the tensors of each layer and kind


def write_heat_map(changes: Changes, first: str, second: str, remarks: Sequence[str], path: Path) -> None:
    """`remarks` are whole sentences, such as those on the configs."""
    total, moved = changes.total, [name for name, sums in changes.tensors.items() if sums.changed]
    headline = f"{len(moved):,} of {len(changes.tensors):,} tensors have moved"
    facts = {"First": first, "Second": second, **dict(zip(_HEADINGS, _figures(total), strict=True))}
    broken = {name for findings in changes.not_finite for name in findings.by_tensor()}
    stacks = _stacks(changes.tensors)
    cells = [Sums.of(changes.tensors[n] for n in names) for own in stacks.values() for names in own.values()]
    scale = _Scale([cell.relative_norm for cell in cells])
    maps = (
        f"<h2>{escape(title or 'Outside the layers')}</h2>{_map(own, changes.tensors, broken, scale, bool(title))}"
        for title, own in stacks.items()
    )
    rows = "".join(_row("td", [name, *_figures(changes.tensors[name])]) for name in moved[:_LISTED])
    ranked = f'<h2>Moved most</h2><table class="ranked">{_row("th", ["Tensor", *_HEADINGS])}{rows}</table>'
    body = f"""<h1>{headline}</h1>
{facts_table(facts)}
{"<ul>" + "".join(f"<li>{escape(remark)}</li>" for remark in remarks) + "</ul>" if remarks else ""}
<p>Each cell is the norm of the change over that of the first checkpoint's values.
A layer's experts count as one.</p>
<p class="key">{scale.key()} <span class="still">unchanged</span> <span class="broken">NaN or Inf</span></p>
{"".join(maps)}
{ranked if moved else ""}"""
    save_page(path, headline, _STYLE, body)


_HEADINGS = ("Relative norm", "Largest change", "Values changed")


def _figures(sums: Sums) -> list[str]:
    return [f"{sums.relative_norm:.2e}", f"{sums.largest:.2e}", f"{sums.changed / max(sums.values, 1):.2%}"]


def _row(tag: str, texts: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"


def _stacks(names: Collection[str]) -> dict[str, Cells]:
    """By what stands before the layer's number, such as `model.layers`. The tensors without one come last."""
    stacks: dict[str, Cells] = defaultdict(lambda: defaultdict(list))
    for name in sorted(names):
        if number := _NUMBER.search(name):
            kind = _NUMBER.sub("*", name[number.end() + 1 :]).removesuffix(".weight")
            stacks[name[: number.start()].rstrip(".") or "layers"][int(number[0]), kind].append(name)
        else:
            stacks[""][0, name.removesuffix(".weight")].append(name)
    return dict(sorted(stacks.items(), key=lambda item: (not item[0], -len(item[1]))))


class _Scale:
    """Colours for the range that the cells have, by their logarithm."""

    def __init__(self, norms: Sequence[float]) -> None:
        powers = [math.log10(norm) for norm in norms if 0 < norm < math.inf] or [0.0]
        self._high = max(powers)
        self._low = min(max(min(powers), self._high - _DECADES), self._high - 0.3)

    def style(self, norm: float) -> str:
        share = (math.log10(norm) - self._low) / (self._high - self._low) if norm else 0
        place = min(max(share, 0), 1) * (len(_COLOURS) - 1)
        below = min(int(place), len(_COLOURS) - 2)
        mixed = (round(a + (b - a) * (place - below)) for a, b in zip(*_COLOURS[below : below + 2], strict=True))
        return f'style="background: rgb{tuple(mixed)}; color: {"#fff" if place > 2.3 else "#000"}"'

    def key(self) -> str:
        norms = (10 ** (self._low + (self._high - self._low) * step / 4) for step in range(5))
        return " ".join(f"<span {self.style(norm)}>{_short(norm)}</span>" for norm in norms)


def _short(norm: float) -> str:
    return f"{norm:.1e}".replace("e-0", "e-").replace("e+0", "e") if norm < math.inf else "from 0"


def _map(cells: Cells, tensors: Mapping[str, Sums], broken: Collection[str], scale: _Scale, layered: bool) -> str:
    def cell(layer: int, kind: str) -> str:
        if not (names := cells.get((layer, kind))):
            return "<td></td>"
        sums = Sums.of(tensors[name] for name in names)
        told = (f"{heading}: {figure}" for heading, figure in zip(_HEADINGS, _figures(sums), strict=True))
        title = escape("\n".join([names[0] + (f" and {len(names) - 1} more" if names[1:] else ""), *told]))
        if any(name in broken for name in names):
            return f'<td class="broken" title="{title}">!</td>'
        if not sums.changed:
            return f'<td class="still" title="{title}">0</td>'
        return f'<td {scale.style(sums.relative_norm)} title="{title}">{_short(sums.relative_norm)}</td>'

    def rows() -> Iterator[str]:
        kinds = sorted({kind for _, kind in cells})
        if not layered:
            yield from (f"<tr><th>{escape(kind)}</th>{cell(0, kind)}</tr>" for kind in kinds)
            return
        yield f"<thead>{_row('th', ['layer', *kinds])}</thead>"
        for layer in sorted({layer for layer, _ in cells}):
            yield f"<tr><th>{layer}</th>{''.join(cell(layer, kind) for kind in kinds)}</tr>"

    return f'<div class="wide"><table class="map">{"".join(rows())}</table></div>'
