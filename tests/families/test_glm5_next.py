"""What only GLM-5 Next has: delta attention, a tower beside the hybrid model, and MTP without the streams."""

import shutil

import pytest
import torch
from megatron.core.inference.contexts import StaticInferenceContext
from transformers import AutoConfig, AutoModelForImageTextToText

from mcore_bridge import Bridge, BridgeError, cpu_support
from mcore_bridge.architecture.config import Config
from mcore_bridge.lora.in_memory import rules_in_memory
from mcore_bridge.registry import Model
from tests.support import training
from tests.support.cases import PP2, TP2, Case, Tiny
from tests.support.models import assert_close, edit_tensors, load_model, read_json, read_tensors, tokens
from tests.workers.live import loaded

GLM, DRAFTING = "glm5_next", "glm5_next-drafting"


def model_of(config):
    return Model.from_config(Config(config, "config.json"))


@pytest.mark.slow
def test_at_full_size_it_has_transformers_tensors():
    config = AutoConfig.for_model(GLM, text_config={}, vision_config={"out_hidden_size": 4096})
    ours = {
        link.far.name: link.far.shape for rule in rules_in_memory(model_of(config.to_dict())) for link in rule.links
    }
    with torch.device("meta"):
        built = AutoModelForImageTextToText.from_config(config).state_dict()
    assert ours == {name: tensor.shape for name, tensor in built.items()}


@pytest.mark.newer
def test_across_many_chunks_and_pools(one_rank, tiny):
    ids, (_, models) = tokens(70) % 200, loaded(tiny(DRAFTING))
    with cpu_support(), torch.no_grad():
        assert_close(training.forward(models, ids)[..., :203], load_model(tiny(DRAFTING))(ids).logits)


def drafted(source, ids, folder):
    """As in DeepSeek-V3, with transformers' own attention and experts, which get that layer's weights in a copy."""
    last, after = (f"model.language_model.layers.{n}." for n in (3, 4))
    own = {name.removeprefix(after): t for name, t in read_tensors(source).items() if name.startswith(after)}
    edit_tensors(
        shutil.copytree(source, folder), lambda all_: all_.update({last + n: own[n] for n in own if last + n in all_})
    )
    model, layer = load_model(source), load_model(folder).model.language_model.layers[3]
    decoder, masks = model.model.language_model, []
    decoder.layers[3].register_forward_pre_hook(lambda *call: masks.append(call[2]["attention_mask"]), with_kwargs=True)

    def norm(values, name):
        return torch.nn.functional.rms_norm(values, (32,), own[f"{name}.weight"].float(), 1e-3)

    both = norm(decoder.embed_tokens(ids.roll(-1, 1)), "enorm"), norm(decoder(ids).last_hidden_state, "hnorm")
    hidden = torch.cat(both, -1) @ own["eh_proj.weight"].float().T
    hidden = hidden + layer.self_attn(layer.input_layernorm(hidden), masks[0])[0]
    hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    return model.lm_head(norm(hidden, "shared_head.norm"))[:, :-1]


@pytest.mark.newer
def test_multi_token_prediction_has_one_stream(one_rank, tiny, tmp_path):
    (_, (model,)), outputs = loaded(tiny(DRAFTING)), []
    model.output_layer.register_forward_hook(lambda _, __, output: outputs.append(output[0].clone()))
    with cpu_support(), torch.no_grad():
        training.forward([model], tokens(), labels=training.next_tokens(tokens()))
        assert_close(outputs[0].transpose(0, 1)[:, :-1, :203], drafted(tiny(DRAFTING), tokens(), tmp_path / "draft"))


@pytest.mark.newer
def test_it_cannot_generate(one_rank, tiny):
    _, (model,) = loaded(tiny(GLM))
    with cpu_support(), torch.no_grad(), pytest.raises(BridgeError, match="no cache"):
        model.eval()(tokens(), None, None, inference_context=StaticInferenceContext(2, 32), runtime_gather_output=True)


def test_it_has_neither_a_language_model_alone_nor_context_parallelism(cli, tiny):
    cli.refuses("convert", tiny(GLM), "--text_only", saying="without its tower")
    with pytest.raises(BridgeError, match="Set context_parallel_size=1"):
        Bridge.from_pretrained(tiny(GLM), context_parallel_size=2)


@pytest.mark.parametrize(
    "changes",
    [
        {"linear_lower_bound": None},
        {"linear_lower_bound": -9.0},
        {"indexer_types": ["full", "full", "full", "shared"]},
        {"index_kpool_always_select_tail": False},
        {"index_topk": 7},
        {"swiglu_limit": 0},
        {"qk_rope_head_dim": 4},
        {"layer_types": ["sliding_attention"] * 4},
    ],
    ids=str,
)
def test_a_setting_that_megatron_cannot_follow_is_refused(tiny, changes):
    config = read_json(tiny(GLM) / "config.json")
    with pytest.raises(BridgeError, match=next(iter(changes))):
        model_of(config | {"text_config": config["text_config"] | changes})


def images(name, options, **more):
    return Case(name, "families.sees_images_as_transformers_does", 2, source=Tiny(GLM), options=options, **more)


@pytest.mark.parametrize("case", [images("images-tp2", TP2), images("images-pp2", PP2, exhaustive=True)])
def test_on_two_ranks(launched, case):
    launched(case)
