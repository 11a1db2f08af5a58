"""Megatron's router, with its bias kept whole and its groups judged as the model wants."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter

from mcore_bridge.architecture.definition import Architecture, ExpertGroups
from mcore_bridge.architecture.routing import HashRouting
from mcore_bridge.errors import BridgeError
from mcore_bridge.modeling.blocks import layers_with


def complete_model(block: HashRouting, model: Any, arch: Architecture) -> None:
    for _, layer in layers_with(block, model, "mlp"):
        layer.mlp.router.tid2eid = layer.mlp.router.tid2eid.long()  # as in the release, and so in an export


class Router(TopKRouter):
    def __init__(self, *args: Any, groups: ExpertGroups | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if groups and groups.judged_by != self.topk // groups.chosen:
            self._choose_by(_GroupChoice(groups))
        elif self.enable_expert_bias and self.score_function == "softmax":
            self._choose_by(_BiasedSoftmaxChoice(self))

    def _choose_by(self, choice: Any) -> None:
        if self.config.moe_router_fusion or self.config.moe_enable_routing_replay:
            raise BridgeError(
                "This model chooses its experts in another way than Megatron's fused router and its routing replay "
                "do. Turn off moe_router_fusion and moe_enable_routing_replay."
            )
        self.router_replay = choice

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Keep the router's bias in float32 when the module is cast.

        `Float16Module` would round a bias that was loaded before it, and Megatron only widens it again.
        """
        bias = self.expert_bias  # type: ignore[has-type]
        super()._apply(convert, recurse)
        if bias is not None and self.expert_bias.dtype != bias.dtype:  # type: ignore[has-type]
            self.expert_bias = bias.to(self.expert_bias.device)  # type: ignore[has-type]
        return self


class _GroupChoice:
    """Chooses a token's experts from the best groups.

    Stands where Megatron lets a replay choose the experts, so that all else in its router stays as it is.
    """

    def __init__(self, groups: ExpertGroups) -> None:
        self._groups = groups

    def get_replay_topk(self, scores: torch.Tensor, top_k: int, *_: Any) -> Any:
        grouped = scores.unflatten(-1, (self._groups.count, -1))
        merits = grouped.topk(self._groups.judged_by).values.sum(-1)
        barred = torch.ones_like(merits, dtype=torch.bool).scatter(-1, merits.topk(self._groups.chosen).indices, False)
        return grouped.masked_fill(barred.unsqueeze(-1), -torch.inf).flatten(-2).topk(top_k)


class _BiasedSoftmaxChoice:
    """Chooses by the softmax over all experts plus the bias. Megatron then takes the softmax of the chosen."""

    def __init__(self, router: Router) -> None:
        self._router = router

    def get_replay_topk(self, logits: torch.Tensor, top_k: int, *_: Any) -> Any:
        chosen = (logits.softmax(-1, dtype=torch.float32) + self._router.expert_bias).topk(top_k).indices
        return logits.gather(-1, chosen), chosen
