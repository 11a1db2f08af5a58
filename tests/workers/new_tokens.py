"""Added tokens, streams of weights and a disabled adapter, on real ranks. transformers and peft judge them."""

from functools import partial

import torch
from peft import LoraConfig, PeftModel

from mcore_bridge import Bridge, cpu_support
from tests.support.models import assert_close, assert_same_bits, load_model, randomise, tokens
from tests.workers.batches import gradients_of, run, total
from tests.workers.gpu import PLAIN_LOSS, assert_same_gradients, differences, eagerly, exported
from tests.workers.live import loaded

SHARES_GROUPS = True
SIZE = 300  # At TP2 the new rows lie on both ranks.


def logits(bridge, models, ids, size):
    batch = bridge.prepare_batch(ids) | {"runtime_gather_output": True}
    with torch.no_grad():
        found = run(models, batch, lambda out, **_: out.cpu(), forward_only=True, collect_non_loss_data=True)
    return found[..., :size]


@eagerly
def trains_new_rows(source, out, options, indices):
    """Its step is peft's, on the model that transformers resizes. Within `disable_adapter` it is the base."""
    bridge, models = loaded(source, vocab_size=SIZE, mtp_loss_scaling_factor=0.0, **PLAIN_LOSS, **options)
    ids = tokens() + SIZE - 203
    settings = {"r": 4, "target_modules": ["o_proj"], "modules_to_save": ["model.norm"]}
    with cpu_support():
        plain = logits(bridge, models, ids, SIZE)
        bridge.add_lora(models, LoraConfig(**settings, trainable_token_indices=indices))
        bridge.save_weights(models, f"{out}-new", peft_format=True)
        base = load_model(source)
        base.resize_token_embeddings(SIZE, mean_resizing=False)
        peft = PeftModel.from_pretrained(base, f"{out}-new", is_trainable=True)
        assert_close(peft(ids).logits.detach(), plain)

        randomise(torch.nn.ParameterList(p for p in peft.parameters() if p.requires_grad))
        trained = {name: p for name, p in peft.named_parameters() if p.requires_grad}
        on_disk = {name: name.replace(".modules_to_save", "").replace(".default", "") for name in trained}
        bridge.load_weights(models, {on_disk[name]: p for name, p in trained.items()}, peft_format=True)
        assert_close(logits(bridge, models, ids, SIZE), peft(ids).logits.detach())
        with bridge.disable_adapter(models):
            assert torch.equal(logits(bridge, models, ids, SIZE), plain)
        bridge.save_weights(models, out)
        assert_close(load_model(out)(ids).logits, peft(ids).logits)

        before, batch = exported(bridge, models, peft_format=True), bridge.prepare_batch(ids, labels=ids)
        gradients_of(bridge, models, batch, partial(total, count=batch["loss_mask"].sum()))
    peft(ids, labels=ids).loss.backward()
    expected = {on_disk[name]: p.grad for name, p in trained.items()}
    assert any("trainable_tokens_delta" in name for name in expected)
    assert_same_gradients(differences(before, exported(bridge, models, peft_format=True)), expected)


def grows_as_on_one_rank(source, out, options):
    bridge, models = loaded(source, vocab_size=SIZE, **options)
    bridge.save_weights(models, out)


def blank(source, options):
    bridge = Bridge.from_pretrained(source, torch_dtype="float32", **options)
    models = bridge.build_model()
    for parameter in (parameter for model in models for parameter in model.parameters()):
        parameter.detach().fill_(torch.nan)
    return models


@eagerly
def takes_a_stream(source, options):
    """Each parameter gets the bits that it gets from the files, its padding too."""
    bridge, policy = loaded(source, **options)
    for fused in (False, True):
        reference = blank(source, options)
        bridge.load_weights(reference, bridge.export_weights(policy, fused_experts=fused), fused_experts=fused)
        for ours, theirs in zip(reference, policy, strict=True):
            held = ({n: t for n, t in own.state_dict().items() if "_extra_state" not in n} for own in (ours, theirs))
            assert_same_bits(*({name: tensor.cpu() for name, tensor in own.items()} for own in held))
