"""A built model computes what its mask and positions ask for, as transformers does, or raises."""

from contextlib import contextmanager

import pytest
import torch
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.packed_seq_params import PackedSeqParams

from mcore_bridge import Bridge, BridgeError, cpu_support
from mcore_bridge.modeling.vision import transformers_inputs, with_sample_image
from tests.support.cases import packable
from tests.support.manual import example
from tests.support.models import (
    FAMILY_VARIANTS,
    SIZES,
    VARIANTS,
    assert_close,
    beyond_ci,
    edit_tensors,
    is_sampled,
    load_model,
    tokens,
)

pytestmark = [pytest.mark.oracle, pytest.mark.usefixtures("one_rank")]

IDS = tokens(20) % 200  # None is an image's token.
LENGTHS = [8, 12]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS]).expand_as(IDS)
CAUSAL = ~torch.ones(1, 1, 20, 20, dtype=torch.bool).tril()
RECURRENT_KEYS = {"linear_num_key_heads", "mamba_num_heads", "mamba_n_heads", "o_groups", "linear_num_heads"}
RECURRENT = [name for name in FAMILY_VARIANTS if VARIANTS[name].keys() & RECURRENT_KEYS]
WINDOWED = [name for name in VARIANTS if "sliding_window" in VARIANTS[name] and "o_groups" not in VARIANTS[name]]


def apart(lengths):
    return ~torch.block_diag(*(torch.ones(length, length) for length in lengths)).tril().bool()[None, None]


PACKED = apart(LENGTHS)


@contextmanager
def loaded(folder, dtype="float32", **options):
    bridge = Bridge.from_pretrained(folder, torch_dtype=dtype)
    (model,) = bridge.build_model(perform_initialization=False, **options)
    bridge.load_weights([model], folder)
    with cpu_support():
        yield model.eval()


def logits(model, *inputs, **more):
    with torch.no_grad():
        return model(*inputs, **more)[..., : SIZES["vocab_size"]].float()


def each_alone(folder):
    reference = load_model(folder)
    with torch.no_grad():
        return torch.cat([reference(part, use_cache=False).logits for part in IDS.split(LENGTHS, 1)], 1)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        *(
            (pytest.param if is_sampled(name) else beyond_ci)(name, packable(name).changes)
            for name in dict.fromkeys(FAMILY_VARIANTS + WINDOWED)
            if name not in RECURRENT
        ),
        *((name, {"sliding_window": 40}) for name in filter(is_sampled, WINDOWED)),
    ],
    ids=str,
)
def test_packed_documents_give_the_logits_that_each_gives_alone(tiny, variant, changes):
    expected = each_alone(tiny(variant, **changes))
    with loaded(tiny(variant, **changes)) as model:
        assert_close(logits(model, IDS, POSITIONS, PACKED), expected)
        assert_close(logits(model.train(), IDS, POSITIONS, PACKED), expected)


@pytest.mark.parametrize("variant", ["ministral3", "llama4_text", "phi3-longrope"])
def test_documents_are_refused_in_a_row_so_long_that_their_place_would_count(tiny, variant):
    with loaded(tiny(variant)) as model, pytest.raises(BridgeError, match="counts from the start of a row"):
        model(IDS, POSITIONS, PACKED)


def test_the_manuals_example(tiny):
    with loaded(tiny("mistral")) as model:
        exec(example("docs/batches.md", "document ="), names := {"torch": torch, "model": model, "ids": IDS[:1, :14]})
    assert_close(names["logits"][:, 6:, : SIZES["vocab_size"]], load_model(tiny("mistral"))(IDS[:1, 6:14]).logits)


@pytest.mark.parametrize("variant", RECURRENT)
def test_a_recurrent_block_takes_only_masks_that_change_nothing(tiny, variant):
    padding = torch.arange(20) >= 8
    with loaded(tiny(variant)) as model:
        for mask in (PACKED, CAUSAL | padding.flip(0)):
            with pytest.raises(BridgeError, match=r"(delta net|delta attention|Mamba mixer|one key).* carries"):
                model(IDS, None, mask)
        for mask in (CAUSAL, CAUSAL | padding):
            assert_close(logits(model, IDS, None, mask)[:, :8], each_alone(tiny(variant))[:, :8])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("variant", ["llama", "gemma2", "gpt_oss"])
