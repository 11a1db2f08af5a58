"""Models by their id, with the real huggingface_hub client against a stand-in server on the loopback interface."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from mcore_bridge import Bridge, BridgeError
from mcore_bridge.checkpoints.huggingface import EMBEDDING
from tests.support.adapters import peft_logits, save_adapter
from tests.support.faults import contents
from tests.support.models import assert_close, assert_same_bits, edit_json, edit_tensors, logits_of, read_json

OLD, NEW, THIRD = (letter * 40 for letter in "abc")


class Hub(BaseHTTPRequestHandler):
    """`server.commits` has the files of each commit, and `server.refs` the commit of each (repository, name)."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        parts, hub = unquote(urlsplit(self.path).path).strip("/").split("/"), self.server
        is_api = parts[0] == "api"
        owner, name, kind, revision, *file = [*parts[2 * is_api :], "revision", "main"][
            : max(4, len(parts) - 2 * is_api)
        ]
        commit = revision if revision in hub.commits else hub.refs.get((f"{owner}/{name}", revision))
        status, headers, files = 200, {"X-Repo-Commit": commit or ""}, hub.commits.get(commit, {})
        if commit is None:
            status, headers, body = 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"
        elif kind == "tree":
            listed = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
            body = json.dumps(listed).encode()
        elif is_api:
            body = json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode()
            hub.refs |= hub.pushed_meanwhile
        else:
            body = files["/".join(file)]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
            hub.fetched["/".join(file)] += len(body) * (self.command == "GET")
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(tiny, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {OLD: contents(tiny("llama")), NEW: contents(tiny("llama-biases"))}
        server.refs = {("me/base", "v1"): OLD, ("me/base", "main"): NEW}
        server.fetched, server.pushed_meanwhile = Counter(), {}
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING")) and "proxy" not in k.lower()}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

        def run(*words, code=0):
            command = [sys.executable, "-m", "mcore_bridge", *words]
            done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120)
            assert done.returncode == code, done.stderr
            return done.stdout + done.stderr

        server.run = run
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_revision_is_read_whole_and_recorded(hub, tiny, tmp_path):
    hub.commits[OLD] |= {"data/train.txt": b"x", "modules.json": b'[{"path": "1_Pool"}]', "1_Pool/config.json": b"{}"}
    hub.pushed_meanwhile = {("me/base", "v1"): NEW}
    hub.run("convert", "me/base", "out", "--to_hf", "--revision", "v1")
    assert_same_bits(tmp_path / "out", tiny("llama"))
    assert read_json(tmp_path / "out/mcore_bridge_manifest.json")["commits"] == {"me/base": OLD}
    assert read_json(tmp_path / "out/args.json").items() >= {"model": "me/base", "model_revision": "v1"}.items()
    assert "data/train.txt" not in hub.fetched and (tmp_path / "out/1_Pool/config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["--to_hf", "--to_mcore"])
def test_looking_at_a_model_downloads_only_its_headers(hub, cli, own, tmp_path, direction):
    model = own("llama-tied", hidden_size=128, intermediate_size=2048, vocab_size=8003)
    cli.ok("convert", model, tmp_path / "published", direction, "--max_shard_size", "4MB")
    if direction == "--to_hf":  # with the tied head stored too
        edit_tensors(model, lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING].clone()}))
        hub.commits[OLD] = contents(model)
        assert json.loads(hub.run("inspect", "me/base@v1", "--json"))["problem"] is None
    hub.commits[NEW] = contents(tmp_path / "published") | {"onnx/model.onnx": b"x"}
    words = [("inspect", "me/base", "--json"), ("convert", "me/base", "out", "--dry_run", "--json")]
    looked = [json.loads(hub.run(*command)) for command in words]
    assert sum(hub.fetched.values()) < 0.1 * (model / "model.safetensors").stat().st_size
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.suffix in (".safetensors", ".distcp")]
    hub.run("convert", "me/base", "real")
    fetched = [json.loads(hub.run(*command)) for command in words]
    assert looked[0] == fetched[0] and "were not downloaded" in looked[1]["notes"].pop()
    for key in ("files", "bytes", "tensors", "notes", "warnings", "left_out", "source_format"):
        assert looked[1][key] == fetched[1][key]


@pytest.mark.slow
def test_an_adapter_is_merged_into_the_revision_that_it_names(hub, tiny, tmp_path):
    adapter = save_adapter(tmp_path / "lora", tiny("llama"), target_modules=["q_proj"])
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="me/base", revision="v1")
    for number, words in enumerate((["lora"], ["me/base", "--adapters", "lora"])):
        hub.run("convert", *words, "--to_hf", "--torch_dtype", "float32", "--output_dir", str(number))
        assert_close(logits_of(tmp_path / str(number)), peft_logits(tiny("llama"), adapter))
    assert "gives the base as me/base@v1" in hub.run("convert", "me/base@main", "x", "--to_hf", "--adapters", "lora")
    hub.run("convert", "lora", "alone", "--to_hf", "--merge_lora", "false")
    assert read_json(tmp_path / "alone/adapter_config.json")["revision"] == "v1"
    assert "has no revision v9" in hub.run("inspect", "me/base", "--revision", "v9", code=2)


def test_a_megatron_checkpoint_is_read_by_its_id(hub, mcore, tiny, tmp_path):
    hub.commits[THIRD], hub.refs["me/mcore", "main"] = contents(mcore("llama")), THIRD
    hub.run("convert", "me/mcore", "back")
    assert_same_bits(tmp_path / "back", tiny("llama"))


def test_a_path_has_no_revision(cli, tiny):
    for command in ("convert", "inspect"):
        cli.refuses(command, tiny("llama"), "--revision", "v1", saying="for a model on the hub")
    with pytest.raises(BridgeError, match="for a model on the hub"):
        Bridge.from_pretrained(tiny("llama"), revision="v1")
