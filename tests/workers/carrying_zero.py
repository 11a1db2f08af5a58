"""The run of `carrying`, from and to real DeepSpeed."""

from pathlib import Path

import torch

from mcore_bridge import cpu_support
from tests.support.models import load_model
from tests.workers.carrying import BATCH, SAVED_AT, STEPS, TP2, Megatron, adamw, assert_goes_on, converted, loss_of
from tests.workers.deepspeed_runs import deepspeed
from tests.workers.gpu import eagerly

KEEPS_GROUPS = True  # from one case to the next, since DeepSpeed caches its own


def engine_of(source, stage, **more):
    zero = {
        "stage": stage,
        "reduce_bucket_size": 100_000,
        "sub_group_size": 9000,
        "stage3_param_persistence_threshold": 0,
    }
    config = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    optimizer = adamw(model := load_model(source).train(), fused=stage == 3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    return deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, config=config | {"gradient_clipping": 0.0} | more
    )[0]


def steps(engine, first=SAVED_AT, stop=STEPS):
    losses = []
    for step in range(first, stop):
        engine.backward(loss := loss_of(engine, step))
        engine.step()
        losses.append(loss.item())
    return losses


@eagerly
def from_zero_through_megatron_and_back(source, out):
    deepspeed.init_distributed("gloo")
    out, first = Path(out), engine_of(source, 3)
    steps(first, 0, SAVED_AT)
    first.save_checkpoint(out / "zero")
    expected = steps(first)
    first.destroy()
    converted(out / "zero", mcore := out / "mcore", model=source, to_mcore=True)
    with cpu_support():
        fresh, second = Megatron(source, TP2, weights=mcore).steps(), Megatron(source, TP2, weights=False)
        assert second.bridge.load_checkpoint(second.models, mcore, **second.state) == SAVED_AT
        buckets = second.save_as_megatron_lm(out / "buckets")
        assert_goes_on(second.steps(), expected, fresh)
    converted(buckets, hf := out / "hf", model=source, to_deepspeed=True)
    for stage in (2, 3):
        last = engine_of(hf, stage, checkpoint={"load_universal": True})
        last.load_checkpoint(str(hf / "deepspeed"))
        assert last.global_steps == last.lr_scheduler.last_epoch == SAVED_AT
        assert_goes_on(steps(last), expected, fresh)
        last.destroy()
