"""Writes a compiled call as a folder that runs with torch alone."""

from tracecomp.exporting.api import Exported, export
from tracecomp.exporting.copying import ExportError

__all__ = ["ExportError", "Exported", "export"]
