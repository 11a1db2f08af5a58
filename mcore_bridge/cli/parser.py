"""The commands and their flags."""

import argparse
from collections.abc import Collection
from dataclasses import Field, fields
from typing import Any, NoReturn, get_args, get_origin

from mcore_bridge.arguments import HOW, OTHERS, RECORD, WHAT, ExportArguments, choices_of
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
        "runs/qwen3/checkpoints served --model Qwen/Qwen3-8B --iteration all",
        "Qwen/Qwen3-8B merged --to_hf --adapters runs/lora",
    ],
    "export": ["--model Qwen/Qwen3-8B --to_mcore true", "--mcore_model Qwen3-8B-mcore --to_hf true"],
    "verify": ["model model-mcore", "model model-mcore --logits", "model-mcore"],
    "diff": ["model model-mcore --report changes.html"],
    "average": ["model model-mcore --weights 3 1 --output_dir mean"],
    "inspect": ["runs/qwen3/checkpoints"],
    "unify": ["--mindspore_ckpt_dir run/checkpoint --src_strategy_dirs run/strategy --output_dir . --file_suffix 12_1"],
    "families": ["--json"],
    "doctor": [""],
}
_EXIT_CODES = "exit codes: 0 done, 1 a check found a difference, 2 bad input or usage, 3 a crash"
# The arguments that name a file, a folder or a model.
_PATHS = (
    *("source", "output", "first", "second", "path", "model", "mcore_model", "checkpoint", "mcore_adapter", "adapters"),
    *("sources", "output_dir", "report", "strategy_dir", "adapter_config", "tokenizer", *unify.PATHS),
)
_POSITIONAL = {
    "source": "SOURCE",
    "output": "OUTPUT",
    "first": "A",
    "second": "B",
    "path": "PATH",
    "sources": "A source",
}
_FIELDS = {option.name: option for option in fields(ExportArguments)}
_READING, _RESOURCES = "what to read", "memory and threads"
_OF_AN_AVERAGE = (
    *("model", "skip", "exist_ok", "torch_dtype", "quant_method", "max_shard_size", "transformer_impl", "layer_keys"),
    *("dialect", "additional_saved_files", "push_to_hub", "dry_run", "threads", "max_memory", "lora_alpha"),
)


