"""MindSpore to Hugging Face under the flags of MindFormers' converter, with or without a config."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import OpenOptions
from mcore_bridge.checkpoints.mindspore import open_mindspore
from mcore_bridge.checkpoints.mindspore_bare import write_weights
from mcore_bridge.checkpoints.mindspore_names import FUSED_LAYOUTS
from mcore_bridge.cli import failures, render
from mcore_bridge.cli import main as cli
from mcore_bridge.cli.progress import show_progress
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import folder_of
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.paths import absolute, require_path
from mcore_bridge.mapping.dtypes import parse_float_dtype
from mcore_bridge.mapping.store import total_bytes
from mcore_bridge.sizes import format_size

# Those that `convert` and `OpenOptions` have under the same names.
_SHARED = ("model", "strategy_dir", "file_suffix", "fused_layout")


def main(argv: Sequence[str] | None = None) -> int:
    return failures.guarded(lambda: _run(_parser().parse_args(argv)))


def _run(flags: argparse.Namespace) -> int:
    flags.strategy_dir = None if flags.strategy_dir == "None" else flags.strategy_dir  # MindFormers' default
    for name in ("mindspore_ckpt_path", "torch_ckpt_dir", "strategy_dir", "model"):
        if getattr(flags, name) is not None:
            require_path(getattr(flags, name), f"--{name}")
    source, target = absolute(flags.mindspore_ckpt_path), absolute(flags.torch_ckpt_dir, to_be_made=True)
    if not source.exists():
        raise BridgeError(f"{source} does not exist. Give a checkpoint's file or folder.")
    folder = folder_of(source)
    if source.resolve() in target.resolve().parents or target.resolve() in (source.resolve(), folder.resolve()):
        raise BridgeError(f"{target} would change the input {source}. Choose another output.")
    if target.suffix != ".safetensors" and (flags.model or (folder / CONFIG).exists()):
        return cli.main(["convert", str(source), str(target), "--to_hf=true", *_convert_flags(flags)])
    render.show(_write_weights(source, target, flags))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--mindspore_ckpt_path", required=True, help="a weight file, a folder with one, or a folder of rank_* folders")
    add("--torch_ckpt_dir", required=True, help="a folder, or one .safetensors file")
    add("--strategy_dir", help="the strategy files that tell how the ranks were cut")
    add("--dtype", choices=("fp16", "fp32", "bf16"), help="default: each tensor keeps its own")
    add("--model", help="the Hugging Face model that supplies the config and the tokenizer")
    add("--file_suffix", help="the <epoch>_<step> to read; default: the newest")
    add("--fused_layout", choices=FUSED_LAYOUTS, help="the row order of fused QKV and gate-up weights")
    add("--lora_alpha", type=float, help="the alpha of the LoRA factors that the checkpoint holds")
    add("--skip", nargs="+", action="extend", default=[], help="glob patterns of tensors to leave out")
    add("--exist_ok", action="store_true", help="replace an earlier output")
    return parser


def _convert_flags(flags: argparse.Namespace) -> list[str]:
    values = {name: getattr(flags, name) for name in (*_SHARED, "lora_alpha", "exist_ok")} | {
        "torch_dtype": flags.dtype
    }
    return [*(f"--{name}={value}" for name, value in values.items() if value), *(f"--skip={p}" for p in flags.skip)]


def _write_weights(path: Path, target: Path, flags: argparse.Namespace) -> list[str]:
    inputs = Ledger()
    with inputs.recording():
        source = open_mindspore(path, OpenOptions(skip=flags.skip, **{name: getattr(flags, name) for name in _SHARED}))
    dtype = parse_float_dtype(flags.dtype, "--dtype") if flags.dtype else None
    with show_progress() as progress, inputs.reading():
        tensors = write_weights(source, target, dtype, inputs, flags.exist_ok, progress).tensors
    account = source.account
    if source.known_description is None:
        account.warnings.append(f"No {CONFIG} was written, or checked against the weights. --model supplies one.")
    return [
        f"Wrote {len(tensors):,} tensors ({format_size(total_bytes(tensors))}) to {target}",
        *render.account_lines(account),
    ]
