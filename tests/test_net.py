"""The net catches a tracer that has missed something. Each test here first makes it miss."""

import types

import pytest
import torch
from oracle import assert_same, jit
from torch import nn

import tracecomp
from tracecomp.ops import prims
from tracecomp.tracer.watching.source import Source


@pytest.fixture
def drop_guards(monkeypatch):
    """Leaves out of each prologue the guards whose line holds the given text."""

    def drop(text):
        def as_trace(self, *parts):
            lines = [line for entry in self.statements for line in ([entry] if type(entry) is str else entry)]
            self.statements = [line for line in lines if not (": return " in line and text in line)]
            return plain(self, *parts)

        monkeypatch.setattr(Source, "as_trace", as_trace)

    plain = Source.as_trace
    return drop


def test_a_new_trace_with_other_values_than_its_rehearsal_is_not_used(monkeypatch):
    monkeypatch.setattr(prims.sin, "fn", torch.cos)

    def fn(x):
        return x.sin() + torch.rand(4) / 100

    fast, x, seen = jit(fn, executors=["torch"], fallback="warn"), torch.arange(4.0), []
    with pytest.warns(tracecomp.FallbackWarning, match=rf"rehearsal.*py:{fn.__code__.co_firstlineno + 1}"):
        for run in (fast, fn):
            torch.manual_seed(0)
            seen.append([run(x), run(x + 1)])
    assert_same(*seen)


def test_a_wrong_trace_that_has_already_written_says_so(monkeypatch):
    monkeypatch.setattr(prims.sin, "fn", torch.cos)
    fast, x = jit(lambda x: x.add_(1).sin(), executors=["torch"], fallback="warn"), torch.zeros(3)
    with pytest.warns(tracecomp.FallbackWarning, match="may be wrong"):
        fast(x)
    assert_same((fast(x), x), (torch.full((3,), 2.0).sin(), torch.full((3,), 2.0)))


def test_rounding_that_a_program_magnifies_is_no_difference():
    def fn(x):
        return (x - x.mean()).sum() * 1e9, (x.softmax(0).sum() - 1).sign(), torch.empty(50)

    for seed in range(5):
        torch.manual_seed(seed)
        jit(fn, executors=["cpu"])(torch.randn(1000))


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (lambda x, state: x * state.flag, r"goes on with .*\[1\].*net.py:\d+, but the function with .*\[2\]"),
        (lambda x, state: x + 1 if state.flag == 1 else x.detach() + 1, "goes on with add.*with detach"),
        (lambda x, state: {"count": state.flag}, r"the result\['count'\] is 1, but the function gives 2"),
        (lambda x, state: setattr(state, "copy", state.flag), r"\.copy is 1, but the function gives 2"),
        (lambda x, state: state.flag == 1 or state.log.append(3), "is True, but the function gives None"),
        (lambda x, state: state.flag == 1 or x.numpy(), "numpy"),
    ],
)
def test_verify_reports_a_missing_guard(body, report, drop_guards):
    drop_guards("flag")
    fast, state = jit(body, verify=3), types.SimpleNamespace(flag=1, log=[], copy=1 - 1)
    for _ in range(2):
        fast(torch.ones(2), state)
        state.copy = 0
    state.flag = 2
    with pytest.raises(tracecomp.VerifyFailed, match=report):
        fast(torch.ones(2), state)


def test_verify_reports_values_with_their_line_and_stops_after_n_calls(drop_guards):
    drop_guards("flag")

    def fn(x, state):
        return x * state.flag

    for calls in (1, 2):
        fast, state = jit(fn, verify=calls, dynamic=True), types.SimpleNamespace(flag=1)
        fast(torch.ones(2), state)
        state.flag = 2
        if calls == 1:
            assert fast(torch.ones(3), state)[0] == 1
    with pytest.raises(
        tracecomp.VerifyFailed, match=rf"has 1 .* gives 2 .*py:{fn.__code__.co_firstlineno + 1}"
    ):
        fast(torch.ones(3), state)


def test_verify_changes_nothing_in_a_training_step():
    def train(jit):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))
        optimizer, losses = torch.optim.Adam(net.parameters()), []

        @jit
        def step(x):
            optimizer.zero_grad()
            (loss := net(x).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())

        for rows in (4, 4, 4, 5, 6):
            step(torch.randn(rows, 3))
        return losses, net.state_dict(), torch.rand(())

    assert_same(train(lambda fn: jit(fn, verify=10)), train(lambda fn: fn))


def test_verify_takes_a_number_of_calls():
    with pytest.raises(ValueError, match="number of calls"):
        tracecomp.jit(torch.sin, verify=-1)


def test_verify_tells_another_branch_from_another_spelling(drop_guards):
    def fn(x, state):
        if state.flag:
            x = x + 0 * x.sin()
        return x ** (x.shape[0] // 2)

    drop_guards("flag")
    fast, state = jit(fn, verify=5, dynamic=True), types.SimpleNamespace(flag=False)
    fast(torch.ones(3), state), fast(torch.ones(4), state)
    state.flag = True
    with pytest.raises(
        tracecomp.VerifyFailed, match=rf"only the function .*:{fn.__code__.co_firstlineno + 2}"
    ):
        fast(torch.ones(4), state)
