import json
from pathlib import Path

import pytest
import torch

from mcore_bridge import BridgeError, ExportArguments
from tests.support import torch_dist
from tests.support.models import edit_json


def test_the_direction_and_the_output_follow_from_the_source(own, mcore, tmp_path, monkeypatch):
    own("llama"), mcore("llama")
    monkeypatch.chdir(tmp_path)
    there, back = ExportArguments(model="llama/"), ExportArguments(mcore_model="mcore")
    assert (there.to_mcore, there.to_hf, there.output_dir) == (True, False, str(tmp_path / "llama-mcore"))
    assert (back.to_mcore, back.to_hf, back.output_dir) == (False, True, str(tmp_path / "mcore-hf"))
    assert ExportArguments(model="llama", output_dir="a/b").output_dir == str(tmp_path / "a/b")
    assert ExportArguments(model="llama/model.safetensors").output_dir == str(tmp_path / "llama/model-mcore")


def test_a_hub_ids_output_is_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    args = ExportArguments(model="someone/model-1.5B")
    assert (args.model, args.output_dir) == ("someone/model-1.5B", str(tmp_path / "model-1.5B-mcore"))


def test_an_output_that_is_not_empty_needs_exist_ok(tiny, tmp_path):
    ExportArguments(model=tiny("llama"), output_dir=tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        ExportArguments(model=tiny("llama"), output_dir=tmp_path)
    assert ExportArguments(model=tiny("llama"), output_dir=tmp_path, exist_ok=True).output_dir == str(tmp_path)


def test_the_output_is_never_an_input(tiny, mcore, tmp_path):
    (tmp_path / "link").symlink_to(tiny("llama"))
    root = mcore("llama")
    for source, output in [
        ({"model": tiny("llama")}, tmp_path / "link"),
        ({"mcore_model": root / "iter_0000001"}, root),
        ({"mcore_model": root, "model": tiny("llama")}, tiny("llama")),
    ]:
        with pytest.raises(BridgeError, match="never written to"):
            ExportArguments(**source, output_dir=output, exist_ok=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to_mcore": True, "to_hf": True}, "Both"),
        ({"model": None}, "Nothing to convert"),
        ({"model": Path(__file__).parent}, "Neither to_mcore nor to_hf"),
        ({"torch_dtype": "int8"}, "torch_dtype"),
        ({"max_shard_size": "big"}, "max_shard_size"),
        ({"layer_keys": "flat"}, "stacked or numbered"),
        ({"tensor_model_parallel_size": 0}, "tensor_model_parallel_size"),
    ],
)
def test_bad_settings(tiny, options, message):
    with pytest.raises(BridgeError, match=message):
        ExportArguments(**{"model": tiny("llama")} | options)


@pytest.mark.parametrize("spelling", ["bf16", "BFloat16", torch.bfloat16])
def test_dtype_spellings(tiny, spelling):
    assert ExportArguments(model=tiny("llama"), torch_dtype=spelling).torch_dtype == "bfloat16"


def test_inheritance(mcore, tiny):
    root = mcore("llama")
    inherited = {"tuner_type": "lora", "lora_rank": 4, "lora_alpha": 16, "use_rslora": True, "num_labels": 3}
    never = {"to_mcore": True, "output_dir": "/elsewhere", "adapters": ["merged"], "torch_dtype": "float16"}
    edit_json(root / "args.json", **inherited, **never)
    args = ExportArguments(mcore_model=root / "iter_0000001", lora_rank=8, use_rslora=False)
    assert (args.model, args.tuner_type, args.lora_alpha, args.num_labels) == (str(tiny("llama")), "lora", 16, 3)
    assert (args.lora_rank, args.use_rslora) == (8, False)
    assert (args.to_hf, args.to_mcore, args.torch_dtype) == (True, False, None)
    assert args.output_dir == str(root / "iter_0000001-hf")
    assert ExportArguments(mcore_model=root, model=tiny("qwen2")).model == str(tiny("qwen2"))


def test_the_outputs_args_file_keeps_the_template_and_drops_the_run(cli, own, tmp_path):
    source = own("llama")
    (source / "args.json").write_text(json.dumps({"template": "qwen", "adapters": ["a"], "tuner_type": "lora"}))
    cli.ok("convert", source, tmp_path / "out")
    written = json.loads((tmp_path / "out/args.json").read_text())
    assert (written["template"], written["tuner_type"], written["mcore_bridge_format_version"]) == ("qwen", "full", 1)
    assert not written.keys() & {"adapters", "to_mcore", "output_dir"}
    edit_json(tmp_path / "out/args.json", mcore_bridge_format_version=2)
    cli.refuses("convert", tmp_path / "out", saying="Upgrade")


def test_a_conversions_megatron_settings(tiny):
    args = ExportArguments(model=tiny("llama"), tensor_model_parallel_size=2, finetune=False)
    assert args.no_save_optim and args.no_save_rng and args.no_load_optim and args.no_load_rng and args.finetune
    assert (args.padding_free, args.attention_backend, args.recompute_granularity) == (False, "unfused", "none")
    assert not args.moe_grouped_gemm and not args.sequence_parallel


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_a_moe_models_settings(tiny, mcore, tensor_parallel):
    root = mcore("mixtral")
    torch_dist.forget_config(root)
    for source in ({"model": tiny("mixtral")}, {"mcore_model": root}):
        args = ExportArguments(**source, tensor_model_parallel_size=tensor_parallel)
        assert args.moe_grouped_gemm and args.sequence_parallel == (tensor_parallel > 1)


def test_settings_cannot_change_after_others_were_derived_from_them(tiny):
    with pytest.raises(AttributeError, match="adapters cannot be changed"):
        ExportArguments(model=tiny("llama")).adapters = ["lora"]


@pytest.mark.parametrize(
    "flags",
    [
        "--dialect swift --to_hf",
        "--layer_keys numbered --to_hf",
        "--max_memory 1GB --via model",
        "--strategy_dir /",
        "--file_suffix 1_1",
        "--fused_layout interleaved",
        "--adapter_config /",
        "--num_labels 2",
    ],
)
def test_a_flag_without_effect_is_refused(cli, tiny, tmp_path, flags):
    cli.refuses("convert", tiny("llama"), tmp_path / "out", *flags.split(), saying=flags.split()[0][2:])


def test_an_inherited_base_does_not_give_its_dtype(cli, mcore, tmp_path):
    root = mcore("llama", torch_dtype="float32")
    (root / "config.json").unlink()
    cli.ok("convert", root, tmp_path / "back")
    assert json.loads((tmp_path / "back/config.json").read_text())["dtype"] == "float32"
