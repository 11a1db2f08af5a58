"""From the published names to those of transformers' parameters, which a torch optimizer and DeepSpeed go by."""

from collections import defaultdict
from dataclasses import replace

from mcore_bridge.checkpoints.conform import regroup_experts
from mcore_bridge.checkpoints.optimizer_state import Group, Run
from mcore_bridge.lora.in_memory import rules_in_memory
from mcore_bridge.mapping.rules import Rule
from mcore_bridge.mapping.store import RenamedStore, Store
from mcore_bridge.registry import Model


class InMemory:
    def __init__(self, model: Model) -> None:
        pairs = zip(model.rules, rules_in_memory(model), strict=True)
        self._pairs = [(_bare(ours), _bare(theirs)) for ours, theirs in pairs if ours.links]
        self._names: dict[str, dict[str, None]] = defaultdict(dict)
        for ours, theirs in self._pairs:
            is_whole = len(ours.links) == len(theirs.links)
            for at, link in enumerate(ours.links):
                own = theirs.links[at : at + 1] if is_whole else theirs.links
                self._names[link.far.name] |= {other.far.name: None for other in own}

    def store(self, store: Store) -> Store:
        """Of any of the model's tensors. Those that keep their shape are only renamed."""
        regrouped = [
            (ours, theirs)
            for ours, theirs in self._pairs
            if ours.links[0].far.name in store.tensors and _windows(ours) != _windows(theirs)
        ]
        taken = {link.far.name for ours, _ in regrouped for link in ours.links}
        known = [name for name in store.tensors if name in self._names]
        renamed = RenamedStore(store, {n if n in taken else next(iter(self._names[n])): n for n in known})
        if not regrouped:
            return renamed
        return regroup_experts(renamed, *map(list, zip(*regrouped, strict=True)), "The optimizer state")  # type: ignore[call-arg]

    def run(self, run: Run) -> Run:
        groups = [
            Group(group.settings, list(dict.fromkeys(own for name in group.tensors for own in self._names[name])))
            for group in run.groups
        ]
        steps = {own: step for name, step in run.other_steps.items() for own in self._names[name]}
        return replace(run, groups=groups, other_steps=steps)


def _bare(rule: Rule) -> Rule:
    return replace(rule, copies=(), offset=0.0)


def _windows(rule: Rule) -> list[tuple[object, ...]]:
    return [link.far[1:] for link in rule.links]
