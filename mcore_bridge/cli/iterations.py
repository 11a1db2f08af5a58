"""`--iteration`: one save of a run, or each finished one that has no output yet."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.checkpoints.layouts import has_lost_its_actor, is_name_of_a_save
from mcore_bridge.checkpoints.saves import Save, save_at, saves_of
from mcore_bridge.checkpoints.sources import is_save
from mcore_bridge.cli import failures, render
from mcore_bridge.conversion import ExportResult
from mcore_bridge.conversion.followed import Followed
from mcore_bridge.conversion.resolve import NOT_SHAPING
from mcore_bridge.errors import BridgeError, OutputBusy, some_of
from mcore_bridge.formats import contents
from mcore_bridge.formats.huggingface.hub import is_hub_id, locate
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.manifest import MANIFEST
from mcore_bridge.formats.paths import absolute
from mcore_bridge.storage.bucket_path import afresh
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transfer.sink import STAGING, is_sealed, is_unfinished
from mcore_bridge.transfer.staging import Staging

ALL = "all"
# The flags that may name the run, in the order in which they are taken for it.
_SOURCES = ("source", "adapters", "mcore_adapter", "mcore_model", "checkpoint", "model")
_NOT_SHAPING = ("command", "json", "iteration", "to_hf", *NOT_SHAPING)


def pick_saves(flags: Namespace, *names: str) -> None:
    """Put the save that --iteration names in the place of each of these arguments that is a run."""
    if (step := vars(flags).pop("iteration", None)) is None:
        return
    given = {name: value for name in names if (value := getattr(flags, name))}
    runs = {name: absolute(value) for name, value in given.items() if _has_saves(value)}
    if not runs:
        raise _no_run(next(iter(given.values())))
    vars(flags).update({name: str(save_at(run, step).path) for name, run in runs.items()})


class Run(NamedTuple):
    """The run among a conversion's flags."""

    flags: Namespace
    flag: str
    path: Path

    @classmethod
    def named_in(cls, flags: Namespace) -> "Run":
        values = {name: value for name in _SOURCES if (value := getattr(flags, name, None))}
        given = {name: value[-1] if name == "adapters" else value for name, value in values.items()}
        if not given:
            raise BridgeError("Nothing to convert. Give the run's folder.")
        with Ledger().recording():
            flag = next((name for name, value in given.items() if _has_saves(value)), None)
            if flag is None and flags.iteration == ALL:  # A run that has only just begun has no save yet.
                places = {name: locate(value, weights=False) for name, value in given.items() if not is_hub_id(value)}
                flag = next((name for name, path in places.items() if path.is_dir() and not is_save(path)), None)
        if flag is None:
            raise _no_run(next(iter(given.values())))
        return cls(flags, flag, absolute(given[flag]))

    @property
    def output(self) -> Path | None:
        name = getattr(self.flags, "output_dir", None)
        return absolute(name, to_be_made=True) if name else None

    def beside(self, *words: str) -> Path:
        """The default output. The direction is Hugging Face unless another is asked for, whatever a save's format."""
        if not self.path.name:
            raise BridgeError(f"The output has no place beside {self.path}. Name the output.")
        return self.path.with_name("-".join((self.path.name, *words, "mcore" if self.to_mcore else "hf")))

    @property
    def to_mcore(self) -> bool:
        return bool(getattr(self.flags, "to_mcore", False))

    def flags_for(self, save: Path, output: Path) -> Namespace:
        flags = Namespace(**{name: value for name, value in vars(self.flags).items() if name != "iteration"})
        setattr(flags, self.flag, [*flags.adapters[:-1], str(save)] if self.flag == "adapters" else str(save))
        flags.output_dir = str(output)
        vars(flags).setdefault("to_hf", not self.to_mcore)
        return flags

    def one_save(self) -> tuple[Save, Path]:
        """The save that --iteration names, and its output."""
        save = save_at(self.path, self.flags.iteration)
        return save, self.outside(self.output or self.beside(save.path.name))

    def outside(self, output: Path) -> Path:
        if self.path.resolve() in (output.resolve(), *output.resolve().parents):
            raise BridgeError(
                f"{output} lies inside the run {self.path}, whose trainer could take an output for a save, or delete "
                "it. Choose a folder outside it."
            )
        return output

    def followed(self, save: Path) -> Followed:
        apart = (self.flag, *_NOT_SHAPING)
        shaping = {name: value for name, value in vars(self.flags).items() if name not in apart and value is not False}
        return Followed(afresh(save), dict(sorted(shaping.items())))


def _has_saves(name: str) -> bool:
    return not is_hub_id(name) and bool(saves_of(absolute(name)))


def _no_run(name: str) -> BridgeError:
    if not is_hub_id(name):
        locate(name, weights=False)
    return BridgeError(
        f"--iteration picks among a run's numbered saves, such as iter_0000100 or checkpoint-100, and {name} has "
        "none. Name the run's folder, or leave the flag out."
    )


