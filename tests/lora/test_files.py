"""Adapters from file to file, against peft."""

import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from mcore_bridge import BridgeError
from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.lora.live_plan import LivePlan
from tests.support import torch_dist
from tests.support.adapters import ATTENTION, EXPERTS, edit_adapter, peft_logits, save_adapter, with_adapter
from tests.support.models import (
    assert_close,
    assert_same_bits,
    edit_json,
    load_model,
    logits_of,
    randomise,
    read_json,
    read_tensors,
    tokens,
)

DENSE, MOE = "llama-biases", "qwen3_moe"
PATTERNS = {"rank_pattern": {"k_proj": 2, r"layers\.1\..*o_proj": 7}, "alpha_pattern": {"v_proj": 20}}
SHARED_FEATURES = {
    "all-linear": {"target_modules": "all-linear"},
    "subset": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1, 2]},
    "patterns": {"target_modules": ATTENTION, **PATTERNS},
    "rslora": {"target_modules": ATTENTION, "use_rslora": True, **PATTERNS},
    "dora": {"target_modules": [*ATTENTION, "embed_tokens", "lm_head"], "use_dora": True},
    "saved": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
}
FEATURES = {
    **{f"{model}-{name}": (model, settings) for model in (DENSE, MOE) for name, settings in SHARED_FEATURES.items()},
    "up-alone": (DENSE, {"target_modules": r".*\.(up|down)_proj", "exclude_modules": ["0.mlp.down_proj"]}),
    "biases": (DENSE, {"target_modules": ["q_proj"], "bias": "all"}),
    "tied-both": ("llama-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "parameters": (
        MOE,
        {"target_modules": [], "target_parameters": [*EXPERTS, "gate.weight"], "rank_pattern": {"down_proj": 3}},
    ),
    "down-alone": ("mixtral", {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]}),
    "mixtral": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate", "k_proj"]}),
    "saved-router": ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
    "granite": ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "router.weight"]}),
    "mica": (DENSE, {"target_modules": ["q_proj", "embed_tokens"], "init_lora_weights": "mica"}),
    "nora": (DENSE, {"target_modules": ["q_proj"], "init_lora_weights": "nora"}),
    "mixed-layers": ("qwen3_moe-mixed", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
}


@pytest.fixture
def made(tiny, tmp_path):
    """A float32 base, and an adapter for it."""

    def make(variant, **settings):
        base = tiny(variant, dtype=torch.float32)
        return base, save_adapter(tmp_path / "adapter", base, **settings)

    return make


def assert_equal_within(actual, expected, tolerance=1e-6):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        torch.testing.assert_close(
            actual[name], expected[name], rtol=0, atol=tolerance, msg=lambda text, n=name: n + text
        )


@pytest.mark.parametrize("feature", FEATURES)
def test_the_merge_is_pefts(cli, made, tmp_path, feature):
    base, adapter = made(FEATURES[feature][0], **FEATURES[feature][1])
    cli.ok("convert", base, tmp_path / "ours", "--to_hf", "--adapters", adapter)
    assert_close(logits_of(tmp_path / "ours"), peft_logits(base, adapter), 1e-5)
    assert (logits_of(tmp_path / "ours") - logits_of(base)).abs().max() > 0.01
    if feature == "tied-both":  # peft's own merge would add the change to the one weight twice.
        assert "lm_head.weight" not in read_tensors(tmp_path / "ours")
        return
    with_adapter(base, adapter).merge_and_unload().save_pretrained(tmp_path / "theirs")
    assert_equal_within(read_tensors(tmp_path / "ours"), read_tensors(tmp_path / "theirs"))


@pytest.mark.parametrize("feature", [name for name in FEATURES if "dora" not in name])
def test_peft_to_megatron_to_peft_keeps_the_logits(cli, made, tmp_path, feature):
    base, adapter = made(FEATURES[feature][0], **FEATURES[feature][1])
    cli.ok("convert", adapter, tmp_path / "mcore", "--tensor_model_parallel_size", 2)
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back", "--merge_lora", "false")
    assert_close(peft_logits(base, tmp_path / "back"), peft_logits(base, adapter), 1e-5)
    ranks = {
        min(t.shape[-2:]) for name, t in torch_dist.read_tensors(tmp_path / "mcore").items() if "qkv.lora_" in name
    }
    assert ranks <= {read_json(tmp_path / "mcore/args.json")["lora_rank"]}


