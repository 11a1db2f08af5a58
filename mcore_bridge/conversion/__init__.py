"""One conversion: open the inputs, lay out the output, write it, check it."""

from mcore_bridge.conversion.result import ExportResult
from mcore_bridge.conversion.run import export, run_export

__all__ = ["ExportResult", "export", "run_export"]