def test_in_16_bits_and_with_the_fused_softmax_no_document_sees_another(tiny, variant, dtype):
    other = torch.cat([IDS[:, :8].flip(1), IDS[:, 8:]], 1)
    with loaded(tiny(variant), dtype, masked_softmax_fusion=True, attention_softmax_in_fp32=False) as model:
        found = logits(model, IDS, POSITIONS, PACKED)
        assert_close(logits(model, other, POSITIONS, PACKED)[:, 8:], found[:, 8:], 1e-6)
    if variant != "gpt_oss":  # Rounding changes the choice of experts.
        assert_close(found, each_alone(tiny(variant)), 0.1)


def test_very_low_scores_do_not_uncover_hidden_tokens(own):
    def oppose(tensors):
        for name, sign in (("q_proj", 1), ("k_proj", -1)):
            tensors[f"model.layers.0.self_attn.{name}.bias"].view(-1, 6)[:, 2] = sign * 200

    edit_tensors(folder := own("qwen2"), oppose)
    with loaded(folder) as model:
        assert_close(logits(model, IDS, POSITIONS, PACKED), each_alone(folder), 1e-2)


def test_the_gradient_of_one_document_does_not_reach_another(tiny):
    with loaded(tiny("gemma2")) as model:
        states = model.embedding(IDS, None).detach().requires_grad_()
        model.train()(None, None, PACKED, decoder_input=states, labels=IDS)[:, 8:].sum().backward()
    assert states.grad[8:].any(-1).all() and not states.grad[:8].any()


@pytest.mark.parametrize("variant", ["deepseek_v3-mtp", "glm4_moe-mtp"])
def test_layers_for_multi_token_prediction_keep_documents_apart(tiny, variant):
    seen = []
    with loaded(tiny(variant)) as model, torch.no_grad():
        model.mtp.layers[0].register_forward_hook(lambda _, __, output: seen.append(output[0]))
        model(IDS, POSITIONS, PACKED, labels=IDS)
        model(IDS[:, 8:], POSITIONS[:, 8:], None, labels=IDS[:, 8:])
    assert_close(seen[0][8:], seen[1])


