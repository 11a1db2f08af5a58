"""The examples in the manual, as they are written."""

import re
import shlex

from tests.support.torchrun import ROOT

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    return re.findall(rf"```(?:{'|'.join(languages)})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def example(page, containing):
    (code,) = (block for block in blocks(page, "python") if containing in block)
    return code


def commands(page):
    """The words of each line that calls us."""
    lines = "".join(blocks(page, "bash", "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(("mcore-bridge ", "python scripts/"))]
