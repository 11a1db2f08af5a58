"""Pointed at the top of a trainer's run, a conversion gives the trained model or names the cause."""

import json
import shutil
from collections import Counter
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForTokenClassification, AutoTokenizer

from mcore_bridge.formats import safetensors
from mcore_bridge.formats.torch_dist import reader
from tests.support.adapters import peft_logits, save_adapter
from tests.support.models import assert_close, edit_json, load_model, logits_of, read_tensors, rope, tokens
from tests.support.runs import put, save_config, save_megatron, save_tokenizer, save_zero
from tests.support.zero import write_zero

TRACKER = "latest_checkpointed_iteration.txt"
SIZES = """num_layers: 4, hidden_size: 32, ffn_hidden_size: 56, num_attention_heads: 8, num_query_groups: 4,
  kv_channels: 6, layernorm_epsilon: 1e-03, normalization: RMSNorm, gated_linear_unit: true, add_bias_linear: false"""
OF_THE_MODEL = (
    "position_embedding_type: rope, rotary_base: 9000, seq_length: 64, share_embeddings_and_output_weights: false"
)


@pytest.fixture
def models(tiny, own):
    """The base, and a trained model that has another rope, other biases and so other values everywhere."""
    return save_tokenizer(own("llama")), tiny("llama", **rope(9000.0))


def megatron_lm(run, base, trained):
    """From scratch, with --tokenizer-model, at TP 2."""
    save_megatron(run / "checkpoints/iter_0000100", base, args={})
    args = {"vocab_size": None, "tensor_model_parallel_size": 2, "tokenizer_model": str(base)}
    save_megatron(run / "checkpoints/iter_0000200", trained, rows=256, args=args)
    put(run, {f"checkpoints/{TRACKER}": "200", "tensorboard/events.out": ""})


def slime(run, base, trained):
    save_megatron(run / "iter_0000019", trained, args={"hf_checkpoint": str(base)})
    put(run, {TRACKER: "19", "rollout/global_dataset_state_dict_19.pt": ""})


def megatron_bridge(run, base, trained):
    """Its base is on another machine, and only latest_train_state.pt names the iteration."""
    save_megatron(run / "checkpoints/iter_0000900", base)
    save = save_megatron(run / "checkpoints/iter_0000500", trained)
    torch.save({"step": torch.tensor(500)}, run / "checkpoints/latest_train_state.pt")
    elsewhere = "extra_checkpoint_metadata: {hf_model_id: /elsewhere/base}"
    put(save, {"run_config.yaml": f"model: {{{OF_THE_MODEL}, vocab_size: 203, {elsewhere}, transformer: {{{SIZES}}}}}"})
    save_tokenizer(save / "tokenizer")


def nemo(run, base, trained):
    for step, model, end in ((9, base, ""), (19, trained, "-last"), (29, base, "-last")):
        save = run / f"checkpoints/default--val_loss=1.5-epoch=0-step={step}-consumed_samples={step}.0{end}"
        save_megatron(save / "weights", model, prefix="module.", rows=256)
        silu = "activation_func: {_call_: false, _target_: torch.nn.functional.silu}"
        put(save, {"context/model.yaml": f"config: {{{SIZES}, {OF_THE_MODEL}, vocab_size: null, {silu}}}"})
        save_tokenizer(save / "context/nemo_tokenizer")
    Path(f"{save}-unfinished").touch()


def verl(run, base, trained):
    for step, model in ((10, base), (20, trained), (30, base)):
        save_megatron(run / f"global_step_{step}/actor/dist_ckpt", model)
        save_tokenizer(save_config(run / f"global_step_{step}/actor/huggingface", model))
    save_megatron(run / "global_step_20/critic/dist_ckpt", base)
    put(run, {TRACKER: "20", "global_step_20/data.pt": ""})


def verl_with_fsdp_and_a_whole_copy(run, base, trained):
    put(run, {TRACKER: "5", "global_step_5/actor/model_world_size_2_rank_0.pt": ""})
    save_tokenizer(shutil.copytree(trained, run / "global_step_5/actor/huggingface"))


def ms_swift_with_megatron(run, base, trained):
    save = run / "v0-20260105-101500/checkpoint-40"
    save_megatron(save / "iter_0000040", trained, args={})
    put(save, {TRACKER: "40", "args.json": json.dumps({"model": str(base), "tuner_type": "full"})})


def ms_swift_with_megatron_and_safetensors(run, base, trained):
    save = save_tokenizer(shutil.copytree(trained, run / "v0-20260105-101500/checkpoint-40"))
    torch.save({}, put(save, {TRACKER: "40", "iter_0000040/common.pt": ""}) / "iter_0000040/common.pt")


