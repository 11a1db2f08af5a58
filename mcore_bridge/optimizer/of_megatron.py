"""The optimizer state in a torch_dist checkpoint, in each of the kinds that Megatron writes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mcore_bridge.checkpoints import megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.optimizer_state import (
    BRIDGES_RECORD,
    MASTER,
    MOMENTS,
    RECORD,
    ROLES,
    Group,
    OptimizerState,
    Run,
)
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import parsing
from mcore_bridge.formats.pickles import archive_reader
from mcore_bridge.formats.torch_dist.container import Container, open_container
from mcore_bridge.formats.torch_dist.reader import TorchDist, open_torch_dist
from mcore_bridge.mapping.boxes import Box, intersect, volume
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.layout import EMBEDDING_KEY, HEAD_KEY, Layout, Placement
from mcore_bridge.mapping.links import Link
from mcore_bridge.mapping.rules import Rule
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store
from mcore_bridge.optimizer.buckets import BUCKET, Chunk, Unbucketing
from mcore_bridge.optimizer.pieces import Piece, PieceStore, of_fragments
from mcore_bridge.optimizer.proof import Proven
from mcore_bridge.optimizer.values import STEP, WEIGHTS_ALONE, last_step, plain, require_adam, settings_of
from mcore_bridge.transforms.cast import CastStore

_BY_PARAMETER = re.compile(r"(?:.*\.)?optimizer\.state\.(?P<kind>\w+)\.(?P<key>.+)")
_MASTERS = ("param", "fp32_param")
_SHIFTED = "megatron-core 0.15 to 0.19 shift the `fully_reshardable` state of a run that has several buckets."


def decays(rule: Rule) -> bool:
    """Megatron exempts vectors, and so norms and biases."""
    return len(rule.shape) > 1


def kind_of_state(names: Sequence[str]) -> str | None:
    if any(map(BUCKET.fullmatch, names)):
        return "dp_reshardable"
    return "by parameter" if any(map(_BY_PARAMETER.fullmatch, names)) else None


def of_megatron(checkpoint: Checkpoint) -> OptimizerState:
    saved, origin = open_torch_dist(checkpoint.path), checkpoint.path
    container, weights = open_container(origin), megatron.without_prefix(saved.weights)
    prefix = next(iter(saved.weights.tensors)).removesuffix(next(iter(weights.tensors)))
    rules, links = rules_and_links(checkpoint, weights)
    matches = [
        found for name in saved.training_state if (found := BUCKET.fullmatch(name) or _BY_PARAMETER.fullmatch(name))
    ]
    if not matches and any(".param_state/" in name for name, _ in container.spans):
        raise BridgeError(
            f"{origin} has its optimizer state as `dp_zero_gather_scatter`, which is not read. Save the run again "
            f"with --dist-ckpt-optim-fully-reshardable. {WEIGHTS_ALONE}"
        )
    require_adam({match["kind"] for match in matches} - {*_MASTERS}, origin)
    holders, files = container.tensors([match[0] for match in matches if match["kind"] != STEP], clipped=True)
    if narrow := [name for name, info in holders.tensors.items() if info.dtype != FLOAT32]:
        raise BridgeError(
            f"{origin} holds {narrow[0]} in {holders.tensors[narrow[0]].dtype}, as the precision-aware optimizer does, "
            f"and only float32 state can be proven and carried. {WEIGHTS_ALONE}"
        )
    covered: dict[str, list[Box]] | None = None
    near: dict[str, Store]
    if is_bucketed := kind_of_state(list(holders.tensors)) == "dp_reshardable":
        pieces = _in_buckets(container, holders, weights, prefix, links)
        shapes = {name: info.shape for name, info in weights.tensors.items()}
        near = {role: PieceStore(holders, pieces, shapes, "param" if role == MASTER else role) for role in ROLES}
        covered = defaultdict(list)
        for piece in pieces:
            covered[piece.name].append(piece.box)
    else:
        near = _by_parameter(holders, weights, prefix, origin)
    cause = "Its files may be of different saves." if is_bucketed else _SHIFTED
    near[MASTER] = Proven(near[MASTER], weights, origin, cause)
    stores = by_published_name(near, weights, links, origin, covered)
    if (origin / RECORD).exists():  # Ours has zeros for what was frozen.
        run = Run.read(origin / RECORD)
        kept = {name: name for group in run.groups for name in group.tensors if name in stores[MASTER].tensors}
        return OptimizerState({role: RenamedStore(own, kept) for role, own in stores.items()}, run, files)
    return OptimizerState(stores, _run(saved, container, rules, stores[MASTER]), files)


def rules_and_links(checkpoint: Checkpoint, weights: Store) -> tuple[Sequence[Rule], Correspondence]:
    """`weights` have the names of the sharded state dict."""
    rules = checkpoint.model.spelled(checkpoint.respellings, megatron.has_swift_rows(weights.tensors)).rules
    return rules, Placement(rules, Layout.detect(rules, weights.tensors)).correspondence(weights.tensors)


def by_published_name(
    near: Mapping[str, Store],
    weights: Store,
    links: Correspondence,
    origin: object,
    covered: Mapping[str, list[Box]] | None = None,
) -> dict[str, Store]:
    """Each role's store. `covered` has the parts of each tensor that have state, if that may not be all of it."""
    trained = {name: name for name in near[MOMENTS[0]].tensors}
    # Where the weights are float32, the optimizer steps them and keeps no copy.
    masters = JoinedStore(CastStore(RenamedStore(weights, trained), FLOAT32), near.get(MASTER) or JoinedStore())
    links = _of_trained(links, trained, covered, origin)
    stores = {role: replace(links, offsets={}).far_view(near[role], str(origin)) for role in MOMENTS}
    return stores | {MASTER: links.far_view(masters, str(origin), dict.fromkeys(links.offsets, FLOAT32))}


