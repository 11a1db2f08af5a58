"""What a conversion did. `--json` prints these fields."""

from dataclasses import dataclass, field

from mcore_bridge.verify.report import LogitsReport


@dataclass(kw_only=True)
class ExportResult:
    source: str
    source_format: str
    output_dir: str
    output_format: str
    family: str
    tensors: int  # in the output
    bytes: int  # of those tensors
    files: list[str]
    dry_run: bool
    free_bytes: int | None  # on the output's disk, before the run
    threads: int
    memory_bytes: int  # the most that writing takes, on each rank
    seconds: float = 0.0
    resumed_bytes: int = 0
    replaced: list[str] = field(default_factory=list)  # the files that were in the folder, and are no more
    left_out: list[str] = field(default_factory=list)  # files and folders beside the inputs that were not used
    skipped: dict[str, list[str]] = field(default_factory=dict)  # source tensors, by the reason
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    megatron_flags: list[str] = field(default_factory=list)
    precision: LogitsReport | None = None
    not_finite: dict[str, str] = field(default_factory=dict)  # the tensors that hold "NaN", "Inf" or both

    @property
    def passed(self) -> bool:
        """False only if the logits check was asked for, and has failed."""
        return self.precision is None or self.precision.passed
