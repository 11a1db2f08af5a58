"""The manual's examples, run as they are written, with tiny models under the names that they use."""

import re
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch.distributed.checkpoint.state_dict import get_state_dict
from transformers import GenerationConfig

from mcore_bridge import Bridge, ExportArguments, cpu_support, export, training
from mcore_bridge.cli import convert_mindspore, parser
from tests.support import mindspore, torch_dist
from tests.support import training as megatron
from tests.support.adapters import ATTENTION, peft_logits, save_adapter
from tests.support.manual import PAGES, blocks, commands, example
from tests.support.models import (
    assert_close,
    assert_same_bits,
    load_model,
    logits_of,
    randomise,
    read_tensors,
    tokens,
)
from tests.support.runs import put, save_megatron
from tests.support.torchrun import ROOT
from tests.support.zero import write_zero

QWEN, SMOLLM = "Qwen/Qwen3-8B", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def here(tiny, tmp_path, monkeypatch):
    """Makes the current folder, in which a hub id is then a path. `here(name, variant)` puts a model there."""
    monkeypatch.chdir(tmp_path)
    return lambda name, variant, **changes: Path(shutil.copytree(tiny(variant, **changes), tmp_path / name))


def to_megatron(source, output, **options):
    return Path(export(ExportArguments(model=source, output_dir=output, **options)).output_dir)


def as_megatron_lm_wrote(source, output):
    torch_dist.forget_config(to_megatron(source, output))


def readme(here):
    to_megatron(here(SMOLLM, "llama"), "SmolLM2-135M-Instruct-mcore")
    as_megatron_lm_wrote(here(QWEN, "qwen3"), "run/checkpoints")
    save_adapter("run/lora", Path(QWEN).absolute(), target_modules=ATTENTION)
    zero_run("run/zero", read_tensors(Path(QWEN)))


def lora(here):
    base = here("BASE", "qwen3")
    save_adapter("runs/lora", base, target_modules=ATTENTION)
    to_megatron(base, "runs/swift-lora", adapters=["runs/lora"])


def zero_run(folder, tensors):
    write_zero(Path(folder, "global_step3"), 2, 2, [{name: tensor.float() for name, tensor in tensors.items()}])


def deepspeed(here):
    base = here(QWEN, "qwen3")
    zero_run("work_dir", read_tensors(base))
    config = peft.LoraConfig(r=2, target_modules=ATTENTION)
    zero_run("lora_run", randomise(peft.get_peft_model(load_model(base), config)).state_dict())
    config.save_pretrained(".")


def mindspore_runs(here):
    arrays = mindspore.mindformers(here("mistralai/Mixtral-8x7B-v0.1", "mixtral", dtype=torch.float32))
    mindspore.save_run(Path("run"), arrays, mindspore.parallel(arrays, 2, 2, 2), step="12_1")
    llama = here("path/to/config-folder", "llama", dtype=torch.float32)
    mindspore.save_weights(Path("llama.ckpt"), weights := mindspore.mindformers(llama))
    projection = "model.layers.0.attention.wo"
    outputs, inputs = weights[f"{projection}.weight"].shape
    factors = {"a": torch.randn(2, inputs), "b": torch.randn(outputs, 2)}
    weights |= {f"{projection}.mindpet_delta_lora_{name}": factor.numpy() for name, factor in factors.items()}
    mindspore.save_weights(Path("llama_lora-1_10.safetensors"), weights)


def quantised(here):
    plain, release = here("plain", "gpt_oss-square"), "openai/gpt-oss-20b"
    export(ExportArguments(model=plain, output_dir=release, to_hf=True, quant_method="mxfp4"))
    as_megatron_lm_wrote(plain, "run/checkpoints")


def optimizer_state(here):
    model = load_model(here("base", "llama"))
    model(ids := tokens(), labels=ids).loss.backward()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    optimizer.step()
    scheduler.step()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id="run/fsdp", no_dist=True)
    model.config.save_pretrained("run/fsdp")
    export(ExportArguments(checkpoint="run/fsdp", output_dir="run/megatron", to_mcore=True, optimizer_state=True))
    return optimizer


def two_saves(here):
    for step in (100, 200):
        save_megatron(Path(f"run/iter_{step:07d}"), here(f"at-{step}", "llama"), args={})
    put(Path("run"), {"latest_checkpointed_iteration.txt": "200"})


SETTINGS = {
    "README.md": readme,
    "docs/adding-a-family.md": lambda here: here("path/to/acme", "qwen2"),
    "docs/checking.md": two_saves,
    "docs/commands.md": two_saves,
    "docs/deepspeed.md": deepspeed,
    "docs/lora.md": lora,
    "docs/mindspore.md": mindspore_runs,
    "docs/optimizer-state.md": optimizer_state,
    "docs/quantised.md": quantised,
    "docs/runs.md": two_saves,
}


def run(cli, words):
    if words[0] == "python":
        assert words[1] == "scripts/convert_mindspore.py" and convert_mindspore.main(words[2:]) == 0
        return
    if words[1] == "convert" and not [*words, "-"][3].startswith("-"):
        shutil.rmtree(words[3], ignore_errors=True)  # Examples stand alone, and several have one output.
    cli.ok(*words[1:])


@pytest.mark.slow
def test_the_commands_for_buckets(cli, here, bucket):
    as_megatron_lm_wrote(here(QWEN, "qwen3"), "checkpoints")
    bucket.upload(Path("checkpoints"), "run/checkpoints")
    for words in commands("docs/storage.md"):
        cli.ok(*(word.replace("s3://models/", bucket / "") for word in words[1:]))


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page != "docs/storage.md"])
def test_the_commands(cli, here, page):
    SETTINGS[page](here)
    for words in commands(page):
        if words[2:3] != ["checkpoints"]:  # A legacy save takes four ranks, so test_megatron_legacy.py runs those.
            run(cli, words)


