"""Both directions on a Qwen3-MoE of 2.7 GB, against ms-swift and Megatron-Bridge on the pretended GPU."""

import json
import sys
from pathlib import Path

from harness import BRIDGE, HERE, Command, benchmark, copy_command, installed, race, run_once
from synthetic import save_huggingface
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

sys.path.append(str(HERE.parent))
from tests.peers.peer import QUIET

CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 3072,
    "moe_intermediate_size": 512,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 32768,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
PEERS = {"ms-swift": ("swift", "of_swift"), "Megatron-Bridge": ("megatron-bridge", "of_megatron_bridge")}
# Without the copies that the tests make of exported tensors, which would count against the peer.
SCRIPT = """
import contextlib, json, sys, serving
serving.OffTheGpu = contextlib.nullcontext
import {driver} as peer
if len(sys.argv) > 1:
    getattr(peer, sys.argv[1])(**json.loads(sys.argv[2]))
"""


def peer_command(name: str, folder: Path, function: str | None = None, **arguments: object) -> Command:
    """One call of the peer in a process of its own, or without a function its imports alone."""
    environment, driver = PEERS[name]
    venv = installed("environment", environment)
    variables = QUIET | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    start = [
        "env",
        "--chdir",
        folder,
        "--unset",
        "PYTHONDONTWRITEBYTECODE",
        *(f"{k}={v}" for k, v in variables.items()),
    ]
    call = [function, json.dumps(arguments, default=str)] if function else []
    return [*start, f"{venv}/bin/python", "-c", SCRIPT.format(driver=driver), *call]


def save_model(folder: Path) -> Path:
    save_huggingface(folder, CONFIG)
    words = {word: id_ for id_, word in enumerate(["<unk>", "</s>", "<|im_start|>", "<|im_end|>"])}
    engine = Tokenizer(models.WordLevel(words, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=engine, eos_token="</s>", pad_token="<unk>").save_pretrained(folder)
    return folder


def main() -> None:
    with benchmark(__doc__, rounds=3) as (options, scratch, scores):
        hf, mcore, output = save_model(scratch / "hf"), scratch / "mcore", scratch / "output"
        run_once([*BRIDGE, "convert", hf, mcore, "--dialect", "megatron-bridge"])  # All three read this one.
        swift = {"model": hf, "output_dir": output, "model_type": "qwen3_moe", "torch_dtype": "bfloat16"}
        calls = {
            "to_mcore": {
                "ms-swift": ("export", swift | {"to_mcore": True}),
                "Megatron-Bridge": ("import_ckpt", {"hf": hf, "out": output}),
            },
            "to_hf": {
                "ms-swift": ("export", swift | {"to_hf": True, "mcore_model": mcore}),
                "Megatron-Bridge": ("export_ckpt", {"hf": hf, "checkpoint": mcore, "out": output}),
            },
        }
        print("imports alone")
        imports = race({name: peer_command(name, scratch) for name in PEERS}, [], output, options.rounds)
        for name, measure in imports.items():
            scores.add(f"{name}, its imports alone", measure.seconds, "s")
            scores.add(f"{name}, peak RSS of its imports alone", measure.peak_mib, "MiB")
        for direction, source in (("to_mcore", hf), ("to_hf", mcore)):
            print(direction)
            commands = {"cp": copy_command(source, output), "mcore-bridge": [*BRIDGE, "convert", source, output]}
            commands |= {
                name: peer_command(name, scratch, call, **given) for name, (call, given) in calls[direction].items()
            }
            results = race(commands, [hf, source], output, options.rounds)
            ours = results["mcore-bridge"]
            scores.add(f"{direction}, our time", ours.seconds, "s")
            scores.add(f"{direction}, our time against cp", ours.seconds / results["cp"].seconds, "x")
            scores.add(f"{direction}, our peak RSS", ours.peak_mib, "MiB")
            for name in PEERS:
                theirs, label = results[name], f"{direction}, speed against {name}"
                scores.add(label, theirs.seconds / ours.seconds, "x", at_least=15)
                scores.add(f"{label} without its imports", (theirs.seconds - imports[name].seconds) / ours.seconds, "x")
                scores.add(
                    f"{direction}, {name}'s memory against ours", theirs.peak_mib / ours.peak_mib, "x", at_least=50
                )


if __name__ == "__main__":
    main()
