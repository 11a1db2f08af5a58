"""CI splits only some models over ranks. These tests show that it loses no block and no parallel axis by that."""

import math
from dataclasses import fields
from functools import cache

import pytest

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.modeling.engine import beyond_engine
from tests import test_bridge
from tests.families import test_in_the_bridge
from tests.gpu import test_bridge as on_a_gpu
from tests.live import test_stock_loaders
from tests.support.blocks import architecture_of, blocks_of, possible_blocks
from tests.support.models import FAMILY_VARIANTS

TENSOR, PIPELINE, EXPERT = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
CASES = [case for case in (*test_bridge.CASES, *test_in_the_bridge.CASES) if "options" in case.arguments]
CASES += test_stock_loaders.SHARDED
IN_CI = [case for case in CASES if not case.exhaustive]
# Only deepseek_v4 has these, and megatron-core does not split its attention.
WITHOUT_TENSOR = {"OneKey", "Pools", "ChosenPools", "HashRouting", "moe.routing.sqrt_softplus"}
WITHOUT_TENSOR |= {"HyperConnections.learned_end"}
WITHOUT_STAGES = {"BorrowedChoice", "BorrowedKeys", "LayerInputs", "Indexer.interleaved"}


def axes(case):
    options = case.arguments["options"]
    sizes = [options.get(name, 1) for name in (TENSOR, PIPELINE, "context_parallel_size")]
    return {*options, *(["replicas"] if math.prod(sizes) < case.ranks else [])}


@cache
def blocks(case):
    return set(blocks_of(architecture_of(case.model)))


def covered(cases):
    return {(case.function, block, axis) for case in cases for block in blocks(case) for axis in axes(case)}


@pytest.mark.parametrize(("axis", "prefix"), [(TENSOR, ""), (PIPELINE, ""), (EXPERT, "moe")])
def test_ci_splits_each_block(axis, prefix):
    """For a new block, add a variant that has it to `VARIANTS` and `COVERING`."""
    wanted = {block for block in possible_blocks(Architecture) if block.startswith(prefix)}
    split = {block for _, block, along in covered(IN_CI) if along == axis and block.startswith(prefix)}
    assert split == wanted - {PIPELINE: WITHOUT_STAGES, TENSOR: WITHOUT_TENSOR}.get(axis, set())


def test_ci_uses_each_axis():
    wanted = {field.name for field in fields(Parallel)}
    wanted |= {"replicas", "sequence_parallel", "pipeline_model_parallel_layout"}
    assert not wanted - {axis for case in IN_CI for axis in axes(case)}


def test_the_full_matrix_splits_no_block_along_an_axis_that_ci_does_not():
    assert not sorted(covered(CASES) - covered(IN_CI))


@pytest.mark.parametrize("function", ["gpu.trains", "gpu.loads_our_files", "gpu.trains_an_adapter"])
@pytest.mark.parametrize(("axis", "prefix"), [(TENSOR, ""), (EXPERT, "moe")])
def test_the_gpu_tests_in_ci_split_each_block(function, axis, prefix):
    """Under Transformer Engine too, but for the blocks of the models that it cannot compute. Heads have own tests."""
    cases = [case for case in on_a_gpu.CASES if case.function == function and not case.exhaustive]
    cases = [case for case in cases if axis in axes(case) and "transformer_impl" not in axes(case)]
    on_engine = [case for case in cases if not beyond_engine(architecture_of(case.model))]
    wanted = {block for block in possible_blocks(Architecture) if block.startswith(prefix)}
    wanted -= WITHOUT_TENSOR if axis == TENSOR else set()
    assert wanted - set().union(*map(blocks, cases)) <= {"head", "head.per_token"}
    only_local = set().union(*map(blocks, cases)) - set().union(*map(blocks, on_engine))
    sparse = {"BorrowedChoice", "Indexer", "Indexer.interleaved", "no Indexer.interleaved"}
    of_qwen4 = {"GatedStreams", "MeanIndexer", "Ngrams", "delta_net.sigmoid_gate"}
    of_glm5 = {"KimiDelta", "WeightedIndexer", "HyperConnections", "no HyperConnections.learned_end", "latent.norm_eps"}
    assert only_local <= {"scores.cap", "multipliers.logits_cap", "norms.before", *sparse, *of_qwen4, *of_glm5}


def test_one_card_trains_each_family():
    trained = {case.model.variant for case in on_a_gpu.ON_ONE if case.function == "gpu.trains"}
    assert trained >= set(FAMILY_VARIANTS)
