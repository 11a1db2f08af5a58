"""The blocks that a model can have, as paths into `Architecture` such as "moe.routing.sigmoid".

A block is a part that may be absent, a switch, a choice, or any setting that departs from a default. Sizes that every
model has are not blocks, and neither are settings that only matter to training.
"""

from dataclasses import MISSING, fields, is_dataclass, replace
from functools import cache
from typing import Literal, get_args, get_origin, get_type_hints

from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.delta_net import DeltaNet
from mcore_bridge.architecture.layers import Block
from mcore_bridge.registry import Model
from tests.support.cases import Tiny
from tests.support.models import tiny_config


def _members(kind):
    """Each field, with the types or literal values that it may hold."""
    hints = get_type_hints(kind)
    for field in (field for field in fields(kind) if field.compare):
        hint = hints[field.name]
        yield field, get_args(hint) if get_origin(hint) is Literal or type(None) in get_args(hint) else (hint,)


def _name(field, choices, choice):
    """With the choice, if the field has several besides None."""
    several = len(set(choices) - {type(None)}) > 1
    return f"{field.name}={getattr(choice, '__name__', choice)}" if several else field.name


def _is_block(field, choices):
    return field.default is not MISSING or bool in choices or type(None) in choices


def _subclasses(kind):
    for subclass in kind.__subclasses__():
        yield from (subclass, *_subclasses(subclass))


def possible_blocks(kind, prefix=""):
    for field, choices in _members(kind):
        if field.name == "more_blocks":
            for block in {block for block in _subclasses(Block) if "title" in vars(block)} - {DeltaNet}:
                yield from (block.__name__, *possible_blocks(block, f"{block.__name__}."))
            continue
        if field.default is MISSING and _is_block(field, choices):
            yield f"no {prefix}{field.name}"
        for choice in (choice for choice in choices if choice not in (type(None), field.default)):
            path = prefix + _name(field, choices, choice)
            if _is_block(field, choices):
                yield path
            if is_dataclass(choice):
                yield from possible_blocks(choice, f"{path}.")


def blocks_of(part, prefix=""):
    for field, choices in _members(type(part)):
        value = getattr(part, field.name)
        if field.name == "more_blocks":
            for block in value:
                yield from (type(block).__name__, *blocks_of(block, f"{type(block).__name__}."))
            continue
        for unlike in value if field.name == "unlike" else ():
            yield from blocks_of(replace(part, **unlike.changes, unlike=()))
        path = prefix + _name(field, choices, type(value) if is_dataclass(value) else value)
        if field.default is MISSING:  # Then both of its states count as one block each.
            if _is_block(field, choices):
                yield path if value else f"no {path}"
        elif value != field.default:
            yield path
        if is_dataclass(value):
            yield from blocks_of(value, f"{path}.")


def architecture_of(model):
    """Of a `Tiny`, from its config alone."""
    changes = {key: value for key, value in model.changes.items() if key not in ("dtype", "auto_class")}
    config = tiny_config(model.variant, **changes).to_dict()
    if auto_class := model.changes.get("auto_class"):
        config["architectures"] = [auto_class.__name__]
    return Model.from_config(Config(config, model.variant)).arch


@cache
def has_stages(variant):
    """Whether pipeline parallelism can split it."""
    return not any(block.spans_layers for block in architecture_of(Tiny(variant)).blocks)


@cache
def has_tensor_parallelism(variant):
    return not any("tensor_model_parallel_size" in block.unsplit for block in architecture_of(Tiny(variant)).blocks)
