"""A function marked with `disable` runs once for each call, between compiled parts."""

import contextlib
import io
import random
import types

import pytest
import torch
from oracle import attempt, compare, compiled, faithful, grads, jit, leaf, snap
from torch import nn

import tracecomp

MARKS = {"ours": tracecomp.disable, "torch": lambda fn: torch.compiler.disable(fn)}


@pytest.mark.parametrize("mark", MARKS)
def test_it_runs_once_and_passes_gradients_on(mark):
    def scenario(jit):
        seen, inner, outer = [], nn.Linear(3, 3), nn.Linear(3, 2)

        @MARKS[mark]
        def island(x, *, scale):
            seen.append(float(x.detach().numpy().sum()))
            return {"y": inner(x) * len(seen), "gain": scale * seen[-1]}, None

        @jit
        def step(x):
            parts, _ = island(x.tanh(), scale=0.5)
            return outer(parts["y"].sin()) * parts["gain"]

        results = []
        for rows in (2, 2, 3, 4, 5, 6):
            step(x := leaf(rows, 3)).sum().backward()
            results.append((x.grad, grads(inner), grads(outer)))
        return results, seen

    (stats,) = compare(scenario)
    assert stats.cache_misses <= 3 and stats.cache_hits >= 3


def test_a_guard_after_it_does_not_repeat_its_effects():
    def scenario(jit):
        events = []

        @tracecomp.disable
        def island(x):
            print("inside", random.random())
            events.append("inside")
            return x + torch.rand(2)

        @jit
        def step(x):
            events.append("before")
            print("before", random.random())
            y = island(island(x * torch.rand(2)) * 2)
            events.append("after")
            print("after")
            return y.sin() + torch.rand(2) if y.sum() > 0 else y.cos() * random.random()

        random.seed(0)
        with contextlib.redirect_stdout(io.StringIO()) as text:
            results = [step(torch.full((2,), 1e3 * sign)) for sign in (1, 1, -1, 1, -1, -1, 1)]
        return results, events, text.getvalue(), torch.rand(1), random.random()

    (stats,) = compare(scenario)
    assert stats.cache_hits >= 4


def test_results_whose_size_or_form_changes():
    def scenario(jit):
        calls = []

        @tracecomp.disable
        def select(x):
            calls.append(len(calls))
            kept = torch.from_numpy(x.numpy()[x.numpy() > 0])
            return None if len(calls) == 6 else kept

        fn = jit(lambda x: (lambda kept: x.sum() if kept is None else kept.exp().sum())(select(x * 2)))
        return [fn(torch.randn(32)) for _ in range(14)], calls

    (stats,) = compare(scenario)
    assert stats.cache_misses <= 4


@compiled
def test_it_sees_the_stores_writes_and_modes_before_it(jit):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.steps, self.busy, self.seen = nn.BatchNorm1d(2), 0, False, []

        @tracecomp.disable
        def report(self, x):
            modes = torch.is_grad_enabled(), (x @ x.T).dtype
            self.seen.append(snap((self.steps, self.busy, self.norm.running_mean, x, modes)))

        def forward(self, x):
            self.steps, self.busy, y = self.steps + 1, True, self.norm(x)
            with torch.no_grad(), torch.autocast("cpu"):
                self.report(y)
            self.busy = False
            return y * 2

    fast = jit(block := Block())
    return [fast(torch.randn(4, 2)) for _ in range(5)], block.seen, block.busy, dict(block.state_dict())


@compiled
def test_it_sees_the_gradients_of_a_whole_step(jit):
    net, norms = nn.Linear(3, 1), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    log = tracecomp.disable(
        lambda loss: norms.append((loss.item(), (net.weight * net.weight.grad).norm().item()))
    )

    @jit
    def step(x):
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        log(loss)
        optimizer.step()
        log(net.weight.sum().detach())

    return [step(torch.randn(4, 3)) for _ in range(5)], norms, dict(net.state_dict())


@compiled
def test_a_hook_that_it_registers_runs(jit):
    seen = []
    watch = tracecomp.disable(lambda x: (x.register_hook(seen.append), x)[1])
    fn = jit(lambda x: watch(x.sin()).square().sum())
    return [fn(leaf(2)).backward() for _ in range(3)], seen


def disturbances():
    state = types.SimpleNamespace(gain=1.0, calls=0, total=torch.zeros(2))

    def on_call(number, change):
        def island(x, notes):
            state.calls += 1
            if state.calls >= number:
                change(x, notes)

        return tracecomp.disable(island)

    return state, {
        "state": on_call(1, lambda x, notes: setattr(state, "gain", state.gain * 2)),
        "state later": on_call(4, lambda x, notes: setattr(state, "gain", state.gain * 2)),
        "argument": on_call(3, lambda x, notes: x.mul_(3)),
        "list": on_call(3, lambda x, notes: notes.append(x + 1)),
        "used tensor": on_call(1, lambda x, notes: state.total.add_(1)),
        "used tensor later": on_call(4, lambda x, notes: state.total.add_(1)),
        "error": on_call(3, lambda x, notes: state.calls % 2 and 1 / 0),
    }


@pytest.mark.parametrize("name", disturbances()[1])
def test_it_may_change_what_the_compiled_code_uses(name):
    def scenario(jit):
        state, table = disturbances()
        island = table[name]

        @jit
        def step(x):
            y, notes = x.clone() * state.gain + state.total, [x]
            island(y, notes)
            return y * state.gain + notes[-1] + state.total

        return [attempt(step, torch.ones(2)) for _ in range(7)], vars(state)

    compare(scenario, fallback="warn")


@faithful(eager_calls=2)
def test_what_it_keeps_sees_a_later_write(jit):
    kept = []
    keep = tracecomp.disable(lambda x: kept.append(x))
    fn = jit(lambda x: (keep(y := x * 2), y.add_(1))[1])
    return [fn(torch.ones(2)) for _ in range(3)], kept


@compiled
def test_islands_of_a_jitted_function_that_another_calls(jit):
    calls = []
    island = tracecomp.disable(lambda x: (calls.append(1), x + len(calls))[1])
    inner = jit(lambda x: island(x).sin())
    outer = jit(lambda x: inner(x) * 2 if inner(x).sum() > 0 else x)
    return [fn(torch.randn(2)) for _ in range(6) for fn in (outer, inner)], calls


def test_a_restart_that_would_read_what_it_has_written_is_an_error():
    total, calls = torch.zeros(1), []
    island = tracecomp.disable(lambda: (calls.append(1), len(calls) > 2 and total.add_(1), None)[-1])
    fn = jit(lambda x: (y := x + total, island(), y if x.sum() > 0 else -y)[-1])
    fn(torch.ones(1)), fn(torch.ones(1))
    with pytest.raises(RuntimeError, match="has written to a tensor"):
        fn(-torch.ones(1))


def test_only_a_function_can_be_marked():
    with pytest.raises(TypeError, match="a function or a method"):
        tracecomp.disable(nn.Linear)
