"""explain, check, profile, torch's profiler, and the progress line."""

import io
import sys
import threading
import traceback

import pytest
import torch
import torch.nn.functional as F
from oracle import jit, leaf
from torch import nn
from torch.testing import assert_close

import tracecomp
from tracecomp.extend import Fused, FusionExecutor, OperatorExecutor, Transform, register_backward
from tracecomp.runtime import progress


def block(x, w):
    hidden = F.linear(x, w)
    active = F.gelu(hidden)
    return active.square().sum()


def line_of(offset):
    return f"test_report.py:{block.__code__.co_firstlineno + offset}"


def inputs(rows=8):
    return leaf(rows, 16), leaf(32, 16)


def rows_of(report, title):
    return next(table for table in report.tables() if table.title == title).rows


@pytest.fixture(scope="module")
def fused():
    return jit(block, executors=["cpu"], dynamic=False)


def test_explain_tells_what_was_fused_and_saved(fused):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        fused(*inputs())
    report = tracecomp.explain(fused)
    assert [row[0] for row in rows_of(report, "Fused")] == ["forward", "backward"]
    assert ("forward", "aten.mm", "torch", line_of(1), 1) in rows_of(report, "Not fused")
    assert rows_of(report, "Saved for backward") == [
        ("mm", line_of(1), "f32[8, 32]", 1, "1.0 KiB"),
        ("arguments and parameters", "", "", 2, "2.5 KiB"),
    ]
    assert sum(saved) == 3.5 * 1024
    assert {"record", "grad", "cpu executor"} <= {row[0] for row in rows_of(report, "Compile time")}


def test_explain_names_the_guard_behind_each_retrace():
    net = nn.Sequential(nn.Linear(4, 4))
    compiled = jit(net)
    compiled(torch.ones(2, 4))
    net[0].bias.requires_grad_(False)
    compiled(torch.ones(2, 4))
    ((number, cause),) = rows_of(tracecomp.explain(compiled), "Traced again")
    assert number == 2 and "self.0.bias.requires_grad" in cause


def test_explain_names_who_declined_and_why():
    compiled = jit(lambda x: x + 1, executors=["cpu"])
    compiled(torch.ones(0, 3))
    ((executor, operators, _, reason),) = rows_of(tracecomp.explain(compiled), "Declined")
    assert (executor, operators, reason) == ("cpu", "add", "a tensor is empty")


def test_reports_on_functions_with_no_trace():
    eager = tracecomp.jit(lambda x: x.numpy())
    assert "0 calls" in str(tracecomp.explain(eager))
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="ran eagerly"):
        tracecomp.check(eager, torch.ones(1))
    assert "numpy" in tracecomp.overview(eager)._repr_html_()
    with pytest.raises(TypeError, match="jit returned"):
        tracecomp.explain(block)


def test_check_passes_and_leaves_gradients_and_the_generator_alone(fused):
    args = inputs()
    state = torch.get_rng_state()
    report = tracecomp.check(fused, *args)
    assert [row[:2] for row in report.agreed] == [("forward", "cpu"), ("backward", "cpu")]
    assert args[0].grad is None and torch.equal(state, torch.get_rng_state())


def test_check_accepts_sums_that_cancel_and_writes_once():
    def f(x, total):
        total += 1
        return (x - x.mean(0)).sum(0)

    total = torch.zeros(3)
    tracecomp.check(jit(f, executors=["cpu"]), torch.randn(500, 8) + 100, total)
    assert total.tolist() == [1, 1, 1]


def _writes_to_its_argument(x, **options):
    result = F.gelu(x)
    x.zero_()
    return result


def _tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


@pytest.mark.parametrize("how", [{"like": F.gelu}, {"meta": lambda x: x.like()}])
@pytest.mark.parametrize("wrap", [lambda op: op, lambda op: lambda x: op(x * 2 / 2)])
@pytest.mark.parametrize(
    "kernel", [_tanh_gelu, lambda x: F.gelu(x).index_fill(0, torch.tensor(3), torch.nan)]
)
def test_check_catches_a_wrong_operator(kernel, wrap, how):
    mine = OperatorExecutor("mine")
    mine.register_implementation(F.gelu, wrap(mine.register_operator("fast_gelu", fn=kernel, **how)))
    with pytest.raises(
        tracecomp.CheckFailed, match=rf"(?s)mine executor .*gelu wrong in forward.*{line_of(2)}"
    ):
        tracecomp.check(jit(block, executors=[mine]), torch.randn(8, 16) / 4, leaf(32, 16))


def test_check_catches_a_few_percent_in_half_precision():
    mine = OperatorExecutor("mine")
    op = mine.register_operator("gelu", fn=lambda x: F.gelu(x) * 1.08, like=F.gelu)
    with pytest.raises(tracecomp.CheckFailed):
        tracecomp.check(jit(lambda x: op(x)), torch.randn(64, dtype=torch.bfloat16))


def test_check_catches_a_write_to_an_argument():
    mine = OperatorExecutor("mine")
    mine.register_implementation(
        F.gelu, mine.register_operator("gelu", fn=_writes_to_its_argument, like=F.gelu)
    )
    with pytest.raises(tracecomp.CheckFailed, match="argument 0, after the call"):
        tracecomp.check(jit(block, executors=[mine]), *inputs())


