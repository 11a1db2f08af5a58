"""Live adapters on real ranks."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from safetensors.torch import load_file

from mcore_bridge import BridgeError, ExportArguments, cpu_support, export
from mcore_bridge.modeling.vision import transformers_inputs, with_sample_image
from tests.support import training
from tests.support.adapters import peft_logits, with_adapter
from tests.support.models import BALANCING_BIAS, assert_close, assert_same_bits, logits_of, tokens
from tests.workers.live import loaded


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


def adapts_layers_outside_the_decoder(source, adapter, out, options):
    """An MTP layer or a tower."""
    bridge, models = loaded(source, moe_aux_loss_coeff=0.0, **options)
    bridge.add_lora(models, LoraConfig.from_pretrained(adapter))
    bridge.load_weights(models, adapter, peft_format=True)
    exported, saved = (
        dict(bridge.export_weights(models, peft_format=True)),
        load_file(f"{adapter}/adapter_model.safetensors"),
    )
    assert_same_bits({name: exported[name] for name in saved}, saved)
    peft, tower = with_adapter(source, adapter).requires_grad_(True), getattr(models[0], "_tower", None)
    with cpu_support():
        assert_close(training.forward(models, tokens())[..., :203], peft_logits(source, adapter))
        if tower:
            text, images = with_sample_image(tower, tokens()[0, :10].tolist())
            ids, wrapped = torch.tensor([text]), training.wrap(models)
            labels = training.next_tokens(ids)
            wrapped[0](ids, torch.arange(len(text))[None], None, labels=labels, images=images).mean().backward()
            logits = peft(ids, **transformers_inputs(tower, ids, images)).logits
            torch.nn.functional.cross_entropy(logits.mT, labels).backward()
            factors = {name.replace(".default", ""): p for name, p in peft.named_parameters() if "lora_" in name}
            expected = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in factors.items()}
            torch.testing.assert_close(exported_gradients(bridge, models), expected, rtol=1e-3, atol=1e-5)
        else:  # peft had nothing for the MTP layer, whose factors are still fresh, and learn.
            assert {"lora_A" in name for name in exported.keys() - saved.keys() if exported[name].any()} == {True}
            training.backward(training.wrap(models), tokens())
            assert exported_gradients(bridge, models)[
                "base_model.model.model.layers.4.self_attn.o_proj.lora_B.weight"
            ].any()
    bridge.save_weights(models, f"{out}/adapter", peft_format=True)
    bridge.load_weights(models, f"{out}/adapter", peft_format=True)
    bridge.save_weights(models, f"{out}/merged")
    assert_close(logits_of(f"{out}/merged"), peft_logits(source, adapter))


def refuses(source, out, options):
    bridge, models = loaded(source, **options)
    with torch.no_grad():
        models[0].decoder.final_layernorm.weight[3] = 7e4
        models[0].output_layer.weight[0, 0] = -7e4
    with pytest.raises(BridgeError, match="too large for float16"):
        bridge.save_weights(models, f"{out}/half", dtype="float16")
    dist.barrier()
    assert not list(Path(out).glob("*"))
    for setting, targets in (
        ("use_transformer_engine_op_fuser", {"target_parameters": ["experts.down_proj"]}),
        ("moe_shared_expert_overlap", {"target_modules": ["shared_experts.up_proj"]}),
    ):
        setattr(models[0].config, setting, True)  # Building with either takes a GPU.
        with pytest.raises(BridgeError, match=setting):
            bridge.add_lora(models, LoraConfig(**targets))
        setattr(models[0].config, setting, False)
    bridge.add_lora(models, LoraConfig(target_modules=["o_proj"], modules_to_save=["mlp.gate"]))
    assert models[0].config.moe_router_bias_update_rate > 0
    assert any(name.endswith(BALANCING_BIAS) for name, _ in list(bridge.export_weights(models, peft_format=True)))
