"""What an output of `--iteration all` records of its save, so that a later start knows whose it is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.errors import some_of
from mcore_bridge.formats.files import parsing, read_json
from mcore_bridge.formats.ledger import Ledger, Stamp
from mcore_bridge.formats.manifest import MANIFEST, read_checksums
from mcore_bridge.storage.bucket_path import in_bucket


class Doubt(NamedTuple):
    reason: str
    is_error: bool = False  # The output certainly holds another model.
    is_ours: bool = True  # It was made from this run, and so may be replaced.


class Followed(NamedTuple):
    save: Path
    flags: Mapping[str, Any]  # those that were given, and that shape the output

    def record(self, read: Ledger) -> dict[str, Any]:
        own = {path: stamp for path, stamp in read.stamps.items() if self.save in (path, *path.parents)}
        weights = {path.relative_to(self.save).as_posix(): s for path, s in own.items() if s.version is not None}
        return {"save": str(self.save), "flags": dict(self.flags), "weights": dict(sorted(weights.items()))}

    def doubt_about(self, output: Path) -> Doubt | None:
        """None if the output is what converting the save would give."""
        manifest = read_json(output / MANIFEST)
        with parsing(output / MANIFEST, "manifest"):
            record, options = manifest.get("followed", {}), manifest.get("options", {})
            origin = record.get("save") or options.get("mcore_adapter") or options.get("adapters", [None])[-1]
            origin, stamps = str(origin or manifest["source"]), record.get("weights", {})
            states = {self._state(self.save / name, Stamp(*stamp)) for name, stamp in stamps.items()}
        was_moved = bool(states) and "changed" not in states
        if not (f"{origin}/".startswith(f"{self.save}/") or was_moved):
            return Doubt(f"{output} was made from {origin}, not from {self.save}. Choose another output.", True, False)
        if "changed" in states:
            return Doubt(
                f"{self.save} was written again after {output} was made from it. --exist_ok replaces that.", True
            )
        if "touched" in states:
            return Doubt("it may have been written again since its output, which --exist_ok replaces")
        if lost := [name for name in read_checksums(output) if not (output / name).is_file()]:
            return Doubt(f"its output lacks {some_of(lost, 3)}, and --exist_ok makes it again")
        given = record.get("flags", self.flags)
        if other := sorted(flag for flag in {*given, *self.flags} if given.get(flag) != self.flags.get(flag)):
            return Doubt(
                f"its output was made with another {some_of(f'--{f}' for f in other)}, and --exist_ok replaces it"
            )
        return None

    @staticmethod
    def _state(path: Path, stamp: Stamp) -> str:
        """The file's time spares reading its samples, since a long run has many files."""
        if not path.is_file():
            return "changed"
        if not in_bucket(path) and (path.stat().st_size, path.stat().st_mtime_ns) == (stamp.size, stamp.version):
            return "same"
        now = Stamp.of_weights(path)
        if now == stamp:
            return "same"
        return "touched" if now[:2] == stamp[:2] and not in_bucket(path) else "changed"
