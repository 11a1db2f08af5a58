"""A bucket gives what a disk gives."""

import json
import random
import shutil

import pytest
import torch

from mcore_bridge import Bridge, BridgeError
from mcore_bridge.formats.paths import absolute
from tests.support import servers
from tests.support.adapters import ATTENTION, peft_logits, save_adapter
from tests.support.buckets import set_cloud_variables, without_places
from tests.support.faults import contents, flip_a_bit
from tests.support.models import assert_close, assert_same_bits, edit_tensors, logits_of, read_tensors
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.slow


def test_there_and_back_through_buckets(cli, bucket, large, on_disk, tmp_path):
    there, back = "a b/é%20+#[1]", "back"
    cli.ok("convert", large, bucket / there, "--max_shard_size", "20MB")
    assert without_places(bucket.contents(there)) == without_places(on_disk(large, "--max_shard_size", "20MB"))
    cli.ok("convert", bucket / there, bucket / back)
    assert_same_bits(bucket.download(back, tmp_path / "copy"), large)
    cli.ok("convert", bucket / there, tmp_path / "local")
    assert_same_bits(tmp_path / "local", large)
    cli.ok("verify", bucket / there, large), cli.ok("verify", bucket / back)
    assert cli.ok("convert", bucket / back, "--json").json["output_dir"] == bucket / "back-mcore"
    told = b"".join(data for name, data in bucket.contents(back).items() if name.endswith(".json"))
    assert servers.SECRET.encode() not in told and servers.KEY.encode() not in told


def test_no_weights_pass_the_local_disk(bucket, large, start, tmp_path):
    limited = "bash", "-c", 'ulimit -f 1000 && exec "$@"', "-"
    process = start("convert", bucket.upload(large, "hf"), bucket / "out", "--to_hf", before=limited)
    assert process.wait(120) == 0, process.stdout.read()
    assert_same_bits(bucket.download("out", tmp_path), large)


