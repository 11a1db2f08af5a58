"""Runs of a plain torch optimizer, with the schedules, groups and leftovers that real ones have."""

import json
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim.lr_scheduler import StepLR

from mcore_bridge.training import load_optimizer_state
from tests.support.models import load_model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STATE = "--optimizer_state"


class Run:
    def __init__(self, folder, make=lambda model: torch.optim.AdamW(model.named_parameters(), lr=1e-2)):
        self.folder, self.model = folder, load_model(folder)
        self.optimizer = make(self.model)

    def step(self, times=1, only=""):
        for _ in range(times):
            for name, parameter in self.model.named_parameters():
                parameter.grad = torch.randn_like(parameter) if only in name else None
            self.optimizer.step()
        torch.save(self.optimizer.state_dict(), self.folder / "optimizer.pt")
        self.model.save_pretrained(self.folder)
        return self

    def load(self, **options):
        """The step, and the warnings."""
        with warnings.catch_warnings(record=True, action="always") as said:
            step = load_optimizer_state(self.optimizer, self.model, self.folder, **options)
        return step, " ".join(str(warning.message) for warning in said)

    def assert_has_the_state_of(self, other):
        torch.testing.assert_close(*(run.optimizer.state_dict()["state"] for run in (self, other)), rtol=0, atol=0)


@pytest.fixture
def carried(cli, tmp_path):
    def convert(run, *flags):
        return " ".join(cli.ok("convert", run.folder, tmp_path / "out", STATE, *flags, "--json").json["warnings"])

    return convert


@pytest.mark.parametrize("epochs", [1, 6])  # stepped by the epoch, and by accelerate on two processes
def test_a_scheduler_goes_to_its_own_place(carried, own, tmp_path, epochs):
    scheduler = StepLR((run := Run(own("llama"))).optimizer, 1, 0.5)
    run.step(2)
    for _ in range(epochs):
        scheduler.step()
    torch.save(scheduler.state_dict(), run.step().folder / "scheduler.pt")
    carried(run, "--to_hf")
    same = Run(tmp_path / "out")
    assert same.load(scheduler=StepLR(same.optimizer, 1, 0.5)) == (3, "")
    assert same.optimizer.param_groups[0]["lr"] == 1e-2 * 0.5**epochs
    other = Run(tmp_path / "out", lambda model: torch.optim.AdamW(model.parameters()))
    assert "Its base rate was 0.01" in other.load(scheduler=StepLR(other.optimizer, 1, 0.5))[1]


def test_the_step_is_that_of_the_tensors_which_missed_none(carried, own, tmp_path):
    carried(run := Run(own("llama")).step().step(2, only="lm_head"), "--to_hf")
    second = Run(tmp_path / "out")
    assert second.load() == (3, "")
    second.assert_has_the_state_of(run)


def test_a_parameter_that_had_no_gradient_starts_afresh(carried, own, tmp_path):
    run = Run(own("llama")).step(only="layers")
    assert "frozen" in carried(run, "--to_deepspeed")
    shutil.rmtree(tmp_path / "out")
    carried(run, "--to_hf")
    second = Run(tmp_path / "out")
    assert "lm_head.weight, or had no gradient" in second.load()[1]
    second.assert_has_the_state_of(run)


def test_another_kind_of_decay_is_named(carried, own, tmp_path):
    carried(Run(own("llama"), lambda model: torch.optim.Adam(model.parameters(), weight_decay=0.1)).step(), "--to_hf")
    assert "as Adam does" in Run(tmp_path / "out").load()[1]


def test_several_rates_do_not_reach_deepspeed_in_silence(carried, own):
    def two_rates(model):
        first, *rest = model.named_parameters()
        return torch.optim.AdamW([{"params": [first], "lr": 0.5}, {"params": rest}])

    assert "learning rates 0.001, 0.5" in carried(Run(own("llama"), two_rates).step(), "--to_deepspeed")


@pytest.mark.parametrize("listed", ["parameters", "named_parameters"])
def test_an_optimizers_own_state_dict_in_a_distributed_checkpoint(cli, own, tmp_path, listed):
    run = Run(own("llama"), lambda model: torch.optim.AdamW(getattr(model, listed)())).step(2)
    saved = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
    dcp.save(saved, checkpoint_id=tmp_path / "run", no_dist=True)
    cli.ok("convert", tmp_path / "run", tmp_path / "out", "--model", run.folder, STATE)
    second = Run(tmp_path / "out")
    assert second.load() == (2, "")
    second.assert_has_the_state_of(run)


def test_an_optimizer_of_another_step_is_named(carried, own):
    ((run := Run(own("llama")).step(3)).folder / "trainer_state.json").write_text(json.dumps({"global_step": 6}))
    assert "The trainer counts 6 steps" in carried(run, "--to_hf")


@pytest.mark.parametrize("other", ["optimizer_1.bin", "pytorch_model_1.bin"])
def test_a_second_optimizer_or_model_leaves_a_doubt(cli, own, other):
    folder = Run(own("llama")).step().folder
    shutil.copy((folder / "optimizer.pt").rename(folder / "optimizer.bin"), folder / other)
    cli.refuses("convert", folder, STATE, saying=[other, "which optimizer trained what"])


def test_the_top_of_a_finished_run_names_the_save_with_state(cli, own, tmp_path):
    top = Run(own("llama")).step().folder
    shutil.move(shutil.copytree(top, tmp_path / "save"), top / "checkpoint-1")
    (top / "optimizer.pt").unlink()
    cli.refuses("convert", top, STATE, saying=[top / "checkpoint-1"])


def test_verify_warns_of_other_settings(cli, carried, own, tmp_path):
    carried(run := Run(own("llama")).step(), "--to_hf")
    run.optimizer.param_groups[0]["eps"] = 1.0
    (warning,) = cli.ok("verify", run.step(0).folder, tmp_path / "out", STATE, "--json").json["warnings"]
    assert "another eps" in warning
