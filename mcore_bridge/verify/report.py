"""The outcome of a logits check."""

from dataclasses import dataclass

# The largest logit difference that passes, as a fraction of the largest logit.
TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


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

    @property
    def relative_tolerance(self) -> float:
        return TOLERANCES[self.dtype]

    @property
    def verdict(self) -> str:
        figures = (
            f"largest difference {self.max_difference:.2e} (tolerance {self.tolerance:.2e}, largest logit "
            f"{self.largest_logit:.3g}), mean {self.mean_difference:.2e}, top-1 agreement "
            f"{self.top1_agreement:.1%}, over {self.tokens} tokens of {self.input} in {self.dtype}"
        )
        figures += ", a layer at a time" if self.streamed else ""
        outcome = "The logits agree" if self.passed else f"The logits differ, first at {self.first_departure}"
        ties = f" Set aside as router ties, not faults: the tokens {self.router_ties}." if self.router_ties else ""
        return f"{outcome}: {figures}.{ties}"
