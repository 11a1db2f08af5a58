"""A transformers model that holds one layer at a time. Each is loaded by `from_pretrained` when it is reached."""

import copy
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig

from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.safetensors import read_header
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.mirror import mirrored
from mcore_bridge.storage.reading import Extent
from mcore_bridge.verify.trace import release_memory


def layers_of(model: Any, count: int) -> Any:
    stacks = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    return next(stack for stack in stacks if len(stack) == count)


class _Deferred(torch.nn.Module):
    """Stands in a layer's place, and answers for its attributes."""

    def __init__(self, empty: torch.nn.Module, load: Callable[[], torch.nn.Module]) -> None:
        super().__init__()
        self._hidden = (empty, load)  # In a tuple, so that its parameters are not this module's.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_hidden"][0], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._hidden[1]()(*args, **kwargs)
        release_memory()
        return output


def load_in_stages(auto_class: Any, folder: Path, files: Sequence[Path], count: int, load: Callable[..., Any]) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model_class = type(auto_class.from_config(config))

    headers = Ledger()  # so that each is parsed once

    def stage(layer: int | None) -> Any:
        """The model with only this layer, or with everything but its layers."""

        def build(self: Any, *args: Any, **kwargs: Any) -> None:
            model_class.__init__(self, *args, **kwargs)
            layers = layers_of(self, count)
            for index in set(range(count)) - {layer}:
                layers[index] = _Deferred(layers[index], partial(layer_alone, index))
            if layer is not None:
                _drop_weights_outside(self, layers[layer])

        # Under the same name, by which transformers chooses how to convert the stored tensors.
        pruned = type(model_class.__name__, (model_class,), {"__init__": build, "__module__": model_class.__module__})
        own = copy.deepcopy(config)
        own.tie_word_embeddings = layer is None and config.tie_word_embeddings
        with headers.recording():
            return load(pruned, None, config=own, state_dict=_read(files, layer))

    def layer_alone(index: int) -> torch.nn.Module:
        return layers_of(stage(index), count)[index]

    return stage(None)


def _drop_weights_outside(model: Any, layer: torch.nn.Module) -> None:
    model.all_tied_weights_keys = {}
    kept = set(layer.modules())
    for module in list(model.modules()):
        for name, child in module.named_children():
            if child not in kept and next(child.parameters(recurse=False), None) is not None:
                setattr(module, name, torch.nn.Identity())


def _read(files: Sequence[Path], layer: int | None) -> dict[str, torch.Tensor]:
    def is_wanted(name: str) -> bool:
        number = re.search(r"\.(\d+)\.", name)
        return (int(number[1]) if number else None) == layer

    tensors = {}
    for file in files:
        with _with_tensors(file, is_wanted) as local:
            if local:
                with safe_open(local, "pt") as stored:
                    tensors.update({name: stored.get_tensor(name) for name in filter(is_wanted, stored.keys())})
    return tensors


@contextmanager
def _with_tensors(file: Path, is_wanted: Callable[[str], bool]) -> Iterator[Path | None]:
    """The file, or for one in a bucket a stand-in with its header and those tensors. None if it has none of them."""
    if not in_bucket(file):
        yield file
        return
    entries = read_header(file)
    extents = [Extent(file, at.offset, at.offset + info.nbytes) for n, (info, at) in entries.items() if is_wanted(n)]
    if not extents:
        yield None
        return
    header = Extent(file, 0, min(at.offset for _, at in entries.values()))
    with tempfile.TemporaryDirectory() as folder, mirrored({Path(folder, file.name): file}, [header, *extents]):
        yield Path(folder, file.name)
