"""The manual's recipes, on the real vLLM. Run with `$(.ci/vllm-environment) -m pytest -m vllm tests/engines`."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from urllib.request import urlopen

import pytest
from safetensors import safe_open

from tests.support.cases import EP2, PP2, TP2
from tests.support.manual import example
from tests.support.servers import free_port
from tests.support.torchrun import ROOT, torchrun

pytestmark = [
    pytest.mark.slow,
    pytest.mark.vllm,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM, which .ci/vllm-environment builds"),
]

ENV = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
ENV |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
ENV |= {"VLLM_LOGGING_LEVEL": "ERROR"}
MODELS = [pytest.param("llama-tied", TP2, id="dense-tp2"), pytest.param("qwen3_moe", EP2, id="moe-ep2")]


@pytest.fixture
def model(tiny):
    """In sizes that vLLM's kernels for the CPU have."""
    return lambda variant: tiny(variant, head_dim=32, **({"moe_intermediate_size": 64} if "moe" in variant else {}))


def train(function, ranks=2, **arguments):
    done = torchrun(ranks, "-m", "tests.engines.trainer", function, json.dumps(arguments, default=str), env=ENV)
    print(done.stdout[-6000:])
    assert done.returncode == 0, done.stderr[-9000:]


@contextmanager
def serving(folder, backend):
    from tests.engines.trainer import ENGINE

    port = free_port()
    options = ENGINE | {"host": "127.0.0.1", "port": port, "enable_prompt_tokens_details": True}
    options |= {"weight_transfer_config": json.dumps({"backend": backend})}
    options |= {"worker_extension_cls": "tests.engines.wire.Extension"} if backend == "nccl" else {}
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    server = subprocess.Popen(
        [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags],
        cwd=ROOT,
        env=os.environ | ENV | {"VLLM_SERVER_DEV_MODE": "1"},
        start_new_session=True,
    )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 400
        while True:
            assert server.poll() is None and time.monotonic() < deadline, "The server did not start."
            with suppress(OSError), urlopen(f"{url}/health", timeout=10):
                break
            time.sleep(1)
        yield url
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def test_the_source_fits_vllms_class(model):
    train("fits_the_class", folder=model("llama"))


@pytest.mark.parametrize(("variant", "options"), MODELS)
def test_in_the_trainers_processes(model, tmp_path, variant, options):
    recipe = example("docs/rollouts.md", "external_launcher")
    train("in_process", recipe=recipe, folder=model(variant), out=tmp_path, options=options, repacks="moe" in variant)


@pytest.mark.real_models
def test_a_published_model(scratch):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    recipe = example("docs/rollouts.md", "external_launcher")
    train("in_process", 1, recipe=recipe, folder=folder, out=scratch, options={}, rates=[1e-4, 1e-4])


@pytest.mark.parametrize(("variant", "options"), [pytest.param("qwen3", PP2, id="dense-pp2"), MODELS[1]])
def test_a_server(model, tmp_path, variant, options):
    recipe, folder = example("docs/rollouts.md", "NCCLTrainerInitInfo"), model(variant)
    with serving(folder, "nccl") as url:
        train("to_a_server", recipe=recipe, url=url, port=free_port(), folder=folder, out=tmp_path, options=options)


@pytest.mark.parametrize(("variant", "options"), MODELS)
def test_only_what_changed(model, tmp_path, variant, options):
    recipe, folder = example("docs/rollouts.md", "SparseDiskTrainerInitInfo"), model(variant)
    (tmp_path / "patches").mkdir()
    with serving(folder, "sparse_disk") as url:
        train("to_a_server", recipe=recipe, url=url, port=None, folder=folder, out=tmp_path, options=options)
    patches = [json.loads(safe_open(file, "pt").metadata()["patches"]) for file in (tmp_path / "patches").iterdir()]
    whole = {patch["count"] == math.prod(patch["shape"]) for sync in patches for patch in sync}
    assert whole == {True, False} and [] in patches  # The first sync has nothing to send.
