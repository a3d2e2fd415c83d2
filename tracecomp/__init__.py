"""tracecomp: a trace-and-transform compiler for PyTorch that behaves as eager mode does."""

from tracecomp.collector import collector_paused

with collector_paused():
    from tracecomp import extend
    from tracecomp.exporting import ExportError, export
    from tracecomp.report import CheckFailed, check, dataflow, diff, explain, memory_plot, overview, profile
    from tracecomp.runtime.api import (
        jit,
        last_backward_traces,
        last_linked_trace,
        last_prologue_traces,
        last_traces,
        stats,
    )
    from tracecomp.runtime.gradients import grad, value_and_grad, vjp
    from tracecomp.runtime.islands import disable
    from tracecomp.runtime.net import VerifyFailed
    from tracecomp.runtime.shortfalls import CompileError, FallbackWarning, RetraceWarning
    from tracecomp.runtime.switch import disabled
    from tracecomp.transforms.autocast import Autocast
    from tracecomp.transforms.offload import Offload
    from tracecomp.transforms.quantize import Int8Weights
    from tracecomp.transforms.stages import BudgetError

__all__ = [
    "Autocast",
    "BudgetError",
    "CheckFailed",
    "CompileError",
    "ExportError",
    "FallbackWarning",
    "Int8Weights",
    "Offload",
    "RetraceWarning",
    "VerifyFailed",
    "check",
    "dataflow",
    "diff",
    "disable",
    "disabled",
    "explain",
    "export",
    "extend",
    "grad",
    "jit",
    "last_backward_traces",
    "last_linked_trace",
    "last_prologue_traces",
    "last_traces",
    "memory_plot",
    "overview",
    "profile",
    "stats",
    "value_and_grad",
    "vjp",
]