def _in_buckets(
    container: Container, holders: Store, weights: Store, prefix: str, links: Correspondence
) -> list[Piece]:
    masters = [name for name in holders.tensors if name.endswith(".param")]
    if not masters:
        raise BridgeError(f"{container.index.parent} has no master weights to tell its buckets by. {WEIGHTS_ALONE}")
    floats = (name for name, info in weights.tensors.items() if info.dtype.is_float)
    chunks = [Chunk(name, box) for name in floats for box in container.boxes(prefix + name)]
    first_padding = {window.name: window.box[0].start for window in links.padding}
    padding = {c for c in chunks if c.name in first_padding and c.box[0].start >= first_padding[c.name]}
    cuts = {name: {box[0].stop for box in container.boxes(name)} for name in masters}
    return Unbucketing(weights, chunks, holders, container.index.parent).pieces(cuts, padding)


def _by_parameter(holders: Store, weights: Store, prefix: str, origin: object) -> dict[str, Store]:
    whole: dict[str, dict[str, str]] = {role: {} for role in ROLES}
    pieces: dict[str, list[Piece]] = {role: [] for role in ROLES}
    for name, info in holders.tensors.items():
        match = _BY_PARAMETER.fullmatch(name)
        assert match is not None
        role, key = MASTER if match["kind"] in _MASTERS else match["kind"], match["key"].removeprefix(prefix)
        if key not in weights.tensors:
            raise BridgeError(f"{origin} has optimizer state for {key}, and no such weight. {WEIGHTS_ALONE}")
        if info.shape == (shape := weights.tensors[key].shape):
            whole[role][key] = name
        elif fragments := of_fragments(key, shape, name, info.shape):
            pieces[role] += fragments
        else:
            raise BridgeError(
                f"{origin} has {name} as {info}, but its weight has the shape {list(shape)}. {WEIGHTS_ALONE}"
            )
    shapes = {name: info.shape for name, info in weights.tensors.items()}
    return {r: JoinedStore(RenamedStore(holders, whole[r]), PieceStore(holders, pieces[r], shapes, r)) for r in ROLES}


