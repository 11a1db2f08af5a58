"""The real huggingface_hub client, against a stand-in server on the loopback interface."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.adapters import save_adapter


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        self.reply([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files])

    def do_PUT(self):
        content = self.body()
        self.server.large[hashlib.sha256(content).hexdigest()] = content
        self.reply({})

    def do_POST(self):
        body, hub = self.body(), self.server
        if self.headers.get("Authorization") != "Bearer good":
            self.reply({"error": "Invalid token"}, 401)
        elif self.path.endswith("/repos/create"):
            hub.created = json.loads(body)
            self.reply({"url": f"{hub.url}/me/tuned"})
        elif "/preupload/" in self.path and hub.read_only:
            self.reply({"error": "Forbidden"}, 403)
        elif "/preupload/" in self.path:
            modes = {
                f["path"]: "lfs" if f["path"].endswith("safetensors") else "regular" for f in json.loads(body)["files"]
            }
            ignored = hub.ignored.pop(0) if hub.ignored else ()
            self.reply(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": p in ignored} for p, m in modes.items()]}
            )
        elif self.path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/large"}}}
            self.reply({"objects": [entry | upload for entry in json.loads(body)["objects"]]})
        elif hub.failures:
            self.reply({"error": "Not now"}, hub.failures.pop())
        else:
            hub.commits += 1
            for line in map(json.loads, body.splitlines()):
                kind, value = line["key"], line["value"]
                if kind == "deletedFile":
                    del hub.files[value["path"]]
                elif kind != "header":
                    hub.files[value["path"]] = (
                        hub.large[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                    )
            self.reply({"commitUrl": f"{hub.url}/me/tuned/commit/1", "commitOid": "1"})


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.large = f"http://127.0.0.1:{server.server_port}", {}
        server.failures, server.commits, server.created, server.read_only = [], 0, None, False
        server.ignored = []  # what .gitignore matches, for each next request
        server.files = {"model-00001-of-00009.safetensors": b"stale", "README.md": b"mine"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def push(hub, source, output, token="good", *flags):
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": token,
        "HF_HOME": str(output.parent / "home"),
        "HF_HUB_OFFLINE": "0",
    }
    settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-m", "mcore_bridge", "convert", source, output, "--push_to_hub", "me/tuned", *flags]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)


def test_the_model_arrives_whole_in_a_private_repository(hub, mcore, tmp_path):
    done = push(hub, mcore("llama"), tmp_path / "out", "good")
    assert done.returncode == 0 and f"{hub.url}/me/tuned" in done.stdout, done.stderr
    names = ("config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json")
    assert hub.files == {name: (tmp_path / "out" / name).read_bytes() for name in names} | {"README.md": b"mine"}
    assert "Deleted from the Hugging Face model in me/tuned: model-00001-of-00009.safetensors" in done.stdout
    assert hub.created.get("private") or hub.created.get("visibility") == "private"


@pytest.mark.parametrize("token", ["bad", "good"])
def test_the_token_is_tried_before_converting(hub, mcore, tmp_path, token):
    hub.read_only = True
    done = push(hub, mcore("llama"), tmp_path / "out", token)
    assert done.returncode == 2 and "hf auth login" in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("from_the_start", [True, False])
def test_what_the_repository_ignores_is_never_left_out_in_silence(hub, mcore, tmp_path, from_the_start):
    hub.ignored = [["model.safetensors"] * from_the_start, ["model.safetensors"]]
    done = push(hub, mcore("llama"), tmp_path / "out")
    assert done.returncode == 2 and ".gitignore" in done.stderr and "model.safetensors" in done.stderr
    assert (hub.commits == 0 and not hub.large and not (tmp_path / "out").exists()) == from_the_start


@pytest.mark.slow
def test_a_failed_upload_is_finished_by_the_same_command(hub, mcore, cli, tmp_path):
    source, hub.failures = mcore("llama"), [503, 403]
    done = push(hub, source, tmp_path / "out")
    assert done.returncode == 2 and "same command again" in done.stderr and "hf upload" not in done.stderr
    cli.ok("verify", tmp_path / "out")
    done = push(hub, source, tmp_path / "out")
    assert done.returncode == 0 and "was already there" in done.stdout, done.stderr
    assert hub.commits == 1 and hub.files["model.safetensors"] == (tmp_path / "out/model.safetensors").read_bytes()


@pytest.mark.slow
def test_nothing_stays_that_would_change_what_loads(hub, mcore, tmp_path):
    stale = ("adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", "args.json")
    hub.files = dict.fromkeys((*stale, "pytorch_model.bin", "README.md"), b"old")
    before, source = dict(hub.files), mcore("llama")
    done = push(hub, source, tmp_path / "out", "good", "--dry_run")
    assert "Would delete" in done.stdout and hub.files == before and not hub.created, done.stderr
    done = push(hub, source, tmp_path / "out")
    assert all(name in done.stdout and name not in hub.files for name in stale), done.stderr
    assert "still holds pytorch_model.bin" in done.stdout and hub.files["README.md"] == b"old"


@pytest.mark.slow
def test_another_kind_of_model_goes_only_if_that_is_meant(hub, tiny, tmp_path):
    adapter = save_adapter(tmp_path / "lora", tiny("llama"), target_modules=["q_proj"])
    hub.files = before = {"model.safetensors": b"served", "config.json": b"{}"}
    for source, flags in ((adapter, ["--to_hf", "--merge_lora", "false"]), (tiny("llama"), [])):
        done = push(hub, source, tmp_path / "out", "good", *flags)
        assert done.returncode == 2 and "--exist_ok" in done.stderr and hub.files == before and not hub.commits
    done = push(hub, tiny("llama"), tmp_path / "out", "good", "--exist_ok", "--max_shard_size", "40kB")
    assert "model.safetensors" in done.stdout and "model.safetensors" not in hub.files
    push(hub, tiny("llama"), tmp_path / "again")
    assert [name for name in hub.files if name.endswith(".distcp")] == ["iter_0000001/__0_0.distcp"]
    for name in ("iter_0000500/__0_0.distcp", "last-checkpoint/optimizer.pt"):
        hub.files = {name: b"trained"}
        assert "training run" in push(hub, tiny("llama"), tmp_path / "never", "good", "--exist_ok").stderr
    hub.files = {"pytorch_model.bin": b"served", "config.json": b"{}"}
    assert "--exist_ok" in push(hub, tiny("llama"), tmp_path / "never").stderr