def verl_with_only_the_optimizer_in_megatrons_format(run, base, trained):
    def optimizer_alone(tensors):
        tensors.clear()
        tensors["optimizer.state.exp_avg.w"] = torch.ones(2)

    save_megatron(put(run, {TRACKER: "5"}) / "global_step_5/actor/dist_ckpt", base, edit=optimizer_alone)
    save_tokenizer(shutil.copytree(trained, run / "global_step_5/actor/huggingface"))


def nemo_from_its_log_folder(run, base, trained):
    nemo(run / "default/2026-01-05_10-15-00", base, trained)


def trainer(run, base, trained):
    for step, model in ((500, base), (1000, trained)):
        put(save_tokenizer(shutil.copytree(model, run / f"checkpoint-{step}")), {"optimizer.pt": ""})


def trainer_with_zero3_placeholders(run, base, trained):
    save_zero(run / "checkpoint-8/global_step8", trained, stage=3)
    save_tokenizer(save_config(run / "checkpoint-8", trained))
    save_file({name: torch.empty(0) for name in read_tensors(trained)}, run / "checkpoint-8/model.safetensors")


def zero_to_fp32(run, base, trained):
    """Newer versions take their argument for a folder, whatever it is called."""
    save_zero(save_tokenizer(save_config(run, trained)) / "global_step8", base)
    (run / "pytorch_model.bin").mkdir()
    torch.save(read_tensors(trained), run / "pytorch_model.bin/pytorch_model.bin")
    return run / "pytorch_model.bin"


@pytest.mark.parametrize(
    "make",
    [
        *(megatron_lm, slime, megatron_bridge, nemo, verl, verl_with_fsdp_and_a_whole_copy, ms_swift_with_megatron),
        *(trainer, trainer_with_zero3_placeholders, zero_to_fp32, nemo_from_its_log_folder),
        *(ms_swift_with_megatron_and_safetensors, verl_with_only_the_optimizer_in_megatrons_format),
    ],
)
def test_the_top_of_a_run_gives_the_trained_model(cli, models, tmp_path, make):
    base, trained = models
    top = make(tmp_path / "run", base, trained) or tmp_path / "run"
    assert not cli.ok("convert", top, tmp_path / "out", "--to_hf", "--json").json["warnings"]
    assert_close(logits_of(tmp_path / "out"), logits_of(trained), 1e-6)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 203
    assert cli.ok("inspect", top, "--json").json["found"].keys() >= {"config", "tokenizer"}


def test_the_saves_that_were_not_taken_are_named(cli, models, tmp_path):
    verl(tmp_path / "run", *models)
    notes = " ".join(cli.ok("inspect", tmp_path / "run", "--json").json["notes"])
    assert "global_step_30, global_step_10" in notes and "not read: critic" in notes


@pytest.mark.parametrize("damage", ["no weights", "cut short"])
def test_an_unfinished_last_save_names_the_one_that_works(cli, models, tmp_path, damage):
    trainer(run := tmp_path / "run", *models)
    last = run / "checkpoint-1000/model.safetensors"
    last.unlink() if damage == "no weights" else last.write_bytes(last.read_bytes()[:9000])
    cli.refuses("convert", run, saying=["checkpoint-1000", f"name {run / 'checkpoint-500'}"])


def test_a_save_that_may_not_be_the_one_that_was_meant_gets_a_warning(cli, models, tmp_path):
    trainer(run := tmp_path / "run", *models)
    for path in run.glob("checkpoint-1000/tokenizer*"):
        path.unlink()
    assert "checkpoint-1000 lacks tokenizer_config.json" in cli.ok("convert", run, "--dry_run").out
    shutil.copytree(models[0], run, dirs_exist_ok=True)
    for step, is_stale in ((500, True), (1000, False)):
        put(run, {"trainer_state.json": json.dumps({"global_step": step})})
        assert ("the run went on" in cli.ok("convert", run, "--dry_run").out) == is_stale


def test_runs_under_folders_of_any_name_are_named(cli, models, tmp_path):
    trainer(run := tmp_path / "all/project/experiment", *models)
    cli.refuses("convert", tmp_path / "all", saying=f"holds {run}. Name")


def test_nemo_may_set_all_of_llama3s_rope(cli, tiny, tmp_path):
    settings = {"factor": 4.0, "low_freq_factor": 2.0, "high_freq_factor": 32.0, "original_max_position_embeddings": 16}
    trained = tiny("llama", **rope(9000.0, rope_type="llama3", **settings))
    scaling = "scale_factor: 4, low_freq_factor: 2, high_freq_factor: 32, old_context_len: 16"
    yaml = f"config: {{{SIZES}, {OF_THE_MODEL}, vocab_size: 203, activation_func: silu, {scaling}}}"
    save_megatron(put(tmp_path / "run", {"context/model.yaml": yaml}) / "weights", trained, prefix="module.")
    cli.ok("convert", tmp_path / "run", tmp_path / "out")
    assert_close(logits_of(tmp_path / "out"), logits_of(trained), 1e-6)


