"""How ms-swift and Megatron-Bridge name and order a Megatron adapter's tensors."""

import numpy as np

from mcore_bridge.lora.sites import Linear

SAVED = ".modules_to_save.default."


def factor_key(linear: Linear, factor: str) -> str:
    """What follows the module's name. An embedding has peft's own names, and its transposed factors."""
    return f".lora_embedding_{factor}.default" if linear.is_embedding else f".lora_{factor}.default.weight"


def bridge_factor_key(linear: Linear, factor: str) -> str:
    return f".adapter.linear_{'in' if factor == 'A' else 'out'}.weight"


def saved_key(key: str) -> str:
    module, _, parameter = key.rpartition(".")
    return f"{module}{SAVED}{parameter}"


def rows_by_rank(rows: int, ranks: int) -> np.ndarray:
    """The rows of [all gate; all up] in the order that ms-swift saves `linear_fc1.lora_B` in.

    It saves that factor as a plain column-parallel weight, without the rule that takes gate and up
    apart. Each tensor-parallel rank's gate rows are therefore followed by that rank's up rows.
    """
    return np.arange(rows).reshape(2, ranks, -1).swapaxes(0, 1).ravel()
