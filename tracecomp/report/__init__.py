"""Ways to see what the compiler did: reports, and views for notebooks and browsers."""

from tracecomp.ir import Trace
from tracecomp.report.explanation import explain
from tracecomp.report.listing import trace_html
from tracecomp.report.markup import styled

__all__ = ["explain"]

Trace.render_html = lambda trace: styled(trace_html(trace))
