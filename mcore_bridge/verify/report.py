"""The outcome of a logits check."""

from dataclasses import dataclass, field
from typing import Any

from mcore_bridge.architecture.differences import in_words

# The largest logit difference that passes, as a fraction of the largest logit.
TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


@dataclass(frozen=True)
class ConfigDifference:
    """A setting that makes two models compute differently, with each one's value and where that is stated."""

    setting: str
    first: Any
    second: Any
    first_origin: str
    second_origin: str

    def __str__(self) -> str:
        first, second = in_words(self.first), in_words(self.second)
        return f"{self.setting} is {first} in {self.first_origin}, but {second} in {self.second_origin}"


@dataclass(frozen=True, kw_only=True)
class LogitsReport:
    passed: bool
    max_difference: float
    mean_difference: float
    largest_logit: float
    top1_agreement: float
    tolerance: float  # in logits
    first_departure: str | None  # where the hidden states first differ beyond the tolerance
    layer_errors: dict[str, float]  # each stage's largest difference, as a fraction of its largest value
    tokens: int
    input: str
    dtype: str
    streamed: bool  # run a layer at a time
    router_ties: dict[str, list[int]]  # for each layer, the tokens for which rounding chose another expert
    config_differences: list[ConfigDifference] = field(default_factory=list)  # any of them fails the check
    not_reached: list[str] = field(default_factory=list)  # what the check says nothing of
    source_not_finite: str | None = None  # the stage from which the first model, a conversion's source, has NaN or inf
    layer_spec: str | None = None  # Megatron's `transformer_impl`; None if no side ran in Megatron
    device: str = "CPU"  # or the GPU's name

    @property
    def relative_tolerance(self) -> float:
        return TOLERANCES[self.dtype]

    @property
    def headline(self) -> str:
        if self.source_not_finite:
            return f"The source itself is not finite, from {self.source_not_finite} on"
        if self.first_departure:
            return f"The logits differ, first at {self.first_departure}"
        return (
            "The models differ, though these tokens do not show it" if self.config_differences else "The logits agree"
        )

    @property
    def place(self) -> str:
        spec = f", with Megatron's {self.layer_spec} layer spec" if self.layer_spec else ""
        return f"on the {self.device}{spec}"

    @property
    def sentences(self) -> list[str]:
        """The verdict, a line at a time."""
        figures = (
            f"largest difference {self.max_difference:.2e} (tolerance {self.tolerance:.2e}, largest logit "
            f"{self.largest_logit:.3g}), mean {self.mean_difference:.2e}, top-1 agreement "
            f"{self.top1_agreement:.1%}, over {self.tokens} tokens of {self.input} in {self.dtype}"
        )
        figures += ", a layer at a time" if self.streamed else ""
        if self.source_not_finite:
            figures = f"it gives NaN or infinity in {self.dtype}, so there is nothing to compare the other model with"
            figures += ". Try --test_convert_dtype float32" if self.dtype == "float16" else ""
        lines = [f"{self.headline}: {figures}.", f"The check ran {self.place}."]
        if self.router_ties:
            lines.append(f"Set aside as router ties, not faults: the tokens {self.router_ties}.")
        lines += (f"The configs compute differently: {difference}." for difference in self.config_differences)
        if self.not_reached:
            lines.append(f"Not reached: {'; '.join(self.not_reached)}.")
        return lines

    @property
    def verdict(self) -> str:
        return " ".join(self.sentences)
