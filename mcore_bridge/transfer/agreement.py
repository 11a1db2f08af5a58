"""Makes sure that all ranks of a job have read the same inputs."""

import hashlib

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.transfer.ranks import Ranks


def require_agreement(inputs: Ledger, ranks: Ranks, copies: bool = False) -> None:
    """Each rank plans for itself, so a save that lands as they start would give each its part of another model.

    With `copies`, each node may have the files in a place and from a time of its own.
    """
    own = {
        (path.name, *stamp[:2]) if copies else (str(path), *map(str, stamp)): path
        for path, stamp in inputs.stamps.items()
    }
    digests = ranks.gather(hashlib.sha256(ascii(sorted(own)).encode()).digest())
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return
    seen = ranks.gather(own if ranks.rank in (0, other) else {})
    path = min((seen[0] | seen[other])[key] for key in seen[0].keys() ^ seen[other].keys())
    ranks.raise_on_all(
        BridgeError(
            f"Ranks 0 and {other} did not find the same source: they disagree on {path}. If a trainer is saving, name "
            "one finished save. If each node has its own copy, make them with their times kept, as `rsync -t` does."
        )
    )
