"""`mcore-bridge unify`, under the flags that MindFormers users know."""

import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any, Literal

from mcore_bridge.checkpoints.mindspore_unify import UnifyArguments, unify
from mcore_bridge.cli import render
from mcore_bridge.cli.progress import show_progress
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.paths import absolute
from mcore_bridge.sizes import format_size

USAGE = "--mindspore_ckpt_dir DIR --src_strategy_dirs DIR --output_dir DIR [flags]"
FLAGS: dict[str, tuple[Any, str]] = {
    "mindspore_ckpt_dir": (str, "the folder that holds the rank_* folders"),
    "src_strategy_dirs": (str, "the folder of the run's strategy files, or one merged file"),
    "output_dir": (str, "where <suffix>_ckpt_convert is written; an earlier one is replaced"),
    "file_suffix": (str, "the <epoch>_<step> that the file names end in (default: 1_1)"),
    "format": (Literal["safetensors", "ckpt"], "the format of the rank files (default: safetensors)"),
    "has_redundancy": (bool, "whether ranks saved copies of a slice (default: true); the files have the last word"),
    "filter_out_param_prefix": (list[str], "leave out the tensors whose names start so, such as adam_"),
    "max_process_num": (int, "a cap on the reads and writes under way at once (default: 64)"),
}
PATHS = ("mindspore_ckpt_dir", "src_strategy_dirs", "output_dir")


def run(flags: Namespace) -> int:
    given: dict[str, Any] = {name: getattr(flags, name) for name in FLAGS if name in flags}
    if missing := [f"--{name}" for name in PATHS if not given.get(name)]:
        raise BridgeError(f"unify needs {' and '.join(missing)}. See `mcore-bridge unify --help`.")
    given |= {name: absolute(given[name], to_be_made=name == "output_dir") for name in PATHS}
    with show_progress() as progress:
        result = unify(UnifyArguments(**given), progress, lambda line: render.show([line], sys.stderr))
    if flags.json:
        render.show_json({"ok": True, **asdict(result)})
        return 0
    what = f"{result.tensors:,} tensors ({format_size(result.bytes)}) from {result.ranks} ranks"
    render.show([f"Wrote {what} to {result.output_dir}", *render.account_lines(result)])
    return 0