class _Parser(argparse.ArgumentParser):
    """A parser that knows its own subcommands and switches."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self.commands: dict[str, _Parser] = {}
        self.switches: set[str] = set()
        self._titled: dict[str, Any] = {}

    def group(self, title: str) -> Any:
        if title not in self._titled:
            self._titled[title] = self.add_argument_group(title)
        return self._titled[title]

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
    convert.add_argument("source", metavar="SOURCE", help="a folder, a file, a bucket's URL or a hub id")
    convert.add_argument("output", metavar="OUTPUT", nargs="?", help="the same as --output_dir")
    export = command("export", "the same job, spelled as in ms-swift", "(--model M | --mcore_model C) [flags]")
    for sub in (convert, export):
        text = "the run's save of this step; or each finished one that has no output yet, in a folder of its name"
        sub.group(WHAT).add_argument(
            "--iteration", type=_step_or_all, metavar="N|all", default=argparse.SUPPRESS, help=text
        )
        _add_export_flags(sub, [name for name in _FIELDS if sub is export or name != "checkpoint"])

    verify = command("verify", "compare two checkpoints, or one with its manifest", "A [B] [flags]")
    verify.add_argument("first", metavar="A")
    verify.add_argument("second", metavar="B", nargs="?")
    for name, kind, text, default in (
        ("logits", bool, "run both models, instead of comparing bits", False),
        ("test_convert_dtype", str, "the dtype that they run in (default: float32)", "float32"),
        ("trust_remote_code", bool, "let transformers run the model's own code", False),
        ("messages", str, "the conversation to run: a JSON file, or JSON text", None),
        ("report", str, "an HTML file for the verdict and a plot of the error by layer", None),
    ):
        _add(verify, name, kind, text, default, "the logits check")
    diff = command("diff", "rank the tensors by how far they have moved between two checkpoints", "A B [flags]")
    diff.add_argument("first", metavar="A")
    diff.add_argument("second", metavar="B")
    _add(diff, "report", str, "an HTML file for a heat map of the layers by the kind of tensor", None)

    average = command("average", "write the mean of several checkpoints", "A B [C ...] --output_dir OUT [flags]")
    average.add_argument("sources", metavar="A B", nargs="+")
    _add(average, "weights", list[float], "one for each checkpoint; they are divided by their sum", None, WHAT)
    _add(average, "to_mcore", bool, "write a Megatron checkpoint", group=WHAT)
    _add(average, "to_hf", bool, "write a Hugging Face folder (the default)", group=WHAT)
    _add(average, "output_dir", str, "the folder to write", group=HOW)
    _add_export_flags(average, [*_OF_AN_AVERAGE, *_names_in(RECORD, OTHERS)])

    inspect = command("inspect", "show a checkpoint's format, family, layout, dtypes and size", "PATH [flags]")
    inspect.add_argument("path", metavar="PATH")
    for sub in (verify, diff, inspect):
        _add(sub, "iteration", int, "of a run, the save of this step", group=_READING)
        _add(
            sub, "model", str, "the Hugging Face model whose config describes another format's weights", None, _READING
        )
        _add(sub, "revision", str, "the branch, tag or commit of the hub ids that name none with @", group=_READING)
        _add(sub, "skip", list[str], "glob patterns of tensors to leave out", [], _READING)
        _add(sub, "master_weights", bool, "ZeRO: read the optimizer's float32 copy of the weights", group=_READING)
        _add_export_flags(sub, _names_in(RECORD, OTHERS))
    for sub in (verify, diff):
        _add(sub, "lora_alpha", float, "the alpha of LoRA factors, where it is not recorded", None, _READING)
        _add(sub, "optimizer_state", bool, "compare the optimizers' masters, moments and step too", False, _READING)
        _add(sub, "max_memory", str, "a budget, such as 2GiB", None, _RESOURCES)
        _add(sub, "threads", int, "reads under way at once", None, _RESOURCES)
    merging = command("unify", "merge MindSpore rank files under their own names", unify.USAGE)
    for name, (annotation, text) in unify.FLAGS.items():
        _add(merging, name, annotation, text)
    command("families", "list what is supported, and how far each family was checked", "[--json]")
    command("doctor", "show this machine's versions and devices, and try two tiny models on it", "[--json]")
    return parser


def _examples(*commands: str) -> str:
    lines = [f"  mcore-bridge {name} {example}".rstrip() for name in commands for example in _EXAMPLES[name]]
    return "\n".join(["examples:", *lines, "", _EXIT_CODES])


def _names_in(*groups: str) -> list[str]:
    return [name for name, option in _FIELDS.items() if option.metadata["group"] in groups]


def _add_export_flags(parser: _Parser, names: Collection[str]) -> None:
    for name, option in _FIELDS.items():
        if name in names:
            _add(parser, name, option.type, _help(option), group=option.metadata["group"])


def _step_or_all(text: str) -> int | str:
    if text != "all" and not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"give a step's number or `all`, not {text!r}")
    return text if text == "all" else int(text)


def _help(option: Field[Any]) -> str:
    shown = option.default is not None and not isinstance(option.default, bool)
    return option.metadata["help"] + (f" (default: {option.default})" if shown else "")


def _add(
    parser: _Parser, name: str, annotation: Any, text: str, default: Any = argparse.SUPPRESS, group: str | None = None
) -> None:
    kinds = (annotation, *get_args(annotation))
    how: dict[str, Any] = {"metavar": "VALUE"}
    if choices := choices_of(annotation):
        how = {"choices": choices}
    elif bool in kinds:
        how = {"type": _boolean, "nargs": "?", "const": True, "metavar": "true|false"}
    elif any(get_origin(kind) is list for kind in kinds):
        how |= {"nargs": "+", "action": "extend"} | ({"type": float, "metavar": "N"} if float in kinds else {})
    elif str not in kinds:
        how = {"type": int if int in kinds else float, "metavar": "N"}
    spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
    for spelling, shown in zip(spellings, (text, argparse.SUPPRESS), strict=False):
        (parser.group(group) if group else parser).add_argument(spelling, dest=name, default=default, help=shown, **how)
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
    if output := vars(flags).pop("output", None):
        if "output_dir" in flags:
            raise BridgeError("The output is given twice. Use either OUTPUT or --output_dir.")
        flags.output_dir = output
    if argv[0] in ("verify", "diff", "inspect") and "revision" in flags:
        _pin_hub_ids(flags)
    return flags


def _pin_hub_ids(flags: argparse.Namespace) -> None:
    names = ("first", "second", "path", "model")
    ids = {name: id_ for name in names if (id_ := getattr(flags, name, None)) and is_hub_id(id_) and "@" not in id_}
    if not ids:
        raise BridgeError("--revision is for a model on the hub, and none is named. Leave it out.")
    vars(flags).update({name: at_revision(id_, flags.revision) for name, id_ in ids.items()})
