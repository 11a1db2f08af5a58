"""Bucket to bucket on a MoE of 2.6 GB, against s5cmd and rclone streaming the same bytes down and up."""

import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import BRIDGE, HERE, Command, benchmark, installed, race, run_once
from synthetic import save_huggingface

sys.path.insert(0, str(HERE.parent))
from tests.support import servers

DELAY_SECONDS = 0.03
# 2,451 tensors, of which the experts' have 1 MiB each.
CONFIG = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 16,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 512,
    "num_experts": 48,
    "num_experts_per_tok": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}


class Delay(socketserver.BaseRequestHandler):
    """Passes a connection on without copying it, and holds back the start of each request."""

    def handle(self) -> None:
        with socket.create_connection(self.server.upstream) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=self.relay, args=(upstream, self.request))
            answers.start()
            self.relay(self.request, upstream)
            answers.join()

    def relay(self, source: socket.socket, target: socket.socket) -> None:
        out_of, into = os.pipe()
        with suppress(OSError):
            while start := source.recv(8, socket.MSG_PEEK):
                if re.match(rb"(GET|HEAD|PUT|POST|DELETE) /", start):
                    time.sleep(DELAY_SECONDS)
                left = os.splice(source.fileno(), into, 1 << 20)
                while left:
                    left -= os.splice(out_of, target.fileno(), left)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        os.close(out_of), os.close(into)


@contextmanager
def delayed(endpoint: str) -> Iterator[str]:
    socketserver.ThreadingTCPServer.request_queue_size = 256
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Delay) as server:
        server.upstream, server.daemon_threads = ("127.0.0.1", int(endpoint.rpartition(":")[2])), True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def rivals(key: str) -> dict[str, Command]:
    """Each streams the one file of weights through this machine. A copy within the store would move no bytes."""
    return {
        "s5cmd": ["bash", "-o", "pipefail", "-c", f"s5cmd cat s3://bench/{key} | s5cmd pipe s3://bench/output/copy"],
        "rclone": ["rclone", "copyto", "--disable", "Copy", f"minio:bench/{key}", "minio:bench/output/copy"],
    }


def opens(source: Path, output: Path) -> int:
    """How often a local conversion opens a file of its source or its output."""
    counter = "import sys; from mcore_bridge.cli.main import main; opened = []; "
    counter += "sys.addaudithook(lambda event, args: event == 'open' and opened.append(str(args[0]))); main(); "
    counter += f"print(sum(name.startswith({str(source.parent)!r}) for name in opened))"
    done = subprocess.run([sys.executable, "-c", counter, "convert", source, output], capture_output=True, check=True)
    return int(done.stdout.split()[-1])


def main() -> None:
    os.environ["PATH"] += f":{installed('servers')}"
    with benchmark(__doc__, rounds=3) as (options, scratch, scores), servers.minio(scratch) as endpoint:
        for name in [name for name in os.environ if name.startswith(servers.CLOUD_VARIABLES)]:
            del os.environ[name]
        os.environ |= servers.s3_variables(endpoint)
        original = save_huggingface(scratch / "hf", CONFIG)
        scores.add("opens on a disk, to_mcore", opens(original, scratch / "mcore"), "opens", at_most=515)
        scores.add("opens on a disk, to_hf", opens(scratch / "mcore", scratch / "back"), "opens", at_most=515)
        run_once(["s5cmd", "mb", "s3://bench"])
        for name in ("hf", "mcore"):
            run_once(["s5cmd", "cp", f"{scratch / name}/", f"s3://bench/{name}/"])
        weights = {"to_mcore": "hf/model.safetensors", "to_hf": "mcore/iter_0000001/__0_0.distcp"}

        def clear() -> None:
            run_once(["s5cmd", "--endpoint-url", endpoint, "rm", "s3://bench/output/*"])

        with delayed(endpoint) as slow:
            for label, address, limit in (("", endpoint, 1.25), (", 30 ms a request", slow, 1.5)):
                os.environ |= servers.s3_variables(address)
                for direction, key in weights.items():
                    print(direction + label)
                    ours = [*BRIDGE, "convert", f"s3://bench/{key.partition('/')[0]}", "s3://bench/output"]
                    inputs = [scratch / "data/bench" / key]
                    results = race({"mcore-bridge": ours, **rivals(key)}, inputs, clear, options.rounds)
                    own = results.pop("mcore-bridge")
                    ratio = own.seconds / min(result.seconds for result in results.values())
                    scores.add(f"{direction}{label}, time against the faster tool", ratio, "x", at_most=limit)
                    scores.add(f"{direction}{label}, peak RSS", own.peak_mib, "MiB", at_most=512)
        os.environ |= servers.s3_variables(endpoint)
        run_once([*BRIDGE, "convert", "s3://bench/mcore", "s3://bench/output"])
        run_once([*BRIDGE, "verify", "s3://bench/output", original])


if __name__ == "__main__":
    main()
