"""Legacy `mp_rank_*` checkpoints, written from a real `GPTModel` on four ranks."""

import re
import shutil

import pytest
import torch

from tests.support import torch_dist
from tests.support.cases import Case, Tiny, by_name, out
from tests.support.manual import commands
from tests.support.models import assert_same_bits, logits_of

pytestmark = pytest.mark.oracle

TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
SAVES = {
    "tp2-pp2": ("llama-biases", {TP: 2, PP: 2}),
    "tp2-pp2-virtual-tied": ("qwen2", {TP: 2, PP: 2, "virtual_pipeline_model_parallel_size": 2}),
    "pp2-uneven": ("qwen3", {PP: 2, "num_layers_in_first_pipeline_stage": 1}),
    "tp4": ("llama-tied", {TP: 4}),
    "ep2": ("qwen3_moe", {EP: 2}),
    "pp2-ep2-mixed": ("qwen3_moe-mixed", {PP: 2, EP: 2}),
    "tp2-pp2-hybrid": ("nemotron_h", {TP: 2, PP: 2}),
    "tp2-ep2": ("mixtral", {TP: 2, EP: 2}),
    "tp2-ep4-whole-experts": ("mixtral", {TP: 2, EP: 4, "expert_tensor_parallel_size": 1}),
}
CASES = {
    name: Case(
        name,
        "legacy_save.save_legacy",
        4,
        checkpoint=Tiny(variant).converted(transformer_impl="local"),
        output=out,
        options=sizes,
    )
    for name, (variant, sizes) in SAVES.items()
}
needs, on = by_name(CASES)


@pytest.fixture
def saved(launched):
    return lambda name: launched(CASES[name])


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / name)


def edit_ranks(root, edit, pattern="*"):
    for path in root.glob(f"iter_*/mp_rank_{pattern}/model_optim_rng.pt"):
        state = torch.load(path, weights_only=False)
        edit(state)
        torch.save(state, path)


@pytest.mark.parametrize("name", [on(name) for name in SAVES])
def test_converts_exactly(cli, saved, tiny, tmp_path, name):
    model = tiny(SAVES[name][0])
    result = cli.ok("convert", saved(name), tmp_path / "hf", "--model", model, "--json").json
    assert (result["source_format"], result["warnings"]) == ("megatron_legacy", [])
    assert_same_bits(tmp_path / "hf", model)


@needs("ep2")
def test_without_a_model_the_args_give_the_config(cli, saved, tiny, tmp_path):
    cli.ok("convert", saved("ep2"), tmp_path / "hf")
    assert torch.equal(logits_of(tmp_path / "hf"), logits_of(tiny("qwen3_moe")))


@needs("pp2-ep2-mixed")
def test_upgrades_to_torch_dist(cli, saved, tmp_path):
    source = saved("pp2-ep2-mixed")
    cli.ok("export", "--mcore_model", source, "--to_mcore", "--output_dir", tmp_path, "--transformer_impl", "local")
    assert_same_bits(torch_dist.read_tensors(tmp_path), torch_dist.read_tensors(source.with_name("mcore")))


@needs("tp2-pp2-virtual-tied")
def test_inspect(cli, saved):
    summary = cli.ok("inspect", saved("tp2-pp2-virtual-tied") / "iter_0000007", "--json").json
    assert (summary["format"], summary["family"], summary["problem"]) == ("megatron_legacy", "qwen2", None)
    assert summary["layout"] == {"iteration": 7, **SAVES["tp2-pp2-virtual-tied"][1], EP: 1}


def as_transformer_engine(model):
    """Its names, from megatron-core's source: it does not run on a CPU."""
    for name in list(model):
        new = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        if name.replace("pre_mlp_layernorm.weight", "mlp.router.weight") not in model:
            new = new.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        model[re.sub(r"local_experts\.(\d+)\.(.*weight)", r"\2\1", new)] = model.pop(name)


def as_grouped_mlp(model):
    """`GroupedMLP.forward` views weight1 as [experts, hidden, -1] and weight2 as [experts, -1, hidden]."""
    for prefix in {name.partition("local_experts")[0] for name in model if "local_experts" in name}:
        for number, shape in ((1, (32, -1)), (2, (-1, 32))):
            experts = [model.pop(f"{prefix}local_experts.{at}.linear_fc{number}.weight").T for at in range(6)]
            model[f"{prefix}weight{number}"] = torch.stack(experts).reshape(shape)


@pytest.mark.parametrize("name", [on("tp2-ep2"), on("pp2-ep2-mixed")])
@pytest.mark.parametrize("rewrite", [as_transformer_engine, as_grouped_mlp])
def test_other_layer_specs(cli, copy, tiny, name, rewrite):
    root = copy(name)
    edit_ranks(root, lambda state: rewrite(state["model"]))
    cli.ok("verify", root, tiny(SAVES[name][0]))


@pytest.mark.parametrize(
    "name, rank", [on("tp2-pp2", "00_000"), on("tp2-pp2", "01_001"), on("ep2", "00_001"), on("tp4", "03")]
)
def test_a_rank_of_another_iteration_or_none_is_named(cli, copy, tmp_path, name, rank):
    root = copy(name)
    file = root / f"iter_0000007/mp_rank_{rank}/model_optim_rng.pt"
    edit_ranks(root, lambda state: state.update(iteration=6), rank)
    cli.refuses("convert", root, tmp_path / "hf", saying=f"{file} has iteration 6")
    shutil.rmtree(file.parent)
    cli.refuses("convert", root, tmp_path / "hf", saying=f"{file} is missing")


@needs("tp2-pp2")
def test_a_tensor_that_one_rank_lacks_is_named(cli, copy, tmp_path):
    root = copy("tp2-pp2")
    edit_ranks(root, lambda state: state["model"].pop("decoder.layers.1.mlp.linear_fc2.weight"), "01_001")
    cli.refuses("convert", root, tmp_path / "hf", saying=["mp_rank_01_001", "decoder.layers.3.mlp.linear_fc2.weight"])


@needs("tp4")
def test_an_unknown_tensor_is_refused_until_it_is_skipped(cli, copy, tiny, tmp_path):
    root = copy("tp4")
    edit_ranks(root, lambda state: state["model"].update({"value_head.weight": torch.ones(2, 3)}))
    cli.refuses("convert", root, tmp_path / "hf", saying="value_head.weight")
    cli.ok("verify", root, tiny("llama-tied"), "--skip", "value_head.*")


@needs("ep2", "tp4")
def test_without_args_a_suffix_is_not_guessed_at(cli, copy, tiny, tmp_path):
    for name in ("ep2", "tp4"):
        edit_ranks(copy(name), lambda state: state.pop("args"))
    cli.refuses("verify", tmp_path / "ep2", tiny("qwen3_moe"), saying="no args with the parallel sizes")
    cli.ok("verify", tmp_path / "tp4", tiny("llama-tied"))
    assert "--model" in cli.ok("inspect", tmp_path / "tp4", "--json").json["problem"]


@needs("pp2-uneven")
def test_the_manuals_commands(cli, saved, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved("pp2-uneven"), "checkpoints")
    shutil.copytree(tiny("qwen3"), "Qwen/Qwen3-8B")
    for words in commands("docs/deepspeed.md"):
        if words[2] == "checkpoints":
            cli.ok(*words[1:])
    assert_same_bits(tmp_path / "hf", tiny("qwen3"))
    cli.ok("verify", "upgraded", "hf")