def follow(run: Run, ranks: Ranks, convert: Callable[[Namespace, Followed], ExportResult]) -> int:
    """Convert each finished save into a folder of its name. One that fails does not hold the later ones up."""
    home, saves = ranks.first(lambda: (_home_of_outputs(run), saves_of(afresh(run.path))))
    results: list[ExportResult] = []
    passed_over: dict[str, str] = {}
    failed: dict[str, str] = {}
    codes = [0]
    for save in saves:
        name, output = save.path.name, home / save.path.name
        try:
            if reason := ranks.first(lambda s=save, o=output: _reason_to_pass(s, o, run)):  # type: ignore[misc]
                passed_over[name] = reason
                continue
            results.append(result := convert(run.flags_for(save.path, output), run.followed(save.path)))
            codes.append(int(not result.passed))
            if not run.flags.json:
                render.show(render.export_lines(result))
        except (BridgeError, OSError) as error:
            if ranks.size > 1 and not failures.was_shared(error, ranks):
                raise
            if reason := ranks.first(lambda s=save, o=output, e=error: _excuse(s, o, e)):  # type: ignore[misc]
                passed_over[name] = reason
            else:
                failed[name] = str(error)
                codes.append(failures.report(error, False, f" in {name}"))
    notes = [] if getattr(run.flags, "dry_run", False) else ranks.first(lambda: _drop_orphans(home, run))
    report: dict[str, Any] = {"output_dir": str(home), "converted": list(map(asdict, results))}
    report |= {"passed_over": passed_over, "failed": failed, "notes": notes}
    render.finish(run.flags.json, not any(codes), report, [*notes, *_lines(run, results, passed_over, failed)])
    return max(codes)


def _home_of_outputs(run: Run) -> Path:
    for flag in ("report", "push_to_hub"):
        if flag in run.flags:
            raise BridgeError(f"--{flag} is for one output, and --iteration all makes many. Name one iteration.")
    home = run.outside(run.output or run.beside())
    names = [path.name for path in home.iterdir()] if home.is_dir() else []
    if any(kind.files_in(names) for kind in contents.KINDS) or MANIFEST in names:
        raise BridgeError(
            f"{home} holds a model, and --iteration all fills it with a folder for each save. Name another."
        )
    return home


_DONE = "it has an output"


def _reason_to_pass(save: Save, output: Path, run: Run) -> str | None:
    if save.unfinished:
        return save.unfinished
    if not _is_done(output := afresh(output)):
        return None
    if (doubt := run.followed(save.path).doubt_about(output)) is None:
        return _DONE
    if doubt.is_ours and getattr(run.flags, "exist_ok", False):
        return None
    if doubt.is_error:
        raise BridgeError(doubt.reason)
    return doubt.reason


def _is_done(output: Path) -> bool:
    return (output / MANIFEST).exists() and not is_sealed(output) and not is_unfinished(output)


def _drop_orphans(home: Path, run: Run) -> list[str]:
    """Remove the unfinished outputs of saves that the trainer has deleted, which no start would ever finish."""
    home, names, notes = afresh(home), {save.path.name for save in saves_of(afresh(run.path))}, []
    for hidden in home.glob(f".*{STAGING}"):
        name = hidden.name[1:].removesuffix(STAGING)
        if is_name_of_a_save(name) and name not in names and Staging(home / name, inside=False).abandon():
            notes.append(f"Removed the unfinished output of {name}, which the trainer has deleted.")
    for output in (path for path in home.glob("*/") if path.name not in names and is_unfinished(path)):
        notes.append(f"{output} is unfinished, and the trainer has deleted its save. Delete it.")
    return notes


def _excuse(save: Save, output: Path, error: Exception) -> str | None:
    """Why a failure is none: another run of this command, or the trainer, came between."""
    if isinstance(error, OutputBusy):
        return "another run is converting it"
    if isinstance(error, FileExistsError) and _is_done(afresh(output)):
        return _DONE
    is_gone = not (now := afresh(save.path)).exists() or has_lost_its_actor(now)
    return "the trainer has deleted it" if is_gone else None


def _lines(run: Run, results: list[ExportResult], passed_over: dict[str, str], failed: dict[str, str]) -> Iterator[str]:
    yield from (f"Passed over {name}: {reason}." for name, reason in passed_over.items() if reason != _DONE)
    if failed:
        yield f"Each start will try {some_of(failed)} again. If a save is beyond repair, move it out of the run."
    verb = "Would convert" if getattr(run.flags, "dry_run", False) else "Converted"
    total, done = len(results) + len(passed_over) + len(failed), list(passed_over.values()).count(_DONE)
    counts = [f"{verb} {len(results)} of the {total} saves in {run.path}"] if total else [f"{run.path} has no save yet"]
    counts += [f"{done} had an output already"] * bool(done) + [f"{len(failed)} failed"] * bool(failed)
    unproven = [Path(result.output_dir).name for result in results if not result.passed]
    counts += [f"the logits check failed for {some_of(unproven)}"] if unproven else []
    yield "; ".join(counts) + "."
