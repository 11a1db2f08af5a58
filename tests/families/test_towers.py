"""The families with a tower: its tensors, images in the live model, adapters, and the language model alone."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from mcore_bridge import BridgeError
from mcore_bridge.architecture.vision_family import VisionFamily
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.checkpoints.text_only import config_alone
from mcore_bridge.lora.in_memory import rules_in_memory
from mcore_bridge.modeling.vision import transformers_inputs, with_sample_image
from mcore_bridge.registry import FAMILIES
from tests.support.adapters import EXPERTS, save_adapter, with_adapter
from tests.support.cases import EP2, PP2, TP2, Case, Tiny, out
from tests.support.models import (
    assert_close,
    assert_same_bits,
    beyond_ci,
    edit_json,
    edit_tensors,
    load_model,
    read_json,
    read_tensors,
    tiny_config,
    tokens,
)
from tests.support.variants.vision import VARIANTS

TOWERS = [name for name, family in FAMILIES.items() if isinstance(family, VisionFamily)]
CONFIGS = Path(__file__).parents[3] / "shared" / "configs"
PUBLISHED = ["gemma3", "qwen2_vl_7b", "qwen2.5_vl_7b", "gemma-4-26B-A4B", "Devstral-Small-2-24B"]
PUBLISHED += ["Llama-4-Scout-17B-16E-Instruct", "Kimi-K2.5", "Qwen3-VL-30B-A3B-Instruct"]
TEXT = tokens() % 200  # The ids above stand for images, videos and sound.


def in_ci(names, chosen):
    return [name if name in chosen else beyond_ci(name) for name in names]


def published_config(name):
    if not CONFIGS.is_dir():
        pytest.skip(f"needs {CONFIGS}")
    config = read_json(CONFIGS / f"{name}.json")
    for section in (config, config.get("text_config", {})):
        section.pop("quantization_config", None)
    return config


def assert_transformers_tensors(config):
    """The rules name just the tensors that transformers' model has, with their shapes."""
    model = Description(config, "config.json").model
    ours = {link.far.name: link.far.shape for rule in rules_in_memory(model) for link in rule.links}
    with torch.device("meta"):
        built = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(**json.loads(json.dumps(config))), attn_implementation="eager"
        )
    theirs = {name: tuple(tensor.shape) for name, tensor in built.state_dict().items()}
    assert ours == {n: shape for n, shape in theirs.items() if not (model.arch.tied_embeddings and "lm_head" in n)}


@pytest.mark.parametrize("name", in_ci(PUBLISHED, PUBLISHED[:3]))
def test_a_published_config_gives_transformers_tensors(name):
    assert_transformers_tensors(published_config(name))


# Some of the names in each release's files. For most, transformers has others in memory.
RELEASED_NAMES = {
    "gemma3": ["language_model.model.norm", "vision_tower.vision_model.encoder.layers.26.self_attn.out_proj"],
    "qwen2_vl_7b": ["model.layers.27.mlp.up_proj", "lm_head", "visual.blocks.31.attn.qkv", "visual.merger.mlp.2"],
    "Kimi-K2.5": [
        "language_model.model.layers.60.mlp.experts.383.down_proj",
        "vision_tower.encoder.blocks.26.wqkv",
        "mm_projector.proj.2",
    ],
    "Devstral-Small-2-24B": [
        "language_model.model.layers.39.mlp.down_proj",
        "language_model.lm_head",
        "vision_tower.transformer.layers.23.feed_forward.gate_proj",
        "multi_modal_projector.patch_merger.merging_layer",
    ],
    "Llama-4-Scout-17B-16E-Instruct": [
        "language_model.model.layers.47.feed_forward.experts.gate_up_proj",
        "language_model.lm_head",
        "vision_model.vision_adapter.mlp.fc1",
        "multi_modal_projector.linear_1",
    ],
    "gemma-4-26B-A4B": [
        "model.language_model.layers.29.experts.gate_up_proj",
        "model.vision_tower.encoder.layers.26.mlp.up_proj.linear",
        "model.vision_tower.std_bias",
        "model.embed_vision.embedding_projection",
    ],
}


