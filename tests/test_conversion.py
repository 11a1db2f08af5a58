import subprocess
import sys

import pytest
import torch
from safetensors import safe_open

from tests.support.models import assert_same_bits, edit_tensors, load_model, read_json, read_tensors


def test_shards_and_their_index(cli, mcore, tiny, tmp_path):
    back = tmp_path / "back"
    cli.ok("convert", mcore("qwen3_moe"), back, "--max_shard_size", "40kB")
    index, shards = read_json(back / "model.safetensors.index.json"), sorted(back.glob("*.safetensors"))
    assert len(shards) > 5 and shards[0].name == f"model-00001-of-{len(shards):05d}.safetensors"
    assert index["weight_map"] == {name: f.name for f in shards for name in safe_open(f, "pt").offset_keys()}
    tensors = read_tensors(back)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    for shard in shards:
        assert sum(tensors[name].nbytes for name, file in index["weight_map"].items() if file == shard.name) <= 40_000
    load_model(back)
    cli.ok("convert", back, tmp_path / "again")
    cli.ok("verify", tmp_path / "again", tiny("qwen3_moe"))


def test_one_safetensors_file_is_a_source(cli, own, tmp_path):
    folder = own("llama")
    weights = (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    cli.ok("convert", weights, tmp_path / "mcore", "--test_convert_precision")


def test_companion_files_travel_byte_for_byte(cli, own, tmp_path):
    source = own("llama")
    carried = [
        *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "merges.txt", "chat_template.jinja"),
        *("additional_chat_templates/tools.jinja", "preprocessor_config.json", "generation_config.json"),
        *("modeling_mine.py", "LICENSE"),
    ]
    (source / "additional_chat_templates").mkdir()
    for name in (*carried, "optimizer.pt", "trainer_state.json", "pytorch_model.bin.index.json"):
        (source / name).write_bytes(f'{{ "é":\r\n"{name}"}}'.encode())
    cli.ok("convert", source, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    for name in carried:
        assert (tmp_path / "back" / name).read_bytes() == (source / name).read_bytes()
    found = {
        path.relative_to(tmp_path / "back").as_posix() for path in (tmp_path / "back").rglob("*") if path.is_file()
    }
    ours = {"args.json", "mcore_bridge_manifest.json", "model.safetensors", "model.safetensors.index.json"}
    assert found == {*carried, "config.json", *ours}


def test_each_tensor_keeps_its_dtype_and_odd_bits(cli, own, tmp_path):
    def mix(tensors):
        for name in tensors:
            tensors[name] = tensors[name].float() if "norm" in name else tensors[name]
        tensors["lm_head.weight"].view(torch.int16)[0, :3] = torch.tensor([0x7FC1, -0x8000, 0x0001])

    source = own("llama")
    edit_tensors(source, mix)
    cli.ok("convert", source, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", source)


def test_two_dtypes_are_not_fused_unasked(cli, own):
    source, name = own("llama"), "model.layers.2.self_attn.k_proj.weight"
    edit_tensors(source, lambda tensors: tensors.update({name: tensors[name].float()}))
    cli.refuses("convert", source, saying=[f"{name} (float32)", "--torch_dtype"])
    cli.ok("convert", source, "--torch_dtype", "float32")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cast_rounds_as_torch_and_passes_the_check(cli, tiny, tmp_path, dtype):
    source = tiny("mixtral", dtype=torch.float32)
    cli.ok("convert", source, tmp_path / "mcore", "--torch_dtype", dtype, "--test_convert_precision")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    expected = {name: tensor.to(getattr(torch, dtype)) for name, tensor in read_tensors(source).items()}
    assert_same_bits(tmp_path / "back", expected)
    assert read_json(tmp_path / "back/config.json")["dtype"] == dtype


def test_a_dry_run_plans_and_writes_nothing(cli, tiny, tmp_path):
    planned = cli.ok("convert", tiny("mixtral"), tmp_path / "a/out", "--dry_run", "--json").json
    assert not list(tmp_path.iterdir())
    assert planned["bytes"] == sum(tensor.nbytes for tensor in read_tensors(tiny("mixtral")).values())
    cli.ok("convert", tiny("mixtral"), tmp_path / "a/out")
    assert all((tmp_path / "a/out" / name).is_file() for name in planned["files"])


def test_moving_bytes_imports_no_deep_learning_library(tiny, tmp_path):
    script = f"""
import sys
from mcore_bridge import ExportArguments, export
export(ExportArguments(model={str(tiny("mixtral"))!r}, output_dir="mcore"))
export(ExportArguments(mcore_model="mcore", output_dir="back", torch_dtype="float32"))
print([name for name in ("torch", "megatron", "transformers", "huggingface_hub") if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
