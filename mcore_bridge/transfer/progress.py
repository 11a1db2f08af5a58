"""How a long job tells where it is."""


class Progress:
    """Receives a job's progress, and shows nothing. The command line's subclass draws a bar."""

    def begin(self, label: str, total_bytes: int | None = None) -> None:
        """A stage starts, and the one before it is over."""

    def advance(self, nbytes: int) -> None:
        """Count finished bytes. It may be called from any thread."""
