"""Runs that are saved and resumed. The judge is the same run without the interruption."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from peft import LoraConfig

from mcore_bridge import Bridge, cpu_support
from mcore_bridge.modeling.ranks import world
from tests.support.models import assert_same_bits, read_tensors
from tests.workers.batches import run, total
from tests.workers.gpu import eagerly

SAVED_AT, STEPS = 2, 5


class Run:
    def __init__(self, source, sizes, ddp, dtype, lora=None, seed=0, **more):
        parallel_state.destroy_model_parallel()
        torch.manual_seed(seed)
        self.bridge = Bridge.from_pretrained(source, torch_dtype=dtype, moe_aux_loss_coeff=0.0, **sizes, **more)
        models = self.bridge.build_model()
        if not seed:
            self.bridge.load_weights(models, source)
        if lora:
            self.bridge.add_lora(models, LoraConfig(**lora))
        self.models = self.bridge.wrap(models, **ddp)
        config, split = models[0].config, ddp.get("use_distributed_optimizer", False)
        precision = {"bf16": config.bf16, "fp16": config.fp16, "params_dtype": config.params_dtype}
        # With Adam's usual epsilon, rounding in a gradient near zero would decide a whole step.
        settings = OptimizerConfig(lr=1e-2, min_lr=1e-3, adam_eps=1e-4, use_distributed_optimizer=split, **precision)
        self.optimizer = get_megatron_optimizer(settings, self.models)
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 1e-3, 1e-2, 1e-3, 1, STEPS + 2, "linear", 0.1, 0.1, STEPS, "constant"
        )
        self.state = {"optimizer": self.optimizer, "scheduler": self.scheduler}
        self.tokens = more.get("vocab_size", 200)

    def steps(self, first, stop, drawn=False):
        """The losses. Data-parallel replicas get the same batch, so that any sizes compute the same."""
        losses = []
        for step in range(first, stop):
            seed = random.randrange(99) + np.random.randint(99) if drawn else step
            ids = torch.randint(self.tokens - 30, self.tokens, (2, 12), generator=torch.Generator().manual_seed(seed))
            batch = self.bridge.prepare_batch(ids, labels=ids)
            for chunk in self.models:
                chunk.train().zero_grad_buffer()
            self.optimizer.zero_grad()
            finish = partial(total, count=batch["loss_mask"].sum())
            losses.append(run(self.models, batch, finish, forward_only=False)["loss"])
            assert self.optimizer.step()[0]
            self.scheduler.step(1)
        return losses

    def weights(self):
        return dict(self.bridge.export_weights(self.models, device="cpu"))


@eagerly
def resumes(
    source, out, options, then=None, ddp=None, then_ddp=None, dtype="float32", lora=None, padded_buckets=False, **more
):
    """At the same sizes it is exact, with dropout and drawn batches. At others it is within rounding."""
    ddp, is_same = ddp or {}, then is None
    more |= {"hidden_dropout": 0.1} if is_same else {}
    random.seed(0)
    np.random.seed(0)
    with cpu_support():
        first = Run(source, options, ddp, dtype, lora, **more)
        if padded_buckets:
            buckets = [bucket for buffer in first.models[0].buffers for bucket in buffer.buckets[:-1]]
            assert sum(bucket.numel_unpadded < bucket.grad_data.numel() for bucket in buckets) > 1
        first.steps(0, SAVED_AT, is_same)
        first.bridge.save_checkpoint(first.models, out, iteration=SAVED_AT, **first.state)
        first.bridge.save_weights(first.models, f"{out}-served")
        at_the_save = first.weights()
        expected, final = first.steps(SAVED_AT, STEPS, is_same), first.weights()

        second = Run(
            source, options if is_same else then, ddp if then_ddp is None else then_ddp, dtype, lora, 1, **more
        )
        assert second.bridge.load_checkpoint(second.models, out, **second.state) == SAVED_AT
        torch.testing.assert_close(second.weights(), at_the_save, rtol=0, atol=1e-7 if lora and not is_same else 0)
        losses = second.steps(SAVED_AT, STEPS, is_same)
        assert losses == (expected if is_same else pytest.approx(expected, rel=0, abs=1e-5)), (losses, expected)
        if is_same:
            assert_same_bits(second.weights(), final)
            return
        second.bridge.load_checkpoint(second.models, out, scheduler=second.scheduler)
        second.optimizer.reload_model_params()
        assert second.steps(SAVED_AT, STEPS) != pytest.approx(expected, rel=0, abs=1e-4), "The moments do not matter."


def fails_on_one_rank(source, out, options):
    """A save whose disk fails on the last rank raises on all, and the run stays as it was."""
    from mcore_bridge.transfer.file_writer import FileWriter

    def fail(*_):
        raise OSError(28, "No space left on device")

    with cpu_support(), pytest.MonkeyPatch.context() as patch:
        own = Run(source, options, {}, "float32")
        own.bridge.save_checkpoint(own.models, out, iteration=1, **own.state)
        if world().rank == world().size - 1:
            patch.setattr(FileWriter, "finish", fail)
        with pytest.raises(Exception, match="disk filled up"):
            own.bridge.save_checkpoint(own.models, out, iteration=2, **own.state)
        world().gather(None)
        assert sorted(path.name for path in Path(out).iterdir()) == [
            "iter_0000001",
            "latest_checkpointed_iteration.txt",
        ]
        assert own.bridge.load_checkpoint(own.models, out, **own.state) == 1
        assert_same_bits(own.weights(), {name: tensor.float() for name, tensor in read_tensors(Path(source)).items()})