def test_check_catches_a_wrong_library_call():
    mine = OperatorExecutor("mine")
    product = mine.register_operator("mm", fn=lambda a, b: a @ b * 1.01, meta=lambda a, b: a @ b)
    mine.register_implementation(torch.ops.aten.mm, product)
    with pytest.raises(tracecomp.CheckFailed, match=line_of(1)):
        tracecomp.check(jit(block, executors=[mine]), *inputs())


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("factor", [1, 2])
def test_check_compares_gradient_rules(factor, direct):
    mine = OperatorExecutor("mine")
    op = mine.register_operator("sine", fn=torch.sin, meta=lambda x: x.like())
    register_backward(op)(lambda x, grad: grad * x.cos() * factor)
    mine.register_implementation(torch.sin, op)
    compiled = jit(lambda x: (op if direct else torch.sin)(x * 2), executors=[mine])
    if factor == 1:
        assert ("backward", "mine") in [row[:2] for row in tracecomp.check(compiled, leaf(4)).agreed]
    else:
        with pytest.raises(tracecomp.CheckFailed, match="wrong in backward: the gradient"):
            tracecomp.check(compiled, leaf(4))


def test_check_lists_what_has_no_reference():
    op = OperatorExecutor("mine").register_operator("mystery", fn=torch.sin, meta=lambda x: x.like())
    assert [row[2] for row in tracecomp.check(jit(lambda x: op(x)), torch.ones(3)).unchecked] == ["mystery"]


def test_check_names_the_first_wrong_fusion():
    class OffByOne(FusionExecutor):
        def compile(self, region):
            run = region.as_trace().python_callable()
            wrong = any(bsym.sym.name == "erf" for bsym in region.bound_symbols)
            return Fused(lambda *tensors: [result + wrong for result in run(*tensors)])

    with pytest.raises(tracecomp.CheckFailed, match=line_of(2)) as failure:
        tracecomp.check(jit(block, executors=[OffByOne("sloppy")]), *inputs())
    assert (failure.value.executor, failure.value.direction) == ("sloppy", "forward")


def test_profile_lists_each_step_with_its_line_and_bytes(fused):
    args = inputs()
    report = tracecomp.profile(fused, *args)
    (product,) = [row for row in report.rows if (row.direction, row.name) == ("forward", "aten.mm")]
    assert str(product.source).endswith(line_of(1))
    assert (product.calls, product.nbytes) == (1, 4 * (8 * 16 + 16 * 32 + 8 * 32))
    assert sum(row.calls for row in report.rows) == 5 and all(row.seconds > 0 for row in report.rows)
    assert "GB/s" in str(report) and "active = F.gelu(hidden)" in str(report) and args[0].grad is None


def test_reports_on_sizes_that_change():
    compiled = jit(lambda x, w: F.gelu(F.linear(x, w)), executors=["cpu"], dynamic=True)
    compiled(*inputs(5))
    assert len(tracecomp.check(compiled, *inputs(9)).agreed) == 2
    assert 4 * (7 * 16 + 16 * 32 + 7 * 32) in [
        row.nbytes for row in tracecomp.profile(compiled, *inputs(7)).rows
    ]
    assert "Saved for backward" in tracecomp.overview(compiled)._repr_html_()
    compiled(*inputs(11)).sum().backward()
    assert tracecomp.stats(compiled).cache_misses == 1


def test_kernels_appear_in_torchs_profiler_without_a_retrace(fused):
    args = inputs()
    want = torch.autograd.grad(fused(*args), args)
    misses = tracecomp.stats(fused).cache_misses
    with torch.profiler.profile() as session:
        got = torch.autograd.grad(fused(*args), args)
    traces = tracecomp.last_traces(fused)[-1], tracecomp.last_backward_traces(fused)[-1]
    kernels = {f"tracecomp::{b.sym}" for trace in traces for b in trace.bound_symbols if b.sym.is_fusion}
    assert kernels and kernels <= {event.name for event in session.events()}
    assert_close(got, want)
    assert tracecomp.stats(fused).cache_misses == misses


def test_a_traceback_shows_the_generated_line():
    mine = OperatorExecutor("mine")
    mine.register_implementation(
        torch.sin, mine.register_operator("broken", fn=lambda x: 1 / 0, like=torch.sin)
    )
    compiled = jit(lambda x: torch.sin(x), executors=[mine])
    with pytest.raises(ZeroDivisionError) as failure:
        compiled(torch.ones(2))
    assert "= mine.broken(t0)" in "".join(traceback.format_exception(failure.value))


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.named_the_pass = lambda: is_terminal, threading.Event()

    def write(self, text):
        if "Slow" in text:
            self.named_the_pass.set()
        return super().write(text)


@pytest.mark.parametrize("place", ["terminal", "notebook", "pipe"])
def test_progress_shows_only_where_a_person_watches(place, monkeypatch):
    kind = (
        type("OutStream", (Stream,), {"__module__": "ipykernel.iostream"}) if place == "notebook" else Stream
    )
    stream = kind(place == "terminal")

    class Slow(Transform):
        def transform_trace(self, trace):
            stream.named_the_pass.wait(0.5 if place == "pipe" else 60)
            return trace

    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    jit(block, transforms=[Slow()])(*inputs())
    text = stream.getvalue()
    if place == "pipe":
        assert not text
    else:
        assert "compiling block: Slow" in text and text.endswith(" \r") and "\n" not in text
