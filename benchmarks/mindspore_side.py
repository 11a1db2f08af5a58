"""MindSpore's part of mindspore_unify.py, run by the interpreter that has it: `make RUN` or `unify RUN OUTPUT`."""

import sys
from collections.abc import Iterator
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore.train import node_strategy_pb2

HIDDEN, FFN, EXPERTS, VOCABULARY, LAYERS = 1024, 2048, 4, 8192, 4
TP, PP = 2, 2


def parameters(stage: int) -> Iterator[tuple[str, tuple[int, ...], int | None]]:
    """Each one's name, whole shape, and the axis that tensor parallelism cuts."""
    if stage == 0:
        yield "model.tok_embeddings.embedding_weight", (VOCABULARY, HIDDEN), 0
    for number in range(stage * LAYERS // PP, (stage + 1) * LAYERS // PP):
        layer = f"model.layers.{number}"
        yield from ((f"{layer}.{norm}_norm.weight", (HIDDEN,), None) for norm in ("attention", "ffn"))
        yield from ((f"{layer}.attention.w{part}.weight", (HIDDEN, HIDDEN), int(part == "o")) for part in "qkvo")
        yield f"{layer}.feed_forward.router.dense.weight", (EXPERTS, HIDDEN), None
        yield from ((f"{layer}.feed_forward.ffn.w{part}.weight", (EXPERTS, FFN, HIDDEN), 1) for part in "13")
        yield f"{layer}.feed_forward.ffn.w2.weight", (EXPERTS, HIDDEN, FFN), 2
    if stage == PP - 1:
        yield "model.norm_out.weight", (HIDDEN,), None
        yield "lm_head.weight", (VOCABULARY, HIDDEN), 0


def make(run: Path) -> None:
    rng = np.random.default_rng(0)
    (run / "strategy").mkdir(parents=True)
    for stage in range(PP):
        strategy = node_strategy_pb2.ParallelStrategyMap(current_stage=1)
        strategy.parallel_strategy_item.add(node_name=f"MatMul-op{stage}").parallel_strategys.stage = stage
        ranks = [[] for _ in range(TP)]
        for name, shape, axis in parameters(stage):
            layout = strategy.parallel_layout_item.add(param_name=name).parallel_layouts
            layout.dev_matrix.add(dim=[TP])
            layout.tensor_map.add(dim=[0 if own == axis else -1 for own in range(len(shape))])
            layout.param_split_shape.add()
            layout.indices_offset.add()
            layout.field = layout.opt_weight_shard_step = layout.opt_weight_shard_size = 0
            whole = rng.random(shape, np.float32)
            for held, part in zip(ranks, [whole] * TP if axis is None else np.split(whole, TP, axis), strict=True):
                held.append({"name": name, "data": ms.Tensor(np.ascontiguousarray(part))})
        for rank, held in enumerate(ranks, stage * TP):
            (run / f"strategy/ckpt_strategy_rank_{rank}.ckpt").write_bytes(strategy.SerializeToString())
            file = run / f"checkpoint/rank_{rank}/mixtral_rank_{rank}-1_1.safetensors"
            file.parent.mkdir(parents=True)
            ms.save_checkpoint(held, str(file), format="safetensors")


def unify(run: Path, output: Path) -> None:
    output.mkdir()
    ms.merge_pipeline_strategys(str(run / "strategy"), str(output / "merged.ckpt"))
    ms.unified_safetensors(str(run / "checkpoint"), str(output / "merged.ckpt"), str(output), file_suffix="1_1")


if __name__ == "__main__":
    ms.set_device("CPU")
    {"make": make, "unify": unify}[sys.argv[1]](*map(Path, sys.argv[2:]))
