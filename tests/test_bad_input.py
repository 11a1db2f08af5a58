"""Bad input ends with exit code 2, the file, the cause and the way out. Untidy input just works."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from transformers import AutoConfig

from tests.support import torch_dist
from tests.support.models import assert_same_bits, edit_json, edit_tensors, read_json

INDEX, TRACKER = "model.safetensors.index.json", "latest_checkpointed_iteration.txt"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123456\n"
DAMAGE = {
    "truncated": (lambda path: os.truncate(path, path.stat().st_size - 1), ["truncated", "again"]),
    "empty": (lambda path: os.truncate(path, 0), ["truncated", "again"]),
    "missing": (lambda path: path.unlink(), ["missing", "again"]),
    "dangling": (lambda path: (path.unlink(), path.symlink_to("gone")), ["link", "again"]),
    "pointer": (lambda path: path.write_bytes(POINTER), ["Git LFS pointer", "git lfs pull"]),
}


@pytest.fixture
def sharded(cli, tiny, tmp_path):
    cli.ok("convert", tiny("llama"), tmp_path / "sharded", "--to_hf", "--max_shard_size", "40kB")
    return tmp_path / "sharded"


@pytest.fixture
def refused(cli, tmp_path):
    def check(source, *saying):
        cli.refuses("convert", source, tmp_path / "refused", saying=saying)
        assert not list(tmp_path.glob("*refused*"))

    return check


@pytest.fixture
def works(cli, tiny, tmp_path):
    def check(source, *flags, like="llama"):
        shutil.rmtree(tmp_path / "result", ignore_errors=True)
        outcome = cli.ok("convert", source, tmp_path / "result", "--to_hf", *flags)
        assert_same_bits(tmp_path / "result", tiny(like))
        return outcome.out

    return check


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_shard(sharded, mcore, refused, kind):
    damage, saying = DAMAGE[kind]
    for folder, pattern in ((sharded, "model-00002*"), (mcore("llama", max_shard_size="40kB"), "*/__1_0.distcp")):
        shard = next(folder.glob(pattern))
        damage(shard)
        refused(folder, shard, *saying)


@pytest.mark.parametrize("name", ["config.json", "iter_0000001/.metadata", "iter_0000001/common.pt"])
@pytest.mark.parametrize("content", [POINTER, b"", b"<html>Not found</html>"], ids=["pointer", "empty", "page"])
def test_a_damaged_small_file(mcore, refused, name, content):
    root = mcore("llama")
    (root / name).write_bytes(content)
    refused(root, root / name, "git lfs pull" if content == POINTER else "valid")


def test_an_index_that_disagrees_with_its_files(sharded, refused):
    places = read_json(sharded / INDEX)["weight_map"]
    name, shards = "model.norm.weight", sorted(set(places.values()))
    elsewhere = next(shard for shard in shards if shard != places[name])
    for weight_map, named in (
        (places | {name: elsewhere}, name),
        ({key: shard for key, shard in places.items() if key != name}, name),
        (places | {"model.ghost.weight": shards[0]}, "model.ghost.weight"),
    ):
        edit_json(sharded / INDEX, weight_map=weight_map)
        refused(sharded, sharded / INDEX, named, "copy the whole folder again")
    (sharded / INDEX).unlink()
    refused(sharded, INDEX, "Restore the index")


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "a/../../outside", "", "a\0b", 7])
def test_an_index_that_points_outside(sharded, mcore, refused, tmp_path, name):
    name = name.format(tmp_path) if isinstance(name, str) else name
    shutil.copy(next(sharded.glob("model-00001*")), tmp_path / "outside")
    edit_json(sharded / INDEX, weight_map=read_json(sharded / INDEX)["weight_map"] | {"lm_head.weight": name})
    refused(sharded, sharded / INDEX, "not a file inside")
    root = mcore("llama")
    with torch_dist.editing_metadata(root) as metadata:
        next(iter(metadata.storage_data.values())).relative_path = name
    refused(root, ".metadata", "not a file inside")


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"hidden_size": 64}, "has shape"),
        ({"vocab_size": 204}, "has shape"),
        ({"num_hidden_layers": 5}, "config calls for"),
        ({"num_hidden_layers": 3}, "config"),
        ({"attention_bias": True}, "lacks"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(own, mcore, refused, change, saying):
    for folder in (own("llama"), mcore("llama")):
        edit_json(folder / "config.json", **change)
        refused(folder, folder, saying, "Check that the config belongs")


@pytest.mark.parametrize(("text", "saying"), [("7", "iter_0000007"), ("", "''"), ("latest", "'latest'"), ("-1", "-1")])
def test_a_tracker_that_names_no_folder(mcore, refused, text, saying):
    root = mcore("llama")
    (root / TRACKER).write_text(text)
    refused(root, root / TRACKER, saying, "instead: iter_0000001")


def test_an_unfinished_save(mcore, refused):
    root = mcore("llama")
    (root / "iter_0000001/.metadata").rename(root / "iter_0000001/.metadata.tmp")
    refused(root, ".metadata", "did not finish", "earlier iteration")


def test_a_pickle_that_would_run_code(mcore, refused, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = torch_dist.iteration(mcore("llama"))
    torch.save({"args": Trap()}, folder / "common.pt")
    refused(folder, folder / "common.pt", "would run code")
    (folder / ".metadata").write_bytes(pickle.dumps(Trap()))
    refused(folder, folder / ".metadata", "would run code")
    assert not (tmp_path / "ran").exists()


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403 if "/gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "/gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "saying"), [("someone/gated", "is gated. Accept its terms"), ("someone/unknown", "Check the spelling")]
)
def test_a_gated_or_unknown_hub_id(tmp_path, name, saying):
    """In a process of its own, since the hub's library reads its address once."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING")) and "proxy" not in k.lower()}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        command = [sys.executable, "-m", "mcore_bridge", "convert", name, tmp_path / "out"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        server.shutdown()
    assert done.returncode == 2 and name in done.stderr and saying in done.stderr and "Traceback" not in done.stderr


