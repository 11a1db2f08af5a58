"""Holds the files on a disk against their checksums."""

from collections.abc import Sequence
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from mcore_bridge.formats.checksum import Checksum, Seen
from mcore_bridge.mapping.store import BLOCK_BYTES
from mcore_bridge.transfer.ranks import Ranks
from mcore_bridge.transfer.threads import run_all


def crc_of(path: Path, start: int = 0, length: int | None = None) -> int:
    """The CRC-32 of a file, or of as much of a range as the file holds."""
    left = path.stat().st_size if length is None else length
    crc, buffer = 0, memoryview(bytearray(min(left, BLOCK_BYTES)))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while left and (count := file.readinto(buffer[:left])):
            crc, left = crc32(buffer[:count], crc), left - count
    return crc


def has_checksum(path: Path, expected: tuple[int, int] | None) -> bool:
    """Whether a file has the `expected` size and CRC-32."""
    return (
        expected is not None and path.is_file() and path.stat().st_size == expected[0] and crc_of(path) == expected[1]
    )


def finish_checksums(seen: Seen, ranks: Ranks, threads: int | None = None) -> list[str]:
    """Complete each checksum of which the ranks have read only a part. Returns warnings, and raises for damage.

    The ranks pool what they saw, so only the bytes that none needed, such as padding, are read for it.
    """
    pooled: Sequence[Checksum] = Checksum.pooled(ranks.gather(seen.parts()))

    def work() -> list[str]:
        with seen.watching():
            run_all(pooled[ranks.rank :: ranks.size], Checksum.read_the_rest, threads)
        return seen.warnings

    return list(dict.fromkeys(warning for own in ranks.each(work) for warning in own))
