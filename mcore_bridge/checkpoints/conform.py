"""Brings a checkpoint with Hugging Face names into the spelling of its family's published checkpoints."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from mcore_bridge.architecture import blocks
from mcore_bridge.architecture.config import CountError
from mcore_bridge.architecture.qkv_apart import fused_qkv_of, with_parts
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
        for module in ("mlp.experts", "block_sparse_moe.experts", "ffn.experts", "moe.experts")
    ),
    # Quantisers take them apart, as in the FP8 release of Llama 4.
    *(partial(blocks.separate_experts, name=f"{block}experts") for block in ("mlp.", "feed_forward.", "")),
)
_WITHOUT_A_GATE = tuple(
    partial(blocks.fused_experts, gate_up=f"{module}.up_proj", down=f"{module}.down_proj")
    for module in ("mlp.experts", "mixer.experts")
)
_TRANSPOSED = partial(_OTHER_SPELLINGS[0], transposed=True)
_MATRICES = frozenset({"linear_fc1.weight", "linear_fc2.weight"})


def conform(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint under the names and layout that its family's rules expect.

    No value changes. Whatever still does not fit is left for the plan to name.
    """
    try:
        counted = checkpoint.description.held_against(checkpoint.weights.tensors.values(), checkpoint.path)
        checkpoint = replace(checkpoint, known_description=counted)
        family = checkpoint.model.family
    except CountError:
        raise
    except BridgeError:  # Tensors can be compared and listed without a family.
        return checkpoint
    checkpoint = in_published_spelling(checkpoint)
    account, model = checkpoint.account, checkpoint.model
    weights = _with_copies(model, checkpoint.weights, account) if family.mtp else checkpoint.weights
    if model.arch.tied_embeddings:
        embedding = next(family.embedding(blocks.Scope(model.arch))).links[0].far.name
        for copy in {family.published(HEAD), EMBEDDING} - {embedding}:
            weights = account.skip_tied_copy(weights, copy, embedding, checkpoint.path)
    return replace(checkpoint, weights=weights)


def in_published_spelling(checkpoint: Checkpoint) -> Checkpoint:
    """The part of `conform` that also takes some of a model's tensors, and so tells which are missing."""
    account, description, model = checkpoint.account, checkpoint.description, checkpoint.model
    weights = account.skip_matching(checkpoint.weights, model.family.buffers, "a buffer that the model computes itself")
    weights = _with_published_names(model, weights, account)
    for block in model.arch.blocks:
        unused = list(block.unused_tensors(model.family.prefix))
        weights = account.skip_matching(weights, unused, f"of no use to {block.title}") if unused else weights
    if mtp := model.family.mtp:
        description = with_mtp_layers(description, mtp.count_in(weights.tensors, model.arch), checkpoint.path, account)
        model = description.model
    misread = checkpoint.misread or _has_square_transposed_experts(model, weights)
    if misread and not checkpoint.misread:
        account.warnings.append(
            f"{checkpoint.path} has its experts in transformers 4's order of axes, and was read so. transformers 5 "
            "would take the square one of their two matrices the wrong way round."
        )
    weights = with_published_experts(model, weights, checkpoint.path, account)
    if fused_qkv_of(model.family, model.arch) or any(block.joined_in_memory for block in model.arch.blocks):
        weights = _with_published_parts(model, weights, checkpoint.path, account)
    return replace(checkpoint, weights=weights, known_description=description, misread=misread)


def _with_published_parts(model: Model, weights: Store, origin: Path, account: Account) -> Store:
    spelled = ((rule, with_parts(rule, model.family, model.arch)) for rule in model.rules)
    held = [
        (ours, apart) for ours, apart in spelled if apart is not ours and apart.links[0].far.name in weights.tensors
    ]
    if not held:
        return weights
    if whole := [ours.in_memory.name for ours, _ in held if ours.in_memory]:
        account.notes.append(f"Split {some_of(dict.fromkeys(whole), 3)}, as published.")
    else:
        fused = fused_qkv_of(model.family, model.arch)
        account.notes.append(f"Joined q_proj, k_proj and v_proj into {fused}, as published.")
    return regroup_experts(weights, [apart for _, apart in held], [ours for ours, _ in held], origin)


