"""Modules are picked as peft picks them, without trying each entry on each module."""

import re

from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from mcore_bridge.lora.peft_config import PeftConfig

NAMES = st.lists(st.sampled_from(["a", "b", "a_b", "ab", "1"]), min_size=1, max_size=4).map(".".join)
PIECES = ["a", "b", "1", ".", ".", r"\.", "_", ".*", "[ab]", r"\d", "a|b"]
PATTERNS = st.tuples(
    st.sampled_from(["", "", "^"]),
    NAMES | st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join),
    st.sampled_from(["", "", "$"]),
).map("".join)


@given(st.lists(PATTERNS, max_size=12, unique=True), st.lists(NAMES, min_size=8))
def test_the_first_pattern_that_peft_finds_gives_the_rank(patterns, names):
    ranks = {pattern: rank for rank, pattern in enumerate(patterns, 1)}
    config = PeftConfig({"r": 99, "rank_pattern": ranks}, "test")
    assert [config.rank(name) for name in names] == [ranks.get(get_pattern_key(ranks, name), 99) for name in names]


@given(st.lists(NAMES, min_size=1) | PATTERNS, st.lists(NAMES) | PATTERNS, st.lists(NAMES, min_size=8))
def test_targets_and_exclusions_are_pefts(targets, excluded, names):
    settings = {"target_modules": targets, "exclude_modules": excluded}
    ours, theirs = PeftConfig(settings, "test"), LoraConfig(**settings)
    for name in names:
        assert ours.targets_module(name, True) == bool(check_target_module_exists(theirs, name))


def test_an_entry_for_each_module_compiles_nothing_and_others_compile_once(monkeypatch):
    modules = [f"model.layers.{layer}.mlp.up_proj" for layer in range(600)]
    ranks = {r".*\.o_proj": 3} | {module: rank for rank, module in enumerate(modules, 1)}
    config, compiled, compile_ = PeftConfig({"rank_pattern": ranks}, "test"), [], re._compile
    monkeypatch.setattr(re, "_compile", lambda pattern, flags: (compiled.append(pattern), compile_(pattern, flags))[1])
    found = [config.rank(module) for module in modules]
    monkeypatch.undo()
    assert found == list(range(1, 601)) and len(compiled) == 1
