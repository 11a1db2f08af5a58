"""Flags of ms-swift's `megatron export` that have no meaning here, and why."""

import re
from collections.abc import Sequence

from mcore_bridge.errors import BridgeError

_REASONS = {
    r"fp8_\w+": "FP8 sources are dequantised without it, and --quant_method fp8 writes an FP8 model",
    "mtp_num_layers": "the layers for multi-token prediction that the checkpoint has are always converted",
    "linear_decoupled_in_proj": "only the fused projection is supported; choose its layout with --dialect",
    "device_map": "the check runs on a GPU if there is one, and a layer at a time if the model does not fit",
    "use_hf": "ids always name models on the Hugging Face hub; download a ModelScope model first",
    "model_type|template": "the family follows from config.json, and the chat template from the tokenizer",
    "hub_model_id|hub_token": "use --push_to_hub REPO, with the token in HF_TOKEN",
    "save_safetensors|load_safetensors": "Hugging Face outputs are always safetensors",
}


def refuse_foreign_flags(words: Sequence[str]) -> None:
    for word in words:
        flag = word.partition("=")[0]
        for pattern, reason in _REASONS.items():
            if re.fullmatch(rf"__(?:{pattern})", flag.replace("-", "_")):
                raise BridgeError(f"{flag} is ms-swift's, and does not apply here: {reason}. Leave it out.")
