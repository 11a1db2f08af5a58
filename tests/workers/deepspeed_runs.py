"""Trains tiny models with real DeepSpeed, alone and under mmengine, and saves what DeepSpeed itself says they hold."""

import os
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

from argparse import Namespace

import deepspeed
import mmengine._strategy.deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.runner import FlexibleRunner, Runner
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from mcore_bridge import BridgeError

KEEPS_GROUPS = True  # from one case to the next, since DeepSpeed caches its own
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Compiling it takes a minute.
# mmengine 0.10.7 registers optimizers that DeepSpeed 0.20 no longer has.
mmengine._strategy.deepspeed.register_deepspeed_optimizers = list


class Shard(torch.nn.Module):
    """XTuner's ExpertShard, for as many experts as it is given."""

    def __init__(self, gate_up, down):
        super().__init__()
        self.w1w3, self.w2 = torch.nn.Parameter(gate_up.clone()), torch.nn.Parameter(down.clone())


@MODELS.register_module()
class Wrapper(BaseModel):
    """Its loss reaches every parameter, so that each step changes them all."""

    def __init__(self, model, frozen=(), lora=None, projector=False, shard=None):
        super().__init__()
        torch.manual_seed(0)
        self.llm = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, experts_implementation="eager")
        if shard:
            self.llm.config.update({"moe_implementation": "shard", "expert_in_one_shard": shard})
            for layer in self.llm.model.layers:
                block, experts = torch.nn.Module(), layer.mlp.experts
                parts = zip(experts.gate_up_proj.data.split(shard), experts.down_proj.data.split(shard), strict=True)
                block.gate, block.experts = layer.mlp.gate, torch.nn.ModuleList(Shard(*part) for part in parts)
                layer.block_sparse_moe = block.requires_grad_(False)
                del layer.mlp
        if lora:
            self.llm = peft.get_peft_model(self.llm, peft.LoraConfig(**lora, init_lora_weights=False))
        if projector:
            self.projector = torch.nn.Linear(5, 3)
            self.projector.register_buffer("seen", torch.arange(7))
        for name, parameter in self.named_parameters():
            if name.endswith(tuple(frozen)):
                parameter.requires_grad_(False)
        self._runnable = not shard

    def init_weights(self):
        """mmengine would call transformers' on the loaded model."""

    def forward(self, ids, mode="loss"):
        hidden = self.llm(ids).logits if self._runnable else self.llm.lm_head(self.llm.model.embed_tokens(ids))
        loss = hidden.float().square().mean()
        if hasattr(self, "projector"):
            loss = loss + self.projector(hidden[..., :5]).float().square().mean()
        return {"loss": loss}


def _ids(step):
    return torch.randint(203, (2, 8), generator=torch.Generator().manual_seed(step * 10 + dist.get_rank()))


def _deepspeed_config(zero, **more):
    # Without a threshold of 0 ZeRO-3 keeps small parameters whole, and code that forgets to gather would pass.
    zero = {"reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0, **zero}
    return {"zero_optimization": zero, "bf16": {"enabled": True}, "zero_allow_untested_optimizer": True, **more}


def _save_truth(engine, folder):
    """Each parameter under its first name, read from the running engine and not from any checkpoint."""
    live, master = dict(engine.module.named_buffers()), {}
    for name, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            live[name] = parameter.detach().clone()
        has_master = parameter.requires_grad and engine.zero_optimization()
        master[name] = safe_get_full_fp32_param(parameter).clone() if has_master else live[name].float()
    if dist.get_rank() == 0:
        save_file({name: value for name, value in live.items() if "inv_freq" not in name}, folder / "live.truth")
        save_file(master, folder / "master.truth")


def train(folder, wrapper, zero, exclude_frozen=False, config=None, universal=False):
    deepspeed.init_distributed("gloo")
    folder, model = Path(folder), Wrapper(**wrapper)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[p for p in trained if p.ndim == 1], [p for p in trained if p.ndim > 1]]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=1e-2)
    config = _deepspeed_config(zero, train_micro_batch_size_per_gpu=2, **config or {})
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(2):
        engine.backward(engine(_ids(step))["loss"])
        engine.step()
        engine.save_checkpoint(folder / "saves", exclude_frozen_parameters=exclude_frozen)
    _save_truth(engine, folder)
    if universal and dist.get_rank() == 0:
        places = {"input_folder": f"{folder}/saves/global_step2", "output_folder": f"{folder}/universal/step2"}
        workers = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False}
        ds_to_universal.main(Namespace(**places, **workers, strict=True, inject_missing_state=True))
    if wrapper.get("lora") and dist.get_rank() == 0:
        model.llm.peft_config["default"].save_pretrained(folder / "peft")


def _runner(folder, wrapper, zero=None, kind=FlexibleRunner, hook=None, save_optimizer=True, **changes):
    deepspeed.init_distributed("gloo")
    settings = {
        "custom_imports": {"imports": ["mcore_bridge.training.mmengine_hook"]},
        "custom_hooks": [{"type": "HFCheckpointHook", **(hook or {})}],
        "tokenizer": {
            "type": "transformers.AutoTokenizer.from_pretrained",
            "pretrained_model_name_or_path": wrapper["model"],
        },
        "model": {"type": "Wrapper", **wrapper},
        "work_dir": f"{folder}/saves",
        "train_cfg": {"by_epoch": False, "max_iters": 2},
        "optim_wrapper": {"type": "DeepSpeedOptimWrapper", "optimizer": {"type": "AdamW", "lr": 1e-2}},
        "default_hooks": {
            "checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 1, "save_optimizer": save_optimizer}
        },
        "strategy": {
            "type": "DeepSpeedStrategy",
            "config": _deepspeed_config(zero or {}),
            "train_micro_batch_size_per_gpu": 2,
            "exclude_frozen_parameters": True,
        },
        "launcher": "pytorch",
        "log_level": "WARNING",
        **changes,
    }
    config = Config.fromstring("\n".join(f"{key} = {value!r}" for key, value in settings.items()), ".py")
    samples = [{"ids": ids} for step in range(2) for ids in _ids(step)]
    loader = torch.utils.data.DataLoader(samples, batch_size=2)
    passed = {key: config[key] for key in settings if key not in ("custom_imports", "tokenizer")}
    if kind is Runner:
        del passed["strategy"]
    return kind(**passed, train_dataloader=loader, experiment_name=Path(folder).name, cfg=config)


def run_hook(folder, **settings):
    runner = _runner(folder, **settings)
    runner.train()
    assert [hook.priority for hook in runner.hooks if type(hook).__name__ == "HFCheckpointHook"] == [95]
    _save_truth(runner.model.model, Path(folder))


def refuse_hook(folder, saying, plain_runner=False, **settings):
    runner = _runner(folder, kind=Runner if plain_runner else FlexibleRunner, **settings)
    with pytest.raises(BridgeError, match=saying):
        runner.train()
    assert runner.iter == 0
