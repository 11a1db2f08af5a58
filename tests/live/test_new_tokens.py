"""A live model with added tokens, weights from memory, and its adapter turned off."""

import copy

import pytest
import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from mcore_bridge import Bridge, BridgeError, cpu_support
from tests.support.blocks import has_tensor_parallelism
from tests.support.cases import EP2, PP2, TP2, Case, Tiny, out, thinned
from tests.support.models import (
    COVERING,
    assert_close,
    assert_same_bits,
    load_model,
    logits_of,
    parallel_sizes,
    read_json,
    read_tensors,
    tokens,
)

pytestmark = pytest.mark.oracle

SIZE, SEQUENCE = 300, {"sequence_parallel": True}
NEW = [*range(203, SIZE)]
BOTH = {"embed_tokens": [150, *NEW[::-1]], "lm_head": NEW}


def rows(name, variant, options, indices):
    arguments = {"source": Tiny(variant), "out": out, "options": options, "indices": indices}
    return Case(f"rows-{name}", "new_tokens.trains_new_rows", 2 if options else 1, **arguments)


def stream(variant, layout, options):
    options = parallel_sizes(variant, **options)
    return Case(f"stream-{layout}-{variant}", "new_tokens.takes_a_stream", 2, source=Tiny(variant), options=options)


CASES = [
    rows("untied", "llama", {}, NEW),
    rows("tp2", "llama", TP2, BOTH),
    rows("tp2-sequence", "llama", TP2 | SEQUENCE, BOTH),
    rows("tp2-sequence-tied", "gemma3_text", TP2 | SEQUENCE, NEW),
    rows("pp2-tied", "qwen2", PP2, NEW[5:]),
    rows("pp2-mtp", "deepseek_v3-mtp", PP2, BOTH),
    *thinned(stream(variant, "tp2", TP2) for variant in filter(has_tensor_parallelism, COVERING)),
    stream("qwen2", "pp2", PP2),
    stream("deepseek_v3-mtp", "pp2", PP2),
    stream("mixtral", "ep2", EP2),
    stream("deepseek_v4", "ep2", EP2),
]


@pytest.mark.parametrize("case", CASES)
def test_on_ranks(launched, case):
    launched(case)


def grown(variant, name, options):
    return Case(name, "new_tokens.grows_as_on_one_rank", 2, source=Tiny(variant), out=out, options=options)


@pytest.mark.parametrize("case", [grown("llama", "tp2", TP2), grown("qwen2", "pp2-tied", PP2)])
def test_new_rows_are_the_same_at_any_sizes(launched, live, case):
    bridge, model = live(case.model.variant, vocab_size=SIZE)
    assert_same_bits(dict(bridge.export_weights(model)), launched(case))


@pytest.mark.parametrize("variant", ["llama", "gpt2", "deepseek_v3-mtp", "qwen3_vl"])
def test_new_rows_start_near_the_mean(live, tiny, cli, tmp_path, variant):
    bridge, model = live(variant, vocab_size=SIZE)
    bridge.save_weights(model, tmp_path / "hf")
    before, after = read_tensors(tiny(variant)), read_tensors(tmp_path / "hf")
    tables = [name for name in before if after[name].shape != before[name].shape]
    assert tables and all(torch.equal(after[name][: len(old)], old.float()) for name, old in before.items())
    for old, new in ((before[name].float(), after[name][203:]) for name in tables):
        assert len(new.unique(dim=0)) == SIZE - 203 and ((new - old.mean(0)).abs() < 0.06 * old.std(0)).all()
    assert_close(logits_of(tmp_path / "hf")[..., :203], logits_of(tiny(variant)))
    cli.ok("convert", tmp_path / "hf", tmp_path / "mcore")
    bridge.load_weights(model, tmp_path / "mcore")  # One that has the rows keeps them.
    assert_same_bits(dict(bridge.export_weights(model)), after)
    bridge.load_weights(model, before)
    assert_same_bits(dict(bridge.export_weights(model)), after)


