"""Against MindSpore itself, which needs an environment of its own. docs/mindspore.md tells how to make one."""

import json
import os
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mcore_bridge.formats.mindspore.weight_file import read_weight_file, store_of
from tests.support.mindspore import assert_same_arrays, random_cut, save_strategy, slices
from tests.support.torchrun import ROOT

PYTHON = os.environ.get("MINDSPORE_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs MINDSPORE_PYTHON, an interpreter that has mindspore")


def mindspore(action, *folders):
    command = [PYTHON, ROOT / "tests/workers/real_mindspore.py", action, *folders]
    done = subprocess.run(command, cwd=folders[0], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]


def read_ckpt(path):
    store = store_of(read_weight_file(path).tensors, path)
    return {name: store.read(name).view(info.dtype.name) for name, info in store.tensors.items()}


def test_unify_undoes_mindspores_cuts_and_mindspore_loads_the_result(cli, tmp_path):
    rng, runs = np.random.default_rng(0), {}
    for size, stage_count in ((8, 2), (12, 1), (4, 3)):
        folder, arrays, stages = tmp_path / f"{size}x{stage_count}", {}, [{} for _ in range(stage_count)]
        for number in range(60):
            stages[number % stage_count][f"layer.{number}"], shape = random_cut(rng, size)
            arrays[f"layer.{number}"] = rng.normal(size=shape).astype(np.float32)
        for number, cuts in enumerate(stages):
            save_strategy(folder / f"strategy/ckpt_strategy_rank_{number * size}.ckpt", number, cuts)
        save_file(arrays, folder / "whole.safetensors")
        (folder / "ranks.json").write_text(json.dumps([0, 3, size * stage_count - 1]))
        runs[folder] = size, arrays, stages
    mindspore("cut", *runs)
    for folder, (size, arrays, stages) in runs.items():
        assert_same_arrays(read_ckpt(folder / "whole/rank_0/m.ckpt"), arrays)
        for rank in range(size * len(stages)):
            held = read_ckpt(folder / f"cut/rank_{rank}/m_rank_{rank}-1_1.ckpt")
            for name, cut in stages[rank // size].items():
                assert np.array_equal(held[name], list(slices(arrays[name], cut))[rank % size][0]), (rank, cut)
        flags = ("--src_strategy_dirs", folder / "strategy", "--output_dir", folder, "--format", "ckpt")
        cli.ok("unify", "--mindspore_ckpt_dir", folder / "cut", *flags)
        assert_same_arrays(load_file(folder / "1_1_ckpt_convert/unified_safe/part0.safetensors"), arrays)
    mindspore("load", *runs)
