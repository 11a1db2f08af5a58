"""Nothing is built from a count that is past its limit, or that the tensors cannot fill."""

import pytest
import torch

from mcore_bridge import Bridge, BridgeError
from mcore_bridge.architecture.family import Family
from tests.support import torch_dist
from tests.support.models import edit_json, read_json, read_tensors

BILLION = 10**9


@pytest.fixture
def forbid_rules(monkeypatch):
    return lambda: monkeypatch.setattr(Family, "rules", lambda *_: pytest.fail("rules were made"))


def recount(folder, section, **counts):
    path = folder / "config.json"
    edit_json(path, **({section: read_json(path)[section] | counts} if section else counts))


@pytest.mark.parametrize(
    ("variant", "section", "key"),
    [
        ("llama", None, "num_hidden_layers"),
        ("llama", None, "num_attention_heads"),
        ("gpt2", None, "n_layer"),
        ("mixtral", None, "num_local_experts"),
        ("glm4_moe-mtp", None, "num_nextn_predict_layers"),
        ("qwen3_vl", "vision_config", "depth"),
        ("qwen3_vl", "text_config", "head_dim"),
    ],
)
def test_a_count_past_its_limit_stops_every_command(cli, own, forbid_rules, variant, section, key):
    model = own(variant)
    recount(model, section, **{key: BILLION})
    forbid_rules()
    for words in (["convert", model, "--dry_run"], ["inspect", model], ["verify", model, model]):
        cli.refuses(*words, saying=["1,000,000,000", "past the limit"])
    (model / "model.safetensors").unlink()
    with pytest.raises(BridgeError, match="past the limit"):
        Bridge.from_pretrained(model)


@pytest.mark.parametrize(
    ("variant", "section", "counts", "saying"),
    [
        ("llama", None, {"num_hidden_layers": 4000}, "4,000 layers"),
        ("llama", None, {"num_attention_heads": 9000, "num_key_value_heads": 9000}, "9,000 heads"),
        ("mixtral", None, {"num_local_experts": 60000}, "240,000 experts"),
        ("qwen3_vl", "vision_config", {"depth": 4000}, "in the vision tower"),
    ],
)
def test_counts_that_the_tensors_cannot_fill(cli, own, mcore, forbid_rules, variant, section, counts, saying):
    model, root = own(variant), mcore(variant)
    recount(model, section, **counts)
    forbid_rules()
    for words in ([model], [model, "--to_hf"]):
        cli.refuses("convert", *words, "--dry_run", saying=saying)
    conflict = "heads = 9000" if "heads" in saying else saying  # The saved args contradict that count first.
    cli.refuses("convert", root, "--model", model, "--dry_run", saying=conflict)
    assert saying in cli.ok("inspect", model, "--json").json["problem"]
    with pytest.raises(BridgeError, match=saying):
        Bridge.from_pretrained(model)


def test_a_state_dict_is_counted_with_its_base(cli, own, tmp_path, forbid_rules):
    base = own("mixtral", num_local_experts=130)
    torch.save({"model.norm.weight": read_tensors(base)["model.norm.weight"]}, trained := tmp_path / "norm.pt")
    cli.ok("convert", trained, "--model", base, "--dry_run")
    recount(base, None, num_local_experts=60000)
    forbid_rules()
    cli.refuses("convert", trained, "--model", base, "--dry_run", saying="240,000 experts")


@pytest.mark.parametrize(("layers", "saying"), [(BILLION, "past the limit"), (4000, "4,000 layers")])
def test_saved_args(cli, mcore, forbid_rules, layers, saying):
    root = mcore("llama")
    with torch_dist.editing_args(root) as args:
        args.num_layers = layers
    forbid_rules()
    cli.refuses("convert", root, "--dry_run", saying=saying)
    for name in ("config.json", "args.json"):
        (root / name).unlink()
    cli.refuses("convert", root, "--dry_run", saying=saying)


@pytest.mark.parametrize("key", ["vocab_size", "hidden_size", "intermediate_size"])
def test_a_width_that_no_index_can_hold(cli, own, key):
    model = own("llama")
    recount(model, None, **{key: 2**64})
    cli.refuses("convert", model, "--dry_run", saying=[key, "past the limit"])
