"""Looks into torch_dist checkpoints, and damages them, with torch's own classes."""

import pickle
from contextlib import contextmanager

import torch
import torch.distributed.checkpoint as dcp


def iteration(root):
    return next(root.glob("iter_*"), root)


def read_metadata(root):
    return dcp.FileSystemReader(iteration(root)).read_metadata()


@contextmanager
def editing_metadata(root):
    metadata = read_metadata(root)
    yield metadata
    (iteration(root) / ".metadata").write_bytes(pickle.dumps(metadata))


def read_common(root):
    return torch.load(iteration(root) / "common.pt", weights_only=False)


@contextmanager
def editing_args(root):
    common = read_common(root)
    yield common["args"]
    torch.save(common, iteration(root) / "common.pt")


def read_tensors(root):
    entries = read_metadata(root).state_dict_metadata
    tensors = {k: torch.empty(v.size, dtype=v.properties.dtype) for k, v in entries.items() if hasattr(v, "size")}
    dcp.load(tensors, checkpoint_id=iteration(root), no_dist=True)
    return tensors


def edit_tensors(root, edit):
    """The checkpoint is saved again by torch, one chunk per tensor."""
    tensors = read_tensors(root)
    edit(tensors)
    for file in (*iteration(root).glob("*.distcp"), iteration(root) / ".metadata"):
        file.unlink()
    dcp.save(tensors, checkpoint_id=iteration(root), no_dist=True)


def forget_config(root):
    """As a checkpoint that Megatron-LM wrote would be."""
    for file in root.glob("*.json"):
        file.unlink()
