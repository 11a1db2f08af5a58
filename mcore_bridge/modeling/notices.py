"""Keeps back what megatron-core says of itself whenever it is imported or builds a model."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Optional packages that it lacks, its own defaults, and its own use of torch. No caller of ours can act on them.
_NOTICES = re.compile(
    r"(Transformer Engine and Apex|Apex|absl\.logging) (is|are) not installed|No CUDA runtime is found"
    r"|full scope is deprecated|GPTModel IS DEPRECATED|DSv4 hybrid mode is enabled|HyperConnections are enabled"
    r"|Hash MoE initialized with a placeholder"
)
_LOGGERS = (
    *("megatron.core.models.gpt.gpt_model", "torch.utils.cpp_extension"),
    *("megatron.core.transformer.transformer_config", "megatron.core.transformer.moe.router"),
)


@contextmanager
def without_notices() -> Iterator[None]:
    """Any other warning shows. Unlike `catch_warnings`, it keeps the filters that an import within it sets."""

    def is_news(record: logging.LogRecord) -> bool:
        return not _NOTICES.match(record.getMessage())

    def restore(filters: list[object], own: object) -> None:
        filters[:] = [entry for entry in filters if entry is not own]

    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_news)
            stack.callback(logger.removeFilter, is_news)
        warnings.filterwarnings("ignore", _NOTICES.pattern)
        stack.callback(restore, warnings.filters, warnings.filters[0])  # type: ignore[arg-type]
        yield
