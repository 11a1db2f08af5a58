"""Writes two tiny runs in the present format of an iteration, with the losses that follow their saves.

Run `python -m tests.released.iterations` once for each format version. As in `make.py`, they are made in /models.
"""

import json
import shutil

import torch
from peft import LoraConfig

from mcore_bridge import Bridge, cpu_support
from mcore_bridge.resuming.record import FORMAT_VERSION
from tests.released.make import HERE, SMALL, TOKENS, WORK
from tests.support.models import save_tiny


class Run:
    def __init__(self, source, has_adapter):
        self.bridge = Bridge.from_pretrained(source, torch_dtype="float32")
        (self.model,) = self.bridge.build_model()
        self.bridge.load_weights(self.model, source)
        if has_adapter:
            self.bridge.add_lora(self.model, LoraConfig(r=2, target_modules=["v_proj"], trainable_token_indices=[3]))
        optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=0.02)
        self.state = {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}

    def losses(self):
        return [self._step() for _ in range(3)]

    def _step(self):
        self.state["optimizer"].zero_grad()
        with cpu_support():
            loss = self.model(**self.bridge.prepare_batch(TOKENS, labels=TOKENS)).mean()
            loss.backward()
        for part in self.state.values():
            part.step()
        return loss.item()


def make():
    source, expected = save_tiny(WORK / "originals", "qwen2", **SMALL | {"num_hidden_layers": 1}), {}
    for name in ("full", "adapter"):
        run = Run(source, name == "adapter")
        run.losses()
        run.bridge.save_checkpoint(run.model, WORK / name, iteration=3, **run.state)
        source, expected[name] = WORK / "full", run.losses()
    (WORK / "losses.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    WORK.mkdir()
    try:
        make()
        shutil.copytree(WORK, HERE / f"runs/version/{FORMAT_VERSION}", ignore=shutil.ignore_patterns("originals"))
    finally:
        shutil.rmtree(WORK)