def test_offline_a_cached_model_needs_no_file_that_was_never_fetched(tiny, tmp_path):
    repository, commit = tmp_path / "cache/hub/models--someone--tiny", "a" * 40
    files = os.listdir(shutil.copytree(tiny("llama"), repository / "snapshots" / commit))
    listing = {"format_version": 1, "files": {name: {"size": 2, "blob_id": "b" * 40} for name in (*files, "LICENSE")}}
    for name, text in (("refs/main", commit), (f"trees/{commit}.json", json.dumps(listing))):
        (repository / name).parent.mkdir()
        (repository / name).write_text(text)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "mcore_bridge", "convert", "someone/tiny", tmp_path / "out"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_an_extra_tensor_needs_skip_and_a_harmless_one_is_listed(own, refused, works):
    source, harmless = own("llama"), "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(source, lambda tensors: tensors.update({harmless: torch.ones(3), "v_head.weight": torch.ones(2)}))
    refused(source, "v_head.weight", "--skip PATTERN")
    listed = works(source, "--skip", "v_head.*")
    assert harmless in listed and "v_head.weight" in listed


def test_names_stay_text_in_the_terminal(cli, own, tiny, tmp_path):
    source, name = own("llama"), "\x1b[2J\x9b\r\n\u202e[bold]x[/red]"
    edit_tensors(source, lambda tensors: tensors.update({name: torch.ones(2)}))
    for words in (
        ("convert", source, tmp_path / "a"),
        ("convert", source, tmp_path / "b", "--skip", "*bold*"),
        ("convert", source, tmp_path / "c", "--json"),
        ("verify", source, tiny("llama")),
        ("inspect", source),
    ):
        printed = "".join(cli(*words)[1:])
        assert "[bold]x[/red]" in printed and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_small_files_as_windows_saves_them(sharded, mcore, works, tmp_path, encoding):
    for folder in (sharded, mcore("llama")):
        for path in (*folder.rglob("*.json"), *folder.glob(TRACKER)):
            path.write_bytes(f"\n {path.read_text()} \n\n".replace("\n", "\r\n").encode(encoding))
        works(folder)
        AutoConfig.from_pretrained(tmp_path / "result")


@pytest.mark.oracle
def test_the_logits_check_takes_a_byte_order_mark(cli, sharded):
    for path in sharded.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    cli.ok("convert", sharded, "--test_convert_precision")


@pytest.mark.parametrize(("text", "saying"), [('// mine\n{"a": 1}', "at '// mine"), ('{"a": 1', "where the text ends")])
def test_a_mistake_in_json_is_shown(own, refused, text, saying):
    source = own("llama")
    (source / "config.json").write_text(text)
    refused(source, source / "config.json", "line 1", saying)


def test_links_as_the_hubs_cache_makes_them(sharded, works, tmp_path):
    snapshot, blobs = tmp_path / "cache/snapshots/abc", tmp_path / "cache/blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(list(sharded.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    works(snapshot)
    assert not any(path.is_symlink() for path in (tmp_path / "result").iterdir())


def test_a_read_only_source(sharded, mcore, works, tmp_path):
    for folder in (sharded, mcore("llama")):
        paths = [folder, *folder.rglob("*")]
        for path in paths:
            path.chmod(0o555 if path.is_dir() else 0o444)
        before = [path.stat().st_ctime_ns for path in paths]  # Root could write all the same.
        works(folder)
        assert [path.stat().st_ctime_ns for path in paths] == before
        assert (tmp_path / "result/config.json").stat().st_mode & 0o200
        for path in paths:
            path.chmod(0o755)


def test_spaces_other_scripts_a_tilde_and_a_trailing_slash(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "my 模型 [é]*"
    shutil.copytree(tiny("llama"), tmp_path / name)
    (tmp_path / name / f"{'说明' * 30}.txt").write_text("a name that is long in any encoding")
    cli.ok("convert", f"~/{name}/")
    cli.ok("convert", f"~/{name}-mcore/", f"~/{name} again/")
    cli.ok("verify", f"~/{name} again/")
    assert_same_bits(tmp_path / f"{name} again", tiny("llama"))


def test_spellings_of_dtypes_and_sizes(tiny, works, tmp_path):
    for dtype, size, shards in (("bf16", "5GB", 1), ("bfloat16", "5gib", 1), ("torch.bfloat16", "0.06 MB", 2)):
        works(tiny("llama"), "--torch_dtype", dtype, "--max_shard_size", size)
        assert len(list((tmp_path / "result").glob("*.safetensors"))) == shards


def test_stale_shards_that_the_index_does_not_name(sharded, tiny, works):
    shutil.copy(tiny("qwen3") / "model.safetensors", sharded / "model-00001-of-00009.safetensors")
    (sharded / "model-00002-of-00009.safetensors").write_bytes(b"half a download")
    works(sharded)


def test_a_tied_model_that_stores_its_head_too(own, refused, works):
    source, embedding = own("llama-tied"), "model.embed_tokens.weight"
    edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": tensors[embedding].clone()}))
    assert "lm_head.weight" in works(source, like="llama-tied")
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"][-1].add_(1))
    refused(source, "lm_head.weight differs", "tie_word_embeddings")


def test_the_prefix_of_a_compiled_model(own, works):
    source = own("llama")
    edit_tensors(source, lambda tensors: tensors.update({f"_orig_mod.{n}": tensors.pop(n) for n in list(tensors)}))
    assert "_orig_mod." in works(source)
