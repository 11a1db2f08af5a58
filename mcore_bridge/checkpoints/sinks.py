"""Attention sinks, which Transformer Engine holds in float32 whatever the model's dtype."""

import numpy as np

from mcore_bridge.checkpoints.checkpoint import Account
from mcore_bridge.errors import some_of
from mcore_bridge.mapping.boxes import whole
from mcore_bridge.mapping.dtypes import FLOAT32, DType
from mcore_bridge.mapping.rounding import numpy_type
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, main_dtype
from mcore_bridge.registry import Model
from mcore_bridge.transforms.cast import CastStore


def with_sinks_in_models_dtype(weights: Store, model: Model, account: Account) -> Store:
    """The weights, with float32 sinks in the dtype of the rest if that changes none of their values."""
    names = [rule.links[0].far.name for rule in model.rules if rule.key.endswith(".softmax_offset")]
    dtype = main_dtype(weights.tensors)
    if dtype.itemsize != 2 or any(weights.tensors[name].dtype != FLOAT32 for name in names):
        return weights
    if not all(_fits(weights, name, dtype) for name in names):
        account.notes.append(f"{some_of(names)} stay float32, as they were saved: {dtype} would round them.")
        return weights
    account.notes.append(f"{some_of(names)} were saved as float32, and are {dtype} like the rest. No value changed.")
    return JoinedStore(weights, CastStore(RenamedStore(weights, {name: name for name in names}), dtype))


def _fits(weights: Store, name: str, dtype: DType) -> bool:
    values = weights.read(name, whole(weights.tensors[name].shape)).view(np.float32)
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(numpy_type(dtype)).astype(np.float32), values)
