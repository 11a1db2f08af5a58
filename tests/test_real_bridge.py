"""The live routes on published models. Run with `pytest -m real_models`."""

import re

import pytest

from mcore_bridge.formats.huggingface.hub import locate
from tests.support.models import assert_same_bits
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.real_models


@pytest.mark.parametrize(
    ("model", "size"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "--pipeline_model_parallel_size"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "--expert_model_parallel_size"),
    ],
)
def test_via_model_writes_what_the_default_route_writes(cli, scratch, model, size):
    original = locate(model, weights=True)
    cli.ok("convert", original, scratch / "files")
    for source, output in ((["--model", original], "model"), (["--mcore_model", scratch / "files"], "back")):
        done = torchrun(2, "scripts/export.py", *source, "--output_dir", scratch / output, "--via", "model", size, 2)
        assert done.returncode == 0, done.stderr[-4000:]
    cli.ok("verify", scratch / "files", scratch / "model")
    assert_same_bits(scratch / "back", original)


def test_the_example_trains_SmolLM2(scratch):
    done = torchrun(2, "scripts/finetune_example.py", "--output_dir", scratch / "tuned")
    assert done.returncode == 0, done.stderr[-4000:]
    print(done.stdout)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] / 4
    assert "to copy its bytes" in done.stdout


def test_the_reward_of_the_rl_example_rises():
    done = torchrun(1, "scripts/rl_example.py", env={"OMP_NUM_THREADS": "2"})
    assert done.returncode == 0, done.stderr[-4000:]
    print(done.stdout)
    rewards = [float(reward) for reward in re.findall(r"reward (\S+),", done.stdout)]
    assert rewards[-1] > rewards[0] + 0.2
