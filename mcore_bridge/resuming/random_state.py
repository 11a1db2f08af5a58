"""This rank's random-number generators: Python's, numpy's, torch's, and those that Megatron keeps for the GPU."""

import random
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker


def capture() -> dict[str, Any]:
    kind, words, *rest = np.random.get_state()
    state: dict[str, Any] = {"python": random.getstate(), "numpy": (kind, np.asarray(words).tolist(), *rest)}
    state["torch"] = torch.get_rng_state()
    if torch.cuda.is_available():
        tracked = get_cuda_rng_tracker().get_states()
        state["gpu"] = torch.cuda.get_rng_state()
        state["tracked"] = {n: s.get_state() if isinstance(s, torch.Generator) else s for n, s in tracked.items()}
    return state


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if torch.cuda.is_available() and "gpu" in state:
        torch.cuda.set_rng_state(state["gpu"])
        tracker = get_cuda_rng_tracker()
        tracked = tracker.get_states()
        for name, saved in state["tracked"].items():
            own = tracked.get(name)
            tracked[name] = own.set_state(saved) if isinstance(own, torch.Generator) else saved
        tracker.set_states(tracked)
