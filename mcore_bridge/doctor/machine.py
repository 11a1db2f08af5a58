"""What the ranks of a job run on."""

import os
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mcore_bridge.modeling.engine import engine_obstacle
from mcore_bridge.sizes import format_size
from mcore_bridge.transfer.memory import machine_bytes


@dataclass(frozen=True)
class Node:
    host: str
    memory_bytes: int  # that a process may take
    gpus: list[str]
    cuda: str | None  # the version that torch was built for

    def __str__(self) -> str:
        kinds = [f"{self.gpus.count(gpu)} x {gpu}" for gpu in dict.fromkeys(self.gpus)]
        build = f"CUDA {self.cuda}" if self.cuda else "the CPU"
        return f"{', '.join(kinds) or 'no GPU'}; {format_size(self.memory_bytes)} of memory; torch built for {build}"


def this_node() -> Node:
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    gpus = [f"{card.name} ({format_size(card.total_memory)}, capability {card.major}.{card.minor})" for card in cards]
    return Node(socket.gethostname(), machine_bytes(), gpus, torch.version.cuda)


def device_doubts(node: Node) -> list[str]:
    """Signs that the trials will not run on what the user means to train on."""
    if not node.gpus and shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        way_out = "Check `nvidia-smi`, and the container's `--gpus`" if node.cuda else "Install torch's CUDA build"
        return [f"{node.host} has NVIDIA's tools, but torch finds no GPU, so only the CPU is tried. {way_out}."]
    if node.gpus and (obstacle := engine_obstacle()):
        return [
            f"{node.host} cannot use Transformer Engine ({obstacle}), so training is slower and has no context "
            "parallelism. Run `pip install --no-build-isolation 'transformer-engine[pytorch]'`."
        ]
    return []


def version_doubts(versions: Sequence[dict[str, str]]) -> list[str]:
    """Where another rank's versions are not those of rank 0."""
    found: dict[str, str] = {}
    for rank, own in enumerate(versions):
        for name in sorted(own.keys() | versions[0].keys()):
            first, other = (side.get(name, "absent") for side in (versions[0], own))
            if first != other:
                found.setdefault(
                    name, f"{name} is {first} on rank 0, but {other} on rank {rank}. Use one image for all."
                )
    return list(found.values())
