"""A saved PEFT adapter in the form in which peft loads it, as the reference of the logits check.

Only names and a missing alpha change. No factor passes through our reader, so the check can still find it wrong.
"""

from collections.abc import Mapping
from typing import Any

from mcore_bridge.formats import safetensors
from mcore_bridge.formats.files import json_bytes
from mcore_bridge.formats.output import Output, OutputFile
from mcore_bridge.lora import peft_config
from mcore_bridge.lora.peft_names import for_whole_model, in_whole_model, whole_name
from mcore_bridge.lora.sites import Sites
from mcore_bridge.lora.sources import SavedAdapter
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store

SIDE_WEIGHTS = "trained_base.safetensors"  # under the names of the model's own parameters


def lay_out_for_peft(saved: SavedAdapter, sites: Sites, given: Mapping[str, Any]) -> tuple[Store, Output]:
    plain = saved.completed(given)
    adapter = for_whole_model(plain, sites)
    beside = {
        sites.tensor_in_memory(sites.published(in_whole_model(whole_name(name), sites))): name
        for name in saved.beside.tensors
        if name not in plain.tensors.tensors
    }
    base = RenamedStore(saved.beside, beside)
    files = [safetensors.lay_out(peft_config.WEIGHTS, adapter.tensors.tensors)]
    files += [safetensors.lay_out(SIDE_WEIGHTS, base.tensors)] if beside else []
    config = OutputFile.holding(peft_config.CONFIG, json_bytes(adapter.config))
    return JoinedStore(base, adapter.tensors), Output(files, [config])
