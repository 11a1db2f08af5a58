"""A run's folder: iterations that are whole, that resume at any sizes, and that convert."""

import os
import shutil
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig

from mcore_bridge import Bridge, BridgeError, cpu_support
from mcore_bridge.transfer import run_folder
from tests.support import torch_dist
from tests.support.cases import EP2, ETP1, PP2, TP2, VPP2, Case, Tiny, out
from tests.support.faults import contents
from tests.support.models import assert_same_bits, read_tensors, tokens

pytestmark = pytest.mark.oracle

BUCKETS = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "bucket_size": 3000}
GATHERING = BUCKETS | {"overlap_param_gather": True}
LORA = {"r": 4, "target_modules": "all-linear", "modules_to_save": ["norm"]}
BESIDE_MIXERS = {"r": 4, "target_modules": ["q_proj", "up_proj", "down_proj"]}
NEW_ROWS = {"r": 4, "target_modules": ["q_proj", "down_proj"], "trainable_token_indices": [*range(203, 270)]}
GROWN = {"lora": NEW_ROWS, "vocab_size": 270}


def case(name, variant, options, ranks=2, **more):
    return Case(name, "resuming.resumes", ranks, source=Tiny(variant), out=out, options=options, **more)


CASES = [
    case("dp2-bfloat16", "qwen3_moe", {}, ddp=GATHERING, dtype="bfloat16"),
    case("tp2-bfloat16", "gpt2", TP2, dtype="bfloat16"),
    case("ep2-balancing-biases", "deepseek_v3-mtp", EP2, ddp=BUCKETS, dtype="bfloat16"),
    case("vpp2", "qwen2", PP2 | VPP2, ddp=BUCKETS),
    case("dp2-delta-net-and-tower", "qwen3_5_moe", {}, ddp={"use_distributed_optimizer": True}, dtype="bfloat16"),
    case("tp2-to-pp2", "qwen2", TP2, then=PP2, ddp=BUCKETS, padded_buckets=True),
    case("hybrid-tp2-to-pp2", "nemotron_h", TP2, then=PP2, ddp=BUCKETS),
    case("hybrid-dp2-bfloat16", "falcon_h1-normed", {}, ddp=BUCKETS, dtype="bfloat16", exhaustive=True),
    case("hybrid-ep2-to-tp2", "granitemoehybrid", EP2, then=TP2, ddp=BUCKETS, exhaustive=True),
    case("hybrid-lora-tp2-to-pp2", "nemotron_h-dense", TP2, then=PP2, ddp=BUCKETS, lora=BESIDE_MIXERS, exhaustive=True),
    case("dp2-to-tp2-unsplit", "gemma3_text", {}, then=TP2, ddp=BUCKETS, then_ddp={}),
    case("pp2-unsplit-to-dp2", "qwen2", PP2, then={}, then_ddp=GATHERING),
    case("ep2-to-tp2", "qwen3_moe", EP2, then=TP2, ddp=BUCKETS),
    case("tp2-to-ep2-other-experts", "qwen3_moe", TP2 | ETP1 | {"moe_grouped_gemm": False}, then=EP2, ddp=BUCKETS),
    case("tp2-dp2-to-pp2-dp2", "qwen2", TP2, 4, then=PP2, ddp=BUCKETS, padded_buckets=True),
    case("lora-dp2-bfloat16", "qwen3_moe", {}, ddp=BUCKETS, dtype="bfloat16", lora=LORA),
    case("lora-tp2-to-pp2", "llama", TP2, then=PP2, ddp=BUCKETS, lora=LORA),
    case("new-rows-tp2-to-pp2-tied", "qwen2", TP2, then=PP2, ddp=BUCKETS, **GROWN),
    case("new-rows-pp2-to-tp2", "llama", PP2, then=TP2 | {"sequence_parallel": True}, **GROWN),
    case("new-tokens-tp2-to-pp2", "llama", TP2, then=PP2, vocab_size=270),
]


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumes_and_its_iteration_converts(launched, cli, tmp_path, case):
    run = launched(case)
    assert not cli.ok("convert", run, tmp_path / "hf", "--json").json["warnings"]
    assert not cli.ok("inspect", run, "--json").json["problem"]
    cli.ok("verify", run, tmp_path / "hf")
    served = run.with_name(f"{run.name}-served")
    if "lora" not in case.arguments:
        assert_same_bits(tmp_path / "hf", served)
        return
    merged = read_tensors(tmp_path / "hf")  # in the dtype of the base's files
    expected = {name: tensor.to(merged[name].dtype) for name, tensor in read_tensors(served).items()}
    torch.testing.assert_close(merged, expected, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize(
    "case", [Case("tp2", "resuming.fails_on_one_rank", 2, source=Tiny("llama"), out=out, options=TP2)]
)
def test_a_failed_save_leaves_the_run_as_it_was(launched, case):
    launched(case)


class Training:
    """One rank, with torch's own optimizer and schedule."""

    def __init__(self, source, lora=None, kind=torch.optim.AdamW, load=True):
        self.bridge = Bridge.from_pretrained(source, torch_dtype="float32")
        (self.model,) = self.bridge.build_model()
        if load:
            self.bridge.load_weights(self.model, source)
        if lora:
            self.bridge.add_lora(self.model, LoraConfig(**lora))
        optimizer = kind([p for p in self.model.parameters() if p.requires_grad], lr=1e-2)
        self.state = {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])}

    def step(self):
        self.state["optimizer"].zero_grad()
        loss = self.model(**self.bridge.prepare_batch(tokens(), labels=tokens())).mean()
        loss.backward()
        for part in self.state.values():
            part.step()
        return loss.item()

    def save(self, run, iteration, **options):
        self.bridge.save_checkpoint(self.model, run, iteration=iteration, **self.state | options)

    def load(self, run, **options):
        return self.bridge.load_checkpoint(self.model, run, **self.state | options)