def _has_square_transposed_experts(model: Model, weights: Store) -> bool:
    """Whether the stacked experts are square and stored transposed.

    The family's own rules are transposed for all other sizes.
    """
    layers = filter(blocks.Scope.has_experts, model.family.layers(model.arch))
    return model.family.transposed_experts and any(
        _held(weights, _TRANSPOSED(layer)) and not _held(weights, model.family.experts(layer)) for layer in layers
    )


def with_mtp_layers(description: Description, held: int, origin: Path, account: Account) -> Description:
    """The checkpoint with as many layers for multi-token prediction as it has weights for.

    transformers saves a config that counts these layers, and drops their weights. So the weights decide.
    """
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


def _with_published_names(model: Model, weights: Store, account: Account) -> Store:
    names = {model.family.published(name): name for name in weights.tensors}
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


def with_published_experts(model: Model, weights: Store, origin: object, account: Account) -> Store:
    """The weights, with the experts stacked or apart as the family's files have them."""
    if model.arch.moe is None or model.arch.moe.biased:
        return weights
    found: list[Rule] = []
    wanted: list[Rule] = []
    spellings = (*_OTHER_SPELLINGS, _TRANSPOSED) if model.family.transposed_experts else _OTHER_SPELLINGS
    spellings = spellings if model.arch.activation.gated else _WITHOUT_A_GATE
    for layer in filter(blocks.Scope.has_experts, model.family.layers(model.arch)):
        lacking = _MATRICES - _held(weights, model.family.layer_rules(layer))
        for spell in spellings:
            if lacking and (keys := lacking & _held(weights, spell(layer))):
                found += (rule for rule in spell(layer) if rule.key in keys)
                wanted += (rule for rule in model.family.layer_rules(layer) if rule.key in keys)
                lacking -= keys
    if not found:
        return weights
    theirs = {link.far.name for rule in found for link in rule.links}
    names = some_of((name for name in weights.tensors if name in theirs), 3)
    account.notes.append(f"Regrouped {names} as this family's published checkpoints have them.")
    return regroup_experts(weights, found, wanted, origin)


def regroup_experts(weights: Store, found: Sequence[Rule], wanted: Sequence[Rule], origin: object) -> Store:
    """The weights, with the tensors of the `found` rules in the spelling of the `wanted` ones."""
    theirs = {link.far.name for rule in found for link in rule.links}
    experts = RenamedStore(weights, {name: name for name in weights.tensors if name in theirs})
    there, back = (Placement(rules, Layout(stacked=False)).correspondence() for rules in (found, wanted))
    rest = RenamedStore(weights, {name: name for name in weights.tensors if name not in theirs})
    regrouped = back.far_view(there.near_view(experts, str(origin)), str(origin))
    if twice := sorted(rest.tensors.keys() & regrouped.tensors.keys()):
        raise BridgeError(f"{origin} holds {twice[0]} both alone and in a stack of experts. Save only one of the two.")
    return JoinedStore(rest, regrouped)


def _held(weights: Store, rules: Iterator[Rule]) -> set[str]:
    """Which of the experts' two matrices are here in this spelling, judged by the first expert. One may be frozen.

    The two fused matrices are never both square, so the config fixes their axes.
    """
    first = list(islice((rule for rule in rules if rule.expert is not None and len(rule.shape) == 2), 2))
    here = [rule for rule in first if all(link.far.name in weights.tensors for link in rule.links)]
    fits = all(weights.tensors[link.far.name].shape == link.far.shape for rule in here for link in rule.links)
    return {rule.key for rule in here if fits}
