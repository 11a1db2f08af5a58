"""torch's distributed checkpoint of a module and its optimizer, under the names that the training code gave them."""

import re
from dataclasses import dataclass
from pathlib import Path

from mcore_bridge.formats.files import parsing
from mcore_bridge.formats.ledger import parsed_once
from mcore_bridge.formats.torch_dist.container import Container, open_container
from mcore_bridge.mapping.store import Store

# What trainers call the things that they save beside a model. No module of one has such a name.
_BESIDE_THE_MODEL = re.compile(
    r"(^|\.)(optim(izer)?s?|(lr_)?schedulers?|train(er|ing)?_state|data_?loader|rng|(grad_)?scaler)"
    r"(_state(_dict|s)?)?(\.|$)|^(global_)?step$|^epoch$"
)
_GROUPS = re.compile(r"(?:^|(?<=\.))param_groups\.")


@dataclass(frozen=True)
class Distributed:
    weights: Store
    training_state: list[str]  # the tensors that are not the model's, and that were not looked at
    files: list[Path]


def optimizers_in(container: Container) -> set[str]:
    """What their keys start with. Whatever an optimizer is called, its `state` lies beside its `param_groups`."""
    return {name[: found.start()] for name, _ in container.spans if (found := _GROUPS.search(name))}


@parsed_once
def open_distributed(folder: Path) -> Distributed:
    container = open_container(folder)
    with parsing(container.index, "torch_dist index"):
        starts = tuple(prefix + part for prefix in optimizers_in(container) for part in ("state.", "param_groups."))
        state = dict.fromkeys(n for n in container.entries if n.startswith(starts) or _BESIDE_THE_MODEL.search(n))
    weights, files = container.tensors([name for name in container.entries if name not in state])
    return Distributed(weights, list(state), [container.index, *files])
