"""Finds the Hugging Face model in the state dict of whatever module a trainer wrapped around it."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mcore_bridge.checkpoints import peft_state, stacked_experts
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description, OpenOptions, PeftTensors
from mcore_bridge.checkpoints.conform import conform, with_mtp_layers, with_published_names
from mcore_bridge.checkpoints.huggingface import open_huggingface, tidy
from mcore_bridge.checkpoints.record import read_record
from mcore_bridge.checkpoints.settle import settle
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import state_dict
from mcore_bridge.formats.huggingface.hub import locate
from mcore_bridge.formats.huggingface.reader import holds_weights
from mcore_bridge.formats.safetensors import store_of
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store
from mcore_bridge.registry import Model

_BODY = re.compile(r"(|.*?\.)model\.(embed_tokens\.|layers\.\d+\.)")
_ENDS = re.compile(r"(|.*?\.)(model\.norm|lm_head)\.")
_OWN_MODULES = ("model.", "lm_head.", "score.", "transformer.")
_PASS_THE_BASE = "If they were frozen and left out, pass --model with the weights that training started from."


def prefixes_of(names: Collection[str]) -> list[str]:
    """What stands before the names of each language model here: `llm.`, say, or nothing."""
    for pattern in (_BODY, _ENDS):
        if found := {match[1] for name in names if (match := pattern.match(name))}:
            return sorted(found)
    return []


def open_trained(
    checkpoint: Checkpoint, options: OpenOptions, folders: Sequence[Path], *, complete: bool
) -> Checkpoint:
    """`checkpoint` has its weights as they were saved, and `folders` may hold its config.

    Unless it is known to be `complete`, the tensors that it lacks are taken to have been frozen.
    """
    account, origin = checkpoint.account, checkpoint.path
    description = _find_description(options, folders[0], account)
    stored = account.skip_matching(checkpoint.weights, options.skip)
    prefix = _choose_prefix(stored.tensors, origin)
    if prefix is None:  # Nothing here is a language model's, which the plan will say.
        return replace(checkpoint, weights=stored, known_description=description)
    weights, apart = _remove_prefix(stored, prefix, account)
    weights = account.skip_matching(weights, options.skip)
    weights, adapter = peft_state.split_adapter(weights, options.adapter_config, folders, origin, account)
    if any(map(stacked_experts.is_shard, weights.tensors)):
        weights = stacked_experts.split_shards(weights, origin)
        account.notes.append("Split XTuner's shards into separate experts.")
    weights = tidy(weights, description, (), account, origin)
    files = list(checkpoint.files)
    if description and _supported_model(description):
        counted = description.held_against(weights.tensors.values(), origin)
        if counted.fault and not complete:  # What was frozen is in the base.
            start = _frozen_base(f"{origin} lacks most tensors of the model in {description.origin}", options)
            counted = description.held_against(JoinedStore(start.weights, weights).tensors.values(), start.path)
        description = counted
    if description and (model := _supported_model(description)):
        weights = with_published_names(model, weights, account)
        if mtp := model.family.mtp:  # transformers does not build these layers, so their absence is no freezing.
            description = with_mtp_layers(description, mtp.count_in(weights.tensors, model.arch), origin, account)
        weights = stacked_experts.split_live_experts(weights, description.model, origin)
        names = dict.fromkeys(link.far.name for rule in description.model.rules for link in rule.links)
        if not complete and (missing := [name for name in names if name not in weights.tensors]):
            frozen, frozen_files = _frozen_weights(missing, adapter, options, origin)
            weights, files = JoinedStore(frozen, weights), [*files, *frozen_files]
            account.notes.append(
                f"Took what the checkpoint left out from {frozen_files[0].parent}: {some_of(missing)}."
            )
    if adapter:  # A resumed merge must notice a corrected alpha.
        files.append(peft_state.find_config(options.adapter_config, folders, origin))
    return replace(
        checkpoint, weights=weights, files=files, known_description=description, adapter=adapter, apart=apart
    )


def _find_description(options: OpenOptions, folder: Path, account: Account) -> Description | None:
    description = settle(read_record(folder), options, account)
    if description and options.num_labels:
        description = description.with_head(options.num_labels)
    if description is None or description.config.get("moe_implementation") != "shard":
        return description
    config = {key: value for key, value in description.config.items() if key not in stacked_experts.SHARD_SETTINGS}
    return description.with_config(config)


def _supported_model(description: Description) -> Model | None:
    """Tensors can be inspected and compared without one. A conversion reports why there is none."""
    with suppress(BridgeError):
        return description.model
    return None


def _choose_prefix(names: Collection[str], origin: Path) -> str | None:
    prefixes = prefixes_of(names)

    def having(test: Callable[[str], bool]) -> list[str]:
        return [p for p in prefixes if any(name.startswith(f"{p}model.") and test(name) for name in names)]

    # An encoder may name its layers as a language model does, but it has no token embedding.
    if len(prefixes) > 1 and having(lambda name: ".embed_tokens." in name):
        prefixes = having(lambda name: ".embed_tokens." in name or peft_state.is_factor(name))
    if len(prefixes) > 1:
        raise BridgeError(
            f"{origin} holds several language models, under {some_of(map(repr, prefixes))}. "
            f"Leave all but one out, as in --skip '{prefixes[-1]}*'."
        )
    return prefixes[0] if prefixes else None


def _remove_prefix(stored: Store, prefix: str, account: Account) -> tuple[Store, Store | None]:
    """The language model's tensors, and all others under the names that they have."""
    own = tuple(prefix + module for module in _OWN_MODULES)
    inside = {name.removeprefix(prefix): name for name in stored.tensors if name.startswith(own)}
    outside = {name: name for name in stored.tensors if not name.startswith(own)}
    if wrapper := prefix.removesuffix(peft_state.PEFT_PREFIX):
        account.notes.append(f"Removed the prefix `{wrapper}` from the tensor names.")
    return RenamedStore(stored, inside), RenamedStore(stored, outside) if outside else None


