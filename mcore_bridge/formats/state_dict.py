"""Reads state dicts that `torch.save` wrote: one file, or a folder of `pytorch_model*.bin`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import COPY_AGAIN, size_of
from mcore_bridge.formats.huggingface.reader import join_shards, read_index, require_listed
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.pickles import archive_reader
from mcore_bridge.formats.pickles.inert import Inert
from mcore_bridge.formats.safetensors import Entries

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
BIN_FILE = "pytorch_model.bin"
BIN_INDEX = "pytorch_model.bin.index.json"

_BIN_FILES = "pytorch_model*.bin"
_NESTED_UNDER = ("state_dict", "model_state_dict", "module", "model")
# The pickled magic number with which torch began a file before it used zip archives.
_OLD_SIGNATURE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


@dataclass
class StateDict:
    files: list[Path]
    entries: Entries = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # the keys of all that is not one of the model's tensors
    notes: list[str] = field(default_factory=list)


def load_table(path: Path) -> dict[Any, Any]:
    """The dict that a file holds."""
    size_of(path)
    with path.open("rb") as file:
        if file.read(len(_OLD_SIGNATURE)) == _OLD_SIGNATURE:
            raise BridgeError(f"{path} has the format of torch 1.5 and earlier. Load it and save it again with torch.")
    table = archive_reader.load(path)
    if not isinstance(table, dict):
        raise BridgeError(f"{path} holds no state dict. Save `model.state_dict()` rather than the model itself.")
    return table


def entries_of(table: Mapping[Any, Any], path: Path) -> Entries:
    """The values that are tensors."""
    entries: Entries = {}
    for name, value in table.items():
        if tensor := archive_reader.as_tensor(value, f"{name} in {path}"):
            entries[str(name)] = tensor.info, tensor.location
        elif isinstance(value, Inert) and value.named.startswith(("torch._utils.", "torch._tensor.")):
            raise BridgeError(
                f"{path}: {name} is a distributed, quantised, sparse or meta tensor. Save plain, whole tensors, or "
                "save with torch.distributed.checkpoint."
            )
    return entries


@parsed_once
def read_file(path: Path) -> StateDict:
    table = load_table(path)
    nest = next((key for key in _NESTED_UNDER if isinstance(table.get(key), dict)), None)
    beside = [str(key) for key in table if key != nest] if nest else []
    table = table[nest] if nest else table
    entries = entries_of(table, path)
    if not entries:
        raise BridgeError(
            f"{path} holds no tensors, neither at its top nor under {', '.join(_NESTED_UNDER)}. "
            f"Its keys: {some_of(map(str, table)) or 'none'}. Name the file that holds the model's state dict."
        )
    return StateDict([path], entries, [*beside, *(str(key) for key in table if str(key) not in entries)])


def holds_bin_files(folder: Path) -> bool:
    return folder.is_dir() and (
        (folder / BIN_INDEX).exists() or any(not path.is_dir() for path in folder.glob(_BIN_FILES))
    )


def read_folder(folder: Path, skip: Sequence[str] = ()) -> StateDict:
    index = folder / BIN_INDEX
    weight_map = read_index(index) if index.exists() else {}
    files = [folder / name for name in sorted(set(weight_map.values()))]
    if files and folder / BIN_FILE not in files and (folder / BIN_FILE).exists():
        if any(file.exists() for file in files):
            raise BridgeError(
                f"{folder} holds two sets of weights: {BIN_FILE}, and the shards that {BIN_INDEX} names. "
                "Move the stale set away."
            )
        weight_map, files = {}, []
    whole = StateDict(files or _unindexed_files(folder))
    parts = {file: read_file(file) for file in whole.files}
    whole.others += (name for part in parts.values() for name in part.others)
    whole.entries = join_shards({file: part.entries for file, part in parts.items()}, whole.notes)
    if absent := [name for name in weight_map if name not in whole.entries and name not in whole.others]:
        raise BridgeError(f"{index} places {absent[0]} in {weight_map[absent[0]]}, which lacks it. {COPY_AGAIN}")
    if weight_map:
        require_listed(whole.entries, weight_map, index, skip)
    return whole


def _unindexed_files(folder: Path) -> list[Path]:
    """The files of a state dict that has no index. Shards say in their names how many there are."""
    files = sorted(folder.glob(_BIN_FILES))
    shards = [match for file in files if (match := re.fullmatch(r"pytorch_model-\d+-of-(\d{1,5})\.bin", file.name))]
    if len(shards) == len(files) and len(totals := {match[1] for match in shards}) == 1:
        (total,) = totals
        return [folder / f"pytorch_model-{n:0{len(total)}d}-of-{total}.bin" for n in range(1, int(total) + 1)]
    if len(files) == 1 or (folder / BIN_FILE in files and not shards):
        return [files[0] if len(files) == 1 else folder / BIN_FILE]
    raise BridgeError(
        f"{folder} has no {BIN_INDEX} to tell which of its files are the model: "
        f"{some_of(file.name for file in files)}. Restore the index, or name one file."
    )
