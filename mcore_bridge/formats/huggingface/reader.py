"""Finds a Hugging Face model's weight files, and checks them against their index."""

from pathlib import Path

from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.checksum import Checksum, Claim
from mcore_bridge.formats.files import COPY_AGAIN, inside, read_json
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.manifest import Checksums, listed_files
from mcore_bridge.mapping.store import Store

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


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


def open_weights(path: Path) -> tuple[Store, list[Path]]:
    """The tensors of a folder, an index or one file, and the files that they lie in."""
    if path.name == INDEX:
        return _open_shards(path, read_index(path))
    if path.is_dir() and (weight_map := _trusted_index(path)):
        return _open_shards(path / INDEX, weight_map)
    file = _only_file(path) if path.is_dir() else path
    return safetensors.store_of(_read_header(file, listed_files(file.parent)), file), [file]


def _read_header(file: Path, written: Checksums) -> safetensors.Entries:
    """safetensors has no checksums, but a folder that we wrote has a manifest."""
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


def _open_shards(index: Path, weight_map: dict[str, str]) -> tuple[Store, list[Path]]:
    entries: safetensors.Entries = {}
    files, written = [], listed_files(index.parent)
    for shard in sorted(set(weight_map.values())):
        files.append(index.parent / shard)
        found = _read_header(files[-1], written)
        if unlisted := [name for name in found if weight_map.get(name) != shard]:
            raise BridgeError(
                f"{files[-1]} holds {some_of(unlisted)}, which {index} does not place there. "
                "The files come from different saves; copy the whole folder again."
            )
        entries |= found
    if absent := [name for name in weight_map if name not in entries]:
        raise BridgeError(
            f"{index} places {absent[0]} in {weight_map[absent[0]]}, which does not hold it. "
            "The files come from different saves; copy the whole folder again."
        )
    return safetensors.store_of(entries, index), files
