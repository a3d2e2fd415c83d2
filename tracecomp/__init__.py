"""tracecomp: a trace-and-transform compiler for PyTorch that behaves as eager mode does."""

from tracecomp.report import explain
from tracecomp.runtime.api import jit
from tracecomp.runtime.budget import BudgetError
from tracecomp.runtime.function import CompileError
from tracecomp.runtime.gradients import grad, value_and_grad, vjp
from tracecomp.runtime.history import last_backward_traces, last_prologue_traces, last_traces, stats

__all__ = [
    "BudgetError",
    "CompileError",
    "explain",
    "grad",
    "jit",
    "last_backward_traces",
    "last_prologue_traces",
    "last_traces",
    "stats",
    "value_and_grad",
    "vjp",
]