def test_two_ranks_share_the_files(bucket, large, tmp_path):
    source, script = bucket.upload(large, "hf"), tmp_path / "both.py"
    script.write_text(
        "import sys; from mcore_bridge.cli.main import main; _, a, b, c = sys.argv\n"
        "sys.exit(main(['convert', a, b]) or main(['convert', b, c]))"
    )
    done = torchrun(2, script, source, bucket / "mcore", bucket / "back", timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
    assert sum(name.endswith(".distcp") for name in bucket.objects("mcore")) == 2
    assert_same_bits(bucket.download("back", tmp_path / "back"), large)


SAVED = {
    "qwen3_moe_megatronlm021_ep2": ("mcore", "--model", "hf"),
    "qwen3_moe_legacy_grouped_ep2": ("mcore", "--model", "hf"),
    "llama_adam_tp2": ("mcore/iter_0000010", "--model", "hf"),
    "zero3": ("input", "--model", "expected"),
    "ms_mixtral_ckpt_tp2pp2": ("input/checkpoint", "--model", "expected", "--strategy_dir", "input/strategy"),
}


@pytest.mark.parametrize("name", SAVED)
def test_other_trainers_saves_read_as_on_a_disk(cli, bucket, fixtures, tmp_path, name):
    def convert(home, output):
        words = [word if word.startswith("--") else f"{home}/{word}" for word in SAVED[name]]
        result = cli.ok("convert", *words, "--output_dir", output, "--to_hf", "--json").json
        return json.dumps([result[key] for key in ("notes", "warnings", "left_out", "skipped")]).replace(home, "HOME")

    assert convert(bucket.upload(fixtures / name, name), tmp_path / "a") == convert(
        str(fixtures / name), tmp_path / "b"
    )
    assert without_places(contents(tmp_path / "a")) == without_places(contents(tmp_path / "b"))


def test_a_run_with_a_pickle_a_tokenizer_and_folder_markers(cli, bucket, tiny, own, tokenizer, tmp_path):
    save = shutil.copytree(tiny("mixtral"), tmp_path / "run/checkpoint-20")
    torch.save(read_tensors(save), save / "pytorch_model.bin"), (save / "model.safetensors").unlink()
    tokenizer.save_pretrained(save), shutil.copytree(tiny("llama"), tmp_path / "run/checkpoint-3")
    (save / "extra").mkdir(), (save / "extra/notes.md").write_text("mine")
    for key in ("run/", "run/checkpoint-20/", "out/"):  # as a console makes folders
        bucket.put(key, b"")
    flags = "--to_hf", "--additional_saved_files", "extra", "--stop_words", "<end>"
    assert "Took checkpoint-20" in cli.ok("convert", bucket.upload(tmp_path / "run", "run"), bucket / "out", *flags).out
    bucket.client.delete_object(Bucket=bucket.name, Key="out/")
    output = bucket.download("out", tmp_path / "out")
    assert_same_bits(output, tiny("mixtral"))
    assert (output / "extra/notes.md").read_text() == "mine" and (output / "tokenizer.json").exists()
    assert 5 in json.loads((output / "generation_config.json").read_text())["eos_token_id"]


def test_an_adapter_is_merged_and_checked(cli, bucket, tiny, tmp_path):
    adapter = save_adapter(tmp_path / "lora", tiny("llama"), target_modules=ATTENTION)
    sources = bucket.upload(tiny("llama"), "base"), bucket / "out", "--adapters", bucket.upload(adapter, "lora")
    cli.ok("convert", *sources, "--to_hf", "--test_convert_precision", "--report", bucket / "pages/check.html")
    assert bucket.contents("pages")["check.html"].startswith(b"<!doctype html")
    assert not [name for name in bucket.objects("out") if name.startswith(".")]
    cli.ok("convert", *sources, "--to_hf", "--torch_dtype", "float32", "--exist_ok")
    assert_close(logits_of(bucket.download("out", tmp_path / "out")), peft_logits(tiny("llama"), adapter))
    cli.ok("convert", bucket / "lora", bucket / "alone", "--model", bucket / "base", "--to_mcore", "--merge_lora=false")
    cli.ok("convert", bucket / "alone", bucket / "again", "--to_hf", "--merge_lora=false", "--test_convert_precision")


@pytest.mark.oracle
def test_the_logits_check_fetches_a_layer_at_a_time_and_can_fail(cli, bucket, proxy, own, tokenizer, monkeypatch):
    from mcore_bridge.storage import mirror

    model, held, fetch, empty_file = own("qwen3_moe", hidden_size=256), [], mirror.fetch, mirror._empty_file
    monkeypatch.setattr(mirror, "_empty_file", lambda link: (held.append([]), empty_file(link))[1])
    monkeypatch.setattr(mirror, "fetch", lambda part, buffer: (held[-1].append(part.size), fetch(part, buffer))[1])
    tokenizer.save_pretrained(model)
    result = cli.ok("convert", bucket.upload(model, "hf"), bucket / "mcore", "--test_convert_precision", "--json").json
    assert result["precision"]["streamed"] and result["precision"]["input"] == "plain text"
    assert len(held) == 10 and max(map(sum, held)) < 0.4 * result["bytes"]
    edit_tensors(model, lambda tensors: tensors["model.layers.2.self_attn.o_proj.weight"].mul_(2))
    failed = cli("verify", bucket.upload(model, "other"), bucket / "mcore", "--logits", "--json")
    assert failed.code == 1 and failed.json["first_departure"] == "layer 2"


def test_damage_is_found(cli, bucket, mcore, tiny):
    saved = mcore("llama")
    flip_a_bit(file := saved / "iter_0000001/__0_0.distcp", file.read_bytes().index(b"data/0") + 4000)
    assert "checksum has changed" in cli("verify", bucket.upload(saved, "mcore")).out
    cli.refuses("convert", bucket / "mcore", bucket / "out", saying="is damaged")
    assert not bucket.objects("out")


@pytest.mark.oracle
def test_a_bridge_loads_and_saves(cli, bucket, tiny, tmp_path, one_rank):
    source = bucket.upload(tiny("qwen3_moe"), "hf")
    bridge = Bridge.from_pretrained(source)
    models = bridge.build_model()
    bridge.load_weights(models, source)
    bridge.save_weights(models, bucket / "out")
    bridge.save_weights(models, bucket / "out", exist_ok=True, max_shard_size="50kB")
    assert_same_bits(bucket.download("out", tmp_path / "out"), tiny("qwen3_moe"))
    cli.ok("verify", bucket / "out")
    bridge.save_checkpoint(models, tmp_path / "run", iteration=3)
    fresh = bridge.build_model()
    assert bridge.load_checkpoint(fresh, bucket.upload(tmp_path / "run", "run")) == 3
    bridge.save_weights(fresh, tmp_path / "again")
    assert_same_bits(tmp_path / "again", tiny("qwen3_moe"))
    for options in ({}, {"iteration": 4}):
        with pytest.raises(BridgeError, match="save_weights takes a URL"):
            bridge.save_checkpoint(models, bucket / "refused", **options)
    assert not bucket.objects("refused")


@pytest.mark.parametrize(
    "flags", [("--to_mcore",), ("--to_hf", "--torch_dtype", "float32"), ("--to_hf", "--quant_method", "fp8")]
)
def test_requests_are_few_and_stay_inside_the_named_folders(cli, bucket, proxy, tiny, on_disk, tmp_path, flags):
    model = tiny("qwen3_moe", hidden_size=256, num_experts=48, moe_intermediate_size=64)
    cli.ok("convert", model, tmp_path / "mcore")
    for local in (model, tmp_path / "mcore"):
        source = bucket.upload(local, f"team/{local.name}")
        proxy.requests.clear()
        proxy.bytes_sent, key = 0, f"{source}-out".split("/", 3)[3]
        cli.ok("convert", source, bucket / key, *flags)
        reads = [r for r in proxy.requests if r.method == "GET" and r.key.endswith((".safetensors", ".distcp"))]
        assert 0 < len(reads) < len(read_tensors(model)) / 10
        assert proxy.bytes_sent < (2.5 if "fp8" in flags else 1.5) * (model / "model.safetensors").stat().st_size
        assert not [
            r[:3] for r in proxy.requests if "delete" not in r.query and not (bucket / r.key).startswith(source)
        ]
        expected = {name: data for name, data in on_disk(local, *flags).items() if len(data) > 1 << 20}
        assert expected and expected.items() <= bucket.contents(key).items()


def test_a_bucket_answers_as_a_folder_does(bucket, tmp_path):
    chance, root = random.Random(0), tmp_path / "top"
    for number in range(30):
        file = root.joinpath(*chance.choices(["a", "b.d", ".c"], k=chance.randrange(3)), f"f{number % 7}.bin")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(chance.randbytes(chance.choice([0, 5, 70_000, 3_500_000])))
    url = bucket.upload(root, "top")

    def answers(top, name):
        path = top / name
        found = [sorted(p.relative_to(top).as_posix() for p in path.glob(g)) for g in ("*", "*/", "[!.]*/f[12]*", "a")]
        if path.is_file():
            with path.open("rb") as file:
                found += [file.read(3), file.seek(0, 2), file.seek(1), list(iter(lambda: file.read(1 << 20), b""))]
        return path.exists(), path.is_dir(), path.name, path.suffix, found

    shared = absolute(url)
    for name in [".", "none", "none/deeper", *(path.relative_to(root) for path in root.rglob("*"))]:
        assert answers(root, name) == answers(absolute(url), name) == answers(shared, name)


def test_keys_and_endpoint_come_from_a_profile(cli, bucket, minio, tiny, tmp_path, monkeypatch):
    source = bucket.upload(tiny("llama"), "hf")
    keys = f"aws_access_key_id = {servers.KEY}\naws_secret_access_key = {servers.SECRET}\n"
    (tmp_path / "config").write_text(f"[profile team]\nregion = us-east-1\nendpoint_url = {minio[0]}\n{keys}")
    files = {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none")}
    set_cloud_variables(monkeypatch, files | {"AWS_PROFILE": "team", "AWS_EC2_METADATA_DISABLED": "true"})
    assert cli.ok("inspect", source, "--json").json["family"] == "llama"
    monkeypatch.setenv("AWS_PROFILE", "other")
    cli.refuses("inspect", source, saying=["other", "AWS_PROFILE"])
