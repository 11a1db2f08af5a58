"""The memory limits that Linux's control groups put on this process."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS = Path("/proc/self")
# By type of file system: the file with the limit, and the line of memory.stat with what cannot be reclaimed.
_FILES = {"cgroup": ("memory.limit_in_bytes", "total_rss"), "cgroup2": ("memory.max", "anon")}


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit in bytes, and how much of it all of the group's processes hold.

    Slurm limits the job's group, and runs a task some levels below it. So every ancestor counts.
    """
    for kind, folder in _groups():
        limit, line = _FILES[kind]
        held = re.search(rf"(?m)^{line} (\d+)$", _read(folder / "memory.stat"))
        if (text := _read(folder / limit).strip()).isdigit():  # Otherwise it is "max".
            yield int(text), int(held[1]) if held else 0


def _groups() -> Iterator[tuple[str, Path]]:
    """The folders of this process's group and of its ancestors, as far as they are mounted."""
    own = {}
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):(.*)$", _read(_PROCESS / "cgroup")):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for root, point, kind in re.findall(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) ", _read(_PROCESS / "mountinfo")):
        # A container's mount starts at its own group, which may have another name outside.
        group, top = own.get(kind, Path("/")), _unescaped(root)
        inside = group.relative_to(top) if group.is_relative_to(top) and ".." not in group.parts else Path()
        yield from ((kind, _unescaped(point) / level) for level in (inside, *inside.parents))


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))


def _read(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
