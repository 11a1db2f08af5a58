"""A run that was saved in any format version goes on. `iterations.py` adds a version's folder, which never changes."""

import pytest

from mcore_bridge.resuming.record import FORMAT_VERSION
from tests.released.iterations import Run
from tests.released.make import HERE
from tests.support.models import read_json


@pytest.mark.oracle
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["full", "adapter"])
def test_it_resumes_with_the_same_losses(one_rank, version, name):
    folder = HERE / f"runs/version/{version}"
    run = Run(folder / "full", name == "adapter")
    assert run.bridge.load_checkpoint(run.model, folder / name, **run.state) == 3
    assert run.losses() == pytest.approx(read_json(folder / "losses.json")[name], abs=1e-5)
