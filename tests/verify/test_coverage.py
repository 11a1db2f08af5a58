"""The verdict says what the check did not reach, and raises no false alarm."""

import pytest
import torch

from tests.support import torch_dist
from tests.support.models import assert_close, edit_tensors, load_model, logits_of, read_tensors

pytestmark = pytest.mark.oracle

CHECKED = ["--test_convert_precision", "--json"]


def test_unchosen_experts_and_mtp_layers_are_named(cli, own, tmp_path):
    def bar_an_expert(tensors):
        for layer in range(4):
            tensors[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"].zero_()
        tensors["model.layers.2.mlp.gate.e_score_correction_bias"][11] = -9.0

    source, root = own("glm4_moe-mtp", n_group=1, topk_group=1, num_experts_per_tok=11), tmp_path / "mcore"
    edit_tensors(source, bar_an_expert)
    cli.ok("convert", source, root)
    for words in ([source, root], [source, root, "--max_memory", "100MB"], [root, root]):
        gaps = cli.ok("verify", *words, "--logits", "--json").json["not_reached"]
        assert gaps[0] == "1 of 48 experts, which no token chose (layer 2: 11)"
        assert any("1 MTP layer" in gap for gap in gaps)


def test_our_own_reading_and_tensors_outside_the_model_are_named(cli, tiny, tmp_path):
    model = tiny("qwen2-yarn", max_position_embeddings=256)
    state = {f"llm.{name}": tensor for name, tensor in read_tensors(model).items()} | {"projector.w": torch.ones(2)}
    torch.save(state, source := tmp_path / "state.pt")
    report = cli.ok("convert", source, tmp_path / "out", "--model", model, *CHECKED).json["precision"]
    seen = len(torch.randint(203, (64,), generator=torch.Generator().manual_seed(0)).unique())
    assert report["not_reached"] == [
        "the yarn rope scaling at positions past 64",
        f"the embeddings of the {203 - seen} tokens that are not in the input",
        "tensors outside the model (projector.w)",
        f"the reading of {source} (state_dict), which our own code did and no other library",
    ]


def test_the_source_is_blamed_only_for_its_own_infinity(cli, own, tiny, mcore, tmp_path):
    source, root = own("llama"), mcore("llama")
    edit_tensors(source, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"][0, 0].fill_(torch.inf))
    outcome = cli("convert", source, tmp_path / "out", "--test_convert_precision")
    assert outcome.code == 1 and "The source itself is not finite, from layer 1 on" in outcome.out
    assert "logits differ" not in outcome.out
    torch_dist.edit_tensors(root, lambda t: t["decoder.layers.mlp.linear_fc2.weight"][1, 0, 0].fill_(torch.inf))
    report = cli("verify", tiny("llama"), root, "--logits", "--json").json
    assert (report["passed"], report["source_not_finite"], report["first_departure"]) == (False, None, "layer 1")


def test_a_head_of_zeros_hides_no_fault(cli, own, tmp_path):
    source = own("llama")
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"].zero_())
    assert "all logits are zero" in cli.ok("convert", source, tmp_path / "out", "--test_convert_precision").out
    edit_tensors(source, lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"].mul_(2))
    assert cli("verify", source, tmp_path / "out", "--logits", "--json").json["first_departure"] == "layer 2"


def test_experts_of_an_odd_width(cli, tiny, tmp_path):
    cli.ok("convert", tiny("qwen3_moe", moe_intermediate_size=18), tmp_path / "out", *CHECKED)


def test_a_cast_of_a_delta_net(cli, tiny, tmp_path):
    cli.ok("convert", tiny("qwen3_5_text", dtype=torch.float32), tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back", "--torch_dtype", "bfloat16", *CHECKED)


@pytest.mark.parametrize("width", [16, 32], ids=["gate_up_proj", "down_proj"])
def test_square_experts_that_transformers_would_not_turn_round(cli, own, tiny, tmp_path, width):
    published, plain = (
        tiny("qwen3_vl_moe", moe_intermediate_size=width),
        own("qwen3_vl_moe", moe_intermediate_size=width),
    )
    edit_tensors(plain, lambda ts: ts.update({n: t.mT.contiguous() for n, t in ts.items() if ".experts." in n}))
    load_model(plain).save_pretrained(saved := tmp_path / "saved")
    warning = cli.ok("convert", published, tmp_path / "mcore", *CHECKED).json["warnings"][0]
    assert "transformers 5 would take the square one" in warning
    for source in (tmp_path / "mcore", saved):
        output = tmp_path / f"{source.name}-back"
        assert "transformers 4 cannot load" in cli.ok("convert", source, output, "--to_hf").out
        assert_close(logits_of(output), logits_of(plain))
