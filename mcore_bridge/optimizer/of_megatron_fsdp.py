"""The optimizer state in Megatron's `fsdp_dtensor`. Its weights are the masters."""

from collections import defaultdict
from typing import Any

from mcore_bridge.checkpoints import megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.live_names import LiveNames
from mcore_bridge.checkpoints.megatron_fsdp import as_sharded
from mcore_bridge.checkpoints.optimizer_state import MASTER, MOMENTS, OptimizerState, Run
from mcore_bridge.formats.files import parsing
from mcore_bridge.formats.fsdp.of_megatron import live_name, open_megatron_fsdp
from mcore_bridge.formats.torch_dist.container import Container
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.store import RenamedStore, Store
from mcore_bridge.optimizer.of_megatron import by_published_name, groups_of, rules_and_links
from mcore_bridge.optimizer.values import STEP, last_step, plain, require_adam, settings_of, value_in
from mcore_bridge.transforms.cast import CastStore

_STATE, _SETTINGS, _SCHEDULE = "state.", "param_to_group_meta.", "opt_param_scheduler."


def of_megatron_fsdp(checkpoint: Checkpoint) -> OptimizerState:
    saved = open_megatron_fsdp(origin := checkpoint.path)
    container, names = saved.container, LiveNames(checkpoint.model, saved.weights.tensors)
    by_kind = _tables(container, _STATE, by_last=True)
    require_adam(by_kind, origin)
    stored, files = container.tensors([key for role in MOMENTS for key in by_kind[role].values()])

    def sharded(live: Store) -> Store:
        return megatron.without_prefix(as_sharded(live, names, saved.args, origin))

    weights = sharded(saved.weights)
    near = {role: sharded(CastStore(RenamedStore(stored, by_kind[role]), FLOAT32)) for role in MOMENTS}
    rules, links = rules_and_links(checkpoint, weights)
    stores = by_published_name(near, weights, links, origin)
    with parsing(container.index, "optimizer state"):
        tables = _tables(container, _SETTINGS, by_last=False).values()
        groups = [{setting: _value(container, key) for setting, key in table.items()} for table in tables]
        steps = [*(group.get(STEP) for group in groups), *(_value(container, k) for k in by_kind[STEP].values())]
        keys = (key for key, _ in container.spans if key.startswith(_SCHEDULE))
        schedule = {key.removeprefix(_SCHEDULE): _value(container, key) for key in keys}
    run = Run(
        step=last_step(steps, origin),
        groups=groups_of([settings_of(group, origin) for group in groups], rules, stores[MASTER]),
        iteration=_value(container, "iteration"),
        samples=plain(saved.args.get("consumed_train_samples"), origin) or schedule.get("num_steps"),
        megatron_schedule=schedule or None,
    )
    return OptimizerState(stores, run, files)


def _tables(container: Container, part: str, by_last: bool) -> dict[str, dict[str, str]]:
    """The keys `optimizer.<part><parameter>.<field>`, by field and parameter or the other way round."""
    tables: dict[str, dict[str, str]] = defaultdict(dict)
    for key in dict.fromkeys(key for key, _ in container.spans if key.startswith("optimizer.") and part in key):
        parameter, _, field = key.partition(part)[2].rpartition(".")
        outer, inner = (field, live_name(parameter)) if by_last else (live_name(parameter), field)
        tables[outer][inner] = key
    return tables


def _value(container: Container, key: str) -> Any:
    return plain(value_in(container, key), container.index)
