"""Every variant of every family: the real logits, and the way back."""

from pathlib import Path

import pytest
import torch

from mcore_bridge import ExportArguments, export
from mcore_bridge.architecture.config import Config
from mcore_bridge.architecture.megatron_args import stock_gaps
from mcore_bridge.registry import FAMILIES, Model
from tests.support import torch_dist
from tests.support.models import (
    FAMILY_VARIANTS,
    VARIANTS,
    assert_close,
    assert_same_bits,
    is_sampled,
    logits_of,
    read_json,
    tiny_config,
)

QUICK = list(filter(is_sampled, FAMILY_VARIANTS))


def test_each_family_has_a_tiny_model():
    own = (name.replace("-", "_") for name, family in FAMILIES.items() if not family.runs_as)
    assert sorted(FAMILY_VARIANTS) == sorted(own)


def test_the_manuals_table_is_the_registrys(cli):
    rows = cli.ok("families", "--json").json["families"]
    table = [f"| {r['model_type']} | {r['checked']} | {'yes' if r['stock_megatron'] else 'no'} |" for r in rows]
    page = (Path(__file__).parents[2] / "docs/families.md").read_text()
    assert page.partition("|---|---|---|\n")[2].partition("\n\n")[0] == "\n".join(table), "\n".join(table)


@pytest.mark.parametrize("variant", FAMILY_VARIANTS)
def test_a_family_that_stock_megatron_cannot_train_says_what_it_lacks(variant):
    model = Model.from_config(Config(tiny_config(variant, rms_norm_eps=1e-6).to_dict(), variant))
    assert model.family.stock == (not stock_gaps(model.arch))


@pytest.mark.oracle
@pytest.mark.parametrize(
    "variant", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS]
)
def test_logits_in_megatron_and_bits_on_the_way_back(tiny, tmp_path, variant):
    there = export(ExportArguments(model=tiny(variant), output_dir=tmp_path / "mcore", test_convert_precision=True))
    assert there.precision.max_difference < 2e-5 * there.precision.largest_logit
    assert there.precision.top1_agreement == 1
    back = export(ExportArguments(mcore_model=tmp_path / "mcore", output_dir=tmp_path / "back"))
    assert not back.warnings
    assert_same_bits(tmp_path / "back", tiny(variant))
    assert torch.equal(logits_of(tmp_path / "back"), logits_of(tiny(variant)))  # The config has gained spellings.


# The variants that Megatron's args describe in full, or with a zero bias that changes nothing.
REBUILT = [
    *(name for name in VARIANTS if name.partition("-")[0] == "llama" and name != "llama-short-llama3-rope"),
    *("mistral", "qwen2", "qwen2-window", "qwen2-yarn", "qwen2-yarn-tuned", "qwen3", "qwen3-yarn-mscale"),
    *("mixtral", "qwen3_moe", "qwen3_moe-mixed", "qwen2_moe", "deepseek_v2", "deepseek_v3"),
    *("glm4_moe", "gpt_oss", "qwen3_next", "qwen3_5_text"),
]


@pytest.mark.parametrize("variant", REBUILT)
def test_a_rebuilt_config_computes_the_same(cli, mcore, tiny, tmp_path, variant):
    root, family = mcore(variant), variant.partition("-")[0]
    torch_dist.forget_config(root)
    assert f"as {family}: the plainest" in cli.ok("convert", root, tmp_path / "back").out
    assert read_json(tmp_path / "back/config.json")["model_type"] == family
    assert_close(logits_of(tmp_path / "back"), logits_of(tiny(variant)), 1e-6)


def test_yarn_on_a_part_of_each_head_is_not_rebuilt(cli, mcore):
    root = mcore("qwen3_next-mtp")
    torch_dist.forget_config(root)
    cli.refuses("convert", root, saying=["YaRN on a part of each head", "--model"])


def test_mistral_without_a_window_is_rebuilt_as_llama(cli, tiny, tmp_path):
    cli.ok("convert", tiny("mistral", sliding_window=None), tmp_path / "mcore")
    torch_dist.forget_config(tmp_path / "mcore")
    assert cli.ok("convert", tmp_path / "mcore", "--json").json["family"] == "llama"
