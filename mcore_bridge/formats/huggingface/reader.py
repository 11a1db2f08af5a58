"""Finds a Hugging Face model's weight files, and checks them against their index."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.checksum import Checksum, Claim
from mcore_bridge.formats.files import COPY_AGAIN, inside, read_json
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.manifest import Checksums, listed_files
from mcore_bridge.mapping.store import Store, same_bits
from mcore_bridge.mapping.tuning import added_by_tuning, holds_scales
from mcore_bridge.storage.remote import concurrently, is_remote

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_MIXED = "The files come from different saves; copy the whole folder again."


def holds_weights(path: Path) -> bool:
    if path.is_dir():
        return (path / INDEX).exists() or any(path.glob("*.safetensors"))
    return path.suffix == ".safetensors" or path.name == INDEX


@parsed_once
def read_index(path: Path) -> dict[str, str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise BridgeError(f"{path} has no weight_map. {COPY_AGAIN}")
    for shard in weight_map.values():
        if not isinstance(shard, str):
            inside(path.parent, shard, path)
    for shard in set(weight_map.values()):
        inside(path.parent, shard, path)
    return weight_map


def open_weights(path: Path, notes: list[str] | None = None, skip: Sequence[str] = ()) -> tuple[Store, list[Path]]:
    """The tensors of a folder, an index or one file, and the files that they lie in.

    Oddities join the `notes`. The index need not list the tensors that the caller will `skip`.
    """
    notes = [] if notes is None else notes
    if path.name == INDEX:
        return _open_shards(path, read_index(path), notes, skip)
    if path.is_dir() and (weight_map := _trusted_index(path)):
        return _open_shards(path / INDEX, weight_map, notes, skip)
    file = _only_file(path) if path.is_dir() else path
    return safetensors.store_of(_read_header(file, listed_files(file.parent)), file), [file]


def _read_header(file: Path, written: Checksums) -> safetensors.Entries:
    """A file's tensors, with the checksum that our manifest has for it.

    safetensors has no checksums, but a folder that we wrote has a manifest.
    """
    entries = safetensors.read_header(file)
    if file.name not in written:
        return entries
    checksum = Checksum(Claim(file, 0, file.stat().st_size, written[file.name][1], str(file), by_manifest=True))
    return {name: (info, location._replace(checksum=checksum)) for name, (info, location) in entries.items()}


def _trusted_index(folder: Path) -> dict[str, str] | None:
    if not (folder / INDEX).exists():
        return None
    weight_map = read_index(folder / INDEX)
    shards = set(weight_map.values())
    if SINGLE_FILE in shards or not (folder / SINGLE_FILE).exists():
        return weight_map
    if any((folder / shard).exists() for shard in shards):
        raise BridgeError(
            f"{folder} holds two sets of weights: {SINGLE_FILE}, and the shards that {INDEX} names. "
            "Move the stale set away."
        )
    return None


def _only_file(folder: Path) -> Path:
    files = sorted(folder.glob("*.safetensors"))
    if folder / SINGLE_FILE in files:
        return folder / SINGLE_FILE
    if len(files) != 1:
        raise BridgeError(
            f"{folder} has no {INDEX} to tell which of its files are the model: "
            f"{some_of(file.name for file in files)}. Restore the index, or name one file."
        )
    return files[0]


def _open_shards(
    index: Path, weight_map: dict[str, str], notes: list[str], skip: Sequence[str]
) -> tuple[Store, list[Path]]:
    files, written = (
        {shard: index.parent / shard for shard in sorted(set(weight_map.values()))},
        listed_files(index.parent),
    )
    each = concurrently if is_remote(index) else map
    headers = dict(zip(files.values(), each(lambda file: _read_header(file, written), files.values()), strict=True))
    for name, shard in weight_map.items():
        if name not in headers[files[shard]]:
            raise BridgeError(f"{index} places {name} in {shard}, which does not hold it. {_MIXED}")
    entries = join_shards(headers, notes)
    require_listed(entries, weight_map, index, skip)
    return safetensors.store_of(entries, index), list(files.values())


def join_shards(shards: Mapping[Path, safetensors.Entries], notes: list[str]) -> safetensors.Entries:
    """A tensor may lie in several shards if its bits are the same in all."""
    entries: safetensors.Entries = {}
    repeated = []
    for file, found in shards.items():
        for name in sorted(found.keys() & entries.keys()):
            copies = safetensors.store_of({"first": entries[name], "again": found[name]}, file)
            if not same_bits(copies, "first", "again"):
                raise BridgeError(f"{entries[name][1].path} and {file} hold different values of {name}. {_MIXED}")
            repeated.append(name)
        entries |= found
    if repeated:
        notes.append(f"Several shards hold {some_of(dict.fromkeys(repeated))}, with the same bits. One copy was read.")
    return entries


def require_listed(
    entries: safetensors.Entries, weight_map: Mapping[str, str], index: Path, skip: Sequence[str]
) -> None:
    unlisted = [name for name in entries if name not in weight_map and not any(fnmatchcase(name, p) for p in skip)]
    if unlisted:
        needed = holds_scales(unlisted) or added_by_tuning(unlisted)
        raise BridgeError(
            f"{entries[unlisted[0]][1].path} holds {some_of(unlisted)}, which {index} does not list. If the files come "
            "from different saves, copy the whole folder again. Otherwise add them to the index"
            + ("." if needed else ", or name them with --skip if they are no part of the model.")
        )