@pytest.fixture
def training(tiny, one_rank):
    with cpu_support():
        yield lambda variant="llama", **options: Training(tiny(variant), **options)


def test_torchs_optimizer_goes_on_from_any_iteration(training, tmp_path):
    first, losses = training(), []
    assert first.load(tmp_path / "run", missing_ok=True) == 0
    for iteration in range(5):
        first.save(tmp_path / "run", iteration)
        losses.append(first.step())
    second, best = training(load=False), shutil.copytree(tmp_path / "run/iter_0000001", tmp_path / "run/iter_1_best")
    assert second.load(best) == 1 and second.load(tmp_path / "run") == 4
    for iteration in (2, 0):
        with pytest.warns(UserWarning, match="also has iter_000000"):
            assert second.load(tmp_path / "run", iteration=iteration) == iteration
        assert [second.step() for _ in range(iteration, 5)] == losses[iteration:]


def test_torch_reads_the_moments_under_megatrons_names(training, tmp_path):
    own = training()
    own.step()
    own.save(tmp_path / "run", 1)
    saved, norm = torch_dist.read_tensors(tmp_path / "run"), own.model.decoder.layers[2].input_layernorm.weight
    moment = saved["optimizer.state.exp_avg.decoder.layers.self_attention.linear_qkv.layer_norm_weight"]
    assert torch.equal(moment[2], own.state["optimizer"].state[norm]["exp_avg"])


def test_no_iteration_is_replaced_or_passed_over_unasked(training, tiny, cli, tmp_path):
    own, run = training(), tmp_path / "run"
    own.save(run, 5)
    before = contents(run)
    for iteration, saying in ((5, "has iter_0000005 already"), (3, "has reached iteration 5")):
        with pytest.raises(FileExistsError, match=saying):
            own.save(run, iteration)
    cli.refuses("convert", tiny("llama"), run, "--exist_ok", saying="iter_0000005")
    assert contents(run) == before
    own.step()
    own.save(run, 5, exist_ok=True)
    assert contents(run).keys() == before.keys() and contents(run) != before
    cli.ok("convert", tiny("llama"), tmp_path / "mcore")
    for folder in (tmp_path / "mcore", shutil.copytree(tiny("llama"), tmp_path / "hf"), run / "iter_0000005"):
        with pytest.raises(BridgeError, match="a folder of its own"):
            own.save(folder, 7)


@pytest.mark.parametrize("renames", range(4))
def test_a_save_that_is_killed_between_its_renames(training, tmp_path, monkeypatch, renames):
    """It replaces an iteration, which takes the most renames. The run has the old one or the new one, and is whole."""
    own, run, count = training(), tmp_path / "run", iter(range(9))
    own.save(run, 1)
    losses = [own.step()]
    publish = run_folder.publish

    def dying(rename):
        def call(*names):
            if next(count) == renames:
                raise KeyboardInterrupt
            rename(*names)

        return call

    def killed(*arguments):
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, dying(getattr(os, name)))
            publish(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_folder, "publish", killed)
        own.save(run, 1, exist_ok=True)
    losses.append(own.step())
    assert own.load(run) == 1 and own.step() == losses[renames > 0]
    own.save(run, 2)
    assert sorted(os.listdir(run)) == ["iter_0000001", "iter_0000002", "latest_checkpointed_iteration.txt"]


