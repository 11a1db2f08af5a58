"""A model's rules with the names and shapes of transformers 5's modules, which differ from those of its files."""

from dataclasses import replace

from mcore_bridge.architecture.qkv_apart import with_parts
from mcore_bridge.lora.sites import Linear, Sites
from mcore_bridge.mapping.links import Link, Window
from mcore_bridge.mapping.rules import Rule
from mcore_bridge.registry import Model


def rules_in_memory(model: Model) -> list[Rule]:
    sites, moe = Sites(model), model.arch.moe
    renamed = sites.tensor_in_memory

    def respelled(rule: Rule) -> Rule:
        rule = with_parts(rule, model.family, model.arch)
        if moe is None or model.one_spelling_of_experts or rule.expert is None:
            links = tuple(Link(near, far._replace(name=renamed(far.name))) for near, far in rule.links)
            return replace(rule, links=links, copies=tuple(map(renamed, rule.copies)))
        # A stack holds each expert's matrix as Megatron does: gate rows, then up rows.
        stack = Window.of(str(Linear(rule, model.family).parameter_in_memory), (moe.experts, *rule.shape))
        return replace(rule, links=(Link(Window.of("", rule.shape), stack.at(rule.expert)),))

    return list(map(respelled, model.rules))
