"""The check that holds one layer at a time, ties in a router, and the page."""

import pytest
import torch
from megatron.core.transformer.transformer_layer import TransformerLayer

from tests.support import torch_dist
from tests.support.models import edit_tensors

pytestmark = pytest.mark.oracle

TIGHT = ["--logits", "--max_memory", "100MB", "--json"]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen2-window", "mixtral", "qwen3_moe-mixed", "granitemoe"])
def test_it_gives_the_figures_of_the_whole_check(cli, mcore, tiny, variant):
    root = mcore(variant)
    whole, streamed = (cli.ok("verify", tiny(variant), root, *flags).json for flags in (["--logits", "--json"], TIGHT))
    assert streamed["streamed"] and not whole["streamed"]
    assert streamed["layer_errors"] == whole["layer_errors"] and whole["largest_logit"] > 0


def test_it_is_chosen_when_the_machine_is_small_and_holds_one_layer(cli, mcore, tiny, monkeypatch):
    monkeypatch.setattr("mcore_bridge.verify.logits.machine_bytes", lambda: 1 << 20)
    layers, filled, build, forward = [], [], TransformerLayer.__init__, TransformerLayer.forward

    def watched(layer, *args, **kwargs):
        weights = (other.mlp.linear_fc1.weight for other in layers)
        filled.append([weight.untyped_storage().nbytes() >= weight.nbytes for weight in weights])
        return forward(layer, *args, **kwargs)

    monkeypatch.setattr(
        TransformerLayer, "__init__", lambda self, *a, **k: (build(self, *a, **k), layers.append(self))[0]
    )
    monkeypatch.setattr(TransformerLayer, "forward", watched)
    assert "a layer at a time" in cli.ok("verify", tiny("llama"), mcore("llama"), "--logits").out
    assert filled == torch.eye(4).bool().tolist()


def test_a_planted_fault_is_found_at_its_layer(cli, mcore, tiny):
    root = mcore("granitemoe")
    torch_dist.edit_tensors(root, lambda t: t["decoder.layers.mlp.experts.experts.linear_fc2.weight"][2, 7].mul_(1.05))
    outcome = cli("verify", tiny("granitemoe"), root, *TIGHT)
    assert (outcome.code, outcome.json["first_departure"], outcome.json["router_ties"]) == (1, "layer 2", {})


def nudged(cli, own, tmp_path, change):
    """Two checkpoints that differ only in layer 1's router, in which rounding decides one token's experts."""
    from tests.support.models import load_model

    source, name = own("qwen3_moe", dtype=torch.float32), "model.layers.1.mlp.gate.weight"
    model, seen = load_model(source), []
    model.model.layers[1].mlp.gate.register_forward_pre_hook(lambda _, given: seen.append(given[0].reshape(-1, 32)))
    model(torch.randint(203, (1, 64), generator=torch.Generator().manual_seed(0)))
    token = seen[0][20].detach().double()

    def set_gap(tensors, gap):
        router = tensors[name].double()
        third, fourth = (router @ token).topk(4).indices[2:].sort().values
        router[fourth] += token * ((router[third] - router[fourth]) @ token + gap) / (token @ token)
        tensors[name] = router.float()

    edit_tensors(source, lambda tensors: set_gap(tensors, change))
    cli.ok("convert", source, tmp_path / "mcore")
    edit_tensors(source, lambda tensors: set_gap(tensors, -change))
    return source, tmp_path / "mcore"


@pytest.mark.parametrize("flags", [["--logits", "--json"], TIGHT])
def test_a_router_tie_is_no_fault(cli, own, tmp_path, flags):
    report = cli.ok("verify", *nudged(cli, own, tmp_path, 5e-6), *flags).json
    assert report["router_ties"] == {"layer 1": [20]}


@pytest.mark.parametrize("flags", [["--logits", "--json"], TIGHT])
def test_a_wrong_router_is_no_tie(cli, own, tmp_path, flags):
    outcome = cli("verify", *nudged(cli, own, tmp_path, 1e-3), *flags)
    assert (outcome.code, outcome.json["first_departure"], outcome.json["router_ties"]) == (1, "layer 1", {})


def test_the_page_stands_alone_and_keeps_names_as_text(cli, own, mcore, tmp_path):
    source = own("llama").rename(tmp_path / "<script>x")
    edit_tensors(source, lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"].mul_(2))
    assert cli("verify", source, mcore("llama"), "--logits", "--report", tmp_path / "new/report.html").code == 1
    page = (tmp_path / "new/report.html").read_text()
    assert "The logits differ, first at layer 2" in page and "&lt;script&gt;x" in page
    assert (page.count("<circle"), page.count('class="over"')) == (6, 3)
    assert not any(word in page for word in ("<script", "http", "src=", "href="))


def test_the_memory_budget_sets_the_threads(cli, tiny, tmp_path):
    plan = ["convert", tiny("llama"), tmp_path / "out", "--dry_run", "--threads", 64]
    free = cli.ok(*plan, "--json").json
    budget = free["memory_bytes"] - (1 << 30)
    bound = cli.ok(*plan, "--max_memory", budget, "--json").json
    assert free["threads"] == 64 and 16 < bound["threads"] < 48 and bound["memory_bytes"] <= budget
    cli.refuses(*plan, "--max_memory", "10MB", saying="with a single thread")
