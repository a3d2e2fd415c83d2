"""The table of passes, the linked trace and the analysis of uses."""

import torch
from oracle import assert_same, jit, leaf
from torch.utils.checkpoint import checkpoint

import tracecomp
from tracecomp.ir import Uses
from tracecomp.runtime import pipeline
from tracecomp.runtime.passes import Pass


def test_a_new_row_runs_and_shows_in_the_history(monkeypatch):
    def sin_to_cos(trace, _passes):
        return trace.rewrite(
            lambda bsym: (bsym.args[0] - torch.pi / 2).cos() if bsym.sym.name == "sin" else None
        )

    rows = [*pipeline.PIPELINE.whole_call, Pass("swap", sin_to_cos)]
    monkeypatch.setattr(pipeline, "PIPELINE", pipeline.PIPELINE._replace(whole_call=rows))
    fn, x = jit(lambda x: x.sin()), torch.randn(3)
    assert_same(fn(x), x.sin())
    assert "cos" in next(str(trace) for trace in tracecomp.last_traces(fn) if trace.name == "swap")


def test_the_linked_trace_prints_its_parts_and_runs_alone_on_other_sizes():
    def fn(x):
        return checkpoint(torch.sin, x.exp(), use_reentrant=False).t() * x.shape[0]

    fast = jit(fn, dynamic=True, executors=["torch"])
    fast(leaf(3, 4))
    linked, x = tracecomp.last_linked_trace(fast), leaf(5, 6)
    assert "def node0(" in str(linked) and "prims.sin" in str(linked) and "size_values" in linked.signature
    assert_same(linked.python_callable()(x, [5, 6])[0], fn(x))


def test_uses_tell_where_each_value_dies():
    fn = jit(lambda x, y: (x.sin() * x).cos() + y)
    fn(torch.randn(3), torch.randn(3))
    trace = tracecomp.last_traces(fn)[0]
    uses = Uses(trace.bound_symbols, trace.outputs)
    assert uses.read_at[trace.args[0]] == [0, 1]
    assert [uses.last(bsym.output) for bsym in trace.bound_symbols] == [1, 2, 3, uses.end]
