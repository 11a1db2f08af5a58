"""The flags of each `megatron export` in ms-swift's documentation, with only the program and the paths changed."""

import pytest

from mcore_bridge import ExportArguments, export
from tests.support.adapters import ATTENTION, edit_adapter, save_adapter
from tests.support.models import assert_close, logits_of

TP = "--tensor_model_parallel_size 2"
SIZES = f"{TP} --expert_model_parallel_size 2 --pipeline_model_parallel_size 2"
CHECK, BF16 = "--test_convert_precision true", "--torch_dtype bfloat16"
# The flags, the output's format, and whether the adapter is in it.
LINES = [
    (f"--model {{hf}} --to_mcore true {TP} {BF16} {CHECK}", "torch_dist", False),
    (f"--model {{hf}} --to_mcore true {SIZES} {CHECK}", "torch_dist", False),
    (f"--mcore_model {{mcore}} --to_hf true {SIZES} {CHECK}", "huggingface", False),
    (f"--mcore_adapter {{mcore_lora}} --to_hf true --merge_lora false {TP} {BF16} {CHECK}", "peft", True),
    (f"--mcore_adapter {{mcore_lora}} --to_mcore true --merge_lora true {TP} {BF16} {CHECK}", "torch_dist", True),
    (f"--adapters {{lora}} --to_hf true --merge_lora true {TP} {BF16}", "huggingface", True),
    (f"--model {{hf}} --adapters {{lora}} --to_hf true --merge_lora true {SIZES}", "huggingface", True),
    (f"--model {{hf}} --mcore_adapter {{mcore_lora}} --to_hf true --merge_lora false {SIZES} {CHECK}", "peft", True),
    (
        f"--model {{hf}} --adapters {{lora}} --to_mcore true --merge_lora false {SIZES} {CHECK}",
        "torch_dist adapter",
        True,
    ),
    (f"--model {{hf}} --mcore_adapter {{mcore_lora}} --to_mcore true --merge_lora true {SIZES}", "torch_dist", True),
]


@pytest.fixture(scope="module")
def paths(tiny, tmp_path_factory):
    root, hf = tmp_path_factory.mktemp("swift"), tiny("qwen3_moe")
    lora = save_adapter(root / "lora", hf, target_modules=ATTENTION)
    edit_adapter(lora, lambda factors: factors.update({n: f.bfloat16().float() for n, f in factors.items()}))
    export(ExportArguments(model=hf, output_dir=root / "mcore"))
    export(ExportArguments(mcore_model=root / "mcore", adapters=[lora], to_mcore=True, output_dir=root / "mcore_lora"))
    return {"hf": hf, "lora": lora, "mcore": root / "mcore", "mcore_lora": root / "mcore_lora"}


@pytest.mark.slow
@pytest.mark.parametrize(("line", "output_format", "adapted"), LINES)
def test_a_line_works(cli, paths, tmp_path, line, output_format, adapted):
    words = [word.format(**paths) for word in line.split()]
    assert cli.ok("export", *words, "--output_dir", tmp_path / "out", "--json").json["output_format"] == output_format
    cli.ok("convert", tmp_path / "out", tmp_path / "served", "--to_hf")
    merged = tmp_path / "merged"
    cli.ok("convert", paths["hf"], merged, "--to_hf", *(["--adapters", paths["lora"]] if adapted else []))
    assert_close(logits_of(tmp_path / "served"), logits_of(merged))


@pytest.mark.parametrize(
    ("flag", "way_out"),
    [
        ("--fp8_recipe blockwise", "--quant_method fp8"),
        ("--fp8_format e4m3", "--quant_method fp8"),
        ("--fp8_param_gather true", "--quant_method fp8"),
        ("--mtp_num_layers 1", "always converted"),
        ("--linear_decoupled_in_proj true", "--dialect"),
        ("--device_map cpu", "a layer at a time"),
    ],
)
def test_a_flag_that_does_not_apply_says_why(cli, paths, flag, way_out):
    cli.refuses("export", "--model", paths["hf"], "--to_hf", "true", *flag.split(), saying=[flag.split()[0], way_out])
