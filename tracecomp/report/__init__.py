"""Ways to see what the compiler did: reports, and views for notebooks and browsers."""

from tracecomp.ir import Trace
from tracecomp.report.checking import CheckFailed, check
from tracecomp.report.difference import diff
from tracecomp.report.explanation import explain
from tracecomp.report.listing import trace_html
from tracecomp.report.markup import styled
from tracecomp.report.memory import memory_plot
from tracecomp.report.page import overview
from tracecomp.report.picture import dataflow
from tracecomp.report.profiling import profile

__all__ = ["CheckFailed", "check", "dataflow", "diff", "explain", "memory_plot", "overview", "profile"]

Trace.render_html = lambda trace: styled(trace_html(trace))
