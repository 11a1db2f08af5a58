"""megatron-core's saver runs in the caller's process, says nothing, and fails as one `BridgeError`."""

import subprocess
import sys

import pytest

from mcore_bridge import BridgeError, ExportArguments, export
from tests.support.models import assert_same_bits
from tests.support.torchrun import ROOT, torchrun
from tests.workers.live_refusals import files_of_at_most

pytestmark = pytest.mark.oracle

WITHOUT_A_GUARD = """
import os, sys
sys.path.insert(0, {root!r})
print("started", flush=True)
from mcore_bridge import Bridge, ExportArguments, export

sizes = dict(tensor_model_parallel_size=int(os.environ.get("WORLD_SIZE", 1)))
bridge = Bridge.from_pretrained({source!r}, **sizes)
models = bridge.build_model()
bridge.load_weights(models, {source!r})
list(bridge.export_weights(models))
bridge.save_weights(models, {out!r} + "/weights")
bridge.save_checkpoint(models, {out!r} + "/checkpoint")
export(ExportArguments(model={source!r}, output_dir={out!r} + "/converted", via="model", **sizes))
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_runs_once_and_nothing_is_printed(tiny, tmp_path, ranks):
    script = tmp_path / "train.py"
    script.write_text(WITHOUT_A_GUARD.format(root=str(ROOT), source=str(tiny("qwen3_moe")), out=str(tmp_path)))
    if ranks == 1:
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    else:
        done = torchrun(ranks, script, timeout=240)
    assert (done.returncode, done.stdout.count("started"), done.stderr) == (0, ranks, "")
    for name in ("checkpoint", "converted"):
        export(ExportArguments(mcore_model=tmp_path / name, output_dir=tmp_path / f"{name}-back"))
        assert_same_bits(tmp_path / f"{name}-back", tiny("qwen3_moe"))


@pytest.mark.parametrize("size", [500, 20_000])
def test_a_failing_disk_is_named_and_nothing_is_left(tiny, tmp_path, size):
    arguments = ExportArguments(model=tiny("llama"), output_dir=tmp_path / "out", via="model")
    with pytest.raises(BridgeError, match="out: File too large") as caught, files_of_at_most(size):
        export(arguments)
    assert "\n" not in str(caught.value) and not list(tmp_path.iterdir())
