"""The public names, signatures and flags. The list may grow, and keeps all that any release had in it."""

import argparse
import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from mcore_bridge.families.architecture import Architecture, Tower
from mcore_bridge.families.config import Config

import mcore_bridge
from mcore_bridge import training
from mcore_bridge.cli import convert_mindspore, parser
from mcore_bridge.families import blocks
from mcore_bridge.verify.report import LogitsReport

PINNED = Path(__file__).with_name("public_surface.txt")
RELEASED = sorted(PINNED.parent.glob(f"released/*/{PINNED.name}"))
INTERNAL_FIELDS = ("deferred", "refusal", "more_blocks", "unlike", "hybrid", "halved")
# Of these, only the listed members are public. docs/adding-a-family.md has the same list.
MEMBERS = {
    mcore_bridge.Family: "model_type model_class defaults prefix aliases buffers stock partial_rope runs_as read "
    "embedding attention mlp experts output module_prefixes",
    blocks: "embedding output attention fused_qkv norms_after mlp fused_gate_up router shared_expert separate_experts "
    "fused_experts",
    blocks.Scope: "arch linear",
    Config: "get count number flag items section require refuse",
}


def signature(name, function):
    """Without annotations, which a caller cannot depend on."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def describe(name, value):
    if value in MEMBERS:
        for member in MEMBERS[value].split():
            only_declared = member in inspect.get_annotations(value) and not hasattr(value, member)
            yield from describe_member(f"{name}.{member}", None if only_declared else getattr(value, member))
    elif is_dataclass(value):
        for field in (field for field in fields(value) if field.name not in INTERNAL_FIELDS):
            yield f"{name}.{field.name}" + (f" = {field.default!r}" if value is mcore_bridge.ExportArguments else "")
    elif inspect.isclass(value):
        yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
        for member in (member for member in vars(value) if not member.startswith("_")):
            yield from describe_member(f"{name}.{member}", getattr(value, member))
    else:
        yield from describe_member(name, value)


def describe_member(name, value):
    yield signature(name, value) if callable(value) else name


def parts(kind):
    """`kind` and the dataclasses inside it, which a family builds. A vision tower is internal."""
    yield kind
    for name, hint in get_type_hints(kind).items():
        for inner in get_args(hint) or (hint,):
            if is_dataclass(inner) and inner is not Tower and name not in INTERNAL_FIELDS:
                yield from parts(inner)


def public_home(kind):
    homes = ("mcore_bridge.families.rope", "mcore_bridge.families.architecture")
    return next(home for home in homes if getattr(import_module(home), kind.__name__, None) is kind)


def describe_part(kind):
    """With each field's place and default, since a family calls the constructor."""
    for place, field in enumerate(field for field in fields(kind) if field.name not in INTERNAL_FIELDS):
        default = f"{type(field.default).__name__}()" if is_dataclass(field.default) else repr(field.default)
        line = f"{public_home(kind)}.{kind.__name__}.{field.name}, argument {place}"
        yield line if field.default is MISSING else f"{line} = {default}"


def flags(name, command):
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, sub in action.choices.items():
                yield from flags(f"{name} {word}", sub)
        elif action.dest != "help":
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield from (f"{name} {word}{choices}" for word in action.option_strings or [action.metavar])


def surface():
    from mcore_bridge.training.mmengine_hook import HFCheckpointHook

    for module in (mcore_bridge, training):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield signature("mcore_bridge.training.mmengine_hook.HFCheckpointHook", HFCheckpointHook)
    for value in (LogitsReport, Architecture, Config, blocks.Scope):
        yield from describe(value.__name__, value)
    yield from describe("mcore_bridge.families.blocks", blocks)
    for kind in dict.fromkeys(parts(Architecture)):
        yield from describe_part(kind)
    yield from flags("mcore-bridge", parser.build_parser())
    yield from flags("convert_mindspore.py", convert_mindspore._parser())


def test_the_public_surface_is_the_pinned_one():
    pytest.importorskip("mmengine")
    assert list(surface()) == PINNED.read_text().splitlines()


def is_kept(line, lines):
    """As it is, or with more optional arguments or more choices at its end."""
    more = {")": r"(, (\*|\w+=[^,]+))*", "}": r"(,[^,]+)*"}.get(line[-1])
    start, end = re.fullmatch(r"(.*?)((?:, \*\*\w+)?.)", line).groups()
    grown = more and re.compile(re.escape(start) + more + re.escape(end))
    return line in lines or bool(grown and any(map(grown.fullmatch, lines)))


def test_only_what_breaks_no_caller_counts_as_kept():
    released = ["f(a, b=1)", "--via {files}"]
    assert all(is_kept(line, ["f(a, b=1, *, c=None)", "--via {files,model}"]) for line in released)
    broken = ["f(a, b=2)", "f(a, b=10)", "f(a, b=1, *, c)", "f(a, c=0, b=1)", "--via {model}", "--via {files2}"]
    assert not any(is_kept(line, broken) for line in released)


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.parent.name)
def test_all_that_a_release_made_public_is_kept(released):
    lines, now = released.read_text().splitlines(), PINNED.read_text().splitlines()
    assert lines and not [line for line in lines if not is_kept(line, now)]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
