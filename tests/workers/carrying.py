"""One run, carried between real trainers. The judge is its own next losses, had it not been interrupted."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.utils import unwrap_model
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mcore_bridge import Bridge, ExportArguments, cpu_support, export
from mcore_bridge.modeling.engine import engine_obstacle
from mcore_bridge.training import load_optimizer_state
from tests.support.models import load_model
from tests.workers.batches import run, total
from tests.workers.gpu import eagerly

SAVED_AT, STEPS, BATCH = 2, 5, 2
# With Adam's usual epsilon, rounding in a gradient near zero would decide a whole step.
LR, BETAS, EPS, DECAY = 1e-2, (0.9, 0.95), 1e-4, 0.1
TP2, PP2 = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}


def batch_of(step):
    """Every data-parallel replica gets the same, so that any sizes compute the same."""
    return torch.randint(200, (BATCH, 12), generator=torch.Generator().manual_seed(step))


def converted(source, output, **options):
    return export(ExportArguments(checkpoint=source, output_dir=output, optimizer_state=True, **options))


def adamw(model, **settings):
    groups = [[p for p in model.parameters() if (p.ndim > 1) == decays] for decays in (True, False)]
    groups = [{"params": groups[0], "weight_decay": DECAY}, {"params": groups[1], "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, **{"lr": LR, "betas": BETAS, "eps": EPS} | settings)


def loss_of(model, step):
    ids = batch_of(step)
    return torch.nn.functional.cross_entropy(model(ids, use_cache=False).logits[:, :-1].mT, ids[:, 1:])


def assert_goes_on(losses, expected, fresh, within=1e-5):
    assert losses == pytest.approx(expected, rel=0, abs=within), (losses, expected)
    assert fresh != pytest.approx(expected, rel=0, abs=max(1e-3, 4 * within)), (fresh, "The state does not matter.")


class Plain:
    def __init__(self, model, **settings):
        self.model, self.optimizer = model.train(), adamw(model, **settings)

    def steps(self, first=SAVED_AT, stop=STEPS):
        losses = []
        for step in range(first, stop):
            self.optimizer.zero_grad()
            (loss := loss_of(self.model, step)).backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses


class Fsdp(Plain):
    def __init__(self, source, **settings):
        model, mesh = load_model(source), init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        super().__init__(model, **settings)

    def saved_midway(self, folder):
        """The losses after the save."""
        self.steps(0, SAVED_AT)
        weights, state = get_state_dict(self.model, self.optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
        return self.steps()


class Megatron:
    def __init__(self, source, sizes, dtype="float32", ddp=None, frozen=(), lr=LR, weights=True, min_lr=0.0):
        parallel_state.destroy_model_parallel()
        self.bridge = Bridge.from_pretrained(source, torch_dtype=dtype, moe_aux_loss_coeff=0.0, **sizes)
        models, ddp = self.bridge.build_model(), {"use_distributed_optimizer": True} | (ddp or {})
        if weights:
            self.bridge.load_weights(models, source if weights is True else weights)
        for name, parameter in (named for model in models for named in model.named_parameters()):
            parameter.requires_grad &= not any(part in name for part in frozen)
        self.models, config = self.bridge.wrap(models, **ddp), models[0].config
        adam = {
            "adam_beta1": BETAS[0],
            "adam_beta2": BETAS[1],
            "adam_eps": EPS,
            "weight_decay": DECAY,
            "clip_grad": 0.0,
        }
        precision = {"bf16": config.bf16, "params_dtype": config.params_dtype}
        self.is_split = ddp["use_distributed_optimizer"]
        settings = OptimizerConfig(lr=lr, min_lr=min_lr, use_distributed_optimizer=self.is_split, **adam, **precision)
        self.optimizer = get_megatron_optimizer(settings, self.models)
        self.scheduler = OptimizerParamScheduler(
            self.optimizer, 0.0, lr, min_lr, 0, 99, "constant", DECAY, DECAY, 99, "constant"
        )
        self.state = {"optimizer": self.optimizer, "scheduler": self.scheduler}

    def batch(self, ids):
        return self.bridge.prepare_batch(ids, labels=ids)

    def steps(self, first=SAVED_AT, stop=STEPS):
        losses = []
        for step in range(first, stop):
            batch = self.batch(batch_of(step))
            for chunk in self.models:
                chunk.train().zero_grad_buffer()
            self.optimizer.zero_grad()
            losses.append(
                run(self.models, batch, partial(total, count=batch["loss_mask"].sum()), forward_only=False)["loss"]
            )
            assert self.optimizer.step()[0]
            self.scheduler.step(BATCH)
        return losses

    def _sharded(self, content, is_loading):
        metadata = content | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        state = {f"model{n}": m.sharded_state_dict(metadata=metadata) for n, m in enumerate(unwrap_model(self.models))}
        return state | {"optimizer": self.optimizer.sharded_state_dict(state, metadata=metadata, is_loading=is_loading)}

    def save_as_megatron_lm(self, root, sharding="dp_reshardable"):
        content = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
        content |= {"distrib_optim_sharding_type": sharding} if self.is_split else {}
        progress = {"iteration": SAVED_AT, "opt_param_scheduler": self.scheduler.state_dict()}
        progress["args"] = Namespace(consumed_train_samples=SAVED_AT * BATCH)
        (folder := Path(root) / f"iter_{SAVED_AT:07d}").mkdir(parents=True, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self._sharded(content, False) | progress, str(folder), content_metadata=content)
        return root

    def load_as_megatron_lm(self, root):
        folder = str(Path(root) / f"iter_{SAVED_AT:07d}")
        with without_a_fused_adam(self.optimizer), torch.no_grad():
            state = dist_checkpointing.load(
                self._sharded(dist_checkpointing.load_content_metadata(folder), True), folder
            )
            for number, model in enumerate(unwrap_model(self.models)):
                model.load_state_dict(state[f"model{number}"], strict=False)
            self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["opt_param_scheduler"])


class without_a_fused_adam:
    """Megatron's distributed optimizer loads into torch's AdamW only if that has stepped, and shares one counter."""

    def __init__(self, optimizer):
        parts = getattr(optimizer, "chained_optimizers", [optimizer])
        self._parts = [p for p in parts if hasattr(p, "gbuf_ranges") and isinstance(p.optimizer, torch.optim.Adam)]

    def __enter__(self):
        for part in self._parts:
            for tensor in (p for group in part.optimizer.param_groups for p in group["params"]):
                moments = {kind: torch.zeros_like(tensor) for kind in ("exp_avg", "exp_avg_sq")}
                part.optimizer.state[tensor] = {"step": torch.tensor(0.0), **moments}
            part._set_main_param_and_optimizer_states = partial(
                self._fill, part, part._set_main_param_and_optimizer_states
            )

    @staticmethod
    def _fill(part, fill, parameter, tensors):
        fill(parameter, {"step": part._get_main_param_and_optimizer_states(parameter).get("step"), **tensors})

    def __exit__(self, *_):
        for state in (state for part in self._parts for state in part.optimizer.state.values()):
            state["step"] = state["step"].clone()


@eagerly
def from_fsdp_through_megatron_and_back(source, out):
    expected, out = Fsdp(source).saved_midway(Path(out) / "fsdp"), Path(out)
    flags = {
        "model": source,
        "to_mcore": True,
        "transformer_impl": "local" if engine_obstacle() else "transformer_engine",
    }
    converted(out / "fsdp", mcore := out / "mcore", global_batch_size=BATCH, layer_keys="numbered", **flags)
    with cpu_support():
        fresh, second = Megatron(source, TP2, weights=mcore).steps(), Megatron(source, TP2, weights=False)
        assert second.bridge.load_checkpoint(second.models, mcore, **second.state) == SAVED_AT
        assert second.scheduler.num_steps == SAVED_AT * BATCH
        buckets = second.save_as_megatron_lm(out / "buckets")
        assert_goes_on(second.steps(), expected, fresh)
        # Megatron's own loader, into each of its optimizers that the docs name
        converted(buckets, resharded := out / "resharded", **flags)
        for ddp in ({}, {"use_distributed_optimizer": False}) if engine_obstacle() else ({},):
            (third := Megatron(source, PP2, ddp=ddp, weights=False)).load_as_megatron_lm(resharded)
            assert_goes_on(third.steps(), expected, fresh)
    converted(buckets, hf := out / "hf", model=source, to_hf=True)
    last = Fsdp(hf, lr=1.0, betas=(0.5, 0.5), eps=1.0)
    assert load_optimizer_state(last.optimizer, last.model, hf) == SAVED_AT
    assert_goes_on(last.steps(), expected, Fsdp(hf).steps())


@eagerly
def saves_both_ways(source, out, options, sharding="dp_reshardable", **settings):
    """Megatron's own save, and that of the Bridge, which asks the live optimizer where each parameter lies."""
    with cpu_support():
        own = Megatron(source, options, **{"dtype": "bfloat16"} | settings)
        own.steps(0, SAVED_AT)
        own.save_as_megatron_lm(Path(out) / "theirs", sharding)
        own.bridge.save_checkpoint(own.models, Path(out) / "ours", iteration=SAVED_AT, **own.state)
