"""The commands and their flags."""

import argparse
from collections.abc import Collection
from dataclasses import Field, fields
from typing import Any, NoReturn, get_args, get_origin

from mcore_bridge.arguments import OTHERS, RECORD, ExportArguments, choices_of
from mcore_bridge.cli import unify
from mcore_bridge.cli.foreign_flags import refuse_foreign_flags
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.hub import at_revision, is_hub_id
from mcore_bridge.formats.paths import require_path
from mcore_bridge.storage.clouds import without_secrets
from mcore_bridge.version import __version__

_EXAMPLES = {
    "convert": [
        "HuggingFaceTB/SmolLM2-135M-Instruct --test_convert_precision",
        "runs/qwen3/checkpoints runs/qwen3/hf --model Qwen/Qwen3-8B",
        "Qwen/Qwen3-8B merged --to_hf --adapters runs/lora",
    ],
    "export": ["--model Qwen/Qwen3-8B --to_mcore true", "--mcore_model Qwen3-8B-mcore --to_hf true"],
    "verify": ["model model-mcore", "model model-mcore --logits", "model-mcore"],
    "inspect": ["runs/qwen3/checkpoints"],
    "unify": ["--mindspore_ckpt_dir run/checkpoint --src_strategy_dirs run/strategy --output_dir . --file_suffix 12_1"],
    "families": ["--json"],
    "doctor": [""],
}
_EXIT_CODES = "exit codes: 0 done, 1 a check found a difference, 2 bad input or usage, 3 a crash"
# The arguments that name a file, a folder or a model.
_PATHS = (
    *("source", "output", "first", "second", "path", "model", "mcore_model", "checkpoint", "mcore_adapter", "adapters"),
    *("output_dir", "report", "strategy_dir", "adapter_config", "tokenizer", *unify.PATHS),
)
_POSITIONAL = {"source": "SOURCE", "output": "OUTPUT", "first": "A", "second": "B", "path": "PATH"}