def test_what_cannot_be_resumed_is_refused(training, tiny, cli, tmp_path):
    own, lora = training(), {"r": 4, "target_modules": ["q_proj"]}
    own.save(tmp_path / "run", 1)
    own.save(tmp_path / "bare", 1, optimizer=None)
    training(lora=lora).save(tmp_path / "lora", 1)
    cli.ok("convert", tiny("llama"), tmp_path / "mcore")
    for loader, folder, saying in (
        (own, tmp_path / "typo", "missing_ok"),
        (own, tmp_path / "mcore", "load_weights takes its weights"),
        (own, tiny("llama"), "holds a model"),
        (own, tmp_path / "bare", "without its optimizer"),
        (own, tmp_path / "lora", "had an adapter"),
        (training(lora=lora | {"lora_alpha": 3}), tmp_path / "lora", "had another adapter"),
        (training(kind=torch.optim.SGD), tmp_path / "run", "the optimizer is SGD"),
        (training("qwen3_moe"), tmp_path / "run", "which this model lacks"),
        (training("qwen3"), tmp_path / "run", "lacks .*q_layernorm"),
    ):
        with pytest.raises(BridgeError, match=saying):
            loader.load(folder)
    with pytest.raises(BridgeError, match="Pass iteration"):
        own.save(tmp_path / "other", None)
    own.state["optimizer"] = torch.optim.Adafactor(own.model.parameters())
    own.step()
    with pytest.raises(BridgeError, match="not shaped like its parameter"):
        own.save(tmp_path / "other", 1)


def test_a_damaged_iteration_is_an_error(training, tmp_path):
    own = training()
    own.step()
    own.save(tmp_path / "run", 1)
    file = tmp_path / "run/iter_0000001/__0_0.distcp"
    moment = own.state["optimizer"].state[own.model.decoder.final_layernorm.weight]["exp_avg"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(moment, moment[::-1]))
    with pytest.raises(BridgeError, match=r"exp_avg.* is damaged"):
        own.load(tmp_path / "run")


def test_an_adapter_names_the_weights_that_it_was_trained_on(training, cli, tmp_path):
    tuned = training()
    tuned.step()
    tuned.save(tmp_path / "sft", 1)
    adapted = training(lora={"r": 4, "target_modules": ["q_proj"]})
    adapted.bridge.load_weights(adapted.model, tmp_path / "sft")
    adapted.step()
    adapted.save(tmp_path / "lora", 1)
    tuned.step()
    tuned.save(tmp_path / "sft", 2)
    cli.ok("convert", tmp_path / "lora", tmp_path / "hf")
    torch.testing.assert_close(read_tensors(tmp_path / "hf"), dict(adapted.bridge.export_weights(adapted.model)))
    other = training(load=False)
    other.bridge.load_weights(other.model, tmp_path / "lora")
    torch.testing.assert_close(read_tensors(tmp_path / "hf"), dict(other.bridge.export_weights(other.model)))


@pytest.mark.parametrize("is_saved", [True, False])
def test_an_adapter_after_full_training_never_passes_for_one_of_the_original(training, cli, tmp_path, is_saved):
    own, lora = training(), {"r": 4, "target_modules": ["q_proj"]}
    own.step()
    if is_saved:
        own.save(tmp_path / "sft", 1)
    own.bridge.add_lora(own.model, LoraConfig(**lora))
    with nullcontext() if is_saved else pytest.warns(UserWarning, match="have changed since"):
        own.bridge.save_checkpoint(own.model, tmp_path / "lora", iteration=1)
    warnings = cli.ok("convert", tmp_path / "lora", tmp_path / "hf", "--json").json["warnings"]
    assert ("is not what" in " ".join(warnings)) != is_saved
    on_the_original = training(lora=lora)
    with pytest.raises(BridgeError, match="not those that"):
        on_the_original.load(tmp_path / "lora", optimizer=None, scheduler=None)


def test_a_base_that_was_replaced_or_has_moved_on_is_noticed(training, cli, tmp_path):
    tuned, lora = training(), {"r": 4, "target_modules": ["q_proj"]}
    tuned.save(tmp_path / "sft", 1)
    adapted = training(lora=lora)
    adapted.bridge.load_weights(adapted.model, tmp_path / "sft")
    adapted.save(tmp_path / "lora", 1)
    tuned.step()
    tuned.save(tmp_path / "sft", 2)
    moved = shutil.copytree(tmp_path / "sft", tmp_path / "moved")
    for base, warns in ((moved, True), (moved / "iter_0000001", False)):
        assert ("is not what" in cli.ok("convert", tmp_path / "lora", "--mcore_model", base, "--dry_run").out) == warns
    tuned.save(tmp_path / "sft", 1, exist_ok=True)
    with pytest.raises(BridgeError, match="not those that"):
        training(lora=lora, load=False).load(tmp_path / "lora")
