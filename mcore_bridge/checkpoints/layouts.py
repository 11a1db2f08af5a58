"""Where each trainer puts things in a run's folder: the way down to a save, and the record around it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import state_dict
from mcore_bridge.formats.contents import TRAINER_STATE
from mcore_bridge.formats.deepspeed import folders as zero_folders
from mcore_bridge.formats.files import read_json, read_pointer
from mcore_bridge.formats.fsdp.rank_files import holds_rank_files
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG
from mcore_bridge.formats.safetensors import store_of
from mcore_bridge.formats.torch_dist.folders import TRACKER, root_of

TRAIN_STATE = "latest_train_state.pt"
_SEARCHED_LEVELS, _SEARCHED_FOLDERS = 3, 200


def _tracked_step(run: Path) -> int | None:
    text = read_pointer(run / TRACKER) if (run / TRACKER).is_file() else ""
    return int(text) if text.isascii() and text.isdigit() else None


def _last_iteration(run: Path) -> int | None:
    with suppress(BridgeError, KeyError):
        entries = state_dict.read_file(run / TRAIN_STATE).entries
        return int(store_of({"step": entries["step"]}, run).read("step").item())
    return _tracked_step(run)


def _linked_step(run: Path) -> int | None:
    """ms-swift moves a link when a save is whole. On Megatron it writes the save's own tracker long before."""
    link = run / "last-checkpoint"
    return _TRAINER.step_of(link.resolve()) if link.is_symlink() and (run / link.resolve().name).is_dir() else None


@dataclass(frozen=True)
class Level:
    """Subfolders that a trainer makes on the way from the top of a run to its weights."""

    trainer: str
    name: str  # a regular expression; its group, if it has one, is the step
    beside: tuple[str, ...] = ()  # folders with the record of such a save, relative to it
    pointer: Callable[[Path], int | None] | None = None  # the step that the parent folder says is the last
    last_files: tuple[str, ...] = ()  # Without a pointer, one of these patterns shows that a save is finished.

    def step_of(self, folder: Path) -> int | None:
        match = re.fullmatch(self.name, folder.name)
        return int(match[1]) if match and match.groups() else None


