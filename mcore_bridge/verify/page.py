"""A logits check as one HTML page that needs no other file, and the frame of any such page."""

import math
from html import escape
from pathlib import Path

from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.verify.report import LogitsReport

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 860, 340, 64, 40, 16, 40
_FLOOR, _CEILING = -9, 1  # powers of ten

_FRAME_STYLE = """
:root { color-scheme: light dark; --good: #1a7f4b; --bad: #c93c37; --line: #3b73c4; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 880px; margin: 2rem auto; padding: 0 1rem; }
th { text-align: left; font-weight: 500; opacity: .7; padding-right: 2rem; white-space: nowrap; vertical-align: top; }
td { overflow-wrap: anywhere; font-variant-numeric: tabular-nums; }
"""
_STYLE = """
h1.passed { color: var(--good); } h1.failed { color: var(--bad); }
svg { width: 100%; } svg text { font-size: 12px; fill: currentColor; }
.grid { stroke: currentColor; opacity: .12; } .limit { stroke: var(--bad); stroke-dasharray: 6 4; }
polyline { fill: none; stroke: var(--line); stroke-width: 2; }
circle { fill: var(--line); } circle.over { fill: var(--bad); }
"""


def write_page(report: LogitsReport, first: str, second: str, path: Path) -> None:
    headline = report.headline
    ties = "; ".join(f"{name}, token {', '.join(map(str, tokens))}" for name, tokens in report.router_ties.items())
    facts = {
        "First": first,
        "Second": second,
        "Largest difference": f"{report.max_difference:.2e}, against a tolerance of {report.tolerance:.2e}",
        "Mean difference": f"{report.mean_difference:.2e}",
        "Largest logit": f"{report.largest_logit:.4g}",
        "Top-1 agreement": f"{report.top1_agreement:.1%}",
        "Input": f"{report.tokens} tokens of {report.input}, in {report.dtype}",
        "Run": f"{'a layer at a time' if report.streamed else 'whole models'}, {report.place}",
        "Router ties set aside": ties or "none",
    }
    settings = "".join(f"<li>{escape(str(difference))}</li>" for difference in report.config_differences)
    gaps = "".join(f"<li>{escape(gap)}</li>" for gap in report.not_reached)
    body = f"""<h1 class="{"passed" if report.passed else "failed"}">{escape(headline)}</h1>
{facts_table(facts)}
{settings and f"<h2>The configs compute differently</h2><ul>{settings}</ul>"}
{gaps and f"<h2>Not reached</h2><ul>{gaps}</ul>"}
<h2>Error by layer</h2>
<p>The largest difference of each stage's output, as a fraction of its largest value. Zero lies on the bottom line.</p>
{_plot(report)}
<details><summary>The same as numbers</summary>
{facts_table({name: f"{error:.2e}" for name, error in report.layer_errors.items()})}</details>"""
    save_page(path, headline, _STYLE, body)


def save_page(path: Path, title: str, style: str, body: str) -> None:
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{_FRAME_STYLE}{style}</style>
{body}
</html>
"""
    content = page.encode(errors="backslashreplace")
    if remote := in_bucket(path):
        remote.view.bucket.put(remote.key, content, kind="text/html")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def facts_table(rows: dict[str, str]) -> str:
    return (
        "<table>" + "".join(f"<tr><th>{escape(k)}</th><td>{escape(v)}</td></tr>" for k, v in rows.items()) + "</table>"
    )


def _plot(report: LogitsReport) -> str:
    errors, right = report.layer_errors, _WIDTH - _RIGHT

    def y(error: float) -> float:
        power = min(max(math.log10(error) if error else _FLOOR, _FLOOR), _CEILING)
        return round(_TOP + (_CEILING - power) / (_CEILING - _FLOOR) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = []
    for power in range(_FLOOR, _CEILING + 1):
        level = y(10.0**power)
        parts.append(f'<line class="grid" x1="{_LEFT}" x2="{right}" y1="{level}" y2="{level}"/>')
        parts.append(f'<text x="{_LEFT - 10}" y="{level + 4}" text-anchor="end">1e{power}</text>')
    limit = y(report.relative_tolerance)
    parts.append(f'<line class="limit" x1="{_LEFT}" x2="{right}" y1="{limit}" y2="{limit}"/>')
    parts.append(f'<text x="{_LEFT + 6}" y="{limit - 6}">tolerance</text>')
    xs = [round(_LEFT + at / (len(errors) - 1) * (right - _LEFT), 1) for at in range(len(errors))]
    points = " ".join(f"{x},{y(error)}" for x, error in zip(xs, errors.values(), strict=True))
    parts.append(f'<polyline points="{points}"/>')
    every = math.ceil(len(errors) / 14)
    for at, (x, (name, error)) in enumerate(zip(xs, errors.items(), strict=True)):
        kind = "over" if error > report.relative_tolerance else "under"
        parts.append(
            f'<circle class="{kind}" cx="{x}" cy="{y(error)}" r="4"><title>{escape(name)}: {error:.2e}</title></circle>'
        )
        if at in (0, len(errors) - 1) or (at % every == 0 and at + every < len(errors)):
            label = "embedding" if at == 0 else "logits" if at == len(errors) - 1 else at - 1
            parts.append(f'<text x="{x}" y="{_HEIGHT - 16}" text-anchor="middle">{label}</text>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error by layer">{"".join(parts)}</svg>'
