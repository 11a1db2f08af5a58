"""Our `torch.save` archives in torch, and torch's in our reader."""

import argparse
import io
import os
import pickle
import sys
import types
import zipfile
import zlib

import pytest
import torch

from mcore_bridge import BridgeError
from mcore_bridge.formats.chunks import ChunkStore
from mcore_bridge.formats.pickles import archive_reader, inert
from mcore_bridge.formats.pickles.archive_writer import saved, tensor_frame
from mcore_bridge.mapping.boxes import whole
from mcore_bridge.mapping.dtypes import DTYPES
from mcore_bridge.mapping.store import TensorInfo


@pytest.mark.parametrize("name", DTYPES)
def test_each_dtype_both_ways(name, tmp_path):
    info = TensorInfo((2, 3, 5), DTYPES[name])
    raw = bytes(n % (2 if name == "bool" else 251) for n in range(info.nbytes))
    frame = tensor_frame(info)
    archive = frame.header + raw + frame.trailer(zlib.crc32(raw))
    assert len(archive) == frame.archive_size and len(frame.header) % 64 == 0
    assert zipfile.ZipFile(io.BytesIO(archive)).testzip() is None
    tensor = torch.load(io.BytesIO(archive), weights_only=True)
    assert (tensor.dtype, tensor.shape) == (getattr(torch, name), info.shape)
    assert tensor.view(torch.uint8).numpy().tobytes() == raw

    view = tensor[1, 1:].T
    torch.save({"view": view}, tmp_path / "view.pt")
    found = archive_reader.as_tensor(archive_reader.load(tmp_path / "view.pt")["view"], "view")
    store = ChunkStore({"t": found.info}, {"t": [(whole(found.info.shape), found.location)]}, "view")
    assert found.info == TensorInfo((5, 2), info.dtype)
    assert store.read("t").tobytes() == view.contiguous().view(torch.uint8).numpy().tobytes()


def test_plain_values_pass_torchs_weights_only_loader():
    value = {"n": [0, 255, 256, -1, 2**31, -(2**63), 1.5e-7], "é": ("é", None, True, False, ()), "e": {}, "l": []}
    assert torch.load(io.BytesIO(saved(value)), weights_only=True) == value


def test_classes_that_are_not_installed_are_inert(monkeypatch):
    module = types.ModuleType("gone")
    module.Settings = type("Settings", (dict,), {"__module__": "gone"})
    module.Steps = type("Steps", (list,), {"__module__": "gone"})
    with monkeypatch.context() as installed:
        installed.setitem(sys.modules, "gone", module)
        data = pickle.dumps(argparse.Namespace(layers=3, a=module.Settings(b=1), c=module.Steps([1, 2]), d={1}), 2)
    assert inert.attributes(inert.loads(data, "args"))["layers"] == 3
    assert "gone" not in sys.modules


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_no_pickle_runs_code(tmp_path, protocol):
    trace = tmp_path / "ran"
    for call in (Calls(os.mkdir, str(trace)), Calls(exec, f"open({str(trace)!r}, 'w')")):
        with pytest.raises(BridgeError, match="would run code"):
            inert.loads(pickle.dumps(call, protocol), "file")
    # One that is on no list is not called either.
    assert isinstance(inert.loads(pickle.dumps(Calls(zipfile.ZipFile, str(trace), "w"), protocol), "file"), inert.Inert)
    assert not trace.exists()
