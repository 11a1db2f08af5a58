"""Converts a tiny model, checks its logits and trains it for a step."""

from dataclasses import dataclass
from pathlib import Path

from mcore_bridge import ExportArguments, export
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.doctor import specimens
from mcore_bridge.doctor.training_step import Step, train_step
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.verify.logits import CheckOptions, compare_logits
from mcore_bridge.verify.report import LogitsReport
from mcore_bridge.verify.trace import Subject
from mcore_bridge.verify.transformers_side import no_progress_bars


@dataclass(frozen=True)
class Trial:
    model: str
    sizes: dict[str, int]
    logits: LogitsReport
    step: Step

    @property
    def passed(self) -> bool:
        return self.logits.passed and self.step.passed

    @property
    def sentences(self) -> list[str]:
        sizes = ", ".join(f"{name} {size}" for name, size in self.sizes.items() if size > 1)
        heading = f"A {self.model} model, {self.logits.place}{sizes and f', at {sizes}'}:"
        return [heading, f"  {self.logits.sentences[0]}", f"  {self.step}"]


def run_trial(kind: str, folder: Path, ranks: Ranks) -> Trial:
    """`folder` is this rank's own, since nodes may share none."""
    parallel, source, converted = specimens.split(kind, ranks.size), folder / "source", folder / "converted"

    def convert(files: dict[str, bytes]) -> list[Subject]:
        source.mkdir(parents=True)
        for name, content in files.items():
            (source / name).write_bytes(content)
        export(ExportArguments(model=str(source), output_dir=str(converted)), collective=False)
        return [Subject(open_checkpoint(str(path))) for path in (source, converted)]

    with no_progress_bars():
        files = ranks.first(lambda: specimens.files_of(specimens.make(kind, parallel)))
        first, second = ranks.on_all(lambda: convert(files))
        logits = compare_logits(first, second, CheckOptions(parallel=parallel, ranks=ranks))
        step = train_step(source, parallel, ranks)
    stages, experts = parallel.pipeline_model_parallel_size, parallel.expert_model_parallel_size
    sizes = {"TP": parallel.tensor, "PP": stages, "EP": experts, "DP": ranks.size // parallel.tensor // stages}
    return Trial(kind, sizes, logits, step)