def test_every_save_carries_the_tokenizer(live, tokenizer, cli, tmp_path):
    tokenizer.add_tokens([f"<new{number}>" for number in range(200)])
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    bridge, model = live(tokenizer=tokenizer)
    bridge.save_weights(model, tmp_path / "weights")
    bridge.save_checkpoint(model, tmp_path / "plain")
    bridge.save_checkpoint(model, tmp_path / "run", iteration=3)
    bridge.add_lora(model, LoraConfig(target_modules=["q_proj"]))
    bridge.save_weights(model, tmp_path / "adapter", peft_format=True)
    bridge.save_checkpoint(model, tmp_path / "lora-run", iteration=3)
    for name in ("weights", "plain", "run", "adapter", "lora-run"):
        served = tmp_path / f"{name}-served"
        cli.ok("convert", tmp_path / name, served, "--to_hf", "--torch_dtype", "float32")
        assert AutoTokenizer.from_pretrained(served).get_vocab() == tokenizer.get_vocab()
        assert read_json(served / "config.json")["vocab_size"] == len(tokenizer) == 207
        assert 206 in read_json(served / "generation_config.json")["eos_token_id"]
        assert_same_bits(served, tmp_path / "weights")


def test_tokens_in_another_order_do_not_resume(live, tokenizer, tmp_path):
    other = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<a>", "<b>"])
    other.add_tokens(["<b>", "<a>"])
    (first, model), (second, _) = live(tokenizer=tokenizer), live(tokenizer=other)
    first.save_checkpoint(model, tmp_path / "run", iteration=1)
    with pytest.raises(BridgeError, match="other ids for <a>"):
        second.load_checkpoint(model, tmp_path / "run")


def test_a_vocabulary_never_shrinks(tiny, tokenizer, live):
    assert live(tokenizer=tokenizer)[1].vocab_size == 256
    tokenizer.add_tokens([f"<new{number}>" for number in range(300)])
    for options, saying in (
        ({"vocab_size": 100}, "has 203 rows"),
        ({"vocab_size": 250, "tokenizer": tokenizer}, "has 306 tokens"),
        ({"tokenizer": "folder"}, "AutoTokenizer"),
    ):
        with pytest.raises(BridgeError, match=saying):
            Bridge.from_pretrained(tiny("llama"), **options)


def test_an_adapter_from_before_the_load_follows_the_base(tiny, one_rank):
    bridge = Bridge.from_pretrained(tiny("llama"), torch_dtype="float32")
    (model,) = bridge.build_model()
    bridge.add_lora(model, LoraConfig(modules_to_save=["lm_head"], trainable_token_indices=tokens()[0, :3].tolist()))
    bridge.load_weights(model, tiny("llama"))
    with cpu_support():
        assert_close(model.eval()(tokens(), None, None)[..., :203], logits_of(tiny("llama")))
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.detach().normal_()
        adapted = model(tokens(), None, None)
        with pytest.raises(BridgeError, match="outside the block"), bridge.disable_adapter(model):
            assert_close(model(tokens(), None, None)[..., :203], logits_of(tiny("llama")))
            list(bridge.export_weights(model))
        assert torch.equal(model(tokens(), None, None), adapted)


@pytest.mark.parametrize("variant", ["qwen2", "mixtral", "granitemoe", "gpt2", "qwen3_next", "qwen3_vl_moe"])
def test_the_state_dict_of_transformers_loads(live, tiny, variant):
    bridge, model = live(variant)
    expected, state = dict(bridge.export_weights(model)), load_model(tiny(variant)).state_dict()
    for parameter in model.parameters():
        parameter.detach().normal_()
    if variant == "qwen3_vl_moe":  # Its files have the same names for the experts, with other axes.
        with pytest.raises(BridgeError, match="fused_experts=True"):
            bridge.load_weights(model, state)
    bridge.load_weights(model, state, fused_experts=variant == "qwen3_vl_moe")
    assert_same_bits(dict(bridge.export_weights(model)), expected)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        (lambda tensors: tensors.pop(NORM), f"lack {NORM}"),
        (lambda tensors: tensors.clear(), "without rank0_only"),
        (lambda tensors: tensors.update(value=tensors[NORM]), "no place for value"),
        (lambda tensors: tensors.update({NORM: tensors[NORM][1:]}), "has shape"),
        (lambda tensors: tensors.update({NORM: tensors[NORM].float() * 1e6}), NORM),
        (lambda tensors: tensors.update({NORM: tensors[NORM].to(torch.float8_e4m3fn)}), "its scales"),
        (lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}), "one parameter"),
    ],
)
def test_a_wrong_stream_is_refused_and_read_to_its_end(live, change, saying):
    bridge, model = live("qwen2", torch_dtype="float16")
    tensors = dict(bridge.export_weights(model))
    change(tensors)
    pairs = iter(reversed(tensors.items()))
    with pytest.raises(BridgeError, match=saying):
        bridge.load_weights(model, pairs)
    assert not list(pairs)
