"""What tokenizers, processors and collators return, as the input of a live model."""

import os

import pytest
import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from peft import LoraConfig
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening

from mcore_bridge import Bridge, BridgeError
from mcore_bridge.modeling.vision import with_sample_image
from tests.support import training
from tests.support.blocks import has_stages, has_tensor_parallelism
from tests.support.cases import EP2, PP2, TP2, VPP2, Case, Tiny, out, packable, thinned
from tests.support.models import (
    COVERING,
    assert_close,
    assert_same_bits,
    each_family,
    load_model,
    parallel_sizes,
    tokens,
)
from tests.workers.gpu import architecture_of

pytestmark = pytest.mark.oracle

SEQUENCE = {"sequence_parallel": True}
RECOMPUTED_PARTS = {"recompute_granularity": "selective", "recompute_modules": ["layernorm", "mla_up_proj"]}
WITH_EXPERTS = ["deepseek_v3-mtp", "gpt_oss", "granitemoe", "qwen3_5_moe", "qwen3_vl_moe"]


def case(function, variant, layout, options, suffix="", **more):
    ranks = 1 if layout == "one" else 4 if layout == "tp2-pp2" else 2
    options = parallel_sizes(variant, **options) if ranks > 1 else options
    arguments = {"source": packable(variant), "options": options} | ({} if "padding" in function else {"out": out})
    return Case(f"{function}-{layout}-{variant}{suffix}", f"batches.{function}", ranks, **arguments, **more)


CASES = [
    *thinned(case("trains_packed", variant, "one", {}, exhaustive=left_out) for variant, left_out in each_family()),
    *(case("trains_packed", variant, "tp2", TP2) for variant in filter(has_tensor_parallelism, COVERING)),
    *thinned(case("trains_packed", variant, "pp2", PP2) for variant in filter(has_stages, COVERING)),
    *(case("trains_packed", variant, "ep2", EP2) for variant in WITH_EXPERTS),
    case("trains_packed", "gpt2", "tp2-sequence", TP2 | SEQUENCE),
    case("trains_packed", "qwen3", "vpp2", PP2 | VPP2),
    case(
        "trains_packed",
        "qwen3_moe",
        "recomputed",
        EP2 | {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    ),
    case("trains_packed", "qwen3_moe", "tp2-pp2", TP2 | PP2),
    case("trains_packed", "deepseek_v3", "one", RECOMPUTED_PARTS, suffix="-recomputed"),
    *(case("scores_tokens", "gemma2", *how) for how in (("one", {}), ("tp2", TP2), ("pp2", PP2))),
    case("scores_tokens", "qwen3_moe", "tp2", TP2),
    Case("wrong-order", "batches.refuses_what_would_part_the_replicas", 2, source=Tiny("llama")),
    *(case("routes_no_padding", "deepseek_v3", *how) for how in (("one", {}), ("tp2", TP2))),
]


@pytest.mark.parametrize("case", CASES)
def test_against_each_document_alone(launched, case):
    launched(case)


DOCUMENTS = [tokens(length)[1].tolist() for length in (5, 9, 3)]
FEATURES = [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in DOCUMENTS]


def padded(tokenizer, side):
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.unk_token, side
    return DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=4)(FEATURES)


def numbered_in_the_mask(_):
    packed = DataCollatorWithFlattening(return_position_ids=False)(FEATURES)
    return packed | {"attention_mask": torch.tensor([[1] * 5 + [2] * 9 + [3] * 3])}


def with_a_gap(tokenizer):
    batch = {name: torch.cat([t[:, :4], t[:, :2] * 0, t[:, 4:]], 1) for name, t in padded(tokenizer, "right").items()}
    return batch | {"position_ids": batch["attention_mask"].cumsum(-1) - 1}


COLLATORS = {
    "left": lambda tokenizer: padded(tokenizer, "left"),
    "right": lambda tokenizer: padded(tokenizer, "right"),
    "lists": lambda tokenizer: {name: t.tolist() for name, t in padded(tokenizer, "right").items()},
    "flattened": lambda _: DataCollatorWithFlattening(return_tensors="np")(FEATURES),
    "lengths": lambda _: DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True)(FEATURES),
    "indices": lambda _: DataCollatorWithFlattening(return_position_ids=False, return_seq_idx=True)(FEATURES),
    "numbered-mask": numbered_in_the_mask,
    "gap": with_a_gap,
}


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
@pytest.mark.parametrize("collator", COLLATORS)
def test_each_collator_gives_the_loss_of_the_documents(live, tiny, tokenizer, variant, collator):
    (bridge, model), reference = live(variant), load_model(tiny(variant))
    batch = bridge.prepare_batch(**COLLATORS[collator](tokenizer))
    alone = [reference(**{name: torch.tensor([row]) for name, row in one.items()}).loss for one in FEATURES]
    assert batch["loss_mask"].sum() == 11
    assert_close(model(**batch).sum(), sum(loss * (len(ids) - 2) for loss, ids in zip(alone, DOCUMENTS, strict=True)))


def test_one_text_needs_no_batch_axis(live, tiny):
    bridge, model = live()
    logits = model(**bridge.prepare_batch(DOCUMENTS[0], token_type_ids=[0] * 5))
    assert_close(logits[..., :203], load_model(tiny("llama"))(torch.tensor(DOCUMENTS[:1])).logits)


