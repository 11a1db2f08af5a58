"""Byte counts, as people write them."""

import re

from mcore_bridge.errors import BridgeError

_PREFIXES = "kmgt"


def parse_size(value: int | str, option: str) -> int:
    """A size in bytes. `5GB` is 5 * 1000**3 bytes, as on the hub, and `5GiB` is 5 * 1024**3."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if match:
        number, prefix, binary = match.groups()
        scale = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
        if size := round(float(number) * scale):
            return size
    raise BridgeError(f"{option} is {value!r}; give a size such as 5GB, 500MiB or a number of bytes.")


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
