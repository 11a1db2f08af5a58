"""The state as Megatron's `fully_reshardable`, which loads at any TP, PP and DP."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mcore_bridge.checkpoints.checkpoint import Account
from mcore_bridge.checkpoints.megatron import Resumable
from mcore_bridge.checkpoints.optimizer_state import (
    MASTER,
    RECORD,
    ROLES,
    SETTINGS,
    Group,
    OptimizerState,
    Run,
    state_key,
)
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.mapping.correspondence import Correspondence
from mcore_bridge.mapping.dtypes import FLOAT32
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, TensorInfo, ZeroStore
from mcore_bridge.optimizer.of_megatron import decays
from mcore_bridge.optimizer.values import WEIGHTS_ALONE
from mcore_bridge.registry import Model
from mcore_bridge.transforms.cast import CastStore

_SHARDING = "fully_reshardable"
_MATCHED_BY = {"wd_mult": 1.0, "lr_mult": 1.0, "is_decoupled_lr": False, "default_config": True}


def resumable(
    state: OptimizerState, model: Model, weights: Store, layout: Layout, chained: bool, account: Account
) -> Resumable:
    """`chained`: the experts have an optimizer of their own, as they do with expert parallelism."""
    run, placement = state.run, Placement(model.rules, layout)
    links, trained = placement.correspondence(), state.stores[MASTER].tensors
    # Buffers are left out, and so is all else that steers a choice and was not trained.
    is_parameter = {
        n: n in trained or (info.dtype.is_float and n not in links.never_rounded) for n, info in weights.tensors.items()
    }
    keys = {link.near.name for link in links.links if is_parameter.get(link.far.name)} | {w.name for w in links.zeros}
    own = [link for link in links.links if link.near.name in keys and link.far.name not in links.copies]
    frozen = {link.far.name: link.far.name for link in own if link.far.name not in trained}
    if frozen:
        account.warnings.append(
            f"{some_of(frozen)} had no optimizer state, and got moments of zero, since Megatron-LM asks for some. "
            "Keep them frozen."
        )
    moments = Correspondence(own, [window for window in links.blanks if window.name in keys])
    zeros = ZeroStore({name: TensorInfo(weights.tensors[name].shape, FLOAT32) for name in frozen})
    stores = []
    for role in ROLES:
        filler = CastStore(RenamedStore(weights, frozen), FLOAT32) if role == MASTER else zeros
        view = replace(moments, offsets=links.offsets) if role == MASTER else moments
        near = view.near_view(JoinedStore(state.stores[role], filler), "The optimizer state")
        stores.append(RenamedStore(near, {_key(role, name): name for name in near.tensors}))
    places = [
        place._replace(name=_key(role, place.name))
        for role in ROLES
        for place in placement.places
        if place.name in keys
    ]
    # For a run without the distributed optimizer.
    aliases = {_key("fp32_param", name): _key(MASTER, name) for name in sorted(keys)}
    groups = _groups(run, model, account)
    optimizers = [_optimizer(groups, run.step, is_expert) for is_expert in (False, True)]
    common = {
        "optimizer": dict(enumerate(optimizers)) if chained else optimizers[0],
        "opt_param_scheduler": _schedule(run, groups[0], account),
    }
    args = {"no_save_optim": False, "consumed_train_samples": run.samples or 0}
    content = {"distrib_optim_sharding_type": _SHARDING}
    record = OutputFile.holding(RECORD, run.as_bytes())
    return Resumable(run.position, JoinedStore(*stores), places, aliases, common, args, content, [record])


def with_limits(run: Run, limits: Mapping[str, float]) -> Run:
    """The run with this peak or floor. Megatron takes both from the saved groups, whatever its flags say."""
    if run.megatron_schedule or not has_settings(run) or any("wd_mult" in group.settings for group in run.groups):
        raise BridgeError("--lr and --min_lr are for another trainer's run, and this is Megatron's. Leave them out.")
    for own in (_limits({**group.settings, **limits}) for group in run.groups):
        if own["min_lr"] > own["max_lr"]:
            raise BridgeError(f"--min_lr is above the peak learning rate of {own['max_lr']}. Lower it, or raise --lr.")
    return replace(run, groups=[Group({**group.settings, **limits}, group.tensors) for group in run.groups])


def _limits(settings: Mapping[str, Any]) -> dict[str, float]:
    peak = settings.get("max_lr", settings.get("initial_lr") or settings["lr"])
    return {"max_lr": peak, "min_lr": settings.get("min_lr", 0.0)}


def padding_warnings(model: Model, tensor_parallel: int) -> list[str]:
    if (rows := model.arch.vocab_size) % tensor_parallel == 0:
        return []
    return [
        f"TP {tensor_parallel} does not divide the vocabulary of {rows:,}, so Megatron-LM pads it, and its loss starts "
        "higher. A model of Bridge.build_model masks the padding."
    ]


def has_settings(run: Run) -> bool:
    """The `Bridge` leaves them to the training code, and Megatron-LM cannot go on without them."""
    return all(key in group.settings for group in run.groups for key in SETTINGS)


def flags(run: Run, model: Model, tensor_parallel: int) -> dict[str, Any]:
    """Megatron-LM's settings, with which it goes on."""
    (main, *_), iteration = _groups(run, model, Account()), run.position
    settings: dict[str, Any] = {"use_distributed_optimizer": True}
    if not padding_warnings(model, tensor_parallel):  # Rows of padding would get a share of the probability.
        settings["padded_vocab_size"] = model.arch.vocab_size
    settings |= {"lr": main["max_lr"], "min_lr": main["min_lr"], "weight_decay": main["weight_decay"]}
    settings |= {"adam_beta1": main["betas"][0], "adam_beta2": main["betas"][1], "adam_eps": main["eps"]}
    if run.samples and run.samples % iteration == 0:
        settings["global_batch_size"] = run.samples // iteration
    if run.megatron_schedule:
        return settings | {"use_checkpoint_opt_param_scheduler": True}
    constant = {"lr_decay_style": "constant"} if main["lr"] == main["max_lr"] and not main["min_lr"] else {}
    return settings | constant | {"override_opt_param_scheduler": True}


