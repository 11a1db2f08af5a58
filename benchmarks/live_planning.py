"""One rank's planning for a live model on 1,024 ranks. The other ranks are simulated."""

import json
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from harness import benchmark
from live import launch, memory_mib, reset_peak

from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.formats.huggingface import writer
from mcore_bridge.live.batches import in_order
from mcore_bridge.live.changes import Baseline, Feed
from mcore_bridge.live.exchange import Exchange
from mcore_bridge.live.holdings import described, gather_holdings
from mcore_bridge.live.live_layout import LiveLayout
from mcore_bridge.live.live_model import BUCKET_BYTES
from mcore_bridge.live.saving import tensors_in
from mcore_bridge.live.shards import Shard
from mcore_bridge.mapping.dtypes import BFLOAT16
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.rules import Rule
from mcore_bridge.mapping.store import TensorInfo
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.ranks import Ranks

RANKS, TP = 1024, 8
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 131072,
}
CALLS = ("export_weights", "rank0_only", "save_weights", "export_changes")


def shards_of(rules: Sequence[Rule], rank: int) -> Iterator[Shard]:
    for rule, place in zip(rules, Placement(rules, Layout(stacked=False)).places, strict=True):
        for half in range(halves := 1 + rule.gated):
            box = list(place.box)
            if rule.tp_axis is not None:
                size = len(box[rule.tp_axis]) // (halves * TP)
                box[rule.tp_axis] = range((half * TP + rank) * size, (half * TP + rank + 1) * size)
            yield Shard(place.name, TensorInfo(place.shape, BFLOAT16), tuple(box), (0, place.name), 0)


class FirstOfMany(Ranks):
    """Rank 0, to which `gather_holdings` brings what the others would send."""

    size = RANKS

    def __init__(self, shards: Sequence[Sequence[Shard]]) -> None:
        descriptions = [dict(described(own)) for own in shards]
        self._labels = [pickle.dumps(list(own)) for own in descriptions]
        self._pool = b"".join(text for own in descriptions for text in own.values())

    def gather(self, value: Any) -> list[Any]:
        return [pickle.loads(self._labels[rank % TP]) for rank in range(self.size)]

    def add_up(self, numbers: Any) -> None:
        numbers[:] = np.frombuffer(self._pool, np.uint8)


def plan(call: str, scratch: Path) -> dict[str, float]:
    rules = Description(MODEL, "The config").model.rules
    shards = [list(shards_of(rules, rank)) for rank in range(TP)]
    ranks = FirstOfMany(shards)
    before, started = reset_peak(), time.process_time()
    layout = LiveLayout(rules, gather_holdings(shards[0], ranks), ranks.rank)
    wanted = [in_order(layout.exported)] if call == "rank0_only" else None
    if call == "save_weights":
        output = writer.lay_out(layout.exported, [], 5 * 10**9, ranks.size)
        wanted = [tensors_in(files) for files in Delivery(scratch / "out", {}, None, False, ranks).shares(output)]
    if call == "export_changes":
        Baseline(Feed(layout, None, False), ranks)
    else:
        Exchange.of(layout, wanted, BUCKET_BYTES, ranks, {})
    return {"seconds": time.process_time() - started, "mib": memory_mib("VmHWM") - before}


def main() -> None:
    with benchmark(__doc__, rounds=1) as (options, scratch, scores):
        for call in CALLS:
            runs = [launch(call, 1, 1, scratch, __file__) for _ in range(options.rounds)]
            scores.add(f"{call}, CPU time", float(np.median([run["seconds"] for run in runs])), "s", at_most=1)
            scores.add(f"{call}, memory", max(run["mib"] for run in runs), "MiB", at_most=32)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--part"]:
        (Path(sys.argv[4]) / "figures").write_text(json.dumps(plan(sys.argv[2], Path(sys.argv[4]))))
    else:
        main()
