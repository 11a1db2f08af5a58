"""Runs a Hugging Face checkpoint in transformers, through transformers' own loader."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers.utils import logging

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.peft_state import PEFT_PREFIX
from mcore_bridge.checkpoints.transformers4 import with_older_spellings
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import json_bytes
from mcore_bridge.formats.huggingface.assets import CONFIG, OUTSIDE_MODEL
from mcore_bridge.formats.huggingface.reader import INDEX
from mcore_bridge.lora.reference import SIDE_WEIGHTS
from mcore_bridge.lora.sites import Sites
from mcore_bridge.lora.vocabulary import resized
from mcore_bridge.mapping.rules import never_rounded
from mcore_bridge.modeling.ranks import device
from mcore_bridge.modeling.vision import transformers_inputs
from mcore_bridge.registry import Model
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.mirror import link_or_copy, mirrored
from mcore_bridge.verify.coverage import Choices
from mcore_bridge.verify.streamed_transformers import layers_of, load_in_stages
from mcore_bridge.verify.trace import (
    EMBEDDING,
    LOGITS,
    Run,
    Subject,
    Trace,
    collecting_only_the_new,
    flatten,
    layer_name,
    record,
    round_weights,
)

_IS_4 = transformers.__version__.startswith("4.")


def trace_transformers(subject: Subject, run: Run) -> tuple[Trace, Choices]:
    checkpoint, arch = subject.checkpoint, subject.checkpoint.model.arch
    task = "CausalLM" if not arch.head else "TokenClassification" if arch.head.per_token else "SequenceClassification"
    family = checkpoint.model.family
    task = "ImageTextToText" if (arch.tower or family.runs_inside) and not arch.head else task
    auto_class = getattr(transformers, f"AutoModelFor{task}")
    remote = (family.runs_as or family.model_type) not in transformers.CONFIG_MAPPING
    if remote and not run.trust_remote_code:
        raise BridgeError(
            f"transformers {transformers.__version__} has no {family.model_type}. Install a version that has it, or "
            "pass --trust_remote_code to run the model's own code."
        )

    # The grouped kernels take only some widths. transformers 4 has no others than the eager ones.
    eager = {"experts_implementation": "eager"} if arch.moe and not _IS_4 else {}

    # On a GPU, transformers would take a recurrent block's kernels, which refuse float32 or round it to TF32.
    has_kernels = arch.recurrent_block and any(map(find_spec, ("fla", "mamba_ssm")))
    place = "cpu" if has_kernels and run.dtype == torch.float32 and not _IS_4 else device()

    def load(model_class: Any, source: Path | None, **options: Any) -> Any:
        model, loading = model_class.from_pretrained(
            source, dtype=run.dtype, attn_implementation="eager", output_loading_info=True, **eager, **options
        )
        if family.runs_inside:
            model, loading = language_model_of(model, loading)
        # An adapter may bring a head that the base model lacks.
        if missing := [key for key in loading["missing_keys"] if not (subject.adapters and key.startswith("score."))]:
            raise BridgeError(
                f"transformers does not find {some_of(sorted(missing))} in {subject.shown.path}, and would "
                "make them up. Check a copy with plain names instead: mcore-bridge convert SOURCE --to_hf."
            )
        kept = never_rounded(checkpoint.model.rules) if subject.round_to else ()
        round_weights(
            (p for name, p in model.named_parameters() if family.published(name) not in kept), subject.round_to
        )
        return model.to(place).eval()

    trace: Trace = {}
    in_stages = run.streamed and not (subject.adapters or remote or arch.tower or family.runs_inside)
    with _as_folder(_before_resizing(subject), not in_stages) as folder, no_progress_bars(), torch.no_grad():
        if in_stages:
            model = load_in_stages(auto_class, folder, _shards_of(checkpoint), arch.layers, load)
        else:
            model = _with_adapters(
                load(auto_class, folder, trust_remote_code=remote), subject.adapters, checkpoint.model
            )
        layers = layers_of(model, arch.layers)
        layers[0].register_forward_pre_hook(
            lambda _, inputs: trace.__setitem__(EMBEDDING, flatten(inputs[0])[:, : arch.hidden_size])  # one stream
        )
        for index, layer in enumerate(layers):
            record(trace, layer_name(index), layer)
        if arch.head:  # Its scores for every token, before any pooling.
            record(trace, LOGITS, model.score)
        ids = torch.tensor([run.tokens], device=place)
        images = transformers_inputs(arch.tower, ids, run.images) if arch.tower and run.images else {}
        with _watching_experts(layers) as choices, collecting_only_the_new() if in_stages else nullcontext():
            output = model(ids, use_cache=False, **images)
    trace.setdefault(LOGITS, flatten(output.logits))
    return trace, choices


def language_model_of(whole: Any, loading: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The decoder and the head of a multimodal model as a model of their own, and their part of a load's account."""
    model = transformers.LlamaForCausalLM.__new__(transformers.LlamaForCausalLM)  # Its forward suits any decoder.
    transformers.PreTrainedModel.__init__(model, whole.config.text_config)
    model.model, model.lm_head = whole.model.language_model, whole.lm_head
    missing = [key for key in loading["missing_keys"] if key.startswith(("model.language_model.", "lm_head."))]
    if whole.config.text_config.tie_word_embeddings:  # The whole model goes by its own setting.
        model.lm_head.weight = model.model.embed_tokens.weight
        missing = [key for key in missing if key != "lm_head.weight"]
    return model, loading | {"missing_keys": missing}