def _key(role: str, name: str) -> str:
    return state_key("param" if role == MASTER else role, name)


def _groups(run: Run, model: Model, account: Account) -> list[dict[str, Any]]:
    """Megatron's, with that of most matrices first. It gives them their parameters by a rule of its own."""
    decayed = {link.far.name: decays(rule) for rule in model.rules for link in rule.links}
    by_size = sorted(run.groups, key=lambda group: -sum(decayed.get(name, False) for name in group.tensors))
    main = dict(by_size[0].settings)
    if run.other_steps:
        account.warnings.append(f"{some_of(run.other_steps)} had missed steps, and Megatron has one count for all.")
    if "wd_mult" in main:
        return [dict(group.settings) for group in by_size]
    if not has_settings(run):
        account.warnings.append(
            "The run did not save its optimizer's settings, so only Bridge.load_checkpoint can go on from the output."
        )
        return [main]
    if main.get("decoupled_weight_decay") is False and main["weight_decay"]:
        raise BridgeError(
            f"The run's Adam adds its weight decay to the gradient, and Megatron's is AdamW. {WEIGHTS_ALONE}"
        )
    _warn_of_changes(run.groups, main, decayed, account)
    shared = {key: main[key] for key in SETTINGS} | _limits(main)
    return [_MATCHED_BY | shared, _MATCHED_BY | shared | {"wd_mult": 0.0, "weight_decay": 0.0}]


def _warn_of_changes(
    groups: Sequence[Group], main: Mapping[str, Any], decayed: Mapping[str, bool], account: Account
) -> None:
    for key in SETTINGS:
        changed = [
            name
            for group in groups
            for name in group.tensors
            if group.settings.get(key) != (main[key] if decayed.get(name) or key != "weight_decay" else 0)
        ]
        if changed:
            rule = "decays all matrices alike, and no vector" if key == "weight_decay" else f"has one {key} for all"
            account.warnings.append(f"Megatron {rule}, so {some_of(changed)} will have another {key} than they had.")


def _optimizer(groups: list[dict[str, Any]], step: int, is_expert: bool) -> dict[str, Any]:
    """One state dict for the distributed optimizer, and for those of half and of full precision."""
    counted = {"is_expert_parallel": is_expert, "step": step, "bias_correction": True}
    inner = {
        "param_groups": [
            {key: tuple(v) if key == "betas" else v for key, v in group.items()} | counted for group in groups
        ],
        "state": {"common_step": float(step)},
    }
    return {"optimizer": inner, **inner, "param_state_sharding_type": _SHARDING}


def _schedule(run: Run, main: Mapping[str, Any], account: Account) -> dict[str, Any]:
    if run.megatron_schedule:
        return dict(run.megatron_schedule)
    place, limits = run.samples or run.position, {key: main.get(key, 0.0) for key in ("max_lr", "min_lr")}
    if has_settings(run):
        account.warnings.append(
            f"The run recorded its place in the schedule, but not its shape. Its last learning rate was {main['lr']}. "
            f"Give Megatron the run's own warm-up and decay. The peak of {limits['max_lr']} and the floor of "
            f"{limits['min_lr']} are in the checkpoint, where Megatron-LM's flags cannot change them: for others, "
            "convert with --lr and --min_lr."
            + ("" if run.samples else " Megatron counts the place in samples, so convert with --global_batch_size.")
        )
    return limits | {
        "lr_decay_style": "constant",
        "lr_warmup_steps": 0,
        "lr_decay_steps": place + 1,
        "num_steps": place,
    }
