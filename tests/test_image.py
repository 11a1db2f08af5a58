"""The Dockerfile against the environment that stands in for its GPU image. `.ci/image-lane` runs both."""

import re

from packaging.version import Version

from mcore_bridge.pairings import Installation, doubts, import_obstacle
from tests.support.image import BASES, ROOT, arguments, install_step

PINS = (ROOT / ".ci/pins/image.txt").read_text()
PINNED = dict(re.findall(r"(?m)^([\w-]+)==(.*)", PINS))


def test_the_environment_has_the_versions_of_the_image():
    base, added = arguments()["GPU_BASE"], dict(pin.split("==") for pin in arguments()["PINS"].split())
    assert f"# Image: {base}\n" in PINS and "${PINS}" in install_step()
    assert "megatron-core" in added and added.items() <= PINNED.items()
    python, builds = BASES[base]
    for name, build in (("transformer-engine", "transformer_engine"), ("triton", "pytorch_triton")):
        assert PINNED[name] == Version(builds[build][0]).base_version
    lender = re.search(r"# On: (.*)", PINS)[1]
    assert (ROOT / f".ci/pins/{lender}.txt").read_text().startswith(f"# Python {python},")


def test_the_image_has_no_known_bad_pairing(monkeypatch):
    for name in ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"):
        monkeypatch.delenv(name, raising=False)
    image = Installation(PINNED | {"torchao": "0.14.0+git"})
    assert import_obstacle(image) is None and not doubts(image)
