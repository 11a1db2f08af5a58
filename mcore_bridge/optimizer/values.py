"""What trainers pickle around an optimizer's tensors, as plain values; and which optimizers are known."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mcore_bridge.checkpoints.optimizer_state import MOMENTS
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.pickles.archive_reader import as_tensor
from mcore_bridge.formats.safetensors import store_of
from mcore_bridge.formats.torch_dist.container import Container
from mcore_bridge.mapping.boxes import Box
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.mapping.store import Store, TensorInfo
from mcore_bridge.transforms.floats import decode

WEIGHTS_ALONE = "The weights alone still convert: leave --optimizer_state out."
STEP = "step"
# What gives another optimizer away, among its state's tensors or its groups' settings.
_SIGNS = {
    "momentum_buffer": "SGD or Muon",
    "max_exp_avg_sq": "AMSGrad",
    "state1": "an 8-bit optimizer",
    "exp_avg_sq_row": "Adafactor",
    "row_var": "Adafactor",
    "mu_product": "NAdam",
    "exp_inf": "Adamax",
    "square_avg": "RMSprop",
    "sum": "Adagrad",
    "max_coeff": "LAMB",
}
_NOT_SETTINGS = ("params", "param_names", STEP)


def require_adam(kinds: Collection[str], origin: object) -> None:
    """`kinds` are the names of what the optimizer keeps for a parameter."""
    if not kinds:
        raise BridgeError(f"{origin} holds no optimizer state. {WEIGHTS_ALONE}")
    if (held := set(kinds) - {STEP}) != set(MOMENTS):
        name = next((_SIGNS[kind] for kind in sorted(held) if kind in _SIGNS), "Lion" if held == {"exp_avg"} else "")
        raise BridgeError(
            f"{origin} has the state of {name or 'an unknown optimizer'} ({some_of(sorted(held))}), and only that of "
            f"Adam and AdamW is carried. {WEIGHTS_ALONE}"
        )


def settings_of(group: Mapping[str, Any], origin: object) -> dict[str, Any]:
    if odd := [key for key in ("amsgrad", "maximize", "max_coeff") if group.get(key)]:
        raise BridgeError(f"{origin} has an optimizer with {odd[0]}, which is no plain Adam. {WEIGHTS_ALONE}")
    if "differentiable" in group and "amsgrad" not in group:  # torch's other optimizer with these two moments
        raise BridgeError(f"{origin} has the settings of RAdam, which is no plain Adam. {WEIGHTS_ALONE}")
    return {key: value for key, value in plain(group, origin).items() if key not in _NOT_SETTINGS} if group else {}


def plain(value: Any, origin: object) -> Any:
    """As JSON can hold it. A tensor of one value is that number, and any other object is None."""
    if isinstance(value, dict):
        return {str(key): plain(item, origin) for key, item in value.items() if key not in ("params", "param_names")}
    if isinstance(value, list | tuple):
        return [plain(item, origin) for item in value]
    if (tensor := as_tensor(value, origin)) and tensor.info.nbytes == tensor.info.dtype.itemsize:
        return number_in(store_of({"": (tensor.info, tensor.location)}, origin), "")
    return value if isinstance(value, int | float | str) else None


def number_in(store: Store, name: str) -> float:
    bits, dtype = store.read(name).reshape(1), store.tensors[name].dtype
    return float((decode(bits, dtype) if dtype.is_float else bits.view(dtype.name))[0])


def value_in(container: Container, key: str) -> Any:
    """A setting or a count, which a distributed checkpoint holds as a tensor or as an object."""
    return number_in(container.tensors([key])[0], key) if key in container.entries else container.saved_object(key)


def last_step(steps: Collection[float | None], origin: object) -> int:
    """That of the tensors which missed none. Moments without it are little better than none."""
    known = [int(step) for step in steps if step]
    if not known:
        raise BridgeError(f"{origin} does not say how many steps its optimizer has taken. {WEIGHTS_ALONE}")
    return max(known)


class Count(Store):
    """One whole number, as a tensor."""

    def __init__(self, name: str, value: int) -> None:
        self.tensors, self._value = {name: TensorInfo((), DTYPES["int64"])}, value

    def read_into(self, name: str, box: Box, out: np.ndarray) -> None:
        out[...] = self._value
