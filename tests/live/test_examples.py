"""The scripts that the README names, on a tiny model."""

import re
import shutil

import pytest

from tests.peers.published import save_published
from tests.support.models import assert_same_bits
from tests.support.torchrun import torchrun

SCRIPT = "scripts/finetune_example.py"


@pytest.mark.slow
def test_the_fine_tuning_example_resumes_exactly_and_at_other_sizes(tmp_path):
    source = save_published(tmp_path / "hf", "qwen2")

    def losses(name, tensor_parallel, *start):
        flags = "--model", source, "--output_dir", tmp_path / name, "--tensor_parallel", tensor_parallel
        done = torchrun(2, *start, SCRIPT, *flags, "--steps", 5, "--save_every", 2, "--bucket_size", 3000, timeout=240)
        assert bool(done.returncode) == bool(start), done.stderr[-4000:]
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", done.stdout)}

    whole = losses("whole", 2)
    later = {step: whole[step] for step in (2, 3, 4)}
    assert [*losses("killed", 2, "-m", "tests.workers.killed_example")] == [0, 1, 2, 3]
    shutil.copytree(tmp_path / "killed-run", tmp_path / "stages-run")
    assert losses("killed", 2) == later
    assert_same_bits(tmp_path / "killed", tmp_path / "whole")
    shutil.copytree(source, tmp_path / "stages")  # as if it had finished once
    assert losses("stages", 1) == pytest.approx(later, rel=0, abs=1e-5)
