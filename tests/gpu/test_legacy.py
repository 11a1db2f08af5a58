"""Latent attention in a legacy checkpoint. Transformer Engine duplicates the projections that the local spec splits."""

import shutil

import pytest
import torch

from mcore_bridge.modeling.engine import engine_obstacle
from tests.gpu.cards import needs_cards
from tests.support.cases import TP2, Case, Tiny, out
from tests.support.models import assert_same_bits

pytestmark = needs_cards(2)

MODEL, DOWN = Tiny("deepseek_v3"), "decoder.layers.1.self_attention.linear_kv_down_proj.weight"
SAVES = {
    spec: Case(
        spec,
        "legacy_save.save_legacy",
        2,
        checkpoint=MODEL.converted(transformer_impl=spec),
        output=out,
        options=TP2,
        spec=spec,
    )
    for spec in ("local", "transformer_engine")
}
WITH_ENGINE = pytest.param(
    SAVES["transformer_engine"], marks=pytest.mark.skipif(bool(engine_obstacle()), reason="needs Transformer Engine")
)


def edit_ranks(root, edit):
    for rank, path in enumerate(sorted(root.glob("iter_*/mp_rank_*/model_optim_rng.pt"))):
        state = torch.load(path, weights_only=False, map_location="cpu")
        edit(state["model"], rank)
        torch.save(state, path)


@pytest.mark.parametrize("case", [SAVES["local"], WITH_ENGINE])
def test_converts_exactly(cli, launched, tiny, tmp_path, case):
    cli.ok("convert", launched(case), tmp_path / "hf", "--model", tiny(MODEL.variant))
    assert_same_bits(tmp_path / "hf", tiny(MODEL.variant))


@pytest.mark.parametrize("case", [WITH_ENGINE])
def test_the_engines_keys_may_come_with_split_projections(cli, launched, tiny, tmp_path, case):
    def split(model, rank):
        model.update({key: model[key].chunk(2)[rank].clone() for key in model if key.endswith("_down_proj.weight")})

    edit_ranks(shutil.copytree(launched(case), tmp_path / "older"), split)
    cli.ok("convert", tmp_path / "older", tmp_path / "hf", "--model", tiny(MODEL.variant))
    assert_same_bits(tmp_path / "hf", tiny(MODEL.variant))


@pytest.mark.parametrize("case", [WITH_ENGINE])
def test_copies_that_differ_are_refused(cli, launched, tiny, tmp_path, case):
    edit_ranks(shutil.copytree(launched(case), tmp_path / "mixed"), lambda model, rank: model[DOWN].add_(rank))
    given = tmp_path / "mixed", tmp_path / "hf", "--model", tiny(MODEL.variant)
    cli.refuses("convert", *given, saying=[DOWN, "with different values"])
