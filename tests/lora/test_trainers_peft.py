"""PEFT adapters as trainers leave them, against the model that was trained."""

import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from mcore_bridge.lora import sources
from mcore_bridge.lora.peft_reader import read_peft
from mcore_bridge.lora.side_weights import SideWeights
from tests.support.adapters import EXPERTS, edit_adapter, peft_logits, save_adapter, with_adapter
from tests.support.models import SIZES, assert_close, edit_json, load_model, read_json, read_tensors, tokens

PREFIX, VOCABULARY = "base_model.model.", SIZES["vocab_size"]


def logits(model, rows=VOCABULARY):
    ids = tokens() % rows
    ids[0, :4] = torch.tensor([3, 7, rows - 2, rows - 1])
    with torch.no_grad():
        return model.eval()(input_ids=ids).logits


@pytest.fixture
def base(tiny):
    return lambda variant: tiny(variant, dtype=torch.float32)


@pytest.fixture
def merge(cli, tmp_path):
    """The logits of the merge, which the precision check has passed too."""

    def run(folder, *flags, rows=VOCABULARY):
        adapter = "--adapters", tmp_path / "adapter"
        cli.ok("convert", folder, tmp_path / "out", "--to_hf", *adapter, "--test_convert_precision", *flags)
        return logits(load_model(tmp_path / "out"), rows)

    return run


def train(model, unfrozen=(), **settings):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | settings))
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= any(part in name for part in unfrozen)
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    return model


def resized(folder, rows):
    model = load_model(folder)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def trained_whole(model):
    return {name: p.data for name, p in model.named_parameters() if p.requires_grad and "lora_" not in name}


@pytest.mark.parametrize(
    ("variant", "file", "unfrozen", "settings"),
    [
        ("llama", "trainable_params.bin", ["embed", "norm"], {}),
        ("llama-tied", "non_lora_state_dict.bin", ["embed", "q_proj"], {}),
        ("llama-tied", "non_lora_trainables.bin", ["norm"], {"modules_to_save": ["lm_head"]}),
        ("qwen2_5_vl", "vit.safetensors", ["visual"], {}),
    ],
)
def test_tensors_beside_the_adapter_are_applied(cli, base, merge, tmp_path, variant, file, unfrozen, settings):
    model, adapter = train(load_model(base(variant)), unfrozen, **settings), tmp_path / "adapter"
    model.save_pretrained(adapter)
    (save_file if file.endswith("safetensors") else torch.save)(trained_whole(model), adapter / file)
    expected = logits(model)
    assert_close(merge(base(variant)), expected, 1e-5)
    torch.testing.assert_close(load_model(tmp_path / "out").state_dict(), model.merge_and_unload().state_dict())
    cli.ok("convert", adapter, tmp_path / "alone", "--to_hf", "--merge_lora", "false", "--test_convert_precision")
    cli.ok("convert", tmp_path / "alone", tmp_path / "again", "--to_hf")
    assert_close(logits(load_model(tmp_path / "again")), expected, 1e-5)
    cli.refuses("convert", adapter, tmp_path / "mcore", saying="--merge_lora true")


def test_the_check_sees_tensors_that_the_merge_drops(cli, base, tmp_path, monkeypatch):
    adapter = save_adapter(tmp_path / "a", base("llama"), target_modules=["q_proj"])
    torch.save({"model.layers.2.input_layernorm.weight": torch.ones(32)}, adapter / "trainable_params.bin")
    monkeypatch.setattr(sources, "read_peft", lambda saved, _, *rest: read_peft(saved, SideWeights(), *rest))
    outcome = cli("convert", adapter, "--to_hf", "--test_convert_precision")
    assert outcome.code == 1 and "first at layer 2" in outcome.out


def test_odd_tensors_beside_the_adapter_are_named(cli, base, tmp_path):
    adapter = save_adapter(tmp_path / "a", base("llama"), target_modules=["q_proj"], modules_to_save=["lm_head"])
    torch.save({"model.mm_projector.weight": torch.ones(2)}, adapter / "non_lora_trainables.bin")
    cli.refuses(
        "convert", adapter, "--to_hf", saying=["non_lora_trainables.bin holds", "mm_projector", "move the file"]
    )
    torch.save({"lm_head.weight": torch.ones(VOCABULARY, 32)}, adapter / "non_lora_trainables.bin")
    assert "different values for lm_head.weight" in cli.ok("convert", adapter, "--to_hf").out
    torch.save({}, adapter / "non_lora_trainables.bin")
    assert "Warning" not in cli.ok("convert", adapter, tmp_path / "out", "--to_hf").out


