"""Runs a Hugging Face checkpoint in transformers, through transformers' own loader."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification
from transformers.utils import logging

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import json_bytes
from mcore_bridge.formats.huggingface.assets import CONFIG
from mcore_bridge.formats.huggingface.reader import INDEX, SINGLE_FILE
from mcore_bridge.verify.trace import EMBEDDING, LOGITS, Trace, flatten, layer_name, record, round_weights


def trace_transformers(
    checkpoint: Checkpoint, tokens: list[int], dtype: torch.dtype, round_to: torch.dtype | None, device: torch.device
) -> Trace:
    head = checkpoint.model.arch.head
    classifier = AutoModelForTokenClassification if head and head.per_token else AutoModelForSequenceClassification
    auto_class = classifier if head else AutoModelForCausalLM
    with _as_folder(checkpoint) as folder, _no_progress_bars():
        model, loading = auto_class.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager", output_loading_info=True, trust_remote_code=False
        )
    if loading["missing_keys"]:
        raise BridgeError(
            f"transformers does not find {some_of(sorted(loading['missing_keys']))} in {checkpoint.path}, and would "
            "make them up. Check a copy with plain names instead: mcore-bridge convert SOURCE --to_hf."
        )
    if round_to:
        round_weights(model, round_to)
    trace: Trace = {}
    layers = model.base_model.layers
    layers[0].register_forward_pre_hook(lambda _, inputs: trace.__setitem__(EMBEDDING, flatten(inputs[0])))
    for index, layer in enumerate(layers):
        record(trace, layer_name(index), layer)
    if head:  # Its scores for every token, before any pooling.
        record(trace, LOGITS, model.score)
    with torch.no_grad():
        output = model.to(device).eval()(torch.tensor([tokens], device=device), use_cache=False)
    trace.setdefault(LOGITS, flatten(output.logits))
    return trace


@contextmanager
def _as_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """The checkpoint's folder, or links to its files if transformers would not find them there."""
    path, description = checkpoint.path, checkpoint.description
    findable = (path / SINGLE_FILE).exists() or (path / INDEX).exists()
    if findable and description.assets.get(CONFIG) == path / CONFIG:
        yield path
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / CONFIG).write_bytes(json_bytes(description.config))
        if len(checkpoint.files) == 1:
            os.symlink(checkpoint.files[0], folder / SINGLE_FILE)
        else:
            for file in (path / INDEX, *checkpoint.files):
                os.symlink(file, folder / file.name)
        yield folder


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
