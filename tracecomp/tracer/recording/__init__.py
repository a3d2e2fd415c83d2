"""The torch half of the tracer: the operators that a call runs, as a trace."""

# Each of these adds rows to the table of handlers.
from tracecomp.tracer.recording import attributes, call_rules, draws, inner_gradients

__all__ = ["attributes", "call_rules", "draws", "inner_gradients"]