@pytest.mark.parametrize("variant", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_packed_documents_may_have_images(tiny, variant):
    reference = load_model(tiny(variant))
    with loaded(tiny(variant)) as model, torch.no_grad():
        documents = [with_sample_image(model._tower, row[:6].tolist()) for row in IDS]
        rows, image = [torch.tensor([ids]) for ids, _ in documents], documents[0][1]
        alone = [reference(ids, **transformers_inputs(model._tower, ids, image)).logits for ids in rows]
        ids, images = torch.cat(rows, 1), {name: torch.cat([value, value]) for name, value in image.items()}
        mask = apart([row.shape[1] for row in rows])
        assert_close(logits(model, ids, None, mask, images=images), torch.cat(alone, 1))
        with pytest.raises(BridgeError, match="padded on the left"):
            model(ids, None, None, images=images | {"attention_mask": (ids.cumsum(1) > ids[0, 0]).int()})
        with pytest.raises(BridgeError, match="decoder_input"):
            model(ids, None, None, decoder_input=model.embedding(ids, None), images=images)
        if model._tower.rope_axes:
            marked = (rows[0] == model._tower.image_token).int()
            own, _ = reference.model.get_rope_index(rows[0], marked, image_grid_thw=image["image_grid_thw"])
            assert_close(logits(model, rows[0], own, None, images=image), alone[0])
            with pytest.raises(BridgeError, match="position_ids"):
                model(rows[0], 2 * own, None, images=image)


@pytest.mark.parametrize("reset", [False, True])
def test_the_masks_of_megatrons_data_loader(tiny, reset):
    ids = IDS.clone()
    ids[0, 7] = ids[1, 11] = 201
    samples = [_get_ltor_masks_and_position_ids(row, 201, reset, reset, False, True) for row in ids]
    mask, _, positions = torch.utils.data.default_collate(samples)
    reference = load_model(tiny("mistral"))
    lengths = ([8, 12], [12, 8]) if reset else ([20], [20])
    with loaded(tiny("mistral")) as model, torch.no_grad():
        for row, found, own in zip(ids, logits(model, ids, positions, mask), lengths, strict=True):
            assert_close(found, torch.cat([reference(part[None]).logits[0] for part in row.split(own)]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_on_either_side(tiny, side):
    real = torch.arange(20) < torch.tensor([[8], [20]])
    real = real if side == "right" else real.flip(1)
    positions = (real.cumsum(1) - 1).masked_fill(~real, 1)
    with loaded(tiny("gpt_oss")) as model, torch.no_grad():
        expected = load_model(tiny("gpt_oss"))(IDS, attention_mask=real.int(), position_ids=positions).logits
        for mask in [CAUSAL | ~real[:, None, None], *[None] * (side == "right")]:
            found = logits(model, IDS, positions, mask)
            assert found.isfinite().all()
            assert_close(found[real], expected[real])


def test_a_prefix_that_looks_ahead_is_honoured_unless_there_is_a_window(tiny):
    mask = CAUSAL & (torch.arange(20) >= 8)
    with loaded(tiny("llama")) as model, torch.no_grad():
        expected = load_model(tiny("llama"))(IDS, attention_mask=mask * -1e30).logits
        for form in (mask, mask[0], mask[0, 0], mask.expand(2, 8, -1, -1)):
            assert_close(logits(model, IDS, None, form), expected)
    with loaded(tiny("mistral")) as model, pytest.raises(BridgeError, match="only looks back"):
        model(IDS, None, mask)


def test_a_mask_and_a_window_reach_cached_keys(tiny):
    cache, found = StaticInferenceContext(2, 20), []
    cache.materialize_only_last_token_logits = False
    with loaded(tiny("mistral")) as model:
        for start, stop in ((0, 9), (9, 10), (10, 20)):
            inputs = IDS[:, start:stop], POSITIONS[:, start:stop], PACKED[..., start:stop, :stop]
            found.append(logits(model, *inputs, inference_context=cache, runtime_gather_output=True))
            cache.sequence_len_offset = stop
    assert_close(torch.cat(found, 1), each_alone(tiny("mistral")))


def test_inputs_that_are_not_taken(tiny):
    bounds = torch.tensor([0, 8, 20], dtype=torch.int32)
    masks = [
        *(torch.ones(shape, dtype=dtype) for shape in ((2, 20), (1, 20)) for dtype in (torch.long, torch.bool)),
        torch.zeros(2, 1, 1, 20, dtype=torch.bool),
        *(PACKED * -1e9, PACKED.float(), PACKED.to(torch.uint8), PACKED.numpy(), {"full_attention": PACKED}),
        *(~CAUSAL, ~PACKED, CAUSAL | (torch.arange(20) == 3)[:, None], torch.ones_like(CAUSAL)),
        *(CAUSAL[..., :19, :19], PACKED.expand(3, -1, -1, -1), PACKED[0].expand(2, -1, -1)),
    ]
    others = [
        ({"position_ids": POSITIONS}, "restart or skip"),
        ({"position_ids": POSITIONS, "attention_mask": CAUSAL}, "restart or skip"),
        ({"position_ids": 2 * POSITIONS, "attention_mask": PACKED}, "restart or skip"),
        ({"position_ids": 0 * POSITIONS}, "restart or skip"),
        ({"position_ids": POSITIONS[:, :8]}, "20 tokens"),
        ({"packed_seq_params": PackedSeqParams("thd", bounds, bounds, None, None, 12, 12)}, "with attention_mask"),
        ({"extra_block_kwargs": {"attention_bias": torch.ones(1, 8, 20, 20)}}, "attention_bias"),
    ]
    with loaded(tiny("mistral")) as model:
        for mask in masks:
            with pytest.raises(BridgeError, match=r"attention_mask .* True where a query must not see a key"):
                model(IDS, None, mask)
        for inputs, message in others:
            with pytest.raises(BridgeError, match=message):
                model(**{"input_ids": IDS, "position_ids": None, "attention_mask": None} | inputs)
        assert torch.equal(logits(model, IDS, torch.arange(7, 27)[None], None), logits(model, IDS, None, None))
    with loaded(tiny("gpt2")) as model, pytest.raises(BridgeError, match="learned positions"):
        model(IDS, None, PACKED)


def test_transformer_engines_spec_refuses_the_masks_that_it_would_ignore(tiny):
    with loaded(tiny("llama")) as model:
        model.config.transformer_impl = "transformer_engine"  # Building with it takes a GPU.
        with pytest.raises(BridgeError, match="Transformer Engine's kernels would ignore it"):
            model(IDS, None, PACKED)
        assert torch.equal(logits(model, IDS, None, CAUSAL), logits(model, IDS, None, None))
