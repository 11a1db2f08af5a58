"""Opens what a conversion reads: a base model, and the adapters on it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from mcore_bridge.checkpoints import args_file, huggingface, mindspore
from mcore_bridge.checkpoints.checkpoint import Checkpoint, Description, PeftTensors
from mcore_bridge.checkpoints.settle import settle_under_adapter
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.conversion.request import Reading, Request
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.hub import split_revision
from mcore_bridge.formats.paths import absolute
from mcore_bridge.mapping.store import JoinedStore

if TYPE_CHECKING:
    from mcore_bridge.lora.sources import SavedAdapter


@dataclass
class Inputs:
    reading: Reading
    merges: bool
    base: Checkpoint = field(init=False)  # without weights, if only an adapter is to be written
    adapters: "list[SavedAdapter]" = field(default_factory=list)

    @cached_property
    def base_with_weights(self) -> Checkpoint:
        return self.under_adapters(open_checkpoint(self.reading.source, self.reading.options))

    def under_adapters(self, base: Checkpoint) -> Checkpoint:
        """The checkpoint, with what the adapters' own folders say of the model."""
        for adapter in (adapter for adapter in self.adapters if adapter.folder):
            settled = settle_under_adapter(
                base.description, adapter.record, self.reading.options, self.reading.base_is_named, base.account
            )
            changed = settled.as_trained is not base.description.as_trained
            base = replace(
                base, known_description=settled, trained_as=settled.trained_arch if changed else base.trained_as
            )
        return base

    @property
    def adapter_alone(self) -> bool:
        return bool(self.adapters) and not self.merges


def open_inputs(request: Request) -> Inputs:
    reading = request.reading
    inputs = Inputs(reading, request.writing.merges)
    if reading.adapters:
        from mcore_bridge.conversion import adapter_bases  # A plain copy is spared these imports.
        from mcore_bridge.lora.sources import open_adapter

        inputs.adapters = list(map(open_adapter, reading.adapters))
        adapter_bases.require_present(reading, inputs.adapters)
    if reading.adapters and not inputs.merges and reading.source_is_model:
        description = Description.of_model(reading.source)
        base = Checkpoint(huggingface.FORMAT, absolute(description.origin).parent, JoinedStore(), [], description)
        inputs.base = inputs.under_adapters(base)
    else:
        inputs.base = inputs.base_with_weights
    if inputs.base.adapter:
        from mcore_bridge.lora.sources import SavedAdapter

        inputs.adapters.insert(0, SavedAdapter(inputs.base.adapter))
    _refuse_flags_without_effect(request, inputs)
    if reading.optimizer_state:
        inputs.base = _with_optimizer_state(inputs)
    inputs.base.account.warnings += _doubts(inputs)
    if reading.adapters:
        adapter_bases.tell(request, inputs.adapters, inputs.base.account)
    return inputs


def _with_optimizer_state(inputs: Inputs) -> Checkpoint:
    from mcore_bridge.optimizer.reading import with_state  # A plain copy is spared the import.
    from mcore_bridge.optimizer.to_megatron import with_limits

    if inputs.adapters:
        raise BridgeError("The optimizer state of an adapter is not carried. Leave --optimizer_state out.")
    inputs.base.require_fit()
    base, reading = with_state(inputs.base), inputs.reading
    assert base.optimizer is not None
    run = base.optimizer.run
    if reading.global_batch_size is not None:
        samples = reading.global_batch_size * run.position
        if run.samples and run.samples != samples:
            raise BridgeError(
                f"{base.path} has taken {run.samples:,} samples, not {samples:,}. Leave --global_batch_size out."
            )
        run = replace(run, samples=samples)
    run = with_limits(run, reading.lr_limits) if reading.lr_limits else run
    return replace(base, optimizer=replace(base.optimizer, run=run))


def _refuse_flags_without_effect(request: Request, inputs: Inputs) -> None:
    reading, writing, base = request.reading, request.writing, inputs.base
    given, options = reading.given, reading.options
    if "num_labels" in given and not (inputs.adapters or base.model.arch.head):
        raise BridgeError(
            f"num_labels is given, but {base.path} is a language model, and a conversion invents no head. "
            "Leave it out; Bridge.from_pretrained(num_labels=...) adds an untrained head."
        )
    head = None if inputs.adapters else base.model.arch.head
    if head and given.get("num_labels", head.labels) != head.labels:
        raise BridgeError(f"num_labels is {given['num_labels']}, but {base.path} has {head.labels}. Leave it out.")
    for flag in ("strategy_dir", "file_suffix", "fused_layout"):
        if getattr(options, flag) and base.format != mindspore.FORMAT:
            raise BridgeError(f"{flag} is for MindSpore, and {base.path} is {base.format}. Leave it out.")
    whole_model_only = {
        "--via model": writing.via_model,
        "--text_only": writing.text_only,
        "--stop_words": writing.stop_words,
        "--additional_saved_files": writing.extra_files,
        "--skip": options.skip and not base.weights.tensors,
    }
    for flag, is_set in whole_model_only.items():
        if is_set and inputs.adapter_alone:
            raise BridgeError(f"{flag} does not apply to an adapter alone. Drop it, or pass --merge_lora true.")
    if options.adapter_config and not isinstance(base.adapter, PeftTensors):
        raise BridgeError(f"{base.path} holds no LoRA weights for adapter_config to describe. Leave it out.")
    if all(isinstance(adapter.saved, PeftTensors) for adapter in inputs.adapters):
        for adapter in (adapter.saved for adapter in inputs.adapters if isinstance(adapter.saved, PeftTensors)):
            for flag, key in (("lora_alpha", "lora_alpha"), ("lora_rank", "r"), ("use_rslora", "use_rslora")):
                stated = adapter.config.get(key) or False
                if flag in given and given[flag] != stated and (stated or flag != "lora_alpha"):
                    raise BridgeError(f"{flag} contradicts {key} in the config of {adapter.origin}. Edit that instead.")


def _doubts(inputs: Inputs) -> Iterator[str]:
    """What the files around the weights say of the training, and the output would not have."""
    reading, base = inputs.reading, inputs.base
    trained = args_file.read(reading.settings_folder or base.path)
    used, revision = split_revision(reading.model or "")
    for name, origin in (pair for adapter in inputs.adapters if adapter.folder for pair in adapter.record.bases):
        repo_id, trained_at = split_revision(name)
        if trained_at and reading.source_is_model and (repo_id, trained_at) != (used, revision):
            yield f"{origin} gives the base as {name}, but the weights of {reading.model} are used."
    recorded = base.description.as_trained
    if trained.get("rope_scaling") and not (base.model.arch.rope.scaling or (recorded and recorded.arch.rope.scaling)):
        yield (
            f"args.json gives rope_scaling = {trained['rope_scaling']!r}, but {base.description.origin} has none. "
            "The config is used; add the scaling to it to serve the model as it was trained."
        )
