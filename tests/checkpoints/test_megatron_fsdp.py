"""A live model's state dict, saved as Megatron-FSDP does. tests/gpu has saves of the real one."""

from argparse import Namespace

import pytest
import torch.distributed.checkpoint as dcp

from mcore_bridge import Bridge, cpu_support
from tests.support.models import assert_same_bits, in_float32, read_tensors

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:torch.distributed is")]

ONE_RANK = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}


@pytest.fixture
def command(tiny, one_rank, tmp_path):
    def save(variant, halves=True, without=None, **sizes):
        bridge = Bridge.from_pretrained(tiny(variant), torch_dtype="float32", moe_grouped_gemm=False)
        bridge.load_weights(models := bridge.build_model(), tiny(variant))
        state = {f"module.{key}": value for key, value in models[0].state_dict().items() if "_extra_state" not in key}
        for key in [key for key in state if halves and key.endswith("linear_fc1.weight")]:
            state[f"{key}_w"], state[f"{key}_v"] = state.pop(key).chunk(2)
        state = {key: value for key, value in state.items() if not (without and key.endswith(without))}
        saved = {"model": state, "args": Namespace(**ONE_RANK | sizes), "iteration": 2}
        dcp.save(saved, checkpoint_id=tmp_path / "iter_0000002", no_dist=True)
        return "convert", tmp_path / "iter_0000002", tmp_path / "hf", "--model", tiny(variant)

    with cpu_support():
        yield save


@pytest.mark.parametrize(("variant", "halves"), [("qwen3_moe", True), ("llama", False), ("nemotron_h", False)])
def test_the_weights_get_their_published_names(cli, command, tiny, tmp_path, variant, halves):
    assert cli.ok(*command(variant, halves), "--json").json["source_format"] == "fsdp_dtensor"
    assert_same_bits(tmp_path / "hf", in_float32(read_tensors(tiny(variant))))


@pytest.mark.parametrize(
    ("variant", "changes", "saying"),
    [
        ("llama", {"pipeline_model_parallel_size": 2}, "several pipeline stages"),
        ("llama", {"halves": False, "tensor_model_parallel_size": 2}, "linear_fc1.weight in one piece"),
        ("nemotron_h", {"halves": False, "tensor_model_parallel_size": 2}, "in one piece"),
        ("llama", {"without": "1.mlp.linear_fc1.weight_v"}, "linear_fc1.weight"),
        ("qwen3_moe", {"without": "experts.3.linear_fc1.weight_w"}, "lacks a part"),
        ("qwen3_5_text", {}, "as only torch_dist does"),
    ],
)
def test_a_save_that_leaves_a_doubt_is_refused(cli, command, variant, changes, saying):
    cli.refuses(*command(variant, **changes), saying=saying)
