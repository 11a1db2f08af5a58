"""What only Qwen4-Exp has: gated streams, n-grams in a table of many shards, and MTP on those streams."""

import pytest
import torch
from megatron.core.inference.contexts import StaticInferenceContext
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from mcore_bridge import Bridge, BridgeError, cpu_support
from mcore_bridge.architecture.config import Config
from mcore_bridge.lora.in_memory import rules_in_memory
from mcore_bridge.registry import Model
from tests.support import training
from tests.support.cases import PP2, TP2, VPP2, Case, Tiny, against_transformers
from tests.support.models import assert_close, assert_same_bits, edit_json, load_model, read_json, read_tensors, tokens
from tests.workers.live import loaded

TEXT, DRAFTING = "qwen4_exp_text", "qwen4_exp_text-drafting"
pytestmark = pytest.mark.oracle


def model_of(config):
    return Model.from_config(Config(config, "config.json"))


def test_at_full_size_it_has_transformers_tensors():
    indexer = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}
    settings = {f"indexer_{key}": size for key, size in indexer.items()} | {"ple_layer_ids": [2, 3], "eos_token_id": 7}
    config = AutoConfig.for_model(TEXT, num_hidden_layers=4, **settings)
    ours = {
        link.far.name: link.far.shape for rule in rules_in_memory(model_of(config.to_dict())) for link in rule.links
    }
    with torch.device("meta"):
        assert ours == {name: t.shape for name, t in AutoModelForCausalLM.from_config(config).state_dict().items()}


def test_a_new_model_hashes_as_transformers_does(one_rank, tiny):
    bridge = Bridge.from_pretrained(tiny(DRAFTING))
    built = dict(bridge.export_weights(bridge.build_model()))
    hashing = {name: tensor for name, tensor in read_tensors(tiny(DRAFTING)).items() if tensor.dtype == torch.int64}
    assert_same_bits({name: built[name] for name in hashing}, hashing)
    with pytest.raises(BridgeError, match="holds whole numbers"):
        bridge.load_weights(bridge.build_model(), {name: tensor.float() for name, tensor in built.items()})


def test_multi_token_prediction_is_transformers_with_one_norm_of_all_streams(one_rank, tiny):
    ids, reference, streams = tokens(), load_model(tiny(DRAFTING)), []
    reference.config.num_mtp_layers, reference.config.mtp_layer_types = 1, ["indexed_attention"]
    draft = MtpModel.from_pretrained(reference)
    draft.layers[0].hnorm.group_size = None  # As in SGLang and ms-swift, which serve and train that layer.
    reference.model.layers[-1].register_forward_hook(lambda *call: streams.append(call[-1]))
    (_, (model,)), outputs = loaded(tiny(DRAFTING)), []
    model.output_layer.register_forward_hook(lambda _, __, output: outputs.append(output[0].clone()))
    with cpu_support(), torch.no_grad():
        reference(ids)
        expected = draft.forward_layer(0, streams[0], torch.arange(16)[None], None, input_ids=ids.roll(-1, 1))
        training.forward([model], ids, labels=training.next_tokens(ids))
        assert_close(outputs[0].transpose(0, 1)[:, :-1, :203], reference.lm_head(expected)[:, :-1])


def test_it_neither_generates_nor_does_without_its_tokens(one_rank, tiny):
    _, (model,) = loaded(tiny(TEXT))
    with cpu_support(), torch.no_grad():
        with pytest.raises(BridgeError, match="no cache"):
            model.eval()(tokens(), None, None, inference_context=StaticInferenceContext(2, 32))
        with pytest.raises(BridgeError, match="Pass no decoder_input"):
            model(tokens(), None, None, decoder_input=torch.zeros(16, 2, 32))


def test_the_n_grams_must_be_on_the_first_stage(tiny):
    with pytest.raises(BridgeError, match="num_layers_in_first_pipeline_stage to at least 2"):
        Bridge.from_pretrained(tiny(DRAFTING), pipeline_model_parallel_size=4)


@pytest.mark.parametrize(
    "changes",
    [
        {"ple_layer_ids": [2]},
        {"ple_layer_ids": [0]},
        {"ple_embed_dim": 30},
        {"ngram_vocab_size_base": 2**60},
        {"eos_token_id": []},
        {"indexer_budget": 7},
        {"indexer_kv_heads": 2},
        {"indexer_head_dim": 8},
        {"output_gate_type": "tanh"},
    ],
    ids=str,
)
def test_a_setting_that_transformers_would_not_run_is_refused(tiny, changes):
    with pytest.raises(BridgeError, match=next(iter(changes))):
        model_of(read_json(tiny(TEXT) / "config.json") | changes)


CASES = [
    against_transformers("pp2-vpp2", 2, TEXT, PP2 | VPP2, exhaustive=True),
    Case("images", "families.sees_images_as_transformers_does", 2, source=Tiny("qwen4_exp"), options=TP2),
    Case("fixed-shapes", "families.refuses_fixed_shapes_between_stages", 2, source=Tiny(TEXT)),
]


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(launched, case):
    launched(case)


def test_two_end_tokens_are_named_where_the_n_grams_need_one(cli, own):
    edit_json((folder := own("qwen4_exp")) / "config.json", eos_token_id=99)
    cli.refuses("convert", folder, "--text_only", saying="another eos_token_id at its top")