def _of_trained(
    links: Correspondence, trained: Mapping[str, str], covered: Mapping[str, list[Box]] | None, origin: object
) -> Correspondence:
    """The links of what has state. Some layers of a stacked tensor may be frozen."""
    partly = {
        name
        for name, shape in {link.near.name: link.near.shape for link in links.links}.items()
        if covered is not None
        and name in covered
        and sum(map(volume, covered[name])) < volume(tuple(map(range, shape)))
    }
    kept: list[Link] = []
    frozen: list[Link] = []
    for link in (link for link in links.links if link.near.name in trained and link.far.name not in links.copies):
        size = held = volume(link.near.box)
        if covered is not None and link.near.name in partly:
            held = sum(volume(part) for box in covered[link.near.name] if (part := intersect(box, link.near.box)))
        if held not in (0, size):
            raise BridgeError(f"{origin} has optimizer state for only a part of {link.far.name}. {WEIGHTS_ALONE}")
        (kept if held else frozen).append(link)
    if both := {link.far.name for link in kept} & {link.far.name for link in frozen}:
        raise BridgeError(f"{origin} has optimizer state for only a part of {some_of(sorted(both))}. {WEIGHTS_ALONE}")
    unused = [*(window for window in links.blanks if window.name in trained), *(link.near for link in frozen)]
    names = {link.far.name for link in kept}
    return Correspondence(kept, unused, offsets={name: own for name, own in links.offsets.items() if name in names})


def _run(saved: TorchDist, container: Container, rules: Sequence[Rule], trained: Store) -> Run:
    origin = saved.folder
    with parsing(origin, "optimizer state"):
        objects = [
            container.saved_object(name)[0] for name, _ in container.spans if name.endswith(".optimizer/shard_0_1")
        ]
        tables = [table for own in (saved.common.get("optimizer"), *objects) for table in _tables(own)]
        groups = [group for table in tables for group in table["param_groups"]]
        steps = [*(group.get(STEP) for group in groups), *(t.get("state", {}).get("common_step") for t in tables)]
        schedule = saved.common.get("opt_param_scheduler")
        if BRIDGES_RECORD in container.entries:
            record = _bridges_record(container)
            steps, schedule = list(record["steps"].values()), record["scheduler"]
        schedule = plain(schedule, origin)
    is_megatrons = bool(schedule) and "num_steps" in schedule
    return Run(
        step=last_step(plain(steps, origin), origin),
        groups=groups_of([settings_of(group, origin) for group in groups], rules, trained),
        iteration=plain(saved.common.get("iteration"), origin),
        samples=plain(saved.args.get("consumed_train_samples"), origin)
        or (schedule["num_steps"] if is_megatrons else None),
        megatron_schedule=schedule if is_megatrons else None,
        torch_schedule=None if is_megatrons else schedule,
    )


def _tables(value: Any, depth: int = 3) -> list[dict[str, Any]]:
    """Each optimizer's own state dict, within Megatron's wrappers and chains."""
    if isinstance(value, dict) and "param_groups" in value:
        return [value]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [table for own in inner for table in _tables(own, depth - 1)] if depth else []


def _bridges_record(container: Container) -> Any:
    """Its bytes are those of a file of torch's."""
    return archive_reader.load(*container.place_of_values(BRIDGES_RECORD))


def groups_of(saved: Sequence[dict[str, Any]], rules: Sequence[Rule], trained: Store) -> list[Group]:
    """Megatron lists no group's parameters, so its own rule does. A `Bridge` saves no groups at all."""
    alike = [{**own, "is_expert_parallel": False} for own in saved]
    settings = list({repr(sorted(own.items())): own for own in alike}.values()) or [{}]
    members: list[dict[str, None]] = [{} for _ in settings]
    for rule in rules:
        at_an_end = rule.key in (EMBEDDING_KEY, HEAD_KEY)
        fit = [
            (
                bool(own.get("wd_mult")) == decays(rule),
                bool(own.get("is_decoupled_lr")) == at_an_end,
                own.get("lr_mult") == 1,
            )
            for own in settings
        ]
        members[fit.index(max(fit))] |= {link.far.name: None for link in rule.links if link.far.name in trained.tensors}
    return [Group(own, list(names)) for own, names in zip(settings, members, strict=True)]