@pytest.mark.parametrize("name", in_ci(RELEASED_NAMES, RELEASED_NAMES.keys() - {"Kimi-K2.5"}))
def test_a_published_config_gives_its_releases_names(name):
    rules = Description(published_config(name), name).model.rules
    assert {link.far.name.removesuffix(".weight") for rule in rules for link in rule.links} >= {*RELEASED_NAMES[name]}


@pytest.mark.parametrize("model_type", TOWERS)
def test_a_tower_that_the_config_says_nothing_of_is_transformers_default(model_type):
    config = tiny_config(model_type).to_dict()
    # Only the width of its output must be given, as that of the language model.
    width = "hidden_size" if model_type == "qwen2_vl" else "out_hidden_size"
    vision = {key: value for key, value in config["vision_config"].items() if key in (width, "model_type")}
    kept = {key: config[key] for key in ("model_type", "text_config", "tie_word_embeddings")}
    kept |= {"audio_config": {}} if "audio_config" in config else {}
    assert_transformers_tensors(kept | {"vision_config": vision})


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("gemma3", {"vision_use_head": False, "num_channels": 1}),
        ("glm4v", {"attention_bias": True, "temporal_patch_size": 1, "spatial_merge_size": 3}),
        ("internvl", {"use_absolute_position_embeddings": False, "image_size": [12, 18], "patch_size": [3, 2]}),
        ("kimi_k25", {"merge_kernel_size": [1, 3], "pos_emb_width": 7}),
        ("llama4", {"num_channels": 1, "projector_input_dim": 9, "vision_output_dim": 7}),
        ("mistral3-small", {"num_channels": 1}),
        ("qwen2_vl", {"mlp_ratio": 3, "in_channels": 1, "num_hidden_layers": 3}),
    ],
)
def test_a_towers_switches_and_sizes_are_followed(variant, changes):
    config = tiny_config(variant).to_dict()
    assert_transformers_tensors(config | {"vision_config": config["vision_config"] | changes})