_BESIDE_RANK_FILES = ("huggingface", "lora_adapter")
_TRAINER = Level(
    "the Trainer or ms-swift", r"checkpoint-(\d+)", pointer=_linked_step, last_files=(TRAINER_STATE, TRACKER)
)
_CRITIC = Level("verl", "critic")
# In a folder with several of these, the first wins.
LEVELS = (
    Level("verl", r"global_step_(\d+)", pointer=_tracked_step),
    Level("verl", "actor"),
    _CRITIC,
    Level("verl", "dist_ckpt", beside=("../huggingface", "../../huggingface", "..")),
    Level("verl", "huggingface"),
    Level("NeMo 2", "weights", beside=("../context", "../context/nemo_tokenizer")),
    Level("NeMo 2", r".*\bstep=(\d+)\b(?!.*-unfinished).*", last_files=("weights/.metadata",)),
    Level("Megatron-Bridge", r"iter_(\d+)", beside=("hf", "tokenizer"), pointer=_last_iteration),
    Level("Megatron-LM", "release", beside=("tokenizer",)),
    _TRAINER,
    Level("ms-swift", r"checkpoint-(\d+)-merged"),
    Level("accelerate", r"pytorch_model_fsdp_\d+", beside=("..",)),
    Level("accelerate", r"checkpoint_(\d+)", last_files=("random_states_0.pkl",)),
    Level("torchtitan", r"step-(\d+)", last_files=(".metadata",)),
    Level("DeepSpeed", r"global_step(\d+)", beside=("..",)),
    Level("ms-swift", r"v\d+-\d{8}-\d{6}"),
    Level("NeMo 2", r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d|version_\d+|default"),
    Level("a run", "checkpoints?"),
    Level("verl or slime", "model"),
)

# Weights that no reader here takes, and what makes readable ones of them.
_UNREADABLE = {
    "*.nemo": "is an archive of NeMo 1. Turn it into a NeMo 2 checkpoint with NeMo's own script first.",
    "*.gguf": "is llama.cpp's format. Use the model that it was made from.",
}


@dataclass(frozen=True)
class Found:
    path: Path  # what a reader can open
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def record_folders(weights: Path) -> list[Path]:
    """The folders that may describe the weights in this one, the nearest first."""
    beside: Iterable[str] = (
        place for level in LEVELS if re.fullmatch(level.name, weights.name) for place in level.beside
    )
    beside = _BESIDE_RANK_FILES if holds_rank_files(weights) else beside
    places = [weights, root_of(weights), *(_relative(weights, place) for place in beside)]
    # A ZeRO save may have any tag, and zero_to_fp32.py writes into a subfolder of the run's checkpoint.
    is_zero_output = state_dict.holds_bin_files(weights) or any(weights.glob("model*.safetensors"))
    in_zero_run = is_zero_output and not (weights / CONFIG).exists() and (weights.parent / "zero_to_fp32.py").exists()
    if in_zero_run or zero_folders.is_save(weights):
        places.append(weights.parent)
    return [place for place in dict.fromkeys(places) if place.is_dir()]


def _relative(folder: Path, place: str) -> Path:
    for part in Path(place).parts:
        folder = folder.parent if part == ".." else folder / part
    return folder


def why_unreadable(folder: Path) -> str | None:
    found = (
        (path, text)
        for name, text in _UNREADABLE.items()
        for depth in ("", "*/", "*/*/")
        for path in folder.glob(depth + name)
    )
    return next((f"{path} {text}" for path, text in found), None)


def is_name_of_a_save(name: str) -> bool:
    return any((match := re.fullmatch(level.name, name)) and match.groups() for level in LEVELS)


def is_under_way(save: Path) -> bool:
    """Whether NeMo's marker stands beside it."""
    return save.with_name(f"{save.name}-unfinished").exists()


def has_lost_its_actor(save: Path) -> bool:
    """Whether it is what remains of an old step of verl's, which deletes the actor and the critic each on its own."""
    entries = save.iterdir() if save.is_dir() else ()
    left = {p.name for p in entries if any(re.fullmatch(level.name, p.name) for level in LEVELS) or not p.is_dir()}
    return bool(left) and left <= {"data.pt", _CRITIC.name}


def awaits_its_export(save: Path) -> bool:
    """Whether it is ms-swift's on Megatron, without Megatron's weights and as yet without the config of others."""
    signs = ("*/*.distcp", "*/mp_rank_*", CONFIG, ADAPTER_CONFIG)
    return (save / TRACKER).exists() and not any(any(save.glob(pattern)) for pattern in signs)


def where_the_weights_are(save: Path) -> Path:
    """Some of ms-swift's adapters are saved only merged, in the folder beside their save."""
    merged = save.with_name(f"{save.name}-merged")
    return merged if awaits_its_export(save) and merged.is_dir() else save


def is_critic(weights: Path) -> bool:
    homes = (weights.parent, weights.parent.parent) if weights.name == "dist_ckpt" else (weights,)
    return any(home.name == _CRITIC.name for home in homes)


def is_in_a_critic(save: Path, run: Path) -> bool:
    """Whether the way down from `run` leads through verl's critic, which is no stand-in for a policy."""
    return _CRITIC.name in save.relative_to(run).parts


def find_save(path: Path, is_save: Callable[[Path], bool]) -> Found:
    """`path` itself if it is a save, or else the save below it that its trainer would resume from."""
    if not path.is_dir() or is_save(path):
        return Found(path, warnings=list(_later_saves(path, is_save)))
    for level in LEVELS:
        folders = folders_of(level, path)
        if not any(level.step_of(folder) is not None or _leads_to_a_save(folder, is_save) for folder in folders):
            continue
        if level is _CRITIC:
            raise BridgeError(
                f"{path} holds a critic, and no actor that can be read: verl may have deleted that. Name another "
                f"step, or {folders[0]} if you mean the critic."
            )
        newest, why = _choose(level, path, folders, is_save)
        chosen = where_the_weights_are(newest)
        found = find_save(chosen, is_save)
        if found.path == chosen and not is_save(chosen):
            cause = why_unreadable(chosen) or "Its save did not finish, or its files were not all copied."
            raise BridgeError(f"{chosen}, {why}, holds no weights that can be read. {cause}")
        others = [folder.name for folder in _subfolders(path) if folder != chosen and _leads_to_a_save(folder, is_save)]
        passed = f" Also there, and not read: {some_of(others, 8)}." if others else ""
        note = f"Took {chosen.name}, {why}, from {path}.{passed}"
        notes = [note, *found.notes] if others or not found.notes else found.notes
        return Found(found.path, notes, [*found.warnings, *_files_lacking(newest, folders)])
    return Found(path)


def _later_saves(final: Path, is_save: Callable[[Path], bool]) -> Iterator[str]:
    """A warning, if a Trainer's run went on after it had saved its final model."""
    with suppress(BridgeError):
        step = read_json(final / TRAINER_STATE).get("global_step")
        for save in folders_of(_TRAINER, final)[:1]:
            if isinstance(step, int) and (_TRAINER.step_of(save) or 0) > step and is_save(save):
                yield f"The model in {final} is that of step {step}, but the run went on. For the newest, name {save}."


def _files_lacking(chosen: Path, saves: Sequence[Path]) -> Iterator[str]:
    """A warning, if a save has its weights but not the files that the Trainer writes after them."""
    for earlier in saves[saves.index(chosen) + 1 :][:1]:
        names = (TOKENIZER_CONFIG, TRAINER_STATE)
        if lacking := [name for name in names if (earlier / name).exists() and not (chosen / name).exists()]:
            advice = ", or pass it with --tokenizer" if TOKENIZER_CONFIG in lacking else ""
            yield (
                f"{chosen} lacks {' and '.join(lacking)}, which {earlier.name} has, so its save may not have "
                f"finished. Name that save instead{advice}."
            )


def runs_below(path: Path, is_save: Callable[[Path], bool]) -> list[Path]:
    """The folders, a few levels down and of any name, that are a save or the top of a run."""
    found, level = [], [path]
    for _ in range(_SEARCHED_LEVELS):
        inner = list(islice((child for folder in level for child in folder.glob("[!.]*/")), _SEARCHED_FOLDERS))
        with suppress(PermissionError, FileNotFoundError):  # Another user's folder may be closed.
            found += [folder for folder in inner if _leads_to_a_save(folder, is_save)]
        level = [folder for folder in inner if folder not in found]
    return sorted(found)


def _choose(level: Level, run: Path, folders: Sequence[Path], is_save: Callable[[Path], bool]) -> tuple[Path, str]:
    if level.step_of(folders[0]) is None:
        usable = [folder for folder in folders if _leads_to_a_save(folder, is_save)]
        if len(usable) > 1:
            raise BridgeError(f"{run} holds several runs: {', '.join(f.name for f in usable)}. Name one of them.")
        return usable[0], f"as {level.trainer} lays it out"
    step = level.pointer(run) if level.pointer else None
    if step is None:
        finished = [folder for folder in folders if not is_under_way(folder)]
        kind = "finished save" if finished and finished[0] != folders[0] else "save"
        return (finished or folders)[0], f"the newest {kind} of {level.trainer}"
    chosen = next((folder for folder in folders if level.step_of(folder) == step), None)
    if chosen is None:
        raise BridgeError(f"{run} names step {step} as its last, and has no such folder.")
    return chosen, f"the save that {level.trainer} marked as its last"


def folders_of(level: Level, run: Path) -> list[Path]:
    """The newest first."""
    folders = (path for path in run.iterdir() if re.fullmatch(level.name, path.name) and path.is_dir())
    return sorted(folders, key=lambda folder: (level.step_of(folder) or 0, folder.name), reverse=True)


def _subfolders(run: Path) -> list[Path]:
    return list(dict.fromkeys(folder for level in LEVELS for folder in folders_of(level, run)))


def _leads_to_a_save(folder: Path, is_save: Callable[[Path], bool]) -> bool:
    return is_save(folder) or next(saves_below(folder, is_save), None) is not None


def saves_below(path: Path, is_save: Callable[[Path], bool], depth: int = 5) -> Iterator[Path]:
    """Every save in the run's subfolders, the likeliest first."""
    for folder in _subfolders(path) if depth and path.is_dir() else ():
        if is_save(folder):
            yield folder
        yield from saves_below(folder, is_save, depth - 1)
