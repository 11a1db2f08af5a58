"""An mmengine hook that leaves a Hugging Face folder when a DeepSpeed run ends."""

import os
from pathlib import Path
from typing import Any

import torch
from mmengine._strategy import DeepSpeedStrategy
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, Registry
from mmengine.runner import FlexibleRunner

from mcore_bridge.checkpoints.stacked_experts import SHARD_SETTINGS, shard_links
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import json_bytes, read_json
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.paths import require_local

_SUBMODULE = "llm"
# Empty, since a tokenizer's `type` is a function such as `AutoTokenizer.from_pretrained`, or its full name.
_BUILDER = Registry("tokenizer", scope="mcore_bridge")


@HOOKS.register_module()
class HFCheckpointHook(Hook):
    """Saves the model's `llm` and the config's `tokenizer` to `out_dir`, by default `<work_dir>/hf_model`."""

    priority = 95  # after CheckpointHook, so that a failure here cannot cost the last checkpoint

    def __init__(self, out_dir: str | os.PathLike[str] | None = None) -> None:
        require_local(out_dir or ".", "A model that transformers saves", "Give out_dir a folder on a disk.")
        self.out_dir = out_dir
        self._tokenizer: Any = None

    def before_run(self, runner: Any) -> None:
        """Check the settings before the training starts.

        Whatever can fail should do so before the training, not after it.
        """
        _language_model(_engine(runner))
        if self._folder(runner).exists() and not self._folder(runner).is_dir():
            raise BridgeError(f"{self._folder(runner)} is a file. Give HFCheckpointHook a folder as out_dir.")
        settings = runner.cfg.get("tokenizer")
        if settings is None:
            runner.logger.warning("The config has no `tokenizer`, so HFCheckpointHook will save the model alone.")
        else:
            self._tokenizer = _BUILDER.build(settings)

    def after_run(self, runner: Any) -> None:
        engine = _engine(runner)
        model, prefix = _language_model(engine)
        # Frozen parameters are included, whatever the strategy leaves out of its own checkpoints.
        if engine.zero_optimization_partition_weights():
            state = engine._zero3_consolidated_16bit_state_dict()  # Every rank takes part; rank 0 gets it.
        else:
            state = engine.module.state_dict()
        if not is_main_process():
            return
        folder = self._folder(runner)
        weights = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
        sharded = getattr(model.config, "moe_implementation", None) == "shard"
        model.save_pretrained(folder, state_dict=_separate_experts(weights) if sharded else weights)
        if sharded and (folder / CONFIG).exists():
            config = {key: value for key, value in read_json(folder / CONFIG).items() if key not in SHARD_SETTINGS}
            (folder / CONFIG).write_bytes(json_bytes(config))
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(folder)
        runner.logger.info(f"Saved the Hugging Face model to {folder}")
        if others := sorted({name.partition(".")[0] for name in state if not name.startswith(prefix)}):
            runner.logger.warning(f"Not part of `{_SUBMODULE}`, and so not in {folder}: {', '.join(others)}")

    def _folder(self, runner: Any) -> Path:
        return Path(runner.work_dir, "hf_model") if self.out_dir is None else Path(self.out_dir).expanduser()


def _engine(runner: Any) -> Any:
    if not isinstance(runner, FlexibleRunner):
        raise BridgeError(
            f"HFCheckpointHook needs a FlexibleRunner, not a {type(runner).__name__}. "
            "Set runner_type = 'FlexibleRunner' and a DeepSpeedStrategy in the config."
        )
    if not isinstance(runner.strategy, DeepSpeedStrategy):
        raise BridgeError(
            f"HFCheckpointHook needs a DeepSpeedStrategy, not a {type(runner.strategy).__name__}. "
            "Set strategy = dict(type='DeepSpeedStrategy', ...) in the config."
        )
    engine = runner.strategy.model.model
    if engine.zero_optimization_partition_weights() and not engine.zero_gather_16bit_weights_on_model_save():
        raise BridgeError(
            "Under ZeRO-3, HFCheckpointHook has to gather the weights. Set "
            "stage3_gather_16bit_weights_on_model_save to true in DeepSpeed's zero_optimization."
        )
    return engine


def _language_model(engine: Any) -> tuple[Any, str]:
    """The module to save, and the prefix of its tensors in the engine's state dict."""
    for model, prefix in ((getattr(engine.module, _SUBMODULE, None), f"{_SUBMODULE}."), (engine.module, "")):
        if hasattr(model, "save_pretrained"):
            return model, prefix
    raise BridgeError(
        f"HFCheckpointHook saves the submodule `{_SUBMODULE}`, and {type(engine.module).__name__} has no "
        "Hugging Face model of that name. Keep the language model in self.llm."
    )


def _separate_experts(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    links = shard_links({name: tuple(tensor.shape) for name, tensor in weights.items()}, "The model")
    shards = {link.far.name for link in links}
    separate = {name: tensor for name, tensor in weights.items() if name not in shards}
    for near, far in links:
        part = weights[far.name][tuple(slice(axis.start, axis.stop) for axis in far.box)]
        separate[near.name] = part[0].to("cpu", copy=True)  # safetensors refuses views of one storage.
    return separate
