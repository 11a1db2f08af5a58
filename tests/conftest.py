import gc
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The models are tiny, and tests run side by side.
pytest.register_assert_rewrite("tests.support")
pytest_plugins = [f"tests.support.{name}" for name in ("buckets", "gpus", "launches", "skips", "versions")]

FIXTURES = Path(__file__).parents[2] / "shared" / "fixtures"


def pytest_configure(config):
    if config.pluginmanager.has_plugin("hypothesispytest"):  # scripts/test_gpu.sh loads no plugin.
        from hypothesis import settings

        settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
        settings.load_profile("seeded")


def pytest_runtest_logstart():
    """Hides what is alive from the collector. Each logits check runs it, and would walk all of the libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def scratch(tmp_path):
    """For large files, which pytest would keep."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="session")
def fixtures():
    if not FIXTURES.is_dir():
        pytest.skip("needs ../shared/fixtures, checkpoints that the real tools wrote")
    return FIXTURES


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(variant)` is a Hugging Face folder that is shared by all tests, so none may change it."""
    from tests.support.models import save_tiny

    made = {}

    def get(variant, **changes):
        key = variant, repr(changes)
        if key not in made:
            made[key] = save_tiny(tmp_path_factory.mktemp(variant) / "model", variant, **changes)
        return made[key]

    return get


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """`reference(folder)` is a file with some tokens and transformers' logits for them. It is made once."""
    import torch

    from tests.support.models import logits_of, tokens

    @cache
    def get(folder):
        path = tmp_path_factory.mktemp("reference") / "logits.pt"
        torch.save((tokens(), logits_of(folder)), path)
        return path

    return get


@pytest.fixture
def own(tiny, tmp_path):
    """`own(variant)` is a copy that the test may change."""
    return lambda variant, **changes: shutil.copytree(tiny(variant, **changes), tmp_path / variant)


@pytest.fixture
def mcore(tiny, tmp_path):
    """`mcore(variant)` is that model converted to Megatron, for the test to change."""
    from mcore_bridge import ExportArguments, export

    def get(variant, **options):
        export(ExportArguments(model=tiny(variant), output_dir=tmp_path / "mcore", **options))
        return tmp_path / "mcore"

    return get


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Cli:
    """The command line, in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words):
        from mcore_bridge.cli.main import main

        self._capsys.readouterr()
        return Outcome(main([str(word) for word in words]), *self._capsys.readouterr())

    def ok(self, *words):
        outcome = self(*words)
        assert outcome.code == 0, outcome.out + outcome.err
        return outcome

    def refuses(self, *words, saying):
        outcome = self(*words)
        assert outcome.code == 2, outcome.out + outcome.err
        for phrase in [saying] if isinstance(saying, str) else saying:
            assert str(phrase) in outcome.err
        return outcome


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "<s>", "</s>", "stop", "here", "<end>"]
    engine = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>"))
    engine.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=engine, unk_token="<unk>", eos_token="</s>")


@pytest.fixture(autouse=True)
def fresh_router_loss_scale():
    """Megatron keeps it for the process, and after a backward pass outside its schedule, that schedule fails."""
    if utilities := sys.modules.get("megatron.core.transformer.moe.moe_utils"):
        utilities.MoEAuxLossAutoScaler.main_loss_backward_scale = None


@pytest.fixture
def one_rank():
    """Ends the process groups that a Bridge makes in this process."""
    yield
    import torch
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