def test_what_cannot_be_chosen_or_read_is_named(cli, models, tmp_path):
    for version in ("v0-20260105-101500", "v1-20260106-090000"):
        trainer(tmp_path / "swift" / version, *models)
    cli.refuses("convert", tmp_path / "swift", saying=["several runs", "v0-20260105-101500", "v1-20260106-090000"])
    put(tmp_path / "fsdp", {TRACKER: "5", "global_step_5/actor/model_world_size_2_rank_0.pt": ""})
    cli.refuses("convert", tmp_path / "fsdp", saying="lacks model_world_size_2_rank_1.pt")


@pytest.mark.oracle
@pytest.mark.parametrize("config", ["of a classifier", "of the language model"])
def test_verls_critic_is_a_token_classifier_with_a_zero_bias(cli, tiny, tmp_path, config):
    critic = tiny("llama", auto_class=AutoModelForTokenClassification, num_labels=1)
    save_megatron(tmp_path / "critic/dist_ckpt", critic, edit=lambda tensors: tensors.pop("output_layer.bias"))
    save_config(tmp_path / "critic/huggingface", tiny("llama"))
    if config == "of a classifier":
        shutil.copy(critic / "config.json", tmp_path / "critic/huggingface")
    cli.ok("convert", tmp_path / "critic", tmp_path / "out", "--test_convert_precision")
    expected, found = (load_model(folder, AutoModelForTokenClassification) for folder in (critic, tmp_path / "out"))
    assert_close(found(tokens()).logits, expected(tokens()).logits - expected.score.bias)
    (tmp_path / "critic/dist_ckpt").rename(tmp_path / "value")
    cli.refuses("convert", tmp_path / "value", "--model", tiny("llama"), saying="--num_labels 1")


@pytest.mark.parametrize("adapter_file", ["none", "empty"])
def test_a_lora_run_under_zero(cli, tiny, tmp_path, adapter_file):
    base = tiny("llama", dtype=torch.float32)
    adapter, run = save_adapter(tmp_path / "lora", base, target_modules=["q_proj"]), tmp_path / "run"
    state = peft.PeftModel.from_pretrained(load_model(base), adapter).state_dict()
    write_zero(run / "global_step4", 1, 2, [{name: tensor for name, tensor in state.items() if "lora_" in name}])
    edit_json(Path(shutil.copy(adapter / "adapter_config.json", run)), base_model_name_or_path=str(base))
    if adapter_file == "empty":
        save_file({}, run / "adapter_model.safetensors")
    cli.refuses("convert", base, tmp_path / "never", "--adapters", run, saying=[run / "global_step4"])
    assert not cli.ok("convert", run, tmp_path / "out", "--torch_dtype", "float32", "--json").json["warnings"]
    assert_close(logits_of(tmp_path / "out"), peft_logits(base, adapter))


def test_every_file_beside_a_source_is_used_carried_or_named(cli, own, tmp_path):
    source = own("llama")
    save_adapter(source / "lora_adapter", source, target_modules=["q_proj"])
    modules = {"modules.json": '[{"path": ""}, {"path": "1_Pooling"}]', "1_Pooling/config.json": "{}"}
    others = ("README.md", "runs/events.out", "optimizer.pt", "value_head.safetensors", "onnx/model.onnx")
    put(source, modules | dict.fromkeys(others, "x"))
    result = cli.ok("convert", source, tmp_path / "out", "--to_hf", "--json").json
    assert {Path(path).name for path in result["left_out"]} == {"lora_adapter", *(n.partition("/")[0] for n in others)}
    assert set(modules) <= set(result["files"])
    adapter, weights = result["warnings"]
    assert f"--adapters {source / 'lora_adapter'}" in adapter and "onnx/, value_head.safetensors." in weights


@pytest.mark.parametrize("command", ["convert", "inspect"])
def test_an_index_is_parsed_once(cli, models, tmp_path, monkeypatch, command):
    slime(tmp_path / "run", *models)
    parsed = Counter()
    for module, name in ((reader, "open_container"), (safetensors, "require_size")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real: (parsed.update([args]), real(*args))[1])
    for source in (tmp_path / "run", models[0]):
        cli.ok(command, source)
    assert len(parsed) >= 2 and set(parsed.values()) == {1}


def test_a_tokenizer_that_lacks_the_runs_added_tokens_is_remarked(cli, own, tmp_path):
    (fast := AutoTokenizer.from_pretrained(older := save_tokenizer(tmp_path / "older", 200))).add_tokens(["a", "b"])
    fast.save_pretrained(model := own("llama"))
    assert "--tokenizer has 200 tokens" in cli.ok("convert", model, "--tokenizer", older, "--dry_run").out
    assert "--tokenizer has" not in cli.ok("convert", model, "--tokenizer", model, "--dry_run").out
