"""The Python half of the tracer: what a call reads and stores, as a prologue and an epilogue."""

# Each of these adds rows to the table of knowledge.
from tracecomp.tracer.watching import messages, reflection

__all__ = ["messages", "reflection"]