@pytest.mark.parametrize("spelling", ["model.norm.weight", "norm.weight"])
def test_two_files_beside_the_adapter_must_agree(cli, base, merge, tmp_path, spelling):
    model, adapter = train(load_model(base("llama")), ["model.norm"]), tmp_path / "adapter"
    model.save_pretrained(adapter)
    torch.save(trained_whole(model), adapter / "trainable_params.bin")
    (norm,) = trained_whole(model).values()
    torch.save({spelling: norm + 1}, adapter / "non_lora_state_dict.bin")
    cli.refuses("convert", adapter, "--to_hf", saying=["trainable_params.bin and", "non_lora_state_dict.bin hold"])
    torch.save({spelling: norm}, adapter / "non_lora_state_dict.bin")
    assert_close(merge(base("llama")), logits(model), 1e-5)


@pytest.mark.parametrize(
    ("variant", "unfrozen", "settings"),
    [
        ("qwen3_moe", [], {"modules_to_save": ["experts"]}),
        pytest.param("mixtral", [], {"modules_to_save": ["experts"]}, marks=pytest.mark.slow),
        pytest.param("granitemoe", [], {"modules_to_save": ["experts"]}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", [], {"modules_to_save": ["experts"]}, marks=pytest.mark.slow),
        ("mixtral", ["experts", "mlp.gate"], {}),
        pytest.param("qwen3_vl_moe", ["experts"], {}, marks=pytest.mark.slow),
        ("qwen3_moe", ["down_proj"], {"target_parameters": EXPERTS}),
    ],
)
def test_experts_that_were_trained_whole(cli, base, merge, tmp_path, variant, unfrozen, settings):
    model, adapter = train(load_model(base(variant)), unfrozen, **settings), tmp_path / "adapter"
    model.save_pretrained(adapter)
    if unfrozen:
        torch.save(trained_whole(model), adapter / "non_lora_trainables.bin")
    expected = logits(model)
    assert_close(merge(base(variant)), expected, 1e-5)
    cli.ok("convert", adapter, tmp_path / "alone", "--to_hf", "--merge_lora", "false")
    assert_close(logits(with_adapter(base(variant), tmp_path / "alone")), expected, 1e-5)
    if not unfrozen:
        cli.ok("convert", adapter, tmp_path / "mcore")
        cli.ok("convert", tmp_path / "mcore", tmp_path / "again")
        assert_close(logits(load_model(tmp_path / "again")), expected, 1e-5)


def test_files_left_beside_the_adapter_get_advice_that_works(cli, base, tmp_path):
    adapter = save_adapter(tmp_path / "a", base("llama"), target_modules=["q_proj"])
    for name in ("embeddings.pkl", "random_states_0.pkl", "custom_checkpoint_0.pkl", "adapter_model.bin"):
        torch.save({"rows": torch.ones(2)}, adapter / name)
    (adapter / "scores.pkl").write_bytes(pickle.dumps([0.5]))
    out = cli.ok("convert", adapter, "--to_hf").out
    assert "left out: embeddings.pkl. --additional_saved_files" in out
    assert "adapter_model.bin is a second copy" in out and "Pass --adapters" not in out
    words = "convert", adapter, tmp_path / "out", "--to_hf", "--additional_saved_files"
    cli.refuses(*words, "adapter_config.json", saying="apply that adapter again")
    assert "weights that are left out" not in cli.ok(*words, "embeddings.pkl").out
    assert (tmp_path / "out/embeddings.pkl").read_bytes() == (adapter / "embeddings.pkl").read_bytes()


def test_a_named_adapter_is_pointed_to(cli, base, tmp_path):
    model = get_peft_model(load_model(base("llama")), LoraConfig(target_modules=["q_proj"]), adapter_name="sft")
    model.save_pretrained(run := tmp_path / "run")
    for words in ([run], [base("llama"), tmp_path / "out", "--adapters", run]):
        cli.refuses("convert", *words, "--to_hf", saying=f"these subfolders are: {run / 'sft'}.")
    cli.ok("convert", run / "sft", tmp_path / "out", "--to_hf")


def test_a_lost_alpha_of_one_among_several_belongs_in_its_config(cli, base, tmp_path):
    first, second = (save_adapter(tmp_path / name, base("llama"), target_modules=["q_proj"]) for name in "ab")
    edit_json(second / "adapter_config.json", drop=["lora_alpha"])
    words = "convert", base("llama"), tmp_path / "out", "--to_hf", "--adapters", first, second
    cli.refuses(*words, saying=f"into {second / 'adapter_config.json'}")
    edit_json(second / "adapter_config.json", lora_alpha=20)
    cli.ok(*words)


NEW = [VOCABULARY + 3, VOCABULARY + 4]
VOCABULARIES = {
    "saved": ("llama", 5, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved-tied-embedding": ("llama-tied", 5, {"modules_to_save": ["embed_tokens"]}),
    "frozen-tied": ("llama-tied", 5, {}),
    "factors": ("llama", 5, {"target_modules": ["embed_tokens", "lm_head"]}),
    "cut": ("llama", -5, {"modules_to_save": ["lm_head"]}),
    "nested-config": ("qwen3_vl", 5, {}),
    "tokens": ("llama", 0, {"trainable_token_indices": [7, 3]}),
    "new-tokens-tied": ("llama-tied", 5, {"trainable_token_indices": NEW}),
    "tokens-of-each-side": ("llama-tied", 0, {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [3, 9]}}),
    "tokens-and-head": ("llama-tied", 0, {"trainable_token_indices": [7], "target_modules": ["lm_head"]}),
}


@pytest.mark.parametrize("case", VOCABULARIES)
def test_a_changed_vocabulary(cli, base, merge, tmp_path, case):
    variant, added, settings = VOCABULARIES[case]
    rows = VOCABULARY + added
    model = train(resized(base(variant), rows), **settings)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=bool(added))
    assert_close(merge(base(variant), rows=rows), logits(model, rows), 1e-5)
    stays_tied = case in ("frozen-tied", "new-tokens-tied", "nested-config")
    assert ("lm_head.weight" not in read_tensors(tmp_path / "out")) == stays_tied
    cli.refuses("convert", tmp_path / "adapter", tmp_path / "mcore", saying="--merge_lora true")


