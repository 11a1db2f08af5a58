"""The public names, signatures and flags. A release may add lines to the list, and never changes or removes one."""

import argparse
import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import mcore_bridge
from mcore_bridge import training
from mcore_bridge.cli import convert_mindspore, parser
from mcore_bridge.families import blocks
from mcore_bridge.families.architecture import Architecture
from mcore_bridge.families.config import Config
from mcore_bridge.verify.report import LogitsReport

# Of these, only the listed members are public. docs/adding-a-family.md has the same list.
MEMBERS = {
    mcore_bridge.Family: "defaults prefix aliases buffers stock partial_rope runs_as read embedding attention mlp "
    "experts output",
    blocks: "embedding output attention fused_qkv norms_after mlp fused_gate_up router shared_expert separate_experts "
    "fused_experts",
    blocks.Scope: "linear",
    Config: "get count number flag items section require refuse",
}


def signature(name, function):
    """Without annotations, which a caller cannot depend on."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def describe(name, value):
    if value in MEMBERS:
        for member in MEMBERS[value].split():
            yield from describe_member(f"{name}.{member}", getattr(value, member))
    elif is_dataclass(value):
        for field in fields(value):
            yield f"{name}.{field.name}" + (f" = {field.default!r}" if value is mcore_bridge.ExportArguments else "")
    elif inspect.isclass(value):
        yield f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
        for member in (member for member in vars(value) if not member.startswith("_")):
            yield from describe_member(f"{name}.{member}", getattr(value, member))
    else:
        yield from describe_member(name, value)


def describe_member(name, value):
    yield signature(name, value) if callable(value) else name


def flags(name, command):
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, sub in action.choices.items():
                yield from flags(f"{name} {word}", sub)
        elif action.dest != "help":
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"{name} {action.option_strings[0] if action.option_strings else action.metavar}{choices}"


def surface():
    from mcore_bridge.training.mmengine_hook import HFCheckpointHook

    for module in (mcore_bridge, training):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield signature("mcore_bridge.training.mmengine_hook.HFCheckpointHook", HFCheckpointHook)
    for value in (LogitsReport, Architecture, Config, blocks.Scope, blocks):
        yield from describe(value.__name__, value)
    yield from flags("mcore-bridge", parser.build_parser())
    yield from flags("convert_mindspore.py", convert_mindspore._parser())


def test_the_public_surface_is_the_pinned_one():
    pytest.importorskip("mmengine")
    assert list(surface()) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


if __name__ == "__main__":
    Path(__file__).with_name("public_surface.txt").write_text("".join(f"{line}\n" for line in surface()))
