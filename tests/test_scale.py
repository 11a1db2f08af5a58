"""What must not grow with the model: memory, open files, and planning's work for each weight."""

import cProfile
import os
import resource
import tracemalloc

import pytest

from benchmarks.synthetic import save_huggingface, save_megatron
from mcore_bridge import ExportArguments, export

DENSE = {
    "model_type": "qwen3",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 48,
    "num_hidden_layers": 4,
    "vocab_size": 8192,
    "tie_word_embeddings": True,
}
MOE = DENSE | {"model_type": "qwen3_moe", "moe_intermediate_size": 16, "num_experts": 12, "num_experts_per_tok": 2}


@pytest.mark.slow
def test_memory_grows_neither_with_the_layers_nor_with_a_tensor(cli, scratch):
    peaks = {}
    for name, config in (("small", DENSE), ("large", DENSE | {"num_hidden_layers": 12, "vocab_size": 65536})):
        source, mcore, back = save_huggingface(scratch / name, config), scratch / f"{name}1", scratch / f"{name}2"
        steps = [("convert", source, mcore, "--torch_dtype", "fp32"), ("convert", mcore, back, "--torch_dtype", "bf16")]
        for number, words in enumerate([*steps, ("verify", source, back), ("verify", mcore)]):
            tracemalloc.start()
            try:
                cli.ok(*words, "--threads", 1)
                peaks[name, number] = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
    for number in range(4):
        assert peaks["large", number] < min(peaks["small", number] + (2 << 20), 32 << 20)


def test_a_thousand_files_need_few_descriptors(cli, scratch):
    config = MOE | {"hidden_size": 16, "vocab_size": 16, "head_dim": 2, "num_experts": 48}
    source = save_megatron(scratch / "mcore", config, ranks=1024, tp=2)
    assert len(list(source.rglob("*.distcp"))) > 900
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 24, limits[1]))
    try:
        cli.ok("convert", source, scratch / "hf", "--max_shard_size", "4kB", "--threads", 4)
        cli.ok("verify", source, scratch / "hf", "--threads", 4)
        cli.ok("verify", source, "--threads", 4)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
@pytest.mark.parametrize("to_hf", [False, True])
def test_planning_makes_calls_in_proportion_to_the_weights(scratch, to_hf):
    def calls(layers, experts):
        folder, config = scratch / str(layers), MOE | {"num_hidden_layers": layers, "num_experts": experts}
        if to_hf:
            source = {"mcore_model": save_megatron(folder, config, ranks=experts, sparse=True)}
        else:
            source = {"model": save_huggingface(folder, config, sparse=True)}
        with cProfile.Profile() as profile:
            export(ExportArguments(**source, dry_run=True))
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(16, 64) < 16 * calls(4, 16)
