"""The real ms-swift reads what we write, and writes what we read."""

import pytest
import torch

from mcore_bridge.architecture.dialects import TOOLS
from tests.peers.peer import PeerFailed
from tests.peers.published import assert_same_change, assert_same_weights, with_mixers_in_bfloat16
from tests.support.adapters import save_adapter
from tests.support.models import assert_same_bits, read_json, read_tensors

pytestmark = [pytest.mark.peers, pytest.mark.slow, pytest.mark.xdist_group("swift")]

MODELS = ["llama", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "deepseek_v2", "deepseek_v3-mtp"]
MODELS += ["dots1", "glm4", "glm4_moe", "glm4_moe-mtp", "glm4_moe_lite", "minimax_m2", "qwen3_next", "qwen3_next-mtp"]
MODELS += ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
MODELS += ["llama4"]
TOWERS = ["qwen2_vl", "glm4v", "glm4v_moe", "internvl"]  # Their keys depart in no way that the others' do not.
MODELS += ["internlm3", "mimo-mtp", "ernie4_5", "hy_v3", "bailing_moe-mtp", "deepseek_v32", "glm_moe_dsa-mtp"]
OWN_CODE = ["internlm3", "mimo-mtp", "bailing_moe-mtp"]  # Its export runs the code that their releases bring.
CHANGES = {"mimo-mtp": {"num_nextn_predict_layers": 0}}  # It leaves MiMo's layer for that at its random start.
HYBRIDS = ["nemotron_h"]  # It has them only with megatron-core's `HybridModel`.


@pytest.fixture
def megatron_export(request):
    def run(hf, out, ranks=1, **flags):
        config = read_json(hf / "config.json")
        swift = request.getfixturevalue("swift_on_newer" if config["model_type"] in HYBRIDS else "swift")
        if layers := config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers"):
            flags["mtp_num_layers"] = layers
        flags |= {"model_type": config["model_type"], "torch_dtype": "bfloat16", "tensor_model_parallel_size": ranks}
        swift("export", ranks, model=hf, output_dir=out, **flags)
        return out

    return run


def test_each_model_of_its_table_is_tried():
    """kimi_k2 is DeepSeek-V3 under another name, which transformers cannot build.

    kimi_k25's tower needs the release's own code.
    """
    tried = {variant.partition("-")[0] for variant in (*MODELS, *TOWERS, *HYBRIDS, "gemma4")}
    assert tried | {"kimi_k2", "kimi_k25"} == TOOLS["swift"].models.keys()


@pytest.mark.parametrize(
    ("variant", "ranks"),
    [
        *((variant, 1) for variant in MODELS),
        *(pytest.param(variant, 1, marks=pytest.mark.exhaustive) for variant in TOWERS),
        ("qwen3", 2),
        ("olmoe", 2),
    ],
)
def test_both_ways(megatron_export, published, cli, tmp_path, variant, ranks):
    hf, ours = published(variant, **CHANGES.get(variant, {})), tmp_path / "ours"
    theirs = megatron_export(hf, tmp_path / "theirs", ranks, to_mcore=True)
    assert not cli.ok("convert", hf, ours, "--dialect", "swift", "--json").json["warnings"]
    assert_same_weights(ours, theirs)
    cli.ok("convert", theirs, tmp_path / "by-us")
    assert_same_bits(tmp_path / "by-us", hf)
    if variant not in OWN_CODE:
        exported = megatron_export(hf, tmp_path / "by-it", ranks, mcore_model=ours, to_hf=True)
        assert_same_bits(without_its_quirks(read_tensors(exported), variant), hf)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("ranks", "changes"), [(1, {"num_nextn_predict_layers": 1}), (2, {})])
def test_a_hybrid_both_ways(megatron_export, published, cli, tmp_path, ranks, changes):
    hf, ours = published("nemotron_h", hybrid_override_pattern="MEM*ME", **changes), tmp_path / "ours"
    theirs = megatron_export(hf, tmp_path / "theirs", ranks, to_mcore=True)
    assert not cli.ok("convert", hf, ours, "--dialect", "swift", "--json").json["warnings"]
    assert_same_weights(ours, theirs)
    cli.ok("convert", theirs, tmp_path / "by-us")
    for folder in (tmp_path / "by-us", megatron_export(hf, tmp_path / "by-it", ranks, mcore_model=ours, to_hf=True)):
        assert_same_bits(with_mixers_in_bfloat16(read_tensors(folder)), hf)


