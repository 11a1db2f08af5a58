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
        elif "/preupload/" in self.path:
            modes = {
                f["path"]: "lfs" if f["path"].endswith("safetensors") else "regular" for f in json.loads(body)["files"]
            }
            self.reply(
                {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
            )
        elif self.path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/large"}}}
            self.reply({"objects": [entry | upload for entry in json.loads(body)["objects"]]})
        else:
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
        server.files = {"model-00001-of-00009.safetensors": b"stale", "README.md": b"mine"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def push(hub, source, output, token):
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": token,
        "HF_HOME": str(output.parent / "home"),
        "HF_HUB_OFFLINE": "0",
    }
    settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-m", "mcore_bridge", "convert", source, output, "--push_to_hub", "me/tuned"]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)


def test_the_model_arrives_whole_in_a_private_repository(hub, mcore, tmp_path):
    done = push(hub, mcore("llama"), tmp_path / "out", "good")
    assert done.returncode == 0 and f"{hub.url}/me/tuned" in done.stdout, done.stderr
    names = ("config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json")
    assert hub.files == {name: (tmp_path / "out" / name).read_bytes() for name in names} | {"README.md": b"mine"}
    assert hub.created.get("private") or hub.created.get("visibility") == "private"


def test_a_refused_upload_keeps_the_output(hub, mcore, cli, tmp_path):
    done = push(hub, mcore("llama"), tmp_path / "out", "bad")
    assert done.returncode == 2 and "hf auth login" in done.stderr and "Traceback" not in done.stderr
    cli.ok("verify", tmp_path / "out")