@contextmanager
def _watching_experts(layers: Sequence[Any]) -> Iterator[Choices]:
    """The hook is on all modules, since a streamed layer's are made only when it is reached."""
    choices: Choices = {}
    index_of = {layer: index for index, layer in enumerate(layers)}
    entered: list[int] = []

    def note(module: Any, inputs: Any) -> None:
        if module in index_of:
            entered.append(index_of[module])
        elif entered and type(module).__name__.endswith("Experts"):
            for given in inputs:
                if isinstance(given, torch.Tensor) and given.dtype == torch.int64:
                    choices.setdefault(entered[-1], set()).update(given.unique().tolist())

    with register_module_forward_pre_hook(note):
        yield choices


def _with_adapters(model: Any, adapters: Sequence[Path], described: Model) -> Any:
    """The last adapter stays unmerged. peft itself merges those that it was trained on top of."""
    if not adapters:
        return model
    if model.get_input_embeddings().num_embeddings != described.arch.vocab_size:
        model.resize_token_embeddings(described.arch.vocab_size, mean_resizing=False)
    if adapters[:-1] and model.get_output_embeddings() is not None:
        _untie(model)  # A merge into a tied weight would change both sides.
    for folder in adapters[:-1]:
        model = _with_adapter(model, folder, described).merge_and_unload()
    return _with_adapter(model, adapters[-1], described).eval().get_base_model()


def _untie(model: Any) -> None:
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    model.config.tie_word_embeddings = False


def _load_side_weights(model: Any, file: Path) -> None:
    """Load the tensors beside an adapter as the trainers' own scripts do, before peft wraps the model."""
    tensors = load_file(file)
    if "lm_head.weight" in tensors and any(name.endswith("embed_tokens.weight") for name in tensors):
        _untie(model)
    if unused := model.load_state_dict(tensors, strict=False).unexpected_keys:
        raise BridgeError(f"transformers has no place for {some_of(unused)}, so the check cannot apply them.")


def _before_resizing(subject: Subject) -> Checkpoint:
    """The base with its own vocabulary size.

    An adapter may have changed the number of tokens, and the base is loaded with its own.
    """
    checkpoint = subject.checkpoint
    if not subject.adapters:
        return checkpoint
    rows = checkpoint.weights.tensors[Sites(checkpoint.model).embedding].shape[0]
    return replace(checkpoint, known_description=resized(checkpoint.description, rows))


def _with_adapter(model: Any, folder: Path, described: Model) -> Any:
    """The model with the adapter loaded by peft.

    peft at most warns of a factor that it has no place for. Only a second load returns their names.
    """
    import peft

    if in_bucket(folder):
        with tempfile.TemporaryDirectory() as name:
            for path in (path for path in folder.iterdir() if path.is_file()):
                link_or_copy(path, Path(name, path.name))
            return _with_adapter(model, Path(name), described)
    if (folder / SIDE_WEIGHTS).exists():
        _load_side_weights(model, folder / SIDE_WEIGHTS)
    adapted = peft.PeftModel.from_pretrained(model, folder)
    mtp = described.family.mtp  # transformers has no such layers.
    absent = ("mtp.", *(layer.prefix for layer in mtp.layers(described.arch))) if mtp else ()
    unused = (key.removeprefix(PEFT_PREFIX) for key in adapted.load_adapter(str(folder), "default").unexpected_keys)
    if dropped := sorted(key for key in unused if ".lora_" in key and not key.startswith(absent)):
        raise BridgeError(
            f"peft {peft.__version__} does not load {some_of(dropped)} from {folder}, so it cannot be the check's "
            "reference. Use peft 0.22 or later, and see that the adapter's config targets those modules."
        )
    return adapted


def _shards_of(checkpoint: Checkpoint) -> list[Path]:
    return [file for file in checkpoint.files if file.suffix == ".safetensors" and not file.match(OUTSIDE_MODEL)]


@contextmanager
def _as_folder(checkpoint: Checkpoint, with_weights: bool) -> Iterator[Path]:
    """Links to the checkpoint's own files, so that transformers finds those and nothing else that lies beside them."""
    description = checkpoint.description
    config = with_older_spellings(description.config, checkpoint.model) if _IS_4 else description.config
    config = checkpoint.model.family.config_to_run(config)
    config.pop("transformers_weights", None)  # It would name a file.
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, weight_map = Path(name), dict[str, str]()
        (folder / CONFIG).write_bytes(json_bytes(config))
        for code in (name for name in description.assets if name.endswith(".py")):
            link_or_copy(description.assets[code], folder / code)
        for number, file in enumerate(_shards_of(checkpoint) if with_weights else ()):
            link = folder / f"{number}.safetensors"
            if in_bucket(file):
                stack.enter_context(mirrored({link: file}))
            else:
                link.symlink_to(file)
            with safe_open(link, "pt") as stored:
                weight_map |= dict.fromkeys(stored.keys(), link.name)
        (folder / INDEX).write_bytes(json_bytes({"metadata": {}, "weight_map": weight_map}))
        yield folder


@contextmanager
def no_progress_bars() -> Iterator[None]:
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