def _frozen_base(problem: str, options: OpenOptions) -> Checkpoint:
    name = next((name for name in (options.model, options.fallback) if isinstance(name, str)), None)
    if name is None:
        raise BridgeError(f"{problem}. {_PASS_THE_BASE}")
    path = locate(name, weights=True)
    if holds_weights(path):
        return conform(open_huggingface(path, OpenOptions(dequantise_to=options.dequantise_to)))
    if not state_dict.holds_bin_files(path):
        raise BridgeError(f"{problem}, and {path} has no weights. {_PASS_THE_BASE}")
    saved, own = state_dict.read_folder(path), Description.of_folder(path)
    if own.quantization:
        raise BridgeError(f"{problem}, and {path} is quantised. {_PASS_THE_BASE}")
    return conform(
        Checkpoint("", path, tidy(store_of(saved.entries, path), own, (), Account(), path), saved.files, own)
    )


def _frozen_weights(
    missing: Sequence[str],
    adapter: PeftTensors | None,
    options: OpenOptions,
    origin: Path,
) -> tuple[Store, Sequence[Path]]:
    start = _frozen_base(f"{origin} lacks {some_of(missing)}", options)
    base = start.weights
    if adapter:  # A new head is in no base model, and the adapter replaces it whole anyway.
        tuned = {name.removeprefix(peft_state.PEFT_PREFIX): name for name in adapter.tensors.tensors}
        base = JoinedStore(RenamedStore(adapter.tensors, tuned), base)
    if absent := [name for name in missing if name not in base.tensors]:
        raise BridgeError(f"Neither {origin} nor {start.path} has {some_of(absent)}. {_PASS_THE_BASE}")
    return RenamedStore(base, {name: name for name in missing}), start.files
