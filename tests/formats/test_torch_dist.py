import argparse
import io
import shutil
import zipfile

import pytest
import torch

from tests.support import torch_dist
from tests.support.models import assert_config_kept, assert_same_bits, read_json, read_tensors

QKV = "decoder.layers.self_attention.linear_qkv.weight"


def test_the_folder_has_what_each_consumer_looks_for(mcore):
    root = mcore("qwen3_moe")
    assert (root / "latest_checkpointed_iteration.txt").read_text() == "1"
    assert read_json(root / "iter_0000001/metadata.json")["sharded_backend"] == "torch_dist"
    assert read_json(root / "args.json")["tuner_type"] == "full"
    torch.serialization.add_safe_globals([argparse.Namespace])  # as importing megatron.core does
    common = torch.load(root / "iter_0000001/common.pt", weights_only=True)
    assert (common["checkpoint_version"], common["iteration"]) == (3.0, 1)
    assert common["content_metadata"] == {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    expected = {
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "no_save_optim": True,
        "no_save_rng": True,
        "add_position_embedding": True,
        "num_layers": 4,
        "num_experts": 12,
        "vocab_size": 203,
        "hidden_size": 32,
        "kv_channels": 6,
        "num_attention_heads": 8,
        "num_query_groups": 4,
        "q_lora_rank": None,
    }
    assert {key: getattr(common["args"], key) for key in expected} == expected


def test_every_archive_has_valid_checksums(mcore):
    root = mcore("mixtral", max_shard_size="50kB")
    places = torch_dist.read_metadata(root).storage_data.values()
    assert len({place.relative_path for place in places}) > 3
    for place in places:
        content = (torch_dist.iteration(root) / place.relative_path).read_bytes()
        assert zipfile.ZipFile(io.BytesIO(content[place.offset : place.offset + place.length])).testzip() is None


@pytest.mark.parametrize(
    ("variant", "options", "present", "absent"),
    [
        ("qwen3_moe", {}, "decoder.layers.pre_mlp_layernorm.weight", "decoder.layers.mlp.linear_fc1.layer_norm_weight"),
        (
            "qwen3_moe",
            {"transformer_impl": "local"},
            "decoder.layers.mlp.linear_fc1.layer_norm_weight",
            "decoder.layers.pre_mlp_layernorm.weight",
        ),
        ("qwen3_moe", {"layer_keys": "numbered"}, "decoder.layers.3.mlp.experts.experts.linear_fc2.weight", QKV),
        ("qwen3_moe-mixed", {}, "decoder.layers.0.mlp.linear_fc2._extra_state/shard_0_1", QKV),
        (
            "llama-tied",
            {},
            "decoder.layers.self_attention.core_attention._extra_state/shard_3_4",
            "output_layer.weight",
        ),
    ],
)
def test_key_names(mcore, variant, options, present, absent):
    keys = torch_dist.read_metadata(mcore(variant, **options)).state_dict_metadata
    assert present in keys and absent not in keys


def test_unlike_layers_cannot_be_stacked(cli, tiny, tmp_path):
    cli.refuses("convert", tiny("qwen3_moe-mixed"), tmp_path / "out", "--layer_keys", "stacked", saying="numbered")


def test_strided_chunks_and_a_key_prefix(cli, mcore, tiny, tmp_path):
    def store_column_major(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name)
            tensors[f"module.{name}"] = tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor

    root = mcore("mixtral")
    torch_dist.edit_tensors(root, store_column_major)
    cli.ok("convert", root, tmp_path / "back")
    assert_same_bits(tmp_path / "back", tiny("mixtral"))
    cli.ok("verify", tiny("mixtral"), root, "--logits")


def test_root_release_and_iteration_folders(cli, mcore, tiny, tmp_path):
    root = mcore("llama")
    cli.ok("convert", root / "iter_0000001", tmp_path / "a")
    shutil.move(root / "iter_0000001", root / "release")
    (root / "iter_0000009").mkdir()
    (root / "latest_checkpointed_iteration.txt").write_text(" release\r\n")
    cli.ok("convert", root, tmp_path / "b")
    for output in "ab":
        assert_same_bits(tmp_path / output, tiny("llama"))
        assert_config_kept(tmp_path / output, tiny("llama"))


@pytest.mark.parametrize("table", ["state_dict_metadata", "storage_data"])
def test_a_missing_chunk_is_an_error(cli, mcore, tiny, tmp_path, table):
    root = mcore("llama")
    with torch_dist.editing_metadata(root) as metadata:
        if table == "storage_data":
            del metadata.storage_data[next(k for k in metadata.storage_data if k.fqn == QKV and k.offset[0] == 2)]
        else:
            del metadata.state_dict_metadata[QKV].chunks[2]
    cli.refuses("convert", root, tmp_path / "back", saying=f"{QKV}[2:3, 0:96, 0:32] is missing")
    cli.refuses("verify", tiny("llama"), root, "--logits", saying=QKV)
    assert [path.name for path in tmp_path.iterdir()] == ["mcore"]


@pytest.mark.parametrize("layer", [0, 3])  # The first chunk of a shape is parsed, and the others recognised.
@pytest.mark.parametrize("name", [QKV, "decoder.layers.mlp.linear_fc1.weight"])
def test_a_flipped_bit_fails_the_chunks_checksum(cli, mcore, tmp_path, name, layer):
    root = mcore("llama")
    places = torch_dist.read_metadata(root).storage_data
    place = next(place for key, place in places.items() if key.fqn == name and key.offset[0] == layer)
    file = torch_dist.iteration(root) / place.relative_path
    content = bytearray(file.read_bytes())
    content[place.offset + place.length // 2] ^= 1
    file.write_bytes(content)
    cli.refuses("convert", root, tmp_path / "back", saying=[name, file, "CRC-32"])
    assert [path.name for path in tmp_path.iterdir()] == ["mcore"]


def test_small_chunks_and_segments(cli, tiny, tmp_path, monkeypatch):
    """As a large model has them: tensors cut into chunks, and files cut into segments."""
    monkeypatch.setattr("mcore_bridge.formats.torch_dist.writer.CHUNK_BYTES", 1000)
    monkeypatch.setattr("mcore_bridge.formats.torch_dist.writer.SEGMENT_BYTES", 1 << 16)
    monkeypatch.setattr("mcore_bridge.formats.output.SEGMENT_BYTES", 1 << 16)
    cli.ok("convert", tiny("granitemoe"), tmp_path / "mcore", "--test_convert_precision")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "back")
    assert_same_bits(read_tensors(tmp_path / "back"), tiny("granitemoe"))
    for output in ("mcore", "back"):
        cli.ok("verify", tmp_path / output)
