"""One conversion: resolve, open, transform, lay out, write, check."""

from mcore_bridge.conversion.result import ExportResult
from mcore_bridge.conversion.run import export, run_export

__all__ = ["ExportResult", "export", "run_export"]
