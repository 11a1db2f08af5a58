"""Lays the state out beside a Hugging Face model."""

from mcore_bridge.checkpoints.optimizer_state import FOLDER, RECORD, OptimizerState
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.output import OutputFile, pack
from mcore_bridge.mapping.store import Store


def lay_out(state: OptimizerState, shard_size: int, writers: int) -> tuple[Store, list[OutputFile]]:
    store = state.by_name_and_role
    groups = pack(((name, info.nbytes) for name, info in store.tensors.items()), shard_size, writers)
    files = [
        safetensors.lay_out(
            f"{FOLDER}/state-{number:05d}-of-{len(groups):05d}.safetensors",
            {name: store.tensors[name] for name in group},
        )
        for number, group in enumerate(groups, 1)
    ]
    return store, [*files, OutputFile.holding(f"{FOLDER}/{RECORD}", state.run.as_bytes())]
