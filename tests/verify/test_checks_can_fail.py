import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mcore_bridge import ExportArguments, PrecisionError, export
from mcore_bridge.architecture import blocks
from tests.support import torch_dist
from tests.support.models import edit_json, edit_tensors, rope

pytestmark = pytest.mark.oracle


def failing(cli, *words):
    outcome = cli(*words, "--json")
    assert outcome.code == 1 and outcome.json["ok"] is False, outcome
    return outcome.json


def test_a_rule_that_swaps_gate_and_up_passes_the_round_trip_and_fails_the_check(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "GATE_UP_DOWN", ("up_proj", "gate_proj", "down_proj"))
    result = failing(cli, "convert", tiny("llama"), tmp_path / "mcore", "--test_convert_precision")
    assert result["precision"]["first_departure"] == "layer 0"
    cli.ok("verify", tiny("llama"), tmp_path / "mcore")
    with pytest.raises(PrecisionError, match="first at layer 0"):
        export(ExportArguments(model=tiny("llama"), output_dir=tmp_path / "again", test_convert_precision=True))


def test_gate_and_up_swapped_in_one_layers_experts(cli, mcore, tiny):
    def swap(tensors):
        fused = tensors["decoder.layers.mlp.experts.experts.linear_fc1.weight"]
        fused[2] = fused[2].roll(24, dims=1)

    root = mcore("qwen3_moe")
    torch_dist.edit_tensors(root, swap)
    assert failing(cli, "verify", tiny("qwen3_moe"), root, "--logits")["first_departure"] == "layer 2"
    differing = failing(cli, "verify", tiny("qwen3_moe"), root)["differences"]
    assert set(differing) == {
        f"model.layers.2.mlp.experts.{e}.{p}_proj.weight" for e in range(12) for p in ("gate", "up")
    }


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("model.layers.1.self_attn.v_proj.weight", "layer 1"),
        ("model.layers.3.mlp.down_proj.weight", "layer 3"),
        ("lm_head.weight", "the output layer"),
    ],
)
def test_one_changed_weight(cli, mcore, own, name, stage):
    root, changed = mcore("llama"), own("llama")
    edit_tensors(changed, lambda tensors: tensors[name][3, 5].add_(0.125))
    outcome = cli("verify", changed, root, "--logits")
    assert outcome.code == 1 and f"first at {stage}:" in outcome.out
    outcome = cli("verify", changed, root)
    assert outcome.code == 1 and f"1 of 39 tensors differ:\n  {name}: 1 of " in outcome.out


@pytest.mark.parametrize("wrong", ["source's config", "carried config", "saved args"])
def test_a_wrong_rope_base(cli, mcore, own, wrong):
    root, source = mcore("llama"), own("llama")
    if wrong == "saved args":
        with torch_dist.editing_args(root) as args:
            args.rotary_base = 10000
    else:
        edit_json((source if wrong == "source's config" else root) / "config.json", **rope(10000.0))
    assert failing(cli, "verify", source, root, "--logits")["first_departure"] == "layer 0"


def test_an_export_with_the_wrong_models_config_fails_its_check(cli, mcore, tiny, tmp_path):
    wrong = tiny("llama", **rope(10000.0))
    failing(cli, "convert", mcore("llama"), tmp_path / "back", "--model", wrong, "--test_convert_precision")


def test_nan_never_passes(cli, own, tmp_path):
    source = own("llama")
    edit_tensors(source, lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"][0, 0].fill_(torch.nan))
    result = failing(cli, "convert", source, tmp_path / "mcore", "--test_convert_precision")
    assert result["precision"]["first_departure"] == "layer 2"


def test_names_shapes_and_dtypes_count(cli, own, tiny):
    def edit(tensors):
        tensors["extra"] = tensors.pop("model.norm.weight")
        tensors["lm_head.weight"] = tensors["lm_head.weight"].view(torch.float16)

    other = own("llama")
    edit_tensors(other, edit)
    assert failing(cli, "verify", tiny("llama"), other)["differences"] == {
        "lm_head.weight": "bfloat16[203, 32] against float16[203, 32]",
        "model.norm.weight": "only in the first",
        "extra": "only in the second",
    }


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_check_in_a_narrow_dtype(cli, mcore, tiny, dtype):
    report = cli.ok("verify", tiny("llama"), mcore("llama"), "--logits", "--test_convert_dtype", dtype, "--json").json
    assert report["dtype"] == dtype and report["input"] == "seeded ids"
    failing(cli, "verify", tiny("llama", **rope(10000.0)), tiny("llama"), "--logits", "--test_convert_dtype", dtype)


def test_the_chat_template_gives_the_tokens(cli, own, tmp_path):
    source = own("llama")
    backend = Tokenizer(models.WordLevel({"?": 0, "user": 1, "assistant": 2, "go": 3}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for turn in messages %}{{ turn.role }} go {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(source)
    report = cli.ok("convert", source, tmp_path / "mcore", "--test_convert_precision", "--json").json["precision"]
    assert (report["input"], report["tokens"]) == ("the chat template", 6)
