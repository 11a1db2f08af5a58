"""`mcore-bridge doctor` on the CPU, and what a broken installation is told."""

import json
import os
import subprocess
import sys

import pytest
import torch

from mcore_bridge.doctor import machine, specimens
from mcore_bridge.pairings import Installation, doubts, import_obstacle
from tests.support.torchrun import ROOT, torchrun

GOOD = {"torch": "2.10.0a0+b5.nv25.11", "megatron-core": "0.16.1", "transformers": "5.27.1", "peft": "0.22.0"}
OFFLINE = """
import sys

def refuse(event, details):
    assert event not in ("socket.connect", "socket.getaddrinfo"), details

sys.addaudithook(refuse)
from mcore_bridge.cli.main import main
sys.exit(main(["doctor"]))
"""


def python(*words, cwd=ROOT, **variables):
    command, settings = [sys.executable, *map(str, words)], os.environ | {"PYTHONPATH": ROOT} | variables
    return subprocess.run(command, cwd=cwd, env=settings, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
@pytest.mark.oracle
def test_it_passes_without_a_network_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    done = python("-c", OFFLINE, cwd=tmp_path, HOME=tmp_path, TMPDIR=tmp_path, XDG_CACHE_HOME=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("The logits agree") == done.stdout.count("A step in float32 agrees") == 2
    assert torch.__version__.partition("+")[0] in done.stdout and done.stdout.endswith("This machine works.\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_wrong_kernel_fails_it(cli, monkeypatch):
    product = torch.baddbmm  # Only Megatron's attention uses it.
    monkeypatch.setattr(torch, "baddbmm", lambda *given, **options: 1.05 * product(*given, **options))
    outcome = cli("doctor", "--json")
    assert (outcome.code, outcome.json["ok"]) == (1, False)
    assert [(t["logits"]["first_departure"], t["step"]["passed"]) for t in outcome.json["trials"]] == [
        ("layer 0", False)
    ] * 2


@pytest.mark.slow
def test_a_crash_keeps_the_report(cli, monkeypatch):
    def crash(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch, "baddbmm", crash)
    outcome = cli("doctor", "--json")
    assert outcome.code == 3 and "no kernel image" in outcome.json["error"]
    assert outcome.json["layer_spec"] == "local" and outcome.json["nodes"][0]["gpus"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "dense", "sparse"),
    [
        pytest.param(2, [2, 1, 1, 1], [1, 1, 2, 2], marks=pytest.mark.exhaustive),
        pytest.param(3, [1, 3, 1, 1], [1, 1, 3, 3], marks=pytest.mark.exhaustive),
        (4, [2, 2, 1, 1], [2, 1, 2, 2]),
    ],
)
def test_under_torchrun(ranks, dense, sparse):
    done = torchrun(ranks, "-m", "mcore_bridge", "doctor", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    trials = json.loads(done.stdout)["trials"]
    assert [(list(trial["sizes"].values()), trial["passed"]) for trial in trials] == [(dense, True), (sparse, True)]


def test_any_number_of_ranks_has_sizes():
    for ranks in range(1, 130):
        assert all(ranks % specimens.split(kind, ranks).smallest_world == 0 for kind in specimens.KINDS)


def broken(folder, package, source, **versions):
    """A search path on which `package` is this source, and these distributions have these versions."""
    (folder / package).mkdir()
    (folder / package / "__init__.py").write_text(source)
    for name, version in versions.items():
        (info := folder / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return f"{folder}:{ROOT}"


@pytest.mark.slow
def test_a_broken_optional_package_is_named(tmp_path):
    path = broken(tmp_path, "fla", "raise RuntimeError('0 active drivers')")
    done = python("-m", "mcore_bridge", "doctor", PYTHONPATH=path)
    assert done.returncode == 2 and "0 active drivers. That is flash-linear-attention: remove it" in done.stderr


def test_the_report_comes_although_torch_cannot_be_imported(tmp_path):
    path = broken(tmp_path, "torch", "raise OSError('libcudnn.so.9: no such file')", mcore_bridge="1.6.5")
    done = python("-m", "mcore_bridge", "doctor", PYTHONPATH=path)
    assert done.returncode == 2 and "megatron-core" in done.stdout and "Warning: ModelScope's" in done.stdout
    assert (
        done.stderr.startswith("error: torch cannot be imported: OSError: libcudnn.so.9")
        and done.stderr.count("\n") == 1
    )
    report = json.loads(python("-m", "mcore_bridge", "doctor", "--json", PYTHONPATH=path).stdout)
    assert report["ok"] is False and "libcudnn" in report["error"] and "torch" in report["versions"]


def test_what_a_library_prints_from_c_stays_out_of_the_json(tmp_path):
    path = broken(tmp_path, "torch", "import os; os.write(1, b'[Gloo] Rank 0 is connected'); raise ImportError")
    done = python("-m", "mcore_bridge", "doctor", "--json", PYTHONPATH=path)
    assert json.loads(done.stdout)["ok"] is False and "[Gloo]" in done.stderr


@pytest.mark.slow
def test_every_way_in_names_a_bad_pairing(tmp_path, tiny, mcore):
    script = """
import sys
from mcore_bridge import BridgeError
from mcore_bridge.cli.main import main

source, converted, output = sys.argv[1:]
assert main(["doctor"]) == main(["verify", source, converted, "--logits"]) == 2
assert main(["convert", source, f"{output}-1", "--test_convert_precision"]) == 2
assert main(["convert", source, f"{output}-2", "--via", "model"]) == 2
try:
    from mcore_bridge import Bridge
except ImportError as error:
    assert isinstance(error, BridgeError)
    print("error:", error, file=sys.stderr)
"""
    failure = "import transformer_engine.pytorch.quantized_tensor"
    path = broken(tmp_path, "megatron", failure, megatron_core="0.21.0", transformer_engine="2.9.0+70f53666")
    done = python("-c", script, tiny("llama"), mcore("llama"), tmp_path / "out", PYTHONPATH=path)
    errors = [line for line in done.stderr.splitlines() if line.startswith("error:")]
    assert done.returncode == 0 and len(errors) == 5, done.stderr
    assert len(set(errors)) == 1 and "pip install megatron-core==0.16.1" in errors[0]


@pytest.mark.parametrize(
    ("failure", "way_out"),
    [
        ("RuntimeError: Found empty `transformer-engine` meta package installed.", "pip uninstall transformer-engine"),
        ("OSError: libcuda.so.1: cannot open shared object file", "--gpus all"),
        ("ModuleNotFoundError: No module named 'triton'", "pip install triton"),
    ],
)
def test_a_failed_import_has_its_way_out(failure, way_out):
    versions = GOOD | {"megatron-core": "0.21.0", "transformer-engine": "2.10.0+769ed778"}
    assert way_out in import_obstacle(Installation(versions, failure))
    assert import_obstacle(Installation(versions, "ImportError: something else")) is None


@pytest.mark.parametrize(
    ("versions", "variables", "saying"),
    [
        ({"triton": "3.7.1", "pytorch-triton": "3.5.0+gitde3506d2"}, {}, ["the same files"]),
        ({"peft": "0.21.0"}, {}, ["dense MLPs"]),
        ({"peft": "0.19.1", "torchao": "0.14.0+git"}, {}, ["dense MLPs", "torchao 0.14.0+git"]),
        ({"peft": "0.18.1"}, {}, ["experts or routers"]),
        ({"transformers": "4.57.6"}, {}, ["experts or routers"]),
        ({}, {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}, ["TF32"]),
        ({}, {"NVIDIA_TF32_OVERRIDE": "1"}, ["not to 0"]),
        ({}, {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1", "NVIDIA_TF32_OVERRIDE": "0"}, []),
        ({"torchao": "not a version"}, {}, []),
    ],
)
def test_the_warnings(monkeypatch, versions, variables, saying):
    for name, value in ({"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "NVIDIA_TF32_OVERRIDE": None} | variables).items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
    found = doubts(Installation(GOOD | versions))
    assert len(found) == len(saying) and all(phrase in message for phrase, message in zip(saying, found, strict=True))


def test_ranks_with_other_versions_are_named():
    (message,) = machine.version_doubts([GOOD, GOOD, GOOD | {"apex": "0.1"}, GOOD | {"apex": "0.1"}])
    assert message.startswith("apex is absent on rank 0, but 0.1 on rank 2.")


def test_a_gpu_that_torch_does_not_find_is_a_warning(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    node = machine.Node("here", 1 << 30, [], None)
    assert machine.device_doubts(node) == []  # The tests hide the GPUs on purpose.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "torch's CUDA build" in machine.device_doubts(node)[0]
