"""What we export, in transformers 4.57. `.ci/run` shows how to make its environment."""

import os
import subprocess

import pytest
import torch

from mcore_bridge import ExportArguments, export
from tests.support import torch_dist
from tests.support.models import VARIANTS, assert_close, edit_json, logits_of, read_json, rope, tokens
from tests.support.torchrun import ROOT
from tests.support.variants.sizes import YARN

PYTHON = os.environ.get("TRANSFORMERS4_PYTHON")
ONLY_IN_5 = ("glm4_moe_lite", "minimax_m2", "qwen3_5", "kimi_k25", "nemotron_h", "deepseek_v4", "qwen4_exp", "glm5")
ONLY_IN_5 += ("deepseek_v32", "exaone_moe", "gemma4", "glm_moe_dsa", "hy_v3", "ministral3", "step3p5", "sarvam")
ONLY_IN_5 += ("bailing_moe", "internlm", "mimo", "nemotron_nas")  # Or in neither, with code of their own.
# Within what the code of 4.57 can compute; docs/formats.md has the list.
CHANGES = {
    "deepseek_v2": rope(**YARN),
    "gpt_oss": {"swiglu_limit": 7.0},
    "gpt_oss-square": {"swiglu_limit": 7.0},
    "olmo3": {
        "rope_parameters": VARIANTS["olmo3"]["rope_parameters"] | {"sliding_attention": rope()["rope_parameters"]}
    },
    "granitemoe": {"head_dim": 4},
    "granitemoehybrid": {"head_dim": 4, "mamba_n_groups": 1},
    "granitemoehybrid-dense": {"head_dim": 4, "mamba_n_groups": 1},
    "qwen2_moe": {"head_dim": 4},
}
REBUILT = ("llama-biases", "llama-llama3-rope", "mistral", "qwen2-window", "qwen2-yarn-tuned", "qwen3-yarn-mscale")
REBUILT += (
    "mixtral",
    "qwen3_moe-mixed",
    "qwen2_moe",
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe",
    "gpt_oss",
    "qwen3_next",
)
CASES = [(name, "carried") for name in VARIANTS if not name.startswith(ONLY_IN_5)]
CASES.remove(("mistral3", "carried"))  # Its language model is ministral3.
CASES += [(name, "rebuilt") for name in REBUILT]


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    if not PYTHON:
        pytest.skip("set TRANSFORMERS4_PYTHON to an interpreter that has transformers 4.57")
    root = tmp_path_factory.mktemp("served")
    for variant, config in CASES:
        mcore = tmp_path_factory.mktemp("mcore")
        export(ExportArguments(model=tiny(variant, **CHANGES.get(variant, {})), output_dir=mcore))
        if config == "rebuilt":
            torch_dist.forget_config(mcore)
        export(ExportArguments(mcore_model=mcore, output_dir=root / f"{variant}-{config}"))
    torch.save(tokens(), root / "tokens.pt")
    subprocess.run([PYTHON, ROOT / "tests/workers/transformers4.py", root], check=True, timeout=600)
    return root


@pytest.mark.slow
@pytest.mark.xdist_group("transformers4")
@pytest.mark.parametrize(("variant", "config"), CASES)
def test_transformers_4_gives_the_logits_that_5_gives_for_the_source(served, tiny, variant, config):
    logits = torch.load(served / f"{variant}-{config}.pt")
    assert not isinstance(logits, str), logits
    assert_close(logits, logits_of(tiny(variant, **CHANGES.get(variant, {}))), 1e-5)


def test_a_config_gains_the_older_spellings_and_nothing_else(mcore, tiny):
    older = {"rope_theta": 500.0, "rope_scaling": YARN}
    assert read_json(mcore("qwen2-yarn") / "config.json") == read_json(tiny("qwen2-yarn") / "config.json") | older


def test_a_config_in_the_older_spelling_is_copied(cli, own, tmp_path):
    source = own("qwen2-yarn")
    edit_json(source / "config.json", drop=["rope_parameters"], rope_theta=500.0, rope_scaling=YARN)
    cli.ok("convert", source, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert (tmp_path / "back/config.json").read_bytes() == (source / "config.json").read_bytes()
