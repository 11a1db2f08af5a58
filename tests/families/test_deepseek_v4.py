"""What only DeepSeek-V4 has: its release's names and format, pools of tokens, and MTP on several streams."""

import re
import shutil

import pytest
import torch
from megatron.core.inference.contexts import StaticInferenceContext
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config

from mcore_bridge import Bridge, BridgeError, cpu_support
from mcore_bridge.architecture.config import Config
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.lora.in_memory import rules_in_memory
from mcore_bridge.registry import Model
from tests.support import torch_dist, training
from tests.support.models import (
    assert_close,
    assert_same_bits,
    edit_json,
    edit_tensors,
    in_float32,
    load_model,
    read_json,
    read_tensors,
    tokens,
)
from tests.support.versions import IS_NEWER
from tests.workers.live import loaded

V4, DRAFTING = "deepseek_v4", "deepseek_v4-drafting"
pytestmark = pytest.mark.usefixtures("one_rank")


def architecture(config):
    return Model.from_config(Config(config, "config.json")).arch


@pytest.mark.slow
def test_the_published_config_gives_transformers_tensors(fixtures):
    config = read_json(fixtures.parent / "configs/DeepSeek-V4-Flash.json")
    del config["quantization_config"]
    model, theirs = Description(config, "config.json").model, AutoConfig.for_model(**config)
    assert model.arch == architecture(theirs.to_dict()) and model.arch.mtp_layers == 1
    ours = {link.far.name: link.far.shape for rule in rules_in_memory(model) for link in rule.links}
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(theirs).state_dict()
    assert {n: shape for n, shape in ours.items() if not n.startswith("mtp.")} == {n: t.shape for n, t in built.items()}


def test_what_save_pretrained_writes_gets_the_releases_names(cli, tiny, tmp_path):
    load_model(tiny(V4)).save_pretrained(tmp_path / "saved")
    cli.ok("convert", tmp_path / "saved", tmp_path / "out", "--to_hf")
    assert_same_bits(tmp_path / "out", in_float32(read_tensors(tiny(V4))))


