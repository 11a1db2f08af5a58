import os

import pytest

from tests.peers.peer import Peer
from tests.peers.published import save_published


def started(variable, driver, folders):
    if not (python := os.environ.get(variable)):
        pytest.skip(f"needs {variable}, which .ci/peers-lane sets")
    peer = Peer(python, driver, folders.mktemp(driver))
    yield peer
    peer.close()


@pytest.fixture(scope="session")
def swift(tmp_path_factory):
    yield from started("SWIFT_PYTHON", "of_swift", tmp_path_factory)


@pytest.fixture(scope="session")
def swift_on_newer(tmp_path_factory):
    yield from started("NEWER_SWIFT_PYTHON", "of_swift", tmp_path_factory)


@pytest.fixture(scope="session")
def megatron_bridge(tmp_path_factory):
    yield from started("MEGATRON_BRIDGE_PYTHON", "of_megatron_bridge", tmp_path_factory)


@pytest.fixture
def published(tmp_path):
    return lambda variant, **changes: save_published(tmp_path / "hf", variant, **changes)