@pytest.mark.exhaustive
def test_it_leaves_out_a_hybrids_plain_mlp_as_the_result_says(megatron_export, published, cli, tmp_path):
    hf, ours = published("nemotron_h"), tmp_path / "ours"
    assert "plain MLP" in " ".join(cli.ok("convert", hf, ours, "--dialect", "swift", "--json").json["warnings"])
    exported = read_tensors(megatron_export(hf, tmp_path / "by-it", mcore_model=ours, to_hf=True))
    assert read_tensors(hf).keys() - exported.keys() == {name for name in read_tensors(hf) if ".layers.1." in name}


@pytest.mark.parametrize("variant", [pytest.param("gemma4", marks=pytest.mark.exhaustive), "gemma4-moe"])
def test_it_loads_gemma_4_though_it_cannot_save_it(megatron_export, published, cli, tmp_path, variant):
    """Its own save stacks the layers, whose sizes differ."""
    hf, ours = published(variant), tmp_path / "ours"
    assert not cli.ok("convert", hf, ours, "--dialect", "swift", "--json").json["warnings"]
    exported = megatron_export(hf, tmp_path / "by-it", mcore_model=ours, to_hf=True)
    assert_same_bits(without_its_quirks(read_tensors(exported), variant), hf)


def without_its_quirks(tensors, variant):
    """It exports sinks and Gemma 4's multipliers as float32, and GLM-4's gate and up projections apart."""
    for name in list(tensors):
        if name.endswith((".sinks", ".layer_scalar", "router.scale", ".per_expert_scale")):
            tensors[name] = tensors[name].bfloat16()
        if variant in ("glm4", "glm4v") and ".layers." in name and ".gate_proj." in name:
            halves = tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"))
            tensors[name.replace("gate_proj", "gate_up_proj")] = torch.cat(halves)
    return tensors


@pytest.mark.parametrize("variant", ["qwen3_moe", "qwen3_vl", "glm4", "olmoe", "glm4_moe-mtp", "qwen3_next"])
def test_the_result_tells_whether_it_loads_the_default_output(megatron_export, published, cli, tmp_path, variant):
    hf, ours = published(variant), tmp_path / "ours"
    if "Add --dialect swift." in " ".join(cli.ok("convert", hf, ours, "--json").json["notes"]):
        with pytest.raises(PeerFailed, match=r"Missing key|from model not in state dict"):
            megatron_export(hf, tmp_path / "by-it", mcore_model=ours, to_hf=True)
    else:
        assert_same_bits(megatron_export(hf, tmp_path / "by-it", mcore_model=ours, to_hf=True), hf)


@pytest.mark.parametrize(
    ("variant", "ranks"), [("qwen3", 1), ("qwen3", 2), ("llama", 1), ("qwen3_vl", 1), ("qwen3_moe", 2)]
)
def test_adapters_both_ways(megatron_export, published, cli, tmp_path, variant, ranks):
    hf, ours = published(variant), tmp_path / "ours"
    peft = save_adapter(tmp_path / "peft", hf, target_modules=r".*layers\..*_proj")
    cli.ok("convert", peft, ours, "--to_mcore", "--tensor_model_parallel_size", ranks, "--torch_dtype", "bfloat16")
    cli.ok("convert", ours, tmp_path / "rounded", "--to_hf", "--merge_lora", "false")
    by_it = megatron_export(hf, tmp_path / "by-it", ranks, mcore_adapter=ours, to_hf=True, merge_lora=False)
    assert_same_change(cli, hf, by_it, tmp_path / "rounded")

    theirs = megatron_export(hf, tmp_path / "theirs", ranks, adapters=by_it, to_mcore=True, merge_lora=False)
    assert_same_weights(ours, theirs)
    cli.ok("convert", theirs, tmp_path / "by-us", "--to_hf", "--merge_lora", "false")
    assert_same_change(cli, hf, tmp_path / "by-us", by_it)
