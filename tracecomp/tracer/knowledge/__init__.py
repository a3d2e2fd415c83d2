"""What the tracer knows about functions, types and modules. Whatever is not here is not trusted."""

from tracecomp.tracer.knowledge import of_python, of_torch
from tracecomp.tracer.knowledge.table import Prepared, know, once_loaded

__all__ = ["Prepared", "know", "of_python", "of_torch", "once_loaded"]