@pytest.mark.parametrize(
    ("inputs", "saying"),
    [
        ({"input_ids": [[1, 2], [3]]}, "padding=True"),
        ({"input_ids": [[1, 203]]}, "pass the tokenizer"),
        ({"labels": [[1, -1, 2, 3]]}, "only -100"),
        ({"labels": [[1, 2]]}, "labels has shape"),
        ({"attention_mask": [[0, 0, 0, 0]]}, "no tokens"),
        ({"attention_mask": [[1, 0, 1, 1]]}, "cumsum"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask has shape"),
        ({"position_ids": [[0, 1, 5, 6]]}, "skip ahead"),
        ({"completion_mask": [[0, 0, 1, 1]]}, "no use for completion_mask"),
        ({"pixel_values": torch.ones(3)}, "no vision tower"),
    ],
)
def test_what_a_batch_cannot_mean_is_refused(tiny, inputs, saying):
    with pytest.raises(BridgeError, match=saying):
        Bridge.from_pretrained(tiny("llama")).prepare_batch(**{"input_ids": [[1, 2, 3, 4]]} | inputs)


def test_a_head_gives_scores_in_the_positions_of_the_tokens(live):
    with pytest.warns(UserWarning, match="untrained"):
        bridge, model = live(num_labels=2)
    scores = model(**bridge.prepare_batch([[0, 0, 5, 6, 7]], attention_mask=[[0, 0, 1, 1, 1]]))
    assert_close(scores[:, 2:], model(torch.tensor([[5, 6, 7]]), None, None))
    with pytest.raises(BridgeError, match="loss is yours"):
        bridge.prepare_batch([[5, 6]], labels=[[5, 6]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_log_probs_in_blocks_with_masked_tokens(live, monkeypatch, dtype):
    monkeypatch.setattr("mcore_bridge.batches.log_probs._BLOCK_VALUES", 3 * 256)
    (bridge, _), ids = live(), tokens(7).clamp(min=1)
    logits = 5 * torch.randn(2, 7, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    logits[..., 0] = -torch.inf
    found = bridge.log_probs(logits.requires_grad_(), ids, temperature=2.0)
    choice = torch.distributions.Categorical(logits=logits[:, :-1, 1:203].float() / 2)
    expected = choice.log_prob(ids[:, 1:] - 1), choice.entropy()
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours[:, 1:], theirs)
        torch.testing.assert_close(
            *(torch.autograd.grad(own.sum(), logits, retain_graph=True) for own in (ours, theirs))
        )
    for bad, saying in (
        ({"temperature": 0}, "above 0"),
        ({"labels": ids[:, 1:]}, "shape"),
        ({"logits": logits[..., :32]}, "columns"),
    ):
        with pytest.raises(BridgeError, match=saying):
            bridge.log_probs(**{"logits": logits, "labels": ids} | bad)


def test_wrapping_in_bfloat16_rounds_no_balancing_bias(tiny, one_rank):
    bridge = Bridge.from_pretrained(tiny("deepseek_v3"))
    models = bridge.build_model()
    bridge.load_weights(models, tiny("deepseek_v3"))
    wrapped = bridge.wrap(models)
    assert_same_bits(dict(bridge.export_weights(wrapped)), tiny("deepseek_v3"))
    assert next(wrapped[0].parameters()).main_grad.dtype == torch.float32
    for arguments, options, saying in (
        (wrapped, {}, "wrapped already"),
        (models, {"bucket_sise": 1}, "Is it bucket_size"),
    ):
        with pytest.raises(BridgeError, match=saying):
            bridge.wrap(arguments, **options)


def test_an_optimizer_that_does_not_fit_the_wrapping_is_refused(live):
    bridge, model = live(torch_dtype="bfloat16")
    wrapped = bridge.wrap(model, use_distributed_optimizer=True)
    get_megatron_optimizer(OptimizerConfig(lr=1.0, bf16=True, params_dtype=torch.bfloat16), wrapped)
    with pytest.raises(BridgeError, match="Give OptimizerConfig the same"):
        training.backward(wrapped, tokens())


def test_an_adapter_trains_with_recomputed_norms(live):
    gradients = []
    for options in ({}, RECOMPUTED_PARTS):
        bridge, model = live("deepseek_v3", **options)
        bridge.add_lora(model, LoraConfig(target_modules="all-linear"))
        model.train()(**bridge.prepare_batch(tokens(), labels=tokens())).sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters() if parameter.requires_grad])
    assert any(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


def test_a_truncated_image_is_named(live, tiny):
    bridge, model = live("qwen3_vl")
    ids, image = with_sample_image(architecture_of(str(tiny("qwen3_vl"))).tower, [5, 6, 7])
    with pytest.raises(BridgeError, match="Truncate no image"):
        model(**bridge.prepare_batch(ids[:2], **image))


def test_the_environments_choice_of_attention_kernels_stays(live, monkeypatch):
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    live()
    assert os.environ["NVTE_FLASH_ATTN"] == "0"
    with pytest.raises(BridgeError, match="NVTE_FLASH_ATTN is 0"):
        live(attention_backend="flash")
