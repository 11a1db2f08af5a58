"""Tells a tie in a router from a wrong conversion.

Where two experts score almost the same for a token, rounding decides between them, and two right
implementations may choose differently. That token's hidden state then differs by a whole expert.
"""

from functools import partial
from typing import Any

import torch

from mcore_bridge.verify.trace import Run, Trace, flatten, layer_name, token_errors

_TRIALS = 8
# How far rounding may move a router's logits, as a fraction of the token's largest.
_NOISE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_MOST_TOKENS = 0.1  # If more of a layer's tokens differ, that is no accident.


def router_of(layer: Any) -> Any:
    """None for a layer without experts. A hybrid model's may have no MLP at all."""
    return getattr(getattr(getattr(layer, "inner_layer", layer), "mlp", None), "router", None)


class RouterTies:
    """Gives a token the expected hidden state again if it departs at a layer where its routing hangs on rounding.

    All later layers are then still checked on all tokens.
    """

    def __init__(self, expected: Trace, run: Run) -> None:
        self._expected, self._run = expected, run
        self.found: dict[str, list[int]] = {}

    def watch(self, layer: Any, index: int, first_token: int) -> None:
        """Record a router's choices. `first_token` is where this rank's part of the sequence starts."""
        if (router := router_of(layer)) and not getattr(router, "is_hash_layer", False):  # A table has no ties.
            inputs: list[torch.Tensor] = []
            router.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
            # First, since a streamed layer's own hook gives its weights up.
            layer.register_forward_hook(partial(self._excuse, router, inputs, first_token, index), prepend=True)

    def _excuse(self, router: Any, inputs: list[torch.Tensor], first: int, index: int, *call: Any) -> None:
        hidden, name = call[-1][0] if isinstance(call[-1], tuple) else call[-1], layer_name(index)
        expected = self._expected[name][first : first + len(hidden)]
        departed = ~(token_errors(expected, flatten(hidden)[: len(expected)]) <= self._run.tolerance)
        tied = self._unstable(router, inputs.pop())[: len(expected)]
        if departed.any() and tied[departed].all() and departed.sum() <= max(_MOST_TOKENS * len(expected), 1):
            tokens = departed.nonzero()[:, 0]
            hidden[tokens.to(hidden.device), 0] = expected[tokens].to(hidden)
            self.found[name] = (tokens + first).tolist()

    def _unstable(self, router: Any, hidden: torch.Tensor) -> torch.Tensor:
        """The tokens whose experts change under noise of the size of rounding. It holds for any kind of router."""
        logits = router.gating(hidden)
        reach = _NOISE[self._run.dtype] * logits.abs().amax(-1, keepdim=True)
        chosen, generator = router.routing(logits)[1], torch.Generator().manual_seed(0)
        unstable = torch.zeros(len(hidden), dtype=torch.bool, device=hidden.device)
        for _ in range(_TRIALS):
            noise = reach * (2 * torch.rand(logits.shape, generator=generator, device="cpu") - 1).to(logits)
            for shifted in (logits + noise, logits - noise):
                unstable |= (router.routing(shifted)[1] != chosen).any(-1)
        return unstable.cpu()
