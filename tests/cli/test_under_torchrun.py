import shutil

import pytest

from tests.support import torch_dist
from tests.support.models import assert_same_bits, edit_tensors
from tests.support.torchrun import Cases, torchrun

pytestmark = pytest.mark.oracle

TP2, PP2, EP2 = ([f"--{kind}_model_parallel_size", 2] for kind in ("tensor", "pipeline", "expert"))
CHECK, VIA_MODEL = ["--test_convert_precision"], ["--via", "model"]


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    folder, moe, dense = tmp_path_factory.mktemp("job"), tiny("qwen3_moe"), tiny("qwen2")
    mixed = shutil.copytree(dense, folder / "mixed-dtypes")
    edit_tensors(mixed, lambda tensors: tensors.update({k: v.float() for k, v in tensors.items() if "norm" in k}))
    commands = {
        "files": [moe, *TP2, *EP2, "--expert_tensor_parallel_size", 1, *CHECK],
        "files-back": [folder / "files", *PP2, "--virtual_pipeline_model_parallel_size", 2, *CHECK],
        "model": [moe, *EP2, *VIA_MODEL, *CHECK],
        "model-back": [folder / "model", *TP2, *VIA_MODEL],
        "mixed": [mixed, *PP2, *VIA_MODEL, "--layer_keys", "numbered"],
        "mixed-back": [folder / "mixed", *TP2, *VIA_MODEL],
    }
    cases = {
        name: ("command", {"words": ["convert", *words, "--output_dir", folder / name], "saying": "Wrote"})
        for name, words in commands.items()
    }
    too_many = ["convert", moe, folder / "never", *TP2, *PP2, *CHECK]
    cases |= {
        "too-few-ranks": ("command", {"words": too_many, "code": 2, "saying": "Start 4"}),
        "even": ("shares_are_even", {"source": moe, "out": folder / "even"}),
        "failure": ("fails_on_one_rank", {"source": moe, "out": folder / "failure"}),
    }
    return folder, Cases("command_line", 2, cases, folder)


@pytest.mark.parametrize("case", ["too-few-ranks", "even", "failure"])
def test_ranks_share_the_job_and_its_errors(job, case):
    job[1].check(case)


@pytest.mark.parametrize("route", ["files", "model", "mixed"])
def test_each_route_gives_back_the_source(job, tiny, route):
    folder, cases = job
    cases.check(f"{route}-back")
    assert_same_bits(folder / f"{route}-back", folder / "mixed-dtypes" if route == "mixed" else tiny("qwen3_moe"))


def test_both_routes_write_the_same_keys_and_tensors(job, cli):
    folder, cases = job
    cases.check("model")
    keys = [set(torch_dist.read_metadata(folder / route).state_dict_metadata) for route in ("files", "model")]
    assert keys[0] == keys[1] - {"common_state/shard_0_1"}
    files, model = (torch_dist.read_tensors(folder / route) for route in ("files", "model"))
    assert_same_bits({name: tensor[:203] for name, tensor in model.items()}, files)  # Megatron's saver pads.
    cli.ok("verify", folder / "model")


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