def test_new_rows_are_never_invented(cli, base, merge, tmp_path):
    rows, added = VOCABULARY + 2, [VOCABULARY, VOCABULARY + 1]
    model = train(resized(base("llama"), rows), trainable_token_indices=added)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    cli.refuses("convert", tmp_path / "adapter", "--to_hf", saying="lacks the new rows of lm_head.weight")
    model = train(resized(base("llama-tied"), rows), trainable_token_indices=added)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_close(merge(base("llama-tied"), rows=rows), logits(model, rows), 1e-5)


def test_a_state_dict_with_trained_tokens(cli, base, tmp_path):
    model = train(load_model(base("llama-tied")), trainable_token_indices=[7, 3])
    model.peft_config["default"].save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    cli.ok(
        "convert", tmp_path / "state.pt", tmp_path / "out", "--model", base("llama-tied"), "--test_convert_precision"
    )
    assert_close(logits(load_model(tmp_path / "out")), logits(model), 1e-5)


def test_a_model_that_was_saved_with_its_factors_unmerged(cli, base, tmp_path):
    model = train(load_model(base("llama")))
    model.get_base_model().save_pretrained(tmp_path / "saved")
    cli.refuses("convert", tmp_path / "saved", saying="--adapter_config")
    model.peft_config["default"].save_pretrained(tmp_path / "config")
    cli.ok("convert", tmp_path / "saved", tmp_path / "out", "--adapter_config", tmp_path / "config")
    assert_close(logits(load_model(tmp_path / "out")), logits(model), 1e-5)


def rename(adapter, change):
    edit_adapter(adapter, lambda tensors: tensors.update({change(name): tensors.pop(name) for name in list(tensors)}))


