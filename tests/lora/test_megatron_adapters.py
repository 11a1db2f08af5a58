"""Other tools' adapters, written here by torch under the names and in the row orders of their sources."""

import argparse

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support import torch_dist
from tests.support.adapters import peft_logits, save_adapter
from tests.support.models import assert_close, read_json, read_tensors

EXPERT_FC1 = "decoder.layers.mlp.experts.experts.linear_fc1"


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def write(root, tensors, **args):
    dcp.save(tensors, checkpoint_id=root / "iter_0000005", no_dist=True)
    torch.save({"args": argparse.Namespace(**args)}, root / "iter_0000005/common.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("5")
    return root


@pytest.fixture
def changes(cli, tiny, tmp_path):
    """What merging an adapter adds to each tensor."""

    def merge(variant, adapter, *flags):
        base = tiny(variant, dtype=torch.float32)
        cli.ok("export", "--model", base, "--mcore_adapter", adapter, "--output_dir", tmp_path / "out", *flags)
        before = read_tensors(base)
        return {name: tensor - before[name] for name, tensor in read_tensors(tmp_path / "out").items()}

    return merge


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ms_swift_saves_gate_and_up_rank_by_rank(changes, tmp_path, ranks):
    a, gate, up = random(4, 2, 32), random(4, 56, 2), random(4, 56, 2).flip(1)
    by_rank = torch.cat(
        [half for pair in zip(gate.chunk(ranks, 1), up.chunk(ranks, 1), strict=True) for half in pair], 1
    )
    tensors = {f"decoder.layers.mlp.linear_fc1.lora_{name}.default.weight": t for name, t in (("A", a), ("B", by_rank))}
    adapter = write(
        tmp_path / "a", tensors, tensor_model_parallel_size=ranks, lora_rank=2, lora_alpha=6, use_rslora=True
    )
    found = changes("llama", adapter)
    for name, b in (("gate", gate), ("up", up)):
        torch.testing.assert_close(found[f"model.layers.3.mlp.{name}_proj.weight"], 6 / 2**0.5 * b[3] @ a[3])


def test_qkv_rows_are_in_group_order(changes, tmp_path):
    a, b = random(4, 2, 32), random(4, 96, 2)
    tensors = {f"decoder.layers.self_attention.linear_qkv.lora_{n}.default.weight": t for n, t in (("A", a), ("B", b))}
    found = changes("llama", write(tmp_path / "a", tensors), "--lora_alpha", 4)
    for name, rows in zip("qkv", b[1].view(4, 24, 2).split([12, 6, 6], dim=1), strict=True):
        torch.testing.assert_close(
            found[f"model.layers.1.self_attn.{name}_proj.weight"], 2 * rows.reshape(-1, 2) @ a[1]
        )


@pytest.mark.parametrize("shared", [False, True])
def test_megatron_bridges_expert_factors(changes, tmp_path, shared):
    a, b = (random(4, 2, 32), random(4, 48, 2)) if shared else (random(4, 12, 2, 32), random(4, 12, 48, 2))
    tensors = {f"{EXPERT_FC1}.adapter.linear_in.weight": a, f"{EXPERT_FC1}.adapter.linear_out.weight": b}
    adapter = write(tmp_path / "a", tensors, tensor_model_parallel_size=2)  # It takes gate and up apart itself.
    (adapter / "iter_0000005/run_config.yaml").write_text(
        "peft:\n  _target_: megatron.bridge.peft.lora.LoRA\n  alpha: 8\n  dim: 2\n"
    )
    expected = 4 * (b[2] @ a[2] if shared else b[2, 11] @ a[2, 11])
    found = changes("qwen3_moe", adapter)
    for name, rows in zip(("gate", "up"), expected.chunk(2), strict=True):
        torch.testing.assert_close(found[f"model.layers.2.mlp.experts.11.{name}_proj.weight"], rows)


PROJ = "decoder.layers.self_attention.linear_proj.lora_{}.default.weight"


@pytest.mark.parametrize(
    ("shapes", "args", "named"),
    [
        ({"A": (4, 2, 48)}, {"lora_alpha": 2}, "not the lora_B"),
        ({"A": (4, 2, 48), "B": (4, 32, 2)}, {}, "lora_alpha is not given"),
        ({"A": (4, 2, 48), "B": (4, 32, 2)}, {"lora_alpha": 2, "lora_rank": 8}, f"{PROJ.format('A')} has shape"),
        ({"A": (5, 2, 48), "B": (5, 32, 2)}, {"lora_alpha": 2}, "another base model"),
    ],
)
def test_a_wrong_megatron_adapter_is_named(cli, tiny, tmp_path, shapes, args, named):
    adapter = write(tmp_path / "a", {PROJ.format(name): random(*shape) for name, shape in shapes.items()}, **args)
    cli.refuses("convert", adapter, "--model", tiny("llama"), saying=named)
    assert list(tmp_path.iterdir()) == [adapter]


def test_what_we_write_has_ms_swifts_names_and_one_rank(cli, tiny, tmp_path):
    settings = {"target_modules": ["q_proj", "v_proj", "embed_tokens"], "target_parameters": ["experts.gate_up_proj"]}
    cli.ok("convert", save_adapter(tmp_path / "peft", tiny("qwen3_moe"), **settings), tmp_path / "out")
    assert {name: tuple(tensor.shape) for name, tensor in torch_dist.read_tensors(tmp_path / "out").items()} == {
        "embedding.word_embeddings.lora_embedding_A.default": (8, 203),
        "embedding.word_embeddings.lora_embedding_B.default": (32, 8),
        "decoder.layers.self_attention.linear_qkv.lora_A.default.weight": (4, 8, 32),
        "decoder.layers.self_attention.linear_qkv.lora_B.default.weight": (4, 96, 8),
        f"{EXPERT_FC1}.lora_A.default.weight": (4, 12, 8, 32),
        f"{EXPERT_FC1}.lora_B.default.weight": (4, 12, 48, 8),
    }
    assert (
        f"{EXPERT_FC1}.lora_B.default._extra_state/shard_3.11_4.12"
        in torch_dist.read_metadata(tmp_path / "out").state_dict_metadata
    )
    args = read_json(tmp_path / "out/args.json")
    assert (args["tuner_type"], args["lora_rank"], args["lora_alpha"]) == ("lora", 8, 12)


def test_an_adapter_alone_keeps_its_tokenizer_and_its_template(cli, tiny, tmp_path):
    lora = save_adapter(tmp_path / "lora", tiny("llama"), target_modules=["o_proj"])
    (lora / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    (lora / "args.json").write_text('{"template": "qwen", "lora_rank": 99}')
    cli.ok("convert", lora, tmp_path / "megatron")
    cli.ok("convert", tmp_path / "megatron", tmp_path / "back", "--merge_lora", "false")
    assert read_json(tmp_path / "back/tokenizer_config.json") == {"eos_token": "<end>"}
    settings = read_json(tmp_path / "back/args.json")
    assert (settings["template"], settings["lora_rank"]) == ("qwen", 4)
    for flags in (["--stop_words", "x"], ["--additional_saved_files", "x"], ["--skip", "x"], ["--via", "model"]):
        cli.refuses("convert", lora, *flags, saying=[flags[0], "an adapter alone"])


@pytest.mark.parametrize("variant", ["qwen3_next", "qwen3_5_text"])
def test_a_hybrids_adapter_has_the_rows_of_the_swift_dialect(cli, tiny, tmp_path, variant):
    base = tiny(variant, dtype=torch.float32)
    delta_net = ["in_proj_qkvz", "in_proj_ba"] if variant == "qwen3_next" else ["in_proj_qkv", "in_proj_z", "in_proj_a"]
    lora = save_adapter(tmp_path / "lora", base, target_modules=["q_proj", "v_proj", *delta_net])
    cli.ok("convert", lora, tmp_path / "alone")
    for name, flags in (("before", []), ("after", ["--adapters", lora, "--merge_lora"])):
        cli.ok("convert", base, tmp_path / name, "--to_mcore", "--dialect", "swift", *flags)
    alone, before, after = (torch_dist.read_tensors(tmp_path / name) for name in ("alone", "before", "after"))
    settings = read_json(tmp_path / "alone/args.json")
    for module in ("decoder.layers.0.self_attention.in_proj", "decoder.layers.1.self_attention.linear_qkv"):
        change = alone[f"{module}.lora_B.default.weight"] @ alone[f"{module}.lora_A.default.weight"]
        expected = after[f"{module}.weight"] - before[f"{module}.weight"]
        assert_close(change * settings["lora_alpha"] / settings["lora_rank"], expected)
    cli.ok("convert", tmp_path / "alone", tmp_path / "back", "--merge_lora", "false")
    assert_close(peft_logits(base, tmp_path / "back"), peft_logits(base, lora))
