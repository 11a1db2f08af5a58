"""The errors that a user can cause, and helpers for wording them."""

from collections.abc import Iterable


class BridgeError(ValueError):
    """Bad input or usage. The message names the file, tensor or setting, and the way out."""


class OutputBusy(BridgeError):
    """Another run is writing the output."""


class BrokenInstallation(BridgeError, ImportError):
    """A library that the job needs cannot be imported."""


class StorageError(OSError):
    """An object store or the hub has refused a request. It says nothing about the files there."""

    def __str__(self) -> str:
        return str(self.args[0])


class Unreachable(StorageError):
    """A request has failed as often as it may be tried. The same command may work later."""


class PrecisionError(RuntimeError):
    """The output was written, but it does not compute what the source computes."""


class LostRank(RuntimeError):
    """Another process of the job has ended."""


def some_of(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    shown = ", ".join(listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"


def source_changed(paths: Iterable[object]) -> BridgeError:
    return BridgeError(
        f"The source changed while it was read: {some_of(map(str, paths), 3)}. "
        "Wait until nothing writes to it, and try again."
    )


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to be quoted in one of ours."""
    return str(error).strip().partition("\n")[0]