OTHER_NAMES = {
    "glm4_moe-mtp": {
        "target_modules": ["o_proj", "embed_tokens"],
        "target_parameters": EXPERTS,
        "modules_to_save": ["lm_head"],
    },
    "qwen2_5_vl": {
        "target_modules": "all-linear",
        "rank_pattern": {r"language_model\.layers\.1\..*o_proj": 2},
        "modules_to_save": ["ln_q"],
    },
    "qwen3_vl": {"target_modules": ["o_proj", "up_proj", "qkv"]},
    "qwen3_vl_moe": {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "gate.weight"]},
    "qwen3_5_moe": {"target_modules": r".*(o_proj|out_proj|shared_expert\.down_proj)", "target_parameters": EXPERTS},
    "idefics3": {"target_modules": ["q_proj", "proj", "position_embedding"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj", "wpe"], "fan_in_fan_out": True},
    "minimax_m2": {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "gate.weight"]},
}


def assert_same_weights(model, expected):
    """Unlike the logits of a text, these show a tower too."""
    assert_equal_within(model.state_dict(), expected.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("variant", OTHER_NAMES)
def test_families_whose_names_differ(cli, made, tmp_path, variant):
    base, adapter = made(variant, **OTHER_NAMES[variant])
    expected = with_adapter(base, adapter).merge_and_unload()
    cli.ok("convert", adapter, tmp_path / "merged", "--to_hf")
    assert_same_weights(load_model(tmp_path / "merged"), expected)
    # An MTP layer's copies must still be equal.
    cli.ok("convert", tmp_path / "merged", tmp_path / "merged-mcore", "--dialect", "swift")
    cli.ok("convert", adapter, tmp_path / "mcore")
    hosts = {
        key.partition(".lora_")[0] + ".weight" for key in torch_dist.read_tensors(tmp_path / "mcore") if ".lora_" in key
    }
    assert hosts <= torch_dist.read_metadata(tmp_path / "merged-mcore").state_dict_metadata.keys()
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back", "--merge_lora", "false")
    assert_same_weights(with_adapter(base, tmp_path / "back").merge_and_unload(), expected)


def test_a_delta_nets_inputs_convert_but_are_no_live_targets(cli, made, tmp_path):
    base, adapter = made("qwen3_5", target_modules="all-linear")
    expected = with_adapter(base, adapter).merge_and_unload()
    cli.ok("convert", adapter, tmp_path / "merged", "--to_hf")
    assert_same_weights(load_model(tmp_path / "merged"), expected)
    cli.ok("convert", adapter, tmp_path / "again", "--to_hf", "--merge_lora", "false")
    assert_same_weights(with_adapter(base, tmp_path / "again").merge_and_unload(), expected)
    cli.ok("convert", adapter, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "from-mcore")
    assert_same_weights(load_model(tmp_path / "from-mcore"), expected)
    gate = save_adapter(
        tmp_path / "gate", made("qwen2_moe", target_modules=["o_proj"])[0], target_modules=["shared_expert_gate"]
    )
    cli.refuses("convert", gate, saying=["shared_expert_gate", "--merge_lora true"])
    with pytest.raises(BridgeError, match=r"cannot target .*in_proj_z"):
        LivePlan(Description.of_folder(base).model, {"peft_type": "LORA", "target_modules": ["in_proj_z"]}, False)


@pytest.mark.parametrize(
    ("variant", "own", "other"),
    [
        ("qwen2_5_vl", "model.language_model.", "model."),
        ("qwen3_5_text", "model.", "model.language_model."),
        ("gpt2", "transformer.", ""),
    ],
)
def test_an_adapter_with_a_familys_other_spelling(cli, made, tmp_path, variant, own, other):
    base, adapter = made(variant, target_modules=["c_fc" if variant == "gpt2" else "o_proj"])
    expected, prefix = peft_logits(base, adapter), "base_model.model."
    edit_adapter(adapter, lambda ts: ts.update({n.replace(prefix + own, prefix + other): ts.pop(n) for n in list(ts)}))
    cli.ok("convert", adapter, tmp_path / "merged", "--to_hf")
    assert_close(logits_of(tmp_path / "merged"), expected, 1e-5)


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_a_state_dicts_adapter_has_its_trained_biases(cli, made, tmp_path, bias):
    base, adapter = made(DENSE, target_modules=["q_proj"], bias=bias, modules_to_save=["o_proj"])
    peft = PeftModel.from_pretrained(load_model(base), adapter).eval()
    expected = peft(tokens()).logits.detach()
    torch.save(peft.state_dict(), tmp_path / "state.pt")
    flags = "--model", base, "--adapter_config", adapter, "--to_hf"
    cli.ok("convert", tmp_path / "state.pt", tmp_path / "alone", *flags, "--merge_lora", "false")
    assert_close(peft_logits(base, tmp_path / "alone"), expected, 1e-5)
    cli.ok("convert", tmp_path / "state.pt", tmp_path / "merged", *flags)
    cli.ok("convert", adapter, tmp_path / "from-peft", "--to_hf")
    for merged in ("merged", "from-peft"):
        assert_close(logits_of(tmp_path / merged), expected, 1e-5)


def test_the_check_refuses_a_peft_that_drops_factors(cli, made, tmp_path):
    _, adapter = made("llama", target_modules=["q_proj", "up_proj"])
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj"])
    flags = "--to_hf", "--test_convert_precision"
    cli.refuses("convert", adapter, tmp_path / "out", *flags, saying=["does not load", "up_proj.lora_A"])


@pytest.mark.parametrize("side", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("how", ["target_modules", "modules_to_save"])
def test_a_tied_model_is_untied_when_one_side_changes(cli, made, tmp_path, side, how):
    base, adapter = made("llama-tied", **{"target_modules": ["q_proj"]} | {how: [side]})
    assert "no longer tied" in cli.ok("convert", base, tmp_path / "out", "--to_hf", "--adapters", adapter).out
    assert read_json(tmp_path / "out/config.json")["tie_word_embeddings"] is False
    assert_close(logits_of(tmp_path / "out"), peft_logits(base, adapter), 1e-5)


def test_experts_saved_one_module_each(cli, made, tmp_path):
    """As peft wrote them under transformers 4. Today's peft converts those as it loads them."""
    base, adapter = made("mixtral", target_modules=["q_proj"])
    generator, shapes = torch.Generator().manual_seed(3), {"w1": (24, 32), "w3": (24, 32), "w2": (32, 24)}

    def add_experts(tensors):
        for layer, expert, (name, (rows, columns)) in (
            (i, e, s) for i in range(4) for e in range(12) for s in shapes.items()
        ):
            module = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"
            tensors[f"{module}.lora_A.weight"] = 0.2 * torch.randn(4, columns, generator=generator)
            tensors[f"{module}.lora_B.weight"] = 0.2 * torch.randn(rows, 4, generator=generator)

    edit_adapter(adapter, add_experts)
    edit_json(adapter / "adapter_config.json", drop=["peft_version"], target_modules=["q_proj", *shapes])
    peft = PeftModel.from_pretrained(load_model(base), adapter).eval()
    expected = peft(tokens()).logits.detach()
    peft.merge_and_unload().save_pretrained(tmp_path / "theirs")
    cli.ok("convert", base, tmp_path / "ours", "--to_hf", "--adapters", adapter)
    assert_equal_within(read_tensors(tmp_path / "ours"), read_tensors(tmp_path / "theirs"))
    cli.ok("convert", adapter, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back", "--merge_lora", "false")
    assert_close(peft_logits(base, tmp_path / "back"), expected, 1e-5)


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0"])
def test_an_older_pefts_expert_factors_are_the_other_way_round(cli, made, tmp_path, version):
    base, adapter = made(MOE, target_modules=[], target_parameters=EXPERTS[1:])
    edit_json(adapter / "adapter_config.json", peft_version=version)
    a, b = (torch.randn(shape, generator=torch.Generator().manual_seed(1)) for shape in ((48, 32), (24, 48)))
    edit_adapter(adapter, lambda tensors: tensors.update({k: (a if "lora_A" in k else b).clone() for k in tensors}))
    cli.ok("convert", base, tmp_path / "out", "--to_hf", "--adapters", adapter)
    change = 1.5 * torch.einsum("ore,eri->eio", b.view(24, 4, 12), a.view(12, 4, 32))
    name = "model.layers.2.mlp.experts.11.down_proj.weight"
    torch.testing.assert_close(read_tensors(tmp_path / "out")[name], read_tensors(base)[name] + change[11])


def test_several_adapters_in_order_rounded_once(cli, tiny, tmp_path):
    base = tiny("llama")
    first = save_adapter(tmp_path / "first", base, target_modules=["q_proj", "lm_head"])
    second = save_adapter(tmp_path / "second", base, seed=6, target_modules=["q_proj", "up_proj"], use_dora=True)
    cli.ok("convert", base, tmp_path / "out", "--to_hf", "--adapters", first, second, "--test_convert_precision")
    model = load_model(base)
    for adapter in (first, second):
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    merged, original = read_tensors(tmp_path / "out"), read_tensors(base)
    for name, exact in model.state_dict().items():
        if name.endswith(("q_proj.weight", "up_proj.weight", "lm_head.weight")):
            assert merged[name].dtype == torch.bfloat16 and (merged[name] != exact.bfloat16()).float().mean() < 0.002
        else:
            assert_same_bits({name: merged[name]}, {name: original[name]})


def test_several_adapters_become_one(cli, made, tmp_path):
    base, first = made("llama", target_modules=["q_proj", "up_proj"])
    second = save_adapter(tmp_path / "second", base, seed=6, r=2, target_modules=["q_proj", "o_proj"])
    flags = ["--to_hf", "--merge_lora", "false", "--adapters", first, second, "--test_convert_precision"]
    cli.ok("convert", base, tmp_path / "one", *flags)
    assert load_file(tmp_path / "one/adapter_model.safetensors")[
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    ].shape == (6, 32)


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize("direction", ["--to_hf", "--to_mcore"])
@pytest.mark.parametrize("adapter_format", ["peft", "megatron"])
@pytest.mark.parametrize("base_format", ["huggingface", "megatron"])
def test_every_merged_route(cli, made, tmp_path, base_format, adapter_format, direction):
    base, adapter = made(MOE, target_modules="all-linear")
    flags = ["--adapters", adapter]
    if adapter_format == "megatron":
        cli.ok("convert", adapter, tmp_path / "mcore-adapter", "--test_convert_precision")
        flags = ["--mcore_adapter", tmp_path / "mcore-adapter"]
    if base_format == "megatron":
        cli.ok("convert", base, tmp_path / "mcore-base")
    source = base if base_format == "huggingface" else tmp_path / "mcore-base"
    cli.ok("convert", source, tmp_path / "out", direction, *flags, "--merge_lora", "--test_convert_precision")
    cli.ok("convert", tmp_path / "out", tmp_path / "hf", "--to_hf")
    assert_close(logits_of(tmp_path / "hf"), peft_logits(base, adapter), 1e-5)
    assert not list(tmp_path.rglob(".check-*"))


def test_the_check_is_against_the_unmerged_model(cli, tiny, tmp_path, monkeypatch):
    adapter = save_adapter(tmp_path / "adapter", tiny("llama"), target_modules=["v_proj"], layers_to_transform=[2])
    monkeypatch.setattr("mcore_bridge.lora.peft_config.PeftConfig.scale", lambda *_: 1.0)
    outcome = cli(
        "convert", tiny("llama"), tmp_path / "out", "--to_hf", "--adapters", adapter, "--test_convert_precision"
    )
    assert outcome.code == 1 and "first at layer 2" in outcome.out


def test_a_reward_models_adapter_brings_its_head(cli, tiny, tmp_path):
    base = tiny("llama", dtype=torch.float32, pad_token_id=0)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    randomise(model.score)
    adapter = save_adapter(tmp_path / "adapter", base, model=model, task_type="SEQ_CLS", target_modules=["v_proj"])
    cli.ok("convert", adapter, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "out", "--test_convert_precision")
    assert_close(
        load_model(tmp_path / "out", AutoModelForSequenceClassification)(tokens()).logits, model.eval()(tokens()).logits
    )


def test_the_adapters_args_win_and_name_the_base(cli, made, tiny, tmp_path):
    from mcore_bridge import ExportArguments

    base, adapter = made("llama", target_modules=["q_proj"])
    cli.ok("convert", base, tmp_path / "mcore")
    edit_json(tmp_path / "mcore/args.json", lora_rank=99, problem_type="regression")
    (adapter / "args.json").write_text(
        f'{{"mcore_model": "{tmp_path / "mcore"}", "tuner_type": "lora", "lora_rank": 4}}'
    )
    args = ExportArguments(adapters=[adapter])
    assert (args.mcore_model, args.lora_rank, args.problem_type) == (str(tmp_path / "mcore"), 4, "regression")
    assert (args.to_hf, args.merge_lora, args.output_dir) == (True, True, f"{adapter}-hf")
    named = ExportArguments(model=tiny("llama"), adapters=adapter)
    assert (named.mcore_model, named.to_mcore, named.merge_lora) == (None, True, False)


LORA_A = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"
LORA_B = LORA_A.replace("lora_A", "lora_B")


@pytest.mark.parametrize(
    ("base_changes", "config", "dropped", "named"),
    [
        ({"hidden_size": 40}, {}, [], "q_proj.lora_A.weight has shape [4, 32], not [4, 40]"),
        ({"num_hidden_layers": 3}, {}, [], "layers.3.self_attn.q_proj.lora_A.weight"),
        ({"num_hidden_layers": 5}, {}, [], "targets model.layers.4.self_attn.q_proj"),
        ({}, {}, [LORA_B], "model.layers.1.self_attn.q_proj.lora_B"),
        ({}, {}, [LORA_A, LORA_B], "targets model.layers.1.self_attn.q_proj"),
        ({}, {"r": 8}, [], "lora_A.weight has shape [4, 32], not [8, 32]"),
        ({}, {"use_dora": True}, [], "lora_magnitude_vector"),
        ({}, {"peft_type": "IA3"}, [], "peft_type"),
        ({}, {"init_lora_weights": "pissa"}, [], "init_lora_weights"),
        ({}, {"layer_replication": [[0, 2]]}, [], "layer_replication"),
        ({}, {"trainable_token_indices": [3]}, [], "trainable_token_indices"),
        ({}, {"a_future_feature": True}, [], "a_future_feature"),
    ],
)
@pytest.mark.parametrize("direction", ["--to_hf", "--to_mcore"])
def test_a_wrong_adapter_is_named_and_nothing_is_written(
    cli, made, tiny, tmp_path, direction, base_changes, config, dropped, named
):
    _, adapter = made("llama", target_modules=["q_proj"])
    edit_json(adapter / "adapter_config.json", **config)
    edit_adapter(adapter, lambda tensors: [tensors.pop(name) for name in dropped])
    cli.refuses(
        "convert", tiny("llama", **base_changes), tmp_path / "out", direction, "--adapters", adapter, saying=named
    )
    assert list(tmp_path.iterdir()) == [adapter]


def test_dora_is_not_kept_as_an_adapter(cli, made):
    cli.refuses("convert", made("llama", target_modules=["q_proj"], use_dora=True)[1], saying="use_dora")


def test_a_token_classifiers_adapter(cli, tiny, tmp_path):
    base = tiny("llama", dtype=torch.float32)
    model = AutoModelForTokenClassification.from_pretrained(base, num_labels=3)
    adapter = save_adapter(tmp_path / "adapter", base, model=model, task_type="TOKEN_CLS", target_modules=["v_proj"])
    cli.ok("convert", adapter, tmp_path / "out", "--to_hf")
    assert_close(
        load_model(tmp_path / "out", AutoModelForTokenClassification)(tokens()).logits, model.eval()(tokens()).logits
    )


def test_the_adapters_tokenizer_wins(cli, own, tmp_path):
    base = own("llama")
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=["q_proj"])
    for folder, names in (
        (base, ["chat_template.jinja", "merges.txt"]),
        (adapter, ["added_tokens.json", "config.json"]),
    ):
        for name in (*names, "tokenizer_config.json"):
            (folder / name).write_text(f'{{"from": "{folder.name}"}}')
    cli.ok("convert", adapter, tmp_path / "out", "--to_hf")
    sources = {
        name: read_json(tmp_path / "out" / name)["from"]
        for name in ("merges.txt", "added_tokens.json", "tokenizer_config.json")
    }
    assert (
        list(sources.values()) == ["llama", "adapter", "adapter"]
        and not (tmp_path / "out/chat_template.jinja").exists()
    )


def test_what_would_be_ignored_is_said(cli, made, own, tmp_path):
    base, adapter = made("llama", target_modules=["q_proj"])
    cli.refuses("convert", adapter, "--lora_alpha", 64, saying="lora_alpha contradicts")
    cli.refuses("convert", base, tmp_path / "never", "--num_labels", 3, saying="invents no head")
    (adapter / "args.json").write_text('{"mcore_model": "/runs/sft", "rope_scaling": "yarn"}')
    out = cli.ok("convert", adapter, tmp_path / "out", "--to_hf", "--model", base).out
    assert "trained on /runs/sft" in out and "rope_scaling = 'yarn'" in out
    both = own("llama")
    shutil.copy(adapter / "adapter_config.json", both)
    assert "holds an adapter too" in cli.ok("convert", both).out