class _Parser(argparse.ArgumentParser):
    """A parser that knows its own subcommands and switches."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self.commands: dict[str, _Parser] = {}
        self.switches: set[str] = set()

    def error(self, message: str) -> NoReturn:
        raise BridgeError(f"{without_secrets(message)}. See `{self.prog} --help`.")


def build_parser() -> _Parser:
    parser = _Parser(
        prog="mcore-bridge",
        description="Convert checkpoints between Megatron-Core and Hugging Face, and prove the result.",
        epilog=_examples(*_EXAMPLES),
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, usage: str) -> _Parser:
        sub = parser.commands[name] = commands.add_parser(
            name,
            help=text,
            description=text[0].upper() + text[1:] + ". --a_b and --a-b both work.",
            usage=f"%(prog)s {usage}",
            epilog=_examples(name),
            allow_abbrev=False,
        )
        _add(sub, "json", bool, "print one JSON object on stdout", default=False)
        return sub

    convert = command("convert", "convert a checkpoint; its format gives the direction", "SOURCE [OUTPUT] [flags]")
    convert.add_argument("source", metavar="SOURCE", help="a folder, a file or a hub id")
    convert.add_argument("output", metavar="OUTPUT", nargs="?", help="the same as --output_dir")
    _add_export_flags(convert, leave_out=("checkpoint",))
    _add_export_flags(
        command("export", "the same job, spelled as in ms-swift", "(--model M | --mcore_model C) [flags]")
    )

    verify = command("verify", "compare two checkpoints, or one with its manifest", "A [B] [flags]")
    verify.add_argument("first", metavar="A")
    verify.add_argument("second", metavar="B", nargs="?")
    _add(verify, "logits", bool, "run both models, instead of comparing bits", default=False)
    _add(verify, "test_convert_dtype", str, "the dtype that they run in (default: float32)", default="float32")
    _add(verify, "trust_remote_code", bool, "let transformers run the model's own code", default=False)
    _add(verify, "messages", str, "the conversation to run: a JSON file, or JSON text", default=None)
    _add(verify, "report", str, "an HTML file for the verdict and a plot of the error by layer", default=None)
    _add(
        verify,
        "max_memory",
        str,
        "a budget, such as 2GiB; a model that exceeds it runs a layer at a time",
        default=None,
    )
    _add(verify, "lora_alpha", float, "the alpha of LoRA factors in a checkpoint that does not record it", default=None)
    _add(verify, "optimizer_state", bool, "compare the optimizers' masters, moments and step too", default=False)
    _add(verify, "threads", int, "reads under way at once", default=None)
    inspect = command("inspect", "show a checkpoint's format, family, layout, dtypes and size", "PATH [flags]")
    inspect.add_argument("path", metavar="PATH")
    for sub in (verify, inspect):
        _add(sub, "model", str, "the Hugging Face model whose config describes another format's weights", default=None)
        _add(sub, "revision", str, "the branch, tag or commit of the hub ids that name none with @")
        _add(sub, "skip", list[str], "glob patterns of tensors to leave out", default=[])
        _add(sub, "master_weights", bool, "ZeRO: read the optimizer's float32 copy of the weights")
        _add_export_flags(
            sub, [option.name for option in fields(ExportArguments) if option.metadata["group"] not in (OTHERS, RECORD)]
        )
    merging = command("unify", "merge MindSpore rank files under their own names", unify.USAGE)
    for name, (annotation, text) in unify.FLAGS.items():
        _add(merging, name, annotation, text)
    command("families", "list what is supported, and how far each family was checked", "[--json]")
    command("doctor", "show this machine's versions and devices, and try two tiny models on it", "[--json]")
    return parser


def _examples(*commands: str) -> str:
    lines = [f"  mcore-bridge {name} {example}".rstrip() for name in commands for example in _EXAMPLES[name]]
    return "\n".join(["examples:", *lines, "", _EXIT_CODES])


def _add_export_flags(parser: _Parser, leave_out: Collection[str] = ()) -> None:
    groups: dict[str, Any] = {}
    for option in fields(ExportArguments):
        if option.name not in leave_out:
            title = option.metadata["group"]
            if title not in groups:
                groups[title] = parser.add_argument_group(title)
            _add(parser, option.name, option.type, _help(option), group=groups[title])


def _help(option: Field[Any]) -> str:
    shown = option.default is not None and not isinstance(option.default, bool)
    return option.metadata["help"] + (f" (default: {option.default})" if shown else "")


def _add(
    parser: _Parser, name: str, annotation: Any, text: str, default: Any = argparse.SUPPRESS, group: Any = None
) -> None:
    kinds = (annotation, *get_args(annotation))
    how: dict[str, Any] = {"metavar": "VALUE"}
    if choices := choices_of(annotation):
        how = {"choices": choices}
    elif bool in kinds:
        how = {"type": _boolean, "nargs": "?", "const": True, "metavar": "true|false"}
    elif any(get_origin(kind) is list for kind in kinds):
        how |= {"nargs": "+", "action": "extend"}
    elif str not in kinds:
        how = {"type": int if int in kinds else float, "metavar": "N"}
    spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
    for spelling, shown in zip(spellings, (text, argparse.SUPPRESS), strict=False):
        (group or parser).add_argument(spelling, dest=name, default=default, help=shown, **how)
    parser.switches.update(spellings if how.get("type") is _boolean else ())


_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _boolean(text: str) -> bool:
    return _BOOLEANS[text.lower()]


def parse(argv: list[str]) -> argparse.Namespace:
    """Parse the command line.

    A bare boolean flag must not swallow the path after it, and paths may stand between flags.
    """
    parser = build_parser()
    if not argv or argv[0] not in parser.commands:
        return parser.parse_args(argv)
    command = parser.commands[argv[0]]
    refuse_foreign_flags(argv)
    switches, words = command.switches, []
    for word, following in zip(argv[1:], [*argv[2:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if equals and flag in switches and value.lower() not in _BOOLEANS:
            command.error(f"{flag} takes true or false, not {value!r}")
        words.append(f"{word}=true" if word in switches and following.lower() not in _BOOLEANS else word)
    flags = command.parse_intermixed_args(words, argparse.Namespace(command=argv[0]))
    for name, given in vars(flags).items():
        for path in (given if isinstance(given, list) else [given]) if name in _PATHS and given is not None else ():
            require_path(path, _POSITIONAL.get(name, f"--{name}"))
    if argv[0] in ("verify", "inspect") and "revision" in flags:
        _pin_hub_ids(flags)
    return flags


def _pin_hub_ids(flags: argparse.Namespace) -> None:
    names = ("first", "second", "path", "model")
    ids = {name: id_ for name in names if (id_ := getattr(flags, name, None)) and is_hub_id(id_) and "@" not in id_}
    if not ids:
        raise BridgeError("--revision is for a model on the hub, and none is named. Leave it out.")
    vars(flags).update({name: at_revision(id_, flags.revision) for name, id_ in ids.items()})
