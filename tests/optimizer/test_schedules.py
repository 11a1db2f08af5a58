"""The learning rates that megatron-core's real scheduler gives after a conversion, or after a resumption."""

import pytest
import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from mcore_bridge import BridgeError, cpu_support
from tests.support.models import load_model
from tests.workers.carrying import BATCH, DECAY, LR, SAVED_AT, Megatron, Plain

pytestmark = pytest.mark.usefixtures("one_rank")
STATE = "--optimizer_state"
OVERRIDE = {"use_checkpoint_opt_param_scheduler": False, "override_opt_param_scheduler": True}


def linear(optimizer, peak, floor, steps, **options):
    return OptimizerParamScheduler(
        optimizer, 0.0, peak, floor, 0, steps, "linear", DECAY, DECAY, 9, "constant", **options
    )


def test_another_trainers_run_gets_the_peak_and_the_floor_that_are_asked_for(cli, own, tmp_path):
    (run := Plain(load_model(folder := own("llama")))).steps(0, SAVED_AT)
    run.model.save_pretrained(folder)
    torch.save(run.optimizer.state_dict(), folder / "optimizer.pt")
    words, mcore = ("convert", folder, tmp_path / "mcore", STATE, "--global_batch_size", BATCH), tmp_path / "mcore"
    assert f"The peak of {LR} and the floor of 0.0" in cli.ok(*words, "--dry_run").out
    cli.refuses(*words, "--min_lr", 2 * LR, saying="above the peak")
    cli.refuses(*words, "--lr", "nan", saying="0 or more")
    cli.refuses(*words, "--lr", LR, "--to_hf", saying="--lr belongs to")
    cli.refuses(*words, "--lr", "inf", saying="--lr is inf, but it must be finite")
    cli.refuses(*words, "--global_batch_size", 0, saying="--global_batch_size is 0")
    flags = cli.ok(*words, "--lr", 0.005, "--min_lr", 0.001, "--json").json["megatron_flags"]
    assert {"--lr 0.005", "--min-lr 0.001"} <= set(flags) and "--lr-decay-style constant" not in flags
    with cpu_support():
        second = Megatron(folder, {}, lr=0.005, min_lr=0.001, weights=False)
        second.scheduler = linear(second.optimizer, 0.005, 0.001, 2 * SAVED_AT * BATCH, **OVERRIDE)
        second.load_as_megatron_lm(mcore)
    assert [group["lr"] for group in second.optimizer.param_groups] == pytest.approx([0.003] * 2)
    second.scheduler.step(100)
    assert [group["lr"] for group in second.optimizer.param_groups] == [0.001] * 2
    for group in second.optimizer.param_groups:
        group["betas"] = (0.9, 0.999)
    with cpu_support(), pytest.warns(UserWarning, match="The run had") as caught:
        second.bridge.load_checkpoint(second.models, mcore, optimizer=second.optimizer)
    (told,) = (str(own.message) for own in caught if "The run had" in str(own.message))
    assert "betas (0.9, 0.95), and this optimizer goes on with (0.9, 0.999)" in told


def test_a_resumed_run_has_the_saved_schedule_or_the_new_one_and_never_a_mixture(cli, tiny, tmp_path):
    with cpu_support():
        (first := Megatron(tiny("llama"), {})).steps(0, 1)
        (saved := linear(first.optimizer, LR, 0.0, 10)).step(4)
        first.bridge.save_checkpoint(
            first.models, run := tmp_path / "run", iteration=1, **first.state | {"scheduler": saved}
        )
        second = Megatron(tiny("llama"), {}, lr=LR / 10)

        def rate(*schedule, **options):
            state = second.state | {"scheduler": linear(second.optimizer, *schedule, **options)}
            second.bridge.load_checkpoint(second.models, run, **state)
            return second.optimizer.param_groups[0]["lr"]

        with pytest.raises(BridgeError, match=r"max_lr is 0\.001, and was 0\.01; lr_decay_steps is 100, and was 10"):
            rate(LR / 10, 0.0, 100)
        assert rate(LR / 10, 0.0, 100, **OVERRIDE) == pytest.approx(0.96 * LR / 10)
    words = "convert", run, tmp_path / "out", "--to_mcore", STATE
    cli.refuses(*words, "--lr", LR, saying="another trainer's run")
    result = cli.ok(*words, "--json").json
    assert not result["megatron_flags"] and any("only Bridge.load_checkpoint" in w for w in result["warnings"])
