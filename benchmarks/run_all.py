"""Runs every benchmark, keeps the scores in docs/benchmarks.json, and draws docs/speed.svg from them.

Usage: run_all.py [NAME ...] [flags of the benchmarks]. With names, only those are run again.
"""

import json
import subprocess
import sys
import tempfile
from html import escape
from pathlib import Path

HERE = Path(__file__).parent
SCORES, CHART = HERE.parent / "docs/benchmarks.json", HERE.parent / "docs/speed.svg"
NAMES = ("convert", "merge", "dequantise", "live", "zero", "mindspore_unify", "scale", "streamed_check")
# The chart's rows: a benchmark, how the names of its speed-ups begin, and a label.
BARS = (
    ("convert", "to_mcore, speed", "To Megatron, against building the model"),
    ("convert", "to_hf, speed", "To Hugging Face, against building the model"),
    ("merge", "merge, speed", "LoRA merge, against peft"),
    ("mindspore_unify", "", "MindSpore ranks, against unified_safetensors"),
    ("zero", "", "ZeRO-3, against zero_to_fp32"),
    ("live", "export_weights, speed", "Live export, against a gather per tensor"),
)


def draw(scores: dict[str, list[dict]]) -> str:
    rows = [
        (label, row["value"])
        for name, start, label in BARS
        for row in scores.get(name, ())
        if row["name"].startswith(start) and row["target"].startswith("at least")
    ]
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
    scores = json.loads(SCORES.read_text()) if SCORES.exists() else {}
    failed = []
    for name in chosen or NAMES:
        print(f"== {name}", flush=True)
        with tempfile.NamedTemporaryFile("r") as result:
            if subprocess.run([sys.executable, HERE / f"{name}.py", "--json", result.name, *flags]).returncode:
                failed.append(name)
                continue
            scores[name] = json.load(result)
        SCORES.write_text(json.dumps(scores, indent=1) + "\n")
    CHART.write_text(draw(scores))
    if failed:
        raise SystemExit(f"These did not run to their end, and keep their earlier scores: {', '.join(failed)}")


if __name__ == "__main__":
    main()
