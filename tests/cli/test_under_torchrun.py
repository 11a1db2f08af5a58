import shutil

import pytest

from tests.support import torch_dist
from tests.support.cases import Case, Tiny, out
from tests.support.models import assert_same_bits, edit_tensors
from tests.support.torchrun import torchrun

pytestmark = [pytest.mark.oracle, pytest.mark.slow]

TP2, PP2, EP2 = ([f"--{kind}_model_parallel_size", 2] for kind in ("tensor", "pipeline", "expert"))
CHECK, VIA_MODEL = ["--test_convert_precision"], ["--via", "model"]
MOE = Tiny("qwen3_moe")


def mixed_dtypes(stage):
    mixed = shutil.copytree(stage.tiny("qwen2"), stage.folder / "mixed-dtypes")
    edit_tensors(mixed, lambda tensors: tensors.update({k: v.float() for k, v in tensors.items() if "norm" in k}))
    return mixed


def route(name, source, there, back):
    return Case(name, "command_line.converts_there_and_back", 2, source=source, out=out, there=there, back=back)


ETP1, VPP2 = ["--expert_tensor_parallel_size", 1], ["--virtual_pipeline_model_parallel_size", 2]
FILES = route("files", MOE, [*TP2, *EP2, *ETP1, *CHECK], [*PP2, *VPP2, *CHECK])
MODEL = route("model", MOE, [*EP2, *VIA_MODEL, *CHECK], [*TP2, *VIA_MODEL])
MIXED = route("mixed", mixed_dtypes, [*PP2, *VIA_MODEL, "--layer_keys", "numbered"], [*TP2, *VIA_MODEL])


def too_many_ranks(stage):
    return ["convert", MOE(stage), out(stage), *TP2, *PP2, *CHECK]


@pytest.mark.parametrize(
    "case",
    [
        Case("too-few-ranks", "command_line.command", 2, words=too_many_ranks, code=2, saying="Start 4"),
        Case("even", "command_line.shares_are_even", 2, source=MOE, out=out),
        Case("failure", "command_line.fails_on_one_rank", 2, source=MOE, out=out),
    ],
)
def test_ranks_share_the_job_and_its_errors(launched, case):
    launched(case)


@pytest.mark.parametrize("case", [FILES, MODEL, MIXED])
def test_each_route_gives_back_the_source(launched, case):
    launched(case)


@pytest.mark.launches(FILES, MODEL)
def test_both_routes_write_the_same_keys_and_tensors(launched, cli):
    roots = [launched(case) / "there" for case in (FILES, MODEL)]
    keys = [set(torch_dist.read_metadata(root).state_dict_metadata) for root in roots]
    assert keys[0] == keys[1] - {"common_state/shard_0_1"}
    files, model = map(torch_dist.read_tensors, roots)
    assert_same_bits({name: tensor[:203] for name, tensor in model.items()}, files)  # Megatron's saver pads.
    cli.ok("verify", roots[1])


def test_the_script_ends_all_ranks_with_one_message(tiny, tmp_path):
    (tmp_path / "taken").touch()
    done = torchrun(2, "scripts/export.py", "--model", tiny("llama"), "--output_dir", tmp_path)
    assert done.returncode != 0 and done.stderr.count("already exists") == 1 and not done.stdout


def test_a_script_may_convert_twice_and_then_make_its_own_group(tiny, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import torch.distributed as dist
from mcore_bridge import ExportArguments, export
there = export(ExportArguments(model={str(tiny("llama"))!r}, output_dir={str(tmp_path / "mcore")!r}))
export(ExportArguments(mcore_model=there.output_dir))
dist.init_process_group("gloo")
dist.barrier()
""")
    done = torchrun(2, tmp_path / "script.py", timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
    assert_same_bits(tmp_path / "mcore-hf", tiny("llama"))
