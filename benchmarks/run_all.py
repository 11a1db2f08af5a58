"""Runs every benchmark, puts its scores into its table in docs/benchmarks.md, and draws docs/speed.svg from those.

Usage: run_all.py [NAME ...] [flags of the benchmarks]. With names, only those are run again.
"""

import json
import re
import subprocess
import sys
import tempfile
from html import escape
from pathlib import Path

HERE = Path(__file__).parent
PAGE, CHART = HERE.parent / "docs/benchmarks.md", HERE.parent / "docs/speed.svg"
NAMES = (
    *("convert", "peers", "merge", "dequantise", "live", "live_changes", "live_planning"),
    *("zero", "fsdp", "optimizer_state", "mindspore_unify", "scale", "streamed_check", "buckets", "weekly"),
)
# The chart's rows: a score's name, and its label.
BARS = {
    "to_mcore, speed against ms-swift": "To Megatron, against ms-swift",
    "to_mcore, speed against Megatron-Bridge": "To Megatron, against Megatron-Bridge",
    "to_mcore, speed against the conventional route": "To Megatron, against building the model",
    "to_hf, speed against the conventional route": "To Hugging Face, against building the model",
    "export_weights, speed against a gather per tensor": "Live export, against a gather per tensor",
    "unify, speed against unified_safetensors": "MindSpore ranks, against unified_safetensors",
    "merge, speed against peft": "LoRA merge, against peft",
    "speed against zero_to_fp32": "ZeRO-3, against zero_to_fp32",
}


def with_table(page: str, name: str, scores: list[dict]) -> str:
    """A benchmark's table is the first one after its command."""
    lines = ["| Figure | Measured |", "|---|---|"]
    for row in scores:
        value = f"{row['value']:,.0f}" if row["unit"] in ("MiB", "opens") else f"{row['value']:.2f}"
        unit = "x" if row["unit"] == "x" else f" {row['unit']}"
        lines.append(f"| {row['name']} | {value}{unit} |")
    old = re.compile(r"(^\|.*\n)+", re.MULTILINE).search(page, page.index(f"`python benchmarks/{name}.py`"))
    return page[: old.start()] + "\n".join(lines) + "\n" + page[old.end() :]


def draw(page: str) -> str:
    ratios = dict(re.findall(r"^\| (.*?) \| ([\d.]+)x", page, re.MULTILINE))
    rows = [(label, float(ratios[name])) for name, label in BARS.items()]
    scale, parts = 330 / max(value for _, value in rows), []
    for number, (label, value) in enumerate(rows):
        top, width = 38 + 28 * number, round(value * scale)
        parts += [
            f'<text x="310" y="{top + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="320" y="{top}" width="{width}" height="19" rx="2" fill="#3b73c4"/>',
            f'<text x="{326 + width}" y="{top + 14}">{value:.1f}x</text>',
        ]
    size = f'width="710" height="{46 + 28 * len(rows)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">\n'
        f'<rect {size} fill="#fff"/><text x="320" y="24" font-weight="bold">Times faster than the usual way</text>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def main() -> None:
    chosen, flags = (
        [word for word in sys.argv[1:] if word in NAMES],
        [word for word in sys.argv[1:] if word not in NAMES],
    )
    failed = []
    for name in chosen or NAMES:
        print(f"== {name}", flush=True)
        with tempfile.NamedTemporaryFile("r") as result:
            if subprocess.run([sys.executable, HERE / f"{name}.py", "--json", result.name, *flags]).returncode:
                failed.append(name)
                continue
            PAGE.write_text(with_table(PAGE.read_text(), name, json.load(result)))
    CHART.write_text(draw(PAGE.read_text()))
    if failed:
        raise SystemExit(f"These did not run to their end, and keep their earlier scores: {', '.join(failed)}")


if __name__ == "__main__":
    main()
