"""Brings a checkpoint with Hugging Face names into the spelling of its family's published checkpoints."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import CountError
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description
from mcore_bridge.checkpoints.huggingface import EMBEDDING, HEAD
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.rules import Rule, copies_in
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store
from mcore_bridge.registry import Model

# transformers 5 fuses all experts in memory, and so in a trainer's state dict.
_OTHER_SPELLINGS = (
    *(
        partial(blocks.fused_experts, gate_up=f"{module}.gate_up_proj", down=f"{module}.down_proj")
        for module in ("mlp.experts", "block_sparse_moe.experts")
    ),
    partial(blocks.separate_experts, name="mlp.experts"),
)
_TRANSPOSED = partial(_OTHER_SPELLINGS[0], transposed=True)


def conform(checkpoint: Checkpoint) -> Checkpoint:
    """No value changes. Whatever still does not fit is left for the plan to name."""
    try:
        counted = checkpoint.description.held_against(checkpoint.weights.tensors.values(), checkpoint.path)
        checkpoint = replace(checkpoint, known_description=counted)
        model = checkpoint.model
    except CountError:
        raise
    except BridgeError:  # Tensors can be compared and listed without a family.
        return checkpoint
    account, description, family = checkpoint.account, checkpoint.description, model.family
    weights = account.skip_matching(checkpoint.weights, family.buffers, "a buffer that the model computes itself")
    weights = with_published_names(model, weights, account)
    if family.mtp and not model.arch.head:
        held = family.mtp.count_in(weights.tensors, model.arch)
        description = with_mtp_layers(description, held, checkpoint.path, account)
        model = description.model
        weights = _with_copies(model, weights, account)
    if model.arch.tied_embeddings:
        embedding = next(family.embedding(blocks.Scope(model.arch))).links[0].far.name
        for copy in {HEAD, EMBEDDING} - {embedding}:
            weights = account.skip_tied_copy(weights, copy, embedding, checkpoint.path)
    misread = checkpoint.misread or _has_square_transposed_experts(model, weights)
    if misread and not checkpoint.misread:
        account.warnings.append(
            f"{checkpoint.path} has its experts in transformers 4's order of axes, and was read so. transformers 5 "
            "would take the square one of their two matrices the wrong way round."
        )
    weights = _with_published_experts(model, weights, checkpoint.path, account)
    return replace(checkpoint, weights=weights, known_description=description, misread=misread)


def _has_square_transposed_experts(model: Model, weights: Store) -> bool:
    """The family's own rules are transposed for all other sizes."""
    layers = filter(blocks.Scope.has_experts, model.family.layers(model.arch))
    return model.family.transposed_experts and any(
        _holds(weights, _TRANSPOSED(layer)) and not _holds(weights, model.family.experts(layer)) for layer in layers
    )


def with_mtp_layers(description: Description, held: int, origin: Path, account: Account) -> Description:
    """transformers saves a config that counts these layers, and drops their weights. So the weights decide."""
    family, counted = description.model.family, description.model.arch.mtp_layers
    if family.mtp is None or held == counted or description.model.arch.head:
        return description
    key, config = family.mtp.count_key, description.config
    section = family.section if config.get(family.section or "") else None
    table = config[section] if section else config
    config = config | ({section: table | {key: held}} if section else {key: held})
    if key not in table:
        return replace(description, config=config)
    account.warnings.append(
        f"{description.origin} gives {key} = {counted}, but {origin} holds {held} layer(s) for multi-token "
        f"prediction. It is taken as {held}."
    )
    return description.with_config(config)


def with_published_names(model: Model, weights: Store, account: Account) -> Store:
    names = {name: name for name in weights.tensors}
    for pattern, published in model.family.aliases.items():
        names = {re.sub(pattern, published, name): stored for name, stored in names.items()}
    renamed = [stored for name, stored in names.items() if name != stored]
    if not renamed or len(names) < len(weights.tensors):
        return weights
    account.notes.append(f"Gave {some_of(renamed, 3)} the names that this family's checkpoints usually have.")
    return RenamedStore(weights, names)


def _with_copies(model: Model, weights: Store, account: Account) -> Store:
    copies = copies_in(model.rules)
    absent = {copy: name for copy, name in copies.items() if copy not in weights.tensors and name in weights.tensors}
    if not absent:
        return weights
    account.notes.append(f"A Hugging Face output has {some_of(absent)}, as copies of the model's own.")
    return RenamedStore(weights, {name: name for name in weights.tensors} | absent)


def _with_published_experts(model: Model, weights: Store, origin: Path, account: Account) -> Store:
    if model.arch.moe is None or model.arch.moe.biased:  # Those with biases have one spelling only.
        return weights
    found: list[Rule] = []
    wanted: list[Rule] = []
    spellings = (*_OTHER_SPELLINGS, _TRANSPOSED) if model.family.transposed_experts else _OTHER_SPELLINGS
    for layer in filter(blocks.Scope.has_experts, model.family.layers(model.arch)):
        if _holds(weights, model.family.experts(layer)):
            continue
        if spelling := next((spell for spell in spellings if _holds(weights, spell(layer))), None):
            found += spelling(layer)
            wanted += (rule for rule in model.family.experts(layer) if rule.expert is not None)
    if not found:
        return weights
    theirs = {link.far.name for rule in found for link in rule.links}
    experts = RenamedStore(weights, {name: name for name in weights.tensors if name in theirs})
    there, back = (Placement(rules, Layout(stacked=False)).correspondence() for rules in (found, wanted))
    account.notes.append(f"Regrouped {some_of(experts.tensors, 3)} as this family's published checkpoints have them.")
    return JoinedStore(
        RenamedStore(weights, {name: name for name in weights.tensors if name not in theirs}),
        back.far_view(there.near_view(experts, str(origin)), str(origin)),
    )


def _holds(weights: Store, rules: Iterator[Rule]) -> bool:
    """Judged by the first expert. Its two fused matrices are never both square, so the config fixes their axes."""
    first = islice((rule for rule in rules if rule.expert is not None and len(rule.shape) == 2), 2)
    wanted = (link.far for rule in first for link in rule.links)
    return all(far.name in weights.tensors and weights.tensors[far.name].shape == far.shape for far in wanted)