def test_the_releases_fp8_and_fp4_are_read_as_transformers_reads_them(cli, own, tmp_path):
    folder, generator = own(V4, moe_intermediate_size=32), torch.Generator().manual_seed(0)

    def quantise(tensors):
        for name, (rows, columns) in [(name, t.shape) for name, t in tensors.items() if t.ndim == 2]:
            if ".experts." in name:
                codes = torch.randint(-128, 128, (rows, columns // 2), generator=generator).to(torch.int8)
                grid = rows, columns // 32
            elif re.search(r"(attn\.(wq_a|wkv|wo_a|wo_b)|wq_b|shared_experts\.w\d)\.weight", name):
                codes, grid = (100 * tensors[name]).to(torch.float8_e4m3fn), (rows // 4, columns // 4)
            else:
                continue
            powers = torch.randint(118, 124, grid, generator=generator).to(torch.uint8).view(torch.float8_e8m0fnu)
            tensors |= {name: codes, name.replace(".weight", ".scale"): powers}

    edit_tensors(folder, quantise)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [4, 4]}
    edit_json(folder / "config.json", quantization_config=scheme, expert_dtype="fp4")
    cli.ok("convert", folder, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "plain")
    plain = FineGrainedFP8Config(weight_block_size=(4, 4), dequantize=True)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=plain)
    assert_same_bits(load_model(tmp_path / "plain").state_dict(), expected.state_dict())


@pytest.mark.newer
def test_past_two_large_pools(tiny):
    ids = tokens(300)
    _, models = loaded(tiny(DRAFTING))
    with cpu_support(), torch.no_grad():
        assert_close(training.forward(models, ids)[..., :203], load_model(tiny(DRAFTING))(ids).logits)


def drafted(source, ids, folder):
    """The logits of the layer for multi-token prediction, as in the release's `inference/model.py`.

    Each stream is normed and projected, and gets the next token's projected embedding. transformers' own layer, gates
    and norm then run with that layer's weights.
    """
    model, own = (
        load_model(source),
        {n.removeprefix("mtp.0."): t for n, t in read_tensors(source).items() if "mtp" in n},
    )

    def swap(tensors):
        tensors |= {name: own[name] for name in own if name.startswith(("norm", "hc_head"))}
        kept = {name: t for name, t in tensors.items() if not name.startswith(("layers.", "mtp."))}
        tensors.clear()
        tensors |= kept | {f"layers.0.{name}": t for name, t in own.items() if "attn" in name or "ffn" in name}

    edit_tensors(shutil.copytree(source, folder), swap)
    edit_json(folder / "config.json", num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"])

    def projected(values, half):
        normed = torch.nn.functional.rms_norm(values, (32,), own[f"{half}norm.weight"].float(), 1e-6)
        return normed @ own[f"{half}_proj.weight"].float().T

    draft, streams = load_model(folder), []
    model.model.layers[-1].register_forward_hook(lambda *call: streams.append(call[-1]))
    model(ids)
    joined = projected(streams[0], "h") + projected(model.model.embed_tokens(ids.roll(-1, 1)), "e").unsqueeze(2)
    draft.model.layers[0].register_forward_pre_hook(lambda *_: (joined,))
    return draft(ids).logits[:, :-1]


@pytest.mark.newer
def test_multi_token_prediction_computes_what_the_release_describes(tiny, tmp_path):
    (_, (model,)), outputs = loaded(tiny(DRAFTING)), []
    model.output_layer.register_forward_hook(lambda _, __, output: outputs.append(output[0].clone()))
    with cpu_support(), torch.no_grad():
        training.forward([model], tokens(), labels=training.next_tokens(tokens()))
        assert_close(outputs[0].transpose(0, 1)[:, :-1, :203], drafted(tiny(DRAFTING), tokens(), tmp_path / "draft"))


@pytest.mark.newer
def test_a_cast_passes_by_what_is_float32_in_any_model_and_the_check_knows(cli, tiny, tmp_path):
    source = tiny(V4, dtype=torch.float32, max_position_embeddings=512)
    done = cli.ok("convert", source, tmp_path / "mcore", "--torch_dtype", "bf16", "--test_convert_precision").out
    assert "heavily compressed attention, past 127 tokens" in done
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    dtypes = ({name: t.dtype for name, t in read_tensors(one).items()} for one in (tmp_path / "back", tiny(V4)))
    assert next(dtypes) == next(dtypes)


@pytest.mark.newer
def test_it_cannot_generate(tiny):
    _, (model,) = loaded(tiny(V4))
    with cpu_support(), torch.no_grad(), pytest.raises(BridgeError, match="no cache"):
        cache = StaticInferenceContext(2, 32)
        model.eval()(tokens(), None, None, inference_context=cache, runtime_gather_output=True)


def test_building_says_which_version_it_needs(cli, tiny, tmp_path):
    bridge = Bridge.from_pretrained(tiny(V4))
    if IS_NEWER:
        assert type(bridge.build_model()[0].decoder.layers[0]).__name__ == "HyperConnectionHybridLayer"
    else:
        with pytest.raises(BridgeError, match=r"needs megatron-core 0\.21 or later, not 0\.16"):
            bridge.build_model()
        cli.refuses("convert", tiny(V4), tmp_path / "out", "--test_convert_precision", saying="0.21 or later")
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"tensor_model_parallel_size": 2}, "Set tensor_model_parallel_size=1"),
        ({"context_parallel_size": 2}, "Set context_parallel_size=1"),
        ({"vocab_size": 300}, "a table chooses by the token, for exactly its 203"),
        ({"pipeline_model_parallel_size": 8}, "num_layers_in_first_pipeline_stage to at least 2"),
    ],
)
def test_what_cannot_work_is_refused(tiny, options, saying):
    with pytest.raises(BridgeError, match=saying):
        Bridge.from_pretrained(tiny(V4), **options)


@pytest.mark.parametrize(
    "changes",
    [
        {"scoring_func": "sigmoid"},
        {"hc_eps": 1e-3},
        {"rms_norm_eps": 1e-3},
        {"compress_rate_hca": 64},
        {"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]},
        {"layer_types": ["full_attention"] * 4},
    ],
    ids=str,
)
def test_a_setting_that_megatron_cannot_follow_is_refused(tiny, changes):
    with pytest.raises(BridgeError, match=next(iter(changes))):
        architecture(read_json(tiny(V4) / "config.json") | changes)


def test_a_run_with_another_rope_for_its_pools_is_not_taken_for_the_configs(cli, mcore):
    with torch_dist.editing_args(root := mcore(V4)) as args:
        args.csa_compress_rotary_base = 40000.0
    cli.refuses("convert", root, saying="csa_compress_rotary_base = 40000.0")