def test_the_examples_in_the_help(cli, here):
    mindspore_runs(here)
    here(SMOLLM, "llama")
    to_megatron(here("model", "llama"), "model-mcore")
    as_megatron_lm_wrote(here(QWEN, "qwen3"), "runs/qwen3/checkpoints")
    to_megatron(QWEN, "Qwen3-8B-mcore")
    save_adapter("runs/lora", Path(QWEN), target_modules=ATTENTION)
    lines = re.findall(r"^  (mcore-bridge .*)", parser.build_parser().format_help(), re.MULTILINE)
    assert len(lines) > 10
    for line in lines:
        run(cli, shlex.split(line))


def test_every_python_example_is_run_by_a_test():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    run_somewhere = {example(*found) for found in re.findall(r'example\("(\S+\.md)", "(.*?)"\)', sources)}
    assert run_somewhere == {block for page in PAGES for block in blocks(page, "python")}


@pytest.mark.parametrize("page", [*PAGES, "CONTRIBUTING.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}, anchor


def test_export(here, capsys):
    here(SMOLLM, "llama")
    exec(example("docs/python.md", "ExportArguments"), {})
    assert f"{SMOLLM}-mcore --num-layers 4" in capsys.readouterr().out


def test_a_training_run(tiny, tokenizer, one_rank, tmp_path):
    hf, ids = tiny("llama"), tokens()
    names = {"hf_dir": hf, "tokenizer": tokenizer, "Bridge": Bridge, "torch": torch}
    names |= {"OptimizerConfig": OptimizerConfig, "get_megatron_optimizer": get_megatron_optimizer}
    exec(example("docs/training.md", "add_tokens"), names)
    bridge = names["bridge"]
    policy, reference = bridge.build_model(), bridge.build_model()
    bridge.load_weights(policy, hf)
    names |= {"models": policy, "policy": policy, "reference": reference, "model": policy[0], "scheduler": None}
    names |= {"collator": dict, "examples": {"input_ids": ids, "labels": ids}, "run": tmp_path / "run"}
    with cpu_support():
        exec(example("docs/batches.md", "collator("), names)
        exec(
            example("docs/batches.md", "log_probs"),
            names := names | {"input_ids": ids, "attention_mask": None, "labels": ids},
        )
        logits = load_model(hf)(ids).logits[:, :-1].mT
        expected = [torch.nn.functional.cross_entropy(logits / heat, ids[:, 1:]).item() for heat in (1, 0.7)]
        assert [names["loss"].item(), -names["log_probs"][:, 1:].mean().item()] == pytest.approx(expected, 0.01)
        exec(example("docs/training.md", "bridge.wrap"), names)
        names["train_step"] = lambda _: megatron.train_step(names["models"], names["optimizer"], ids)
        for steps in (1, 3):
            exec(example("docs/training.md", "load_checkpoint"), names := names | {"steps": steps})
        exec(example("docs/training.md", "reference,"), names)
    assert names["start"] == 1
    assert_same_bits(dict(bridge.export_weights(reference)), dict(bridge.export_weights(policy)))
    assert "<think>" in (tmp_path / "run/iter_0000003/tokenizer.json").read_text()


def test_a_live_adapter(here, one_rank):
    base = here("base", "llama", dtype=torch.float32)
    earlier = save_adapter("earlier", base, r=16, lora_alpha=8, target_modules="all-linear")
    bridge = Bridge.from_pretrained(base)
    names = {"bridge": bridge, "models": bridge.build_model(), "peft": peft, "base": base, "earlier_adapter": earlier}
    exec(example("docs/lora.md", "add_lora"), names)
    assert_close(peft_logits(base, "adapter"), peft_logits(base, earlier))
    assert_close(logits_of("merged"), peft_logits(base, earlier))


def test_loading_optimizer_state(cli, here):
    trained = optimizer_state(here)
    cli.ok("convert", "run/megatron", "hf", "--optimizer_state")
    names = {"torch": torch, "model": load_model("hf")}
    exec(example("docs/optimizer-state.md", "load_optimizer_state"), names)
    assert (names["step"], names["optimizer"].param_groups[0]["lr"]) == (1, trained.param_groups[0]["lr"])
    torch.testing.assert_close(names["optimizer"].state_dict()["state"], trained.state_dict()["state"], rtol=0, atol=0)


def test_the_hooks_config(tmp_path):
    mmengine = pytest.importorskip("mmengine")
    (tmp_path / "config.py").write_text(example("docs/deepspeed.md", "custom_hooks"))
    config = mmengine.Config.fromfile(tmp_path / "config.py")
    assert mmengine.HOOKS.build(config.custom_hooks[0]).priority == 95


def test_the_training_helpers(here, tokenizer):
    base = here("base", "llama", dtype=torch.float32)
    for name in ("head.bin", "prompts", "args.json"):
        (base / name).write_text("{}")
    names = {name: getattr(training, name) for name in training.__all__} | {"GenerationConfig": GenerationConfig}
    names |= {"model": load_model(base), "processor": tokenizer, "base_dir": base, "model_dir": base}
    exec(example("docs/python.md", "get_ckpt_dir"), names := names | {"adapter_dirs": []})
    assert_same_bits(Path("out"), base)
    assert Path("out/head.bin").exists() and Path(names["run_dir"]) == base
    exec(example("docs/python.md", "add_stop_words"), names)
    assert names["config"].max_new_tokens == 64
    names["model"] = load_model(here("vision", "qwen2_5_vl"))
    stacks = eval(code := example("docs/python.md", "vision_tower"), names)
    assert stacks == eval(code.partition("#")[2].strip())
