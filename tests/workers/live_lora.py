"""Live adapters on real ranks."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from safetensors.torch import load_file

from mcore_bridge import BridgeError, ExportArguments, cpu_support, export
from tests.support import training
from tests.support.adapters import peft_logits, with_adapter
from tests.support.models import assert_close, assert_same_bits, logits_of, tokens
from tests.workers.live import loaded
from tests.workers.runner import run_cases


def trainable(models):
    return [parameter for model in models for parameter in model.parameters() if parameter.requires_grad]


def exported_gradients(bridge, models):
    kept = [parameter.data for parameter in trainable(models)]
    for parameter in trainable(models):
        parameter.data = parameter.main_grad.clone()
    gradients = dict(bridge.export_weights(models, peft_format=True))
    for parameter, data in zip(trainable(models), kept, strict=True):
        parameter.data = data
    return gradients


def trains(source, adapter, out, options):
    """From an adapter that peft made. Leaves each step's gradients, for a run at other sizes to be compared with."""
    bridge, models = loaded(source, moe_aux_loss_coeff=0.0, **options)
    bridge.add_lora(models, LoraConfig.from_pretrained(adapter))
    with cpu_support():
        assert_close(training.forward(models, tokens())[..., :203], logits_of(source))
        bridge.load_weights(models, adapter, peft_format=True)
        assert_same_bits(
            dict(bridge.export_weights(models, peft_format=True)), load_file(f"{adapter}/adapter_model.safetensors")
        )
        wrapped = training.wrap(models)
        optimizer, steps = training.sgd(wrapped), []
        for _ in range(3):
            optimizer.zero_grad()
            loss = training.backward(wrapped, tokens())
            gradients = exported_gradients(bridge, models)
            steps.append({"loss": torch.tensor(loss), "norm": torch.tensor(float(optimizer.step()[1])), **gradients})
        logits = training.forward(wrapped, tokens())[..., :203]
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.05

    peft = with_adapter(source, adapter).requires_grad_(True)
    torch.nn.functional.cross_entropy(peft(tokens()).logits.mT, training.next_tokens(tokens())).backward()
    expected = {
        name.replace(".modules_to_save", "").replace(".default", ""): p.grad for name, p in peft.named_parameters()
    }
    for name in gradients:
        torch.testing.assert_close(
            steps[0][name], expected[name], rtol=1e-3, atol=1e-5, msg=lambda text, n=name: n + text
        )

    before = {name: tensor.clone() for name, tensor in models[0].named_parameters()}
    bridge.save_weights(wrapped, f"{out}/adapter", peft_format=True)
    bridge.save_weights(wrapped, f"{out}/merged")
    assert_same_bits(dict(bridge.export_weights(wrapped)), Path(out, "merged"))
    assert all(torch.equal(tensor, before[name]) for name, tensor in models[0].named_parameters())
    assert_close(logits, peft_logits(source, f"{out}/adapter"))
    assert_close(logits, logits_of(f"{out}/merged"))
    if dist.get_rank() == 0:
        torch.save(steps, f"{out}/steps.pt")


def starts_fresh_and_takes_a_megatron_adapter(source, adapter, out, options):
    bridge, models = loaded(source, **options)
    with pytest.raises(BridgeError, match="add_lora first"):
        next(bridge.export_weights(models, peft_format=True))
    with pytest.raises(BridgeError, match="use_dora"):
        bridge.add_lora(models, LoraConfig(use_dora=True))
    bridge.add_lora(models, LoraConfig(r=4, lora_alpha=5, lora_dropout=0.5, target_modules="all-linear"))
    fresh = dict(bridge.export_weights(models, peft_format=True))
    assert all(bool(tensor.any()) == ("lora_A" in name) for name, tensor in fresh.items())
    assert all("lora" in name for model in models for name, p in model.named_parameters() if p.requires_grad)
    export(ExportArguments(adapters=[adapter], output_dir=out))
    bridge.load_weights(models, out, peft_format=True)
    with cpu_support():
        assert_close(training.forward(models, tokens())[..., :203], peft_logits(source, adapter))
        torch.manual_seed(dist.get_rank())  # Other dropout masks must not let the ranks' copies of a factor part.
        training.backward(training.wrap(models), tokens())
        gradient = models[0].lora_factors[1].lora_A.main_grad
        copies = [torch.empty_like(gradient) for _ in range(2)]
        dist.all_gather(copies, gradient.contiguous())
        assert models[0].lora_factors[1].split_axis == 0 and gradient.any() and torch.equal(*copies)

    bridge, models = loaded(source, **options)
    bridge.add_lora(models, LoraConfig(r=2, target_modules="all-linear"))
    with pytest.raises(BridgeError, match="needs rank 4"):
        bridge.load_weights(models, adapter, peft_format=True)


if __name__ == "__main__":
    run_cases(globals())
