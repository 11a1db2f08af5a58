"""Standard streams whose failure does not stop a job."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class Forgiving:
    """A stream that keeps its first error, such as a full disk's, and from then on drops what it is given."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._forgiven():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._forgiven():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error
            # Or Python would fail on what is still buffered as it exits, and change the exit code.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def _ours_alone(stdout: TextIO) -> Iterator[TextIO]:
    """Stdout under another descriptor. What gloo or NCCL print from C goes to stderr, and cannot spoil the JSON."""
    if stdout is not sys.__stdout__:
        yield stdout
        return
    stdout.flush()
    with open(os.dup(1), "w", encoding=stdout.encoding) as own:
        os.dup2(2, 1)
        try:
            yield own
        finally:
            os.dup2(own.fileno(), 1)


@contextmanager
def forgiving_streams() -> Iterator[Forgiving]:
    """Yields stdout."""
    # A closed stream's descriptor would go to the next file opened, and a library would print into the weights.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    with ExitStack() as stack:
        nowhere = stack.enter_context(open(os.devnull, "w"))
        out: Any = Forgiving(stack.enter_context(_ours_alone(sys.stdout)) if sys.stdout else nowhere)
        err: Any = Forgiving(sys.stderr or nowhere)
        stack.callback(out.flush)
        stack.enter_context(redirect_stdout(out))
        stack.enter_context(redirect_stderr(err))
        yield out
