"""Four-bit schemes for exported tensors, computed on the host."""

from collections.abc import Callable, Collection, Iterable, Iterator

from mcore_bridge.live.exchange import Step
from mcore_bridge.live.live_layout import Headers
from mcore_bridge.live.loading import TensorStore, tensor_of
from mcore_bridge.mapping.store import Store


def on_host(
    steps: Iterable[Step], plain: Store, chosen: Collection[str], target: Callable[[Store, Collection[str]], Store]
) -> Iterator[Step]:
    """By the `target` that writes files. `plain` has the shapes of all steps, also of those that this rank lacks."""
    for name, tensor in steps:
        if name not in chosen:
            yield name, tensor
        elif tensor is None:
            yield from ((part, None) for part in target(Headers({name: plain.tensors[name]}), chosen).tensors)
        else:
            store = target(TensorStore({name: tensor}), chosen)
            yield from ((part, tensor_of(store, part).to(tensor.device)) for part in store.tensors)