@pytest.mark.parametrize(
    ("variant", "section", "changes"),
    [
        ("gemma3", "text_config", {"final_logit_softcapping": 30.0}),
        ("gemma3", "vision_config", {"model_type": "clip_vision_model"}),
        ("glm4v", "text_config", {"attention_bias": False}),
        ("internvl", "text_config", {"model_type": "mamba"}),
        ("kimi_k25", "vision_config", {"vt_num_attention_heads": 4}),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(variant, section, changes):
    config = tiny_config(variant).to_dict()
    with pytest.raises(BridgeError, match=next(iter(changes))):
        Description(config | {section: config[section] | changes}, "config.json").model.arch.require_megatron()


def test_gemma_4_without_a_tower_is_refused():
    with pytest.raises(BridgeError, match="gemma4_text"):
        Description(tiny_config("gemma4").to_dict() | {"vision_config": None}, "config.json").model  # noqa: B018


def test_a_family_that_the_config_chose_can_be_pickled():
    model = Description(tiny_config("internvl-moe").to_dict(), "config.json").model
    assert pickle.loads(pickle.dumps(model)).rules == model.rules


@pytest.mark.parametrize("flags", [["--to_mcore"], ["--to_hf"], ["--to_hf", "--text_only"]], ids=" ".join)
def test_a_missing_or_a_stray_tensor_of_a_tower_is_named(cli, own, flags):
    source, name = own("internvl"), "vision_tower.encoder.layer.1.lambda_2"
    edit_tensors(source, lambda tensors: tensors.update({f"{name}2": tensors[name].clone()}))
    cli.refuses("convert", source, *flags, saying=["no place for", f"{name}2"])
    edit_tensors(source, lambda tensors: [tensors.pop(name), tensors.pop(f"{name}2")])
    cli.refuses("convert", source, *flags, saying=["lacks", name])


@pytest.mark.parametrize(("variant", "as_loaded"), [("gemma3", False), ("kimi_k25", False), ("kimi_k25", True)])
def test_what_transformers_saves_gets_the_published_names(cli, tiny, tmp_path, variant, as_loaded):
    load_model(tiny(variant)).save_pretrained(tmp_path / "saved", save_original_format=as_loaded)
    expected = {name: tensor.float() for name, tensor in read_tensors(tiny(variant)).items()}
    assert read_tensors(tmp_path / "saved").keys() != expected.keys()
    cli.ok("convert", tmp_path / "saved", tmp_path / "out", "--to_hf")
    assert_same_bits(tmp_path / "out", expected)


def test_gemma_3_as_transformers_4_holds_it(cli, own, tiny, tmp_path):
    state = load_model(source := own("gemma3")).bfloat16().state_dict()
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for name, t in state.items()}
    save_file(renamed, source / "model.safetensors")
    cli.ok("convert", source, tmp_path / "out", "--to_hf")
    assert_same_bits(tmp_path / "out", tiny("gemma3"))


def assert_read_as(cli, source, expected, tmp_path):
    cli.ok("convert", source, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", expected)
    cli.ok("convert", source, tmp_path / "text", "--to_hf", "--text_only")
    assert_same_language_model(tmp_path / "text", load_model(tmp_path / "back"))


def test_mistral_3_with_its_language_model_in_fp8(cli, own, tmp_path):
    expected, scale = read_tensors(source := own("mistral3")), torch.tensor(0.25).bfloat16()

    def quantise(tensors):
        for name in [name for name in tensors if re.match(r"language_model.*_proj\.weight", name)]:
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors |= {f"{name}_scale_inv": scale.clone(), name.replace("weight", "activation_scale"): scale * 2}
            expected[name] = tensors[name].bfloat16() * scale

    edit_tensors(source, quantise)
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_json(source / "config.json", quantization_config=scheme)
    assert_read_as(cli, source, expected, tmp_path)


@pytest.mark.parametrize("variant", ["llama4", "gemma4-moe"])
def test_experts_that_a_quantiser_took_apart_are_stacked_again(cli, own, tiny, tmp_path, variant):
    def take_apart(tensors):
        for name in [name for name in tensors if re.search(r"experts\.(gate_up|down)_proj$", name)]:
            module, _, own = name.rpartition(".")
            parts = ["down_proj"] if own == "down_proj" else ["gate_proj", "up_proj"]
            for number, matrix in enumerate(tensors.pop(name)):
                rows = (matrix.T if variant == "llama4" else matrix).chunk(len(parts))
                tensors |= {
                    f"{module}.{number}.{part}.weight": values.contiguous().clone()
                    for part, values in zip(parts, rows, strict=True)
                }

    edit_tensors(source := own(variant), take_apart)
    assert any(name.endswith("experts.10.up_proj.weight") for name in read_tensors(source))
    assert_read_as(cli, source, tiny(variant), tmp_path)


def test_gemma_4_with_the_keys_that_its_last_layers_do_not_use(cli, own, tiny, tmp_path):
    source, name = own("gemma4"), "model.language_model.layers.{}.self_attn.k_proj.weight"
    edit_tensors(source, lambda tensors: tensors.update({name.format(2): tensors[name.format(0)].clone()}))
    assert name.format(2) in cli.ok("convert", source, "--dry_run").out
    assert_read_as(cli, source, tiny("gemma4"), tmp_path)
    assert "model.audio_tower.output_proj.bias" in read_tensors(tmp_path / "back")


@pytest.mark.parametrize(("whole", "text"), [(True, False), (False, True)])
@pytest.mark.parametrize("variant", ["llama4", "mistral3", "gemma4"])
def test_the_head_is_tied_where_transformers_ties_it(variant, whole, text):
    config = tiny_config(variant).to_dict() | {"tie_word_embeddings": whole}
    config["text_config"]["tie_word_embeddings"] = text
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert Description(config, "config.json").model.arch.tied_embeddings == tied


def images(name, variant, options, exhaustive=False):
    function = "families.sees_images_as_transformers_does"
    return Case(f"{variant}-{name}", function, 2, source=Tiny(variant), options=options, exhaustive=exhaustive)


def adapts(variant, exhaustive=False, **settings):
    source, function = Tiny(variant, dtype=torch.float32), "live_lora.adapts_layers_outside_the_decoder"

    def adapter(stage):
        return save_adapter(stage.folder / "start", source(stage), **settings)

    given = {"source": source, "adapter": adapter, "out": out, "options": TP2}
    return Case(f"{variant}-adapter", function, 2, exhaustive=exhaustive, **given)


SEQUENCE = {"sequence_parallel": True}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
WITH_EXPERTS = ("gemma4-moe", "llama4", "kimi_k25", "glm4v_moe", "internvl-moe")
IN_STAGES = (*WITH_EXPERTS, "mistral3", "mistral3-small", "qwen2_vl", "glm4v", "internvl")
LIVE_ADAPTERS = {
    **{name: {"target_modules": ["o_proj", "fc1"]} for name in ("gemma3", "qwen2_vl", "internvl", "llama4")},
    **{name: {"target_modules": ["o_proj", "qkv"]} for name in ("glm4v", "glm4v_moe")},
    **{name: {"target_modules": r".*(language_model.*o_proj|o_proj\.linear)"} for name in ("gemma4", "gemma4-moe")},
    "mistral3": {"target_modules": "all-linear"},
}
ON_TWO_RANKS = [
    images("tp2-recomputed", "gemma3", TP2 | SEQUENCE | RECOMPUTED),
    images("pp2", "gemma3", PP2),
    images("tp2", "glm4v", TP2),
    images("tp2", "kimi_k25", TP2),
    images("tp2-sequence", "gemma4", TP2 | SEQUENCE),
    images("tp2-sequence", "gemma4-moe", TP2 | SEQUENCE),
    *(images("pp2", variant, PP2, exhaustive=True) for variant in IN_STAGES),
    *(images("ep2", variant, EP2, exhaustive=True) for variant in WITH_EXPERTS),
    *(images("tp2", variant, TP2, exhaustive=True) for variant in ("qwen2_vl", "glm4v_moe", "internvl-moe")),
    *(images("tp2-sequence", variant, TP2 | SEQUENCE, exhaustive=True) for variant in ("llama4", "mistral3")),
    adapts("kimi_k25", target_modules=["o_proj", "fc1", "out_proj"], target_parameters=EXPERTS),
    *(adapts(variant, exhaustive=True, **settings) for variant, settings in LIVE_ADAPTERS.items()),
]


@pytest.mark.oracle
@pytest.mark.parametrize("case", ON_TWO_RANKS)
def test_on_two_ranks(launched, case):
    launched(case)


def logits_with_an_image(model, source):
    tower = Description.of_folder(source).model.arch.tower
    row, image = with_sample_image(tower, TEXT[0].tolist())
    with torch.no_grad():
        return model(ids := torch.tensor([row]), **transformers_inputs(tower, ids, image)).logits


ADAPTERS = {
    "gemma3": {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["lm_head"]},
    "kimi_k25": {
        "target_modules": ["o_proj", "fc1", "k_proj", "v_proj"],
        "target_parameters": [*EXPERTS, "gate.weight"],
    },
    "internvl-moe": {"target_modules": ["v_proj", "linear_1", "lm_head"], "target_parameters": EXPERTS},
    "glm4v": {"target_modules": ["qkv", "gate_up_proj"]},
    "gemma4": {"target_modules": r".*(language_model.*q_proj|q_proj\.linear|embedding_projection)"},
    "gemma4-moe": {"target_modules": r".*language_model.*up_proj"},  # Its names do not show whose spelling it has.
    "llama4": {"target_modules": ["q_proj", "fc1", "linear_1", "lm_head"]},
    "mistral3": {"target_modules": "all-linear"},
}


@pytest.mark.parametrize("variant", in_ci(ADAPTERS, ("gemma3", "kimi_k25")))
def test_an_adapter_merges_and_comes_back_from_megatron(cli, tiny, tmp_path, variant):
    source = tiny(variant, dtype=torch.float32)
    adapter = save_adapter(tmp_path / "adapter", source, **ADAPTERS[variant])
    expected = logits_with_an_image(with_adapter(source, adapter), source)
    cli.ok("convert", adapter, tmp_path / "merged", "--to_hf")
    assert_close(logits_with_an_image(load_model(tmp_path / "merged"), source), expected)
    cli.ok("convert", adapter, tmp_path / "mcore", "--to_mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back", "--to_hf", "--merge_lora", "false")
    assert_close(logits_with_an_image(with_adapter(source, tmp_path / "back"), source), expected)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_adapter_of_gemma_4s_experts_has_ms_swifts_keys(cli, tiny, tmp_path):
    source = tiny("gemma4-moe", dtype=torch.float32)
    adapter = save_adapter(tmp_path / "adapter", source, target_modules=[], target_parameters=EXPERTS)
    cli.ok("convert", adapter, tmp_path / "mcore", "--to_mcore")
    assert b"experts_mlp.experts.experts.linear_fc1.lora_A" in (tmp_path / "mcore/iter_0000001/.metadata").read_bytes()
    cli.ok("convert", tmp_path / "mcore", tmp_path / "merged", "--to_hf")
    assert_close(load_model(tmp_path / "merged")(TEXT).logits, with_adapter(source, adapter)(TEXT).logits)


DIALECTS = dict.fromkeys(("gemma3", "glm4v_moe", "kimi_k25", "mistral3"), "megatron-bridge")
DIALECTS |= dict.fromkeys(("gemma4", "gemma4-moe", "glm4v"), "swift")


@pytest.mark.oracle
@pytest.mark.parametrize("variant", in_ci(DIALECTS, ("gemma3",)))
def test_the_check_runs_a_peers_keys(cli, tiny, tmp_path, variant):
    cli.ok("convert", tiny(variant), tmp_path / "mcore", "--dialect", DIALECTS[variant], "--test_convert_precision")


def assert_same_language_model(alone, whole):
    model = load_model(alone)
    assert type(model).__name__.endswith("ForCausalLM")
    with torch.no_grad():
        assert_close(model(TEXT).logits, whole(TEXT).logits, 1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_language_model_alone_has_the_same_logits(cli, tiny, tmp_path, variant):
    result = cli.ok("convert", tiny(variant), tmp_path / "text", "--to_hf", "--text_only", "--json").json
    assert_same_language_model(tmp_path / "text", load_model(tiny(variant)))
    (left_out,) = result["skipped"].values()
    assert len(left_out) == len(Description.of_folder(tiny(variant)).model.arch.tower.tensors)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_language_model_keeps_its_settings(name):
    alone = config_alone(Description(config := published_config(name), name))
    ours, whole = AutoConfig.for_model(**alone), AutoConfig.for_model(**config)
    assert type(ours) in AutoModelForCausalLM._model_mapping and "auto_map" not in alone
    theirs = whole.text_config.to_dict()
    theirs["rope_parameters"] = {k: v for k, v in theirs["rope_parameters"].items() if "mrope" not in f"{k}{v}"}
    of_the_whole = {"model_type", "architectures", "tie_word_embeddings", "dtype", "eos_token_id"}
    differing = {key for key, value in ours.to_dict().items() if theirs.get(key, value) != value}
    assert differing <= of_the_whole and ours.tie_word_embeddings == whole.tie_word_embeddings


@pytest.mark.oracle
@pytest.mark.parametrize("variant", in_ci(VARIANTS, ("kimi_k25", "qwen3_vl_moe")))
def test_the_language_model_alone_from_and_to_megatron(cli, mcore, tiny, tmp_path, variant):
    words = "--text_only", "--test_convert_precision"
    cli.ok("convert", tiny(variant), tmp_path / "text-mcore", *words)
    cli.ok("convert", tmp_path / "text-mcore", tmp_path / "back")
    cli.ok("convert", mcore(variant), tmp_path / "text", *words)
    assert_same_bits(tmp_path / "back", tmp_path / "text")
    assert_same_language_model(tmp_path / "back", load_model(tiny(variant)))
    assert "model" not in read_json(tmp_path / "text-mcore/args.json")


@pytest.mark.oracle
def test_an_adapter_is_merged_into_the_language_model(cli, tiny, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", tiny("gemma3"), target_modules=["q_proj"])
    cli.refuses("convert", adapter, "--to_mcore", "--text_only", saying="--merge_lora true")
    cli.ok("convert", adapter, tmp_path / "checked", "--to_hf", "--text_only", "--test_convert_precision")
    cli.ok("convert", adapter, tmp_path / "text", "--to_hf", "--text_only", "--torch_dtype", "float32")
    assert_same_language_model(tmp_path / "text", with_adapter(tiny("gemma3"), adapter))


def test_the_language_model_keeps_its_layers_for_multi_token_prediction(cli, own, tmp_path):
    source, last, after = own("glm4v_moe"), "model.language_model.layers.3.", "model.language_model.layers.4."

    def add(tensors):
        tensors |= {name.replace(last, after): tensor + 1 for name, tensor in tensors.items() if last in name}
        tensors |= {
            f"{after}{norm}.weight": torch.rand(32).bfloat16() for norm in ("enorm", "hnorm", "shared_head.norm")
        }
        tensors[f"{after}eh_proj.weight"] = torch.rand(32, 64).bfloat16()
        tensors[f"{after}embed_tokens.weight"] = tensors["model.language_model.embed_tokens.weight"].clone()
        tensors[f"{after}shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    edit_tensors(source, add)
    cli.ok("convert", source, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", source)
    cli.ok("convert", tmp_path / "mcore", tmp_path / "text", "--text_only")
    tensors = {
        name.replace("language_model.", ""): t for name, t in read_tensors(source).items() if "visual" not in name
    }
    assert_same_bits(tmp_path / "text", tensors)
    assert read_json(tmp_path / "text/config.json")["num_nextn_predict_layers"] == 1


def test_the_language_model_has_the_tokenizer_and_not_the_processor(cli, own, tokenizer, tmp_path):
    tokenizer.save_pretrained(source := own("qwen2_vl"))
    edit_json(source / "tokenizer_config.json", processor_class="Qwen2VLProcessor")
    (source / "preprocessor_config.json").write_text("{}")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }} here"}))
    result = cli.ok("convert", source, text := tmp_path / "text", "--to_hf", "--text_only", "--json").json
    assert {Path(path).name for path in result["left_out"]} == {"preprocessor_config.json", "chat_template.json"}
    assert not list(text.glob("*processor*")) and "processor_class" not in read_json(text / "tokenizer_config.json")
    chat = [{"role": "user", "content": "stop"}]
    assert AutoTokenizer.from_pretrained(text).apply_chat_template(chat, tokenize=False) == "stop here"


def test_a_language_model_that_would_compute_otherwise_alone_is_refused(cli, own, tiny):
    cli.refuses("convert", tiny("llama"), "--text_only", saying=["no tower", "Drop --text_only"])
    config = read_json((source := own("qwen3_vl")) / "config.json")
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    edit_json(source / "config.json", text_config=config["text_config"] | window)
    cli.refuses("convert", source, "--text_only", saying=["as qwen3", "window"])


def test_no_conversion_of_a_tower_imports_torch_or_transformers(tiny, tmp_path):
    code = (
        "import sys; from mcore_bridge import ExportArguments as A, export; "
        f"export(A(model={str(tiny('kimi_k25'))!r}, output_dir={str(tmp_path / 'mcore')!r})); "
        f"export(A(mcore_model={str(tmp_path / 'mcore')!r}, text_only=True)); "
        "assert not sys.modules.keys() & {'torch', 'transformers'}"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
