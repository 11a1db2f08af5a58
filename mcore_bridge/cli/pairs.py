"""Opens the two checkpoints that `verify` and `diff` compare."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace

from mcore_bridge.checkpoints import huggingface, megatron, mindspore
from mcore_bridge.checkpoints.checkpoint import SKIPPED, Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.sources import (
    ADAPTER_ITERATION,
    HUGGINGFACE_ENTRIES,
    detect_format,
    find,
    open_checkpoint,
    two_models,
)
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import is_same_file
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG
from mcore_bridge.formats.huggingface.hub import is_hub_id, locate
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.lora import ADAPTER_FORMATS, PEFT
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import JoinedStore, Store, total_bytes
from mcore_bridge.verify.report import ConfigDifference
from mcore_bridge.verify.settings import compare_settings

_WITH_OWN_FACTORS = (megatron.FORMAT, mindspore.FORMAT, ADAPTER_ITERATION)


def open_pair(flags: Namespace, merged: bool = False) -> list[Checkpoint]:
    """Both as they were trained. If `merged`, so is an adapter of any kind, in float32."""
    return [_as_trained(side, flags, merged) for side in _open_pair(flags, merged)]


def tensors_to_compare(sides: Sequence[Checkpoint], flags: Namespace, skip: Sequence[str]) -> list[Store]:
    first, second = sides
    for checkpoint in sides:
        if checkpoint.adapter:
            checkpoint.account.warnings.append(f"{checkpoint.path} holds an adapter too. Only its base is compared.")
    compared = [side.account.skip_matching(side.all_tensors, skip) for side in sides]
    if flags.optimizer_state:
        from mcore_bridge.optimizer.reading import states_to_compare

        compared = [JoinedStore(*pair) for pair in zip(compared, states_to_compare(first, second), strict=True)]
    if flags.skip and not any(SKIPPED in side.account.skipped for side in sides):
        first.account.warnings.append("--skip matches no tensor on either side.")
    if not any(total_bytes(store.tensors) for store in compared):
        cause = "--skip leaves out every tensor. Narrow it." if flags.skip else "They hold no values. Name others."
        raise BridgeError(f"There is nothing to compare in {first.path} and {second.path}. {cause}")
    if is_same_file(first.path, second.path):
        first.account.warnings.append(f"Both sides are {first.path}, which is compared with itself.")
    return compared


def format_of(name: str) -> str:
    """As `detect_format`, but it knows adapters too. A folder that holds a model is spared the look for one."""
    if is_hub_id(name):
        folder = locate(name, weights=False)
        return PEFT if (folder / ADAPTER_CONFIG).exists() and not (folder / CONFIG).exists() else detect_format(name)
    path = find(name, weights=False).path
    has_model = any((path / entry).exists() for entry in HUGGINGFACE_ENTRIES)
    if path.is_dir() and not has_model and ((path / ADAPTER_CONFIG).exists() or not (root_of(path) / CONFIG).exists()):
        from mcore_bridge.lora.sources import adapter_format, refuse_named_adapters

        refuse_named_adapters(path)
        return adapter_format(path) or detect_format(name)
    return detect_format(name)


def names_an_adapter(name: str) -> bool:
    return format_of(name) in ADAPTER_FORMATS


def _on_its_base(name: str, flags: Namespace) -> Checkpoint:
    """An adapter alone stands for the model that it makes of --model, or else of the base that it names."""
    from mcore_bridge.lora import bases, sources

    adapter = sources.open_adapter(name)
    assert adapter.folder is not None
    mcore_model, model = (None, flags.model) if flags.model else bases.base_of(adapter.folder)
    base = open_checkpoint(str(mcore_model or model), OpenOptions(fallback=model if mcore_model else None))
    return replace(sources.merged(base, [adapter], _given_alpha(flags), FLOAT32), path=adapter.folder)


def _given_alpha(flags: Namespace) -> dict[str, float]:
    return {} if flags.lora_alpha is None else {"lora_alpha": flags.lora_alpha}


def _as_trained(checkpoint: Checkpoint, flags: Namespace, any_kind: bool) -> Checkpoint:
    """The checkpoint with its own LoRA factors applied.

    Megatron's and MindFormers' factors are merged, as a conversion does. A state dict stands for its base.
    """
    if not checkpoint.adapter or not (any_kind or checkpoint.format in _WITH_OWN_FACTORS):
        return checkpoint
    from mcore_bridge.lora.sources import SavedAdapter, merged

    return merged(checkpoint, [SavedAdapter(checkpoint.adapter)], _given_alpha(flags), FLOAT32 if any_kind else None)


def differing_settings(first: Checkpoint, second: Checkpoint) -> list[ConfigDifference]:
    """The settings in which the two sides differ.

    Tensors can be compared without a config, or with one that no family reads.
    """
    try:
        return compare_settings(first, second)
    except BridgeError as error:
        ours, theirs = (side.known_description and side.known_description.config for side in (first, second))
        if ours != theirs:
            first.account.warnings.append(f"What the configs compute was not compared: {error}")
        return []


def _open_pair(flags: Namespace, adapters_too: bool) -> tuple[Checkpoint, Checkpoint]:
    """A side that carries no config borrows that of a Hugging Face side."""
    names = (flags.first, flags.second)
    opened = {}
    for name in names:
        if not is_hub_id(name) and (both := two_models(find(name, weights=False).path)):
            raise BridgeError(both)
    for name in names:
        if adapters_too and names_an_adapter(name):
            opened[name] = _on_its_base(name, flags)
        elif detect_format(name) == huggingface.FORMAT:
            opened[name] = open_checkpoint(name, OpenOptions(skip=flags.skip))
            if flags.model and not opened[name].known_description:
                opened[name] = open_checkpoint(name, OpenOptions(flags.model, skip=flags.skip))
    borrowed = next((checkpoint.known_description for checkpoint in opened.values()), None)
    first, second = (opened.get(name) or _open_converted(name, flags, borrowed) for name in names)
    return first, second


def _open_converted(name: str, flags: Namespace, borrowed: Description | None) -> Checkpoint:
    """Open a side that has names of its own. Its rules need all of the model's tensors, also those not compared."""
    options = open_options(flags, borrowed)
    try:
        return open_checkpoint(name, options)
    except BridgeError:
        if flags.skip and not getattr(flags, "logits", False):
            with suppress(BridgeError):
                return open_checkpoint(name, replace(options, skip=()))
        raise


def open_options(flags: Namespace, fallback: Description | None = None) -> OpenOptions:
    given = {option.name: getattr(flags, option.name) for option in fields(OpenOptions) if option.name in flags}
    return OpenOptions(**given, fallback=fallback)
