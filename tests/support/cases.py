"""Work for real ranks, described so cheaply that it can be a test's parameter. `launches.py` runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from mcore_bridge import ExportArguments, export
from tests.support.variants.decoders import WITHIN_REACH

TP2, PP2, EP2 = ({f"{kind}_model_parallel_size": 2} for kind in ("tensor", "pipeline", "expert"))
ETP1, VPP2 = {"expert_tensor_parallel_size": 1}, {"virtual_pipeline_model_parallel_size": 2}
needs_megatron_lm = pytest.mark.skipif(
    not find_spec("megatron.training"),
    reason="needs megatron.training, which the megatron-core wheel has on Python 3.12",
)


@dataclass
class Stage:
    """What a case's arguments are made with: its own folder, and the fixtures of these names."""

    folder: Path
    tiny: Callable
    reference: Callable


class Case:
    """A call of `function`, such as "live.is_never_stale" for one in `tests/workers/live.py`, on each of `ranks`.

    An argument that is callable gets a `Stage` just before the launch, and gives the value. `exhaustive` keeps the
    case's tests out of CI. `model` is the `Tiny` that it runs, if that is not the argument `source`.
    """

    def __init__(self, name, function, ranks, *, exhaustive=False, model=None, **arguments):
        self.name, self.function, self.ranks, self.exhaustive = name, function, ranks, exhaustive
        self.model, self.arguments = model or arguments.get("source"), arguments


def out(stage):
    """An argument: a path that does not exist yet. `launched(case)` returns it."""
    return stage.folder / "out"


class Tiny:
    """An argument: the folder of `tiny(variant, **changes)`."""

    def __init__(self, variant, **changes):
        self.variant, self.changes = variant, changes

    def __call__(self, stage):
        return stage.tiny(self.variant, **self.changes)

    def reference(self, stage):
        """An argument: the file of its logits in transformers."""
        return stage.reference(self(stage))

    def converted(self, **options):
        """An argument: this model, converted to Megatron."""
        return lambda stage: (
            export(ExportArguments(model=self(stage), output_dir=stage.folder / "mcore", **options)).output_dir
        )


def against_transformers(name, ranks, variant, options, function="live.matches_transformers", **more):
    """A case whose function takes a model, its logits in transformers, a path to write and the `Bridge`'s options."""
    model = Tiny(variant)
    return Case(name, function, ranks, source=model, reference=model.reference, out=out, options=options, **more)


def by_name(cases):
    """For tests that look cases up in this dict: a mark `needs(*names)`, and a parameter set `on(name, *more)`."""

    def needs(*names):
        return pytest.mark.launches(*(cases[name] for name in names))

    return needs, lambda name, *more: pytest.param(name, *more, marks=needs(name))


def packable(variant):
    """The tiny model, with settings under which a row may hold several documents."""
    return Tiny(variant, **WITHIN_REACH.get(variant, {}))


_TELLING = ("deepseek_v3-mtp", "gemma4_text", "gpt2", "gpt_oss", "nemotron_h-latent", "qwen3_5_moe", "qwen3_vl_moe")


def thinned(cases):
    """For a suite whose result few blocks can change: CI keeps the models that have those."""
    cases = list(cases)
    for case in cases:
        case.exhaustive |= case.model.variant not in _TELLING
    return cases
