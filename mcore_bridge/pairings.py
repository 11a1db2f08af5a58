"""The installed versions, and the known ways in which they do not go together. Nothing here imports them."""

import os
import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

# Listed even if they are absent.
USUAL = ("torch", "megatron-core", "transformer-engine", "triton", "transformers", "peft")
_OTHERS = ("pytorch-triton", "flash-attn", "flash-linear-attention", "apex", "torchao", "safetensors", "mcore-bridge")


def installed_versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name in (*USUAL, *_OTHERS):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@dataclass(frozen=True)
class Installation:
    versions: Mapping[str, str]
    failure: str = ""  # the error that importing them gave

    def has(self, name: str, since: str = "0", before: str = "1000000") -> bool:
        """A vendor's build, such as 2.10.0a0+nv25.11, counts as the release that it is named after."""
        with suppress(KeyError, TypeError, InvalidVersion):
            return Version(since) <= Version(Version(self.versions[name]).base_version) < Version(before)
        return False


class Pairing(NamedTuple):
    applies: Callable[[Installation], bool]
    message: str  # with the way out. A distribution's name in braces stands for its version.


# With any of these, megatron-core cannot be imported.
_FATAL = (
    Pairing(
        lambda own: "empty `transformer-engine` meta package" in own.failure,
        "transformer-engine {transformer-engine} is installed without its kernels. On a GPU machine, run `pip install "
        "--no-build-isolation 'transformer-engine[pytorch]'`, and otherwise `pip uninstall transformer-engine`.",
    ),
    Pairing(
        lambda own: "libcuda.so" in own.failure and own.has("transformer-engine"),
        "transformer-engine {transformer-engine} needs NVIDIA's driver, which is not there. Start the container with "
        "`--gpus all`, or use an environment without Transformer Engine, such as the `cpu` image.",
    ),
    Pairing(
        lambda own: own.has("megatron-core", "0.20") and own.has("transformer-engine", before="2.10"),
        "megatron-core {megatron-core} needs transformer-engine 2.10 or later, and {transformer-engine} is installed. "
        "Run `pip install megatron-core==0.16.1`, or take a newer image.",
    ),
    Pairing(
        lambda own: "No module named 'triton'" in own.failure,
        "triton is needed, and this build of torch did not bring it. Run `pip install triton`.",
    ),
)
_DOUBTFUL = (
    Pairing(
        lambda own: own.has("mcore-bridge"),
        "ModelScope's mcore-bridge {mcore-bridge} has the same import name as this package, so one hides or overwrites "
        "the other. Keep it, and ms-swift, in an environment of their own.",
    ),
    Pairing(
        lambda own: own.has("triton") and own.has("pytorch-triton"),
        "triton {triton} and pytorch-triton {pytorch-triton} own the same files, so torch may not have the one that it "
        "was built for. Make the environment anew, without the first.",
    ),
    Pairing(
        lambda own: own.has("peft", "0.19", "0.22") and own.has("transformers", "5"),
        "peft {peft} drops an adapter's factors for a MoE model's dense MLPs and shared experts. Install peft 0.22.",
    ),
    Pairing(
        lambda own: own.has("peft", "0.19", "0.22") and own.has("torchao", before="0.16"),
        "peft {peft} adds no LoRA layer while torchao {torchao} is installed. Install peft 0.22.",
    ),
    Pairing(
        lambda own: own.has("peft", before="0.19.1") or (own.has("peft") and own.has("transformers", before="5")),
        "peft {peft} on transformers {transformers} cannot load the adapters that we write for experts or routers. "
        "For those, install peft 0.22 and transformers 5.",
    ),
    Pairing(
        lambda _: os.getenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1" and os.getenv("NVIDIA_TF32_OVERRIDE") != "0",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 makes torch round float32 products to TF32 on a GPU. The logits check "
        "turns that off. For a comparison of your own, set NVIDIA_TF32_OVERRIDE=0.",
    ),
    Pairing(
        lambda _: os.getenv("NVIDIA_TF32_OVERRIDE", "0") != "0",
        "NVIDIA_TF32_OVERRIDE is set, but not to 0, the one value that turns TF32 off. Unset it, or make it 0.",
    ),
)


def import_obstacle(installation: Installation) -> str | None:
    """The known cause of a failed import, with the way out."""
    return next(iter(_messages(_FATAL, installation)), None)


def doubts(installation: Installation) -> list[str]:
    """What lets this package work, but may spoil something else."""
    return _messages(_DOUBTFUL, installation)


def _messages(pairings: tuple[Pairing, ...], installation: Installation) -> list[str]:
    versions = dict.fromkeys(USUAL, "(absent)") | dict(installation.versions)
    return [pairing.message.format_map(versions) for pairing in pairings if pairing.applies(installation)]