WRAPPED = {
    "outside": lambda name: f"module._orig_mod.{name}",
    "inside": lambda name: name.replace(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
    "twice": lambda name: PREFIX + name,
    "backbone": lambda name: name.replace(f"{PREFIX}model.", PREFIX),
    "named": lambda name: name.replace(
        ".weight", ".default.weight" if "lora_" in name else ".modules_to_save.x.weight"
    ),
}


@pytest.mark.parametrize("kind", WRAPPED)
def test_wrappers_in_the_names(base, merge, tmp_path, kind):
    model = train(load_model(base("llama")), modules_to_save=["lm_head"], alpha_pattern={"1.self_attn.q_proj": 20})
    model.save_pretrained(tmp_path / "adapter")
    rename(tmp_path / "adapter", WRAPPED[kind])
    assert_close(merge(base("llama")), logits(model), 1e-5)


def test_one_tensor_under_two_names_is_refused(cli, base, tmp_path):
    adapter = save_adapter(tmp_path / "a", base("llama"), target_modules=["q_proj"])
    edit_adapter(adapter, lambda tensors: tensors.update({f"module.{n}": t + 1 for n, t in tensors.items()}))
    cli.refuses("convert", adapter, saying="twice")


def test_an_adapter_of_the_language_model_that_transformers_loads_alone(base, merge, tmp_path):
    settings = {"target_modules": r"model\.layers\..*\.(o|out)_proj", "modules_to_save": ["post_attention_layernorm"]}
    settings |= {"target_parameters": EXPERTS, "alpha_pattern": {r"^model\.layers\.0\..*out_proj": 20}}
    model = train(AutoModelForCausalLM.from_pretrained(base("qwen3_5_moe")), **settings)
    model.save_pretrained(tmp_path / "adapter")
    assert_close(merge(base("qwen3_5_moe")), logits(model), 3e-5)  # The delta net gathers rounding.


@pytest.mark.parametrize("lead", ["model.", "language_model.model."])
@pytest.mark.parametrize("variant", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
@pytest.mark.slow
def test_a_text_adapter_on_a_vision_model(cli, base, tmp_path, variant, lead):
    own = "model.text_model." if variant == "idefics3" else "model.language_model."
    adapter = save_adapter(tmp_path / "adapter", base(variant), target_modules=f"{own}.*q_proj")
    expected = peft_logits(base(variant), adapter)
    rename(adapter, lambda name: name.replace(PREFIX + own, PREFIX + lead))
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj"])
    cli.ok("convert", adapter, tmp_path / "out", "--to_hf", "--test_convert_precision")
    assert_close(load_model(tmp_path / "out")(tokens()).logits, expected, 1e-5)


@pytest.mark.parametrize("damage", [{"lora_alpha": 0}, {"lora_alpha": None}, {"drop": ["lora_alpha"]}])
def test_a_lost_alpha_is_asked_for(cli, base, merge, tmp_path, damage):
    model, adapter = train(load_model(base("llama"))), tmp_path / "adapter"
    model.save_pretrained(adapter)
    edit_json(adapter / "adapter_config.json", **damage)
    cli.refuses("convert", adapter, "--to_hf", saying=["has no scale", "--lora_alpha"])
    assert_close(merge(base("llama"), "--lora_alpha", 6), logits(model), 1e-5)
    cli.ok("convert", adapter, tmp_path / "mcore", "--lora_alpha", 6)
    assert read_json(tmp_path / "mcore/args.json")["lora_alpha"] == 6


def test_factors_that_do_nothing_are_named(cli, base, tmp_path):
    adapter = save_adapter(tmp_path / "a", base("llama"), target_modules=["q_proj"])
    edit_adapter(adapter, lambda tensors: [t.zero_() for name, t in tensors.items() if "lora_B" in name])
    for direction in ("--to_hf", "--to_mcore"):
        assert "Warning: Every lora_B" in cli.ok("convert", adapter, direction).out
    edit_json(adapter / "adapter_config.json", alpha_pattern={"q_proj": 0})
    cli.refuses("convert", adapter, tmp_path / "out", saying="its alpha_pattern is 0")
