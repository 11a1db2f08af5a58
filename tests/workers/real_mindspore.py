"""Runs in MindSpore's own environment: `cut FOLDER` before `unify`, and `load FOLDER` after it."""

import json
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore.train import node_strategy_pb2, serialization
from safetensors.numpy import load_file


def cut(folder):
    """MindSpore saves the whole tensors, and cuts them as the strategy files say."""
    serialization.SLICE_SIZE = 1  # In KiB, so that small tensors take several records, as those over 512 MiB do.
    whole = [
        {"name": name, "data": ms.Tensor(array)} for name, array in load_file(folder / "whole.safetensors").items()
    ]
    (folder / "whole/rank_0").mkdir(parents=True)
    ms.save_checkpoint(whole, str(folder / "whole/rank_0/m.ckpt"), crc_check=True)
    ms.merge_pipeline_strategys(str(folder / "strategy"), str(folder / "merged.ckpt"))
    ms.transform_checkpoints(str(folder / "whole"), str(folder / "cut"), "m", None, str(folder / "merged.ckpt"))
    for rank in (folder / "cut").iterdir():
        (file,) = rank.iterdir()
        file.rename(rank / f"m_{rank.name}-1_1.ckpt")


def load(folder):
    unified, strategy = (
        folder / "1_1_ckpt_convert" / n for n in ("unified_safe", "merge_strategy/merge_strategy.ckpt")
    )
    assert layouts(strategy) == layouts(folder / "merged.ckpt")
    loaded = ms.load_checkpoint(str(unified / "part0.safetensors"), format="safetensors")
    assert_equal(loaded, load_file(folder / "whole.safetensors"))
    for rank in json.loads((folder / "ranks.json").read_text()):
        ms.load_distributed_checkpoint(
            network=None,
            predict_strategy=str(strategy),
            format="safetensors",
            unified_safetensors_dir=str(unified),
            dst_safetensors_dir=str(folder / "again"),
            rank_id=rank,
        )
        (file,) = (folder / f"again/rank_{rank}").iterdir()
        (original,) = (folder / f"cut/rank_{rank}").iterdir()
        expected = {name: value.asnumpy() for name, value in ms.load_checkpoint(str(original)).items()}
        again = ms.load_checkpoint(str(file), format="safetensors")
        assert_equal({name: again[name] for name in expected}, expected)


def layouts(path):
    strategy = node_strategy_pb2.ParallelStrategyMap.FromString(path.read_bytes())
    assert strategy.IsInitialized()
    lists = (strategy.parallel_layout_item, strategy.parallel_strategy_item)
    return strategy.current_stage, [sorted(item.SerializeToString() for item in items) for items in lists]


def assert_equal(parameters, arrays):
    assert arrays and sorted(parameters) == sorted(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(parameters[name].asnumpy(), array, err_msg=name, strict=True)


if __name__ == "__main__":
    ms.set_device("CPU")
    for name in sys.argv[2:]:
        {"cut": cut, "load": load}[sys.argv[1]](Path(name))
