"""Lays the state out as DeepSpeed's universal checkpoint, which loads at any ZeRO stage and number of ranks."""

from typing import Any

from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.optimizer_state import MASTER, ROLES, OptimizerState, Run
from mcore_bridge.errors import some_of
from mcore_bridge.formats.deepspeed import universal
from mcore_bridge.formats.deepspeed.folders import UNPARTITIONED_MODEL
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.formats.pickles import large_archive
from mcore_bridge.formats.pickles.archive_writer import saved
from mcore_bridge.formats.pickles.emit import Call
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store
from mcore_bridge.optimizer.in_memory import InMemory
from mcore_bridge.optimizer.values import Count

FOLDER = "deepspeed"
_VERSION = "0.20.3"  # the one that it was tried in; DeepSpeed refuses a checkpoint that names none
_MOST_GROUPS = 256  # Stages 1 and 2 load no state for a group past those that are listed.
_OF_STAGE_3 = "zero_pp_rank_0_mp_rank_00_model_states.pt"


def lay_out(source: Checkpoint, state: OptimizerState) -> tuple[Store, list[OutputFile]]:
    spelling = InMemory(source.model)
    run, held = spelling.run(state.run), {role: spelling.store(state.stores[role]) for role in ROLES}
    without_mtp = {link.far.name for rule in source.model.rules if "mtp" not in rule.key_prefix for link in rule.links}
    module = spelling.store(
        RenamedStore(source.weights, {name: name for name in source.weights.tensors if name in without_mtp})
    )
    trained = [name for name in held[MASTER].tensors if name in module.tensors]
    if others := held[MASTER].tensors.keys() - module.tensors.keys():
        source.account.warnings.append(
            f"transformers has no {some_of(sorted(others))}, so DeepSpeed gets none of them."
        )
    if run.other_steps:
        source.account.warnings.append(f"{some_of(run.other_steps)} had missed steps, and ZeRO has one count for all.")
    if untrained := [name for name, info in module.tensors.items() if name not in trained and info.dtype.is_float]:
        source.account.warnings.append(
            f"The run has no state for {some_of(untrained)}. DeepSpeed loads the output only if those of them that "
            "are parameters are frozen."
        )
    if len(rates := set(run.values_of("lr").values())) > 1:
        source.account.warnings.append(
            f"The run's groups had the learning rates {', '.join(map(str, sorted(rates)))}, and a universal checkpoint "
            "has one for all, so it got none. Set each group's after load_checkpoint."
        )
    step = Count("step", run.step)  # torch's Adam needs a tensor, and DeepSpeed's own a whole number.
    store = JoinedStore(
        step,
        *(RenamedStore(held[role], {f"{name}/{role}": name for name in trained}) for role in ROLES),
        RenamedStore(module, {f"{name}/module": name for name in module.tensors}),
    )
    tag = f"global_step{run.position}"
    home, files = f"{FOLDER}/{tag}", []
    for name in trained:
        folder = f"{home}/{universal.PARAMETERS}/{name}"
        files.append(large_archive.lay_out(f"{folder}/step.pt", step.tensors, lambda own: own["step"]))
        for role in ROLES:
            key, file = f"{name}/{role}", f"{folder}/{universal.MASTER if role == MASTER else role}.pt"
            files.append(
                large_archive.lay_out(file, {key: store.tensors[key]}, lambda own: {"param": own.popitem()[1]})
            )
    weights = {f"{name}/module": info for name, info in module.tensors.items()}
    for file in (UNPARTITIONED_MODEL, _OF_STAGE_3):
        files.append(large_archive.lay_out(f"{home}/{file}", weights, lambda own: _model_state(source, run, own)))
    files.append(OutputFile.holding(f"{home}/{universal.PARAMETERS}/{universal.SETTINGS}", saved(_settings(run))))
    source.account.notes.append(
        f"Give DeepSpeed's load_checkpoint the folder {FOLDER}/, with load_universal set. The schedule's shape, "
        "the betas and the weight decay are those that you give the new run."
    )
    return store, [*files, OutputFile.holding(f"{FOLDER}/latest_universal", tag.encode())]


def _settings(run: Run) -> dict[str, Any]:
    """Only a learning rate that all groups share, since ZeRO-3 gives every group the first one's settings.

    The step is a number, since ZeRO-3 would give one tensor to all its sub-groups, and each would count in it.
    """
    rates = set(run.values_of("lr").values())
    groups = [{"lr": rates.pop()} if len(rates) == 1 else {}] * _MOST_GROUPS
    inner = {"state": {0: {"step": run.step}}, "param_groups": groups}
    return {"ds_version": _VERSION, "param_groups": groups, "optimizer_state_dict": inner}


def _model_state(source: Checkpoint, run: Run, tensors: dict[str, Call]) -> dict[str, Any]:
    module = {name.removesuffix("/module"): tensor for name, tensor in tensors.items()}
    if source.model.arch.tied_embeddings:
        module["lm_head.weight"] = next(iter(module.values()))
    step, place = run.position, run.scheduler_steps
    return {
        "module": module,
        "optimizer": None,
        "lr_scheduler": {"last_epoch": place, "last_batch_iteration": place - 1, "lr_lambdas": []},  # for any of them
        "global_steps": step,
        "global_samples": run.samples or 0,
        "skipped_steps": step - run.step,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": _VERSION,
    }
