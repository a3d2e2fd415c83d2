"""Each side effect happens once per call, whether it is replayed or the call runs eagerly."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import heapq
import io
import logging
import queue
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import attempt, cached, compare, compiled, faithful, grads, jit, leaf, snap
from torch import nn


@cached
def test_stores_of_every_kind(jit):
    class Slotted:
        __slots__ = ("value",)

    class Registry:
        last = None

    holder, slotted, table, row = types.SimpleNamespace(), Slotted(), {}, [None, None]
    latest, marked, seen = None, torch.ones(1), []

    @jit
    def step(x):
        nonlocal latest
        y = x.sin()
        holder.y = slotted.value = Registry.last = table["y"] = row[1] = marked.note = latest = y

    for _ in range(4):
        x = leaf(2)
        step(x)
        stored = holder.y, slotted.value, Registry.last, table["y"], row[1], marked.note
        latest.sum().backward()
        seen.append((latest, x.grad, [item is latest for item in stored]))
    return seen


@compiled
def test_a_store_of_what_was_already_there(jit):
    """On the first call these stores change nothing. On later ones they do."""
    state, table, row = types.SimpleNamespace(done=True, last=None), {"k": 0}, [0]

    @jit
    def step(x):
        state.done, state.last, table["k"], row[0] = True, x, 0, 0
        return x + 1

    state.last = first = torch.ones(2)
    step(first)
    state.done, table["k"], row[0] = False, 5, 5
    step(second := torch.zeros(2))
    return state.done, state.last is second, table, row


@compiled
def test_deletions_and_reorderings(jit):
    @jit
    def consume(batch, order, holder):
        order.reverse()
        del holder.used
        batch["z"] = batch.pop("x") + order.pop()
        return batch

    seen = []
    for _ in range(2):
        batch, order = collections.OrderedDict(x=torch.randn(2), y=1), [torch.randn(2), 1.0, 2.0]
        holder = types.SimpleNamespace(used=1, kept=2)
        seen.append((consume(batch, order, holder) is batch, batch, order, vars(holder)))
    return seen


@cached
def test_a_list_that_only_grows(jit):
    history, names = [], collections.deque(maxlen=3)
    holder = types.SimpleNamespace(losses=[])

    @jit
    def step(x):
        history.append(x.sum())
        holder.losses.append({"mean": x.mean()})
        names.append("step")
        history.append(len(x))
        return x * 2

    return [step(torch.randn(3)) for _ in range(6)], history, holder.losses, list(names)


READS_OF_A_LOG = {
    "len": lambda log: len(log),
    "truth": lambda log: 1 if log else 2,
    "last": lambda log: (log or [7])[-1],
    "loop": lambda log: sum(item for item in log),
    "unpacked": lambda log: max(0, 0, *log),
    "through a holder": lambda log: len(str({"log": log})),
}


@pytest.mark.parametrize("name", READS_OF_A_LOG)
def test_a_list_that_grows_and_is_read(name):
    def scenario(jit):
        holder = types.SimpleNamespace(log=[])
        aliases = [holder.log]

        def direct(x):
            before = READS_OF_A_LOG[name](holder.log)
            holder.log.append(1)
            return x * before

        def aliased(x):
            before = READS_OF_A_LOG[name](aliases[0])
            holder.log.append(2)
            return x * before

        return [fn(torch.ones(1)) for fn in map(jit, (direct, aliased)) for _ in range(3)], holder.log

    compare(scenario)


@compiled
def test_a_log_that_becomes_an_alias_of_a_list_that_is_read(jit):
    holder = types.SimpleNamespace(log=[], other=[])

    @jit
    def step(x):
        holder.log.append(1)
        return x * len(holder.other)

    seen = [step(torch.ones(1)), step(torch.ones(1))]
    holder.log = holder.other
    return seen, step(torch.ones(1)), step(torch.ones(1)), holder.log


@compiled
def test_counters(jit):
    calls, holder = 0, types.SimpleNamespace(steps=0)

    @jit
    def step(x):
        nonlocal calls
        calls += 1
        holder.steps += 2
        return x * holder.steps if calls % 3 else x

    return [step(torch.ones(1)) for _ in range(7)], calls, holder.steps


@compiled
def test_state_made_on_the_first_call(jit):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", None, persistent=False)
            self.memo = collections.defaultdict(list)

        def forward(self, x):
            if self.table is None or len(self.table) < len(x):
                self.table = torch.arange(float(len(x)))
            if not hasattr(self, "mean"):
                self.register_buffer("mean", x.detach().mean())
            self.mean = 0.5 * self.mean + x.detach().mean()
            self.memo[len(x)][:] = [x]
            return x * self.table[: len(x)] - self.mean

    model = Rotary()
    fast = jit(model)
    return [fast(torch.randn(n)) for n in (2, 2, 2, 4, 2, 4)], dict(model.state_dict()), dict(model.memo)


@faithful(eager_calls=1)
def test_lazy_modules_and_parameters_made_inside(jit):
    class Grows(nn.Module):
        def forward(self, x):
            if not hasattr(self, "inner"):
                self.inner = nn.Linear(3, 2)
            return self.inner(x)

    seen = []
    for model in (nn.LazyLinear(2), Grows()):
        fast = jit(model)
        for _ in range(3):
            fast(torch.randn(2, 3)).sum().backward()
            seen.append(grads(model))
    return seen


@cached
def test_recurrent_state_keeps_its_history(jit):
    cell, holder = nn.GRUCell(2, 2), types.SimpleNamespace(h=torch.zeros(1, 2))

    @jit
    def step(x):
        holder.h = cell(x, holder.h)

    for _ in range(4):
        step(torch.randn(1, 2))
    holder.h.sum().backward()
    return grads(cell)


@compiled
def test_new_objects_are_new_on_each_call(jit):
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor
        extras: list

    @jit
    def make(x):
        shared = [1]
        result = Result(x + 1, shared)
        shared.append(result)
        return result, shared, {1, 2}, collections.Counter(a=1), copy.copy(result), x.shape, slice(1, 2)

    _, first, second = (make(torch.randn(2)) for _ in range(3))
    identities = first[1] is first[0].extras, first[1][1] is first[0], first[4].value is first[0].value
    return (
        identities,
        [a is b for a, b in zip(first[:5], second[:5])],
        second[0].value,
        second[2:4],
        second[5:],
    )


@faithful(eager_calls=12)
def test_results_that_are_hard_to_rebuild(jit):
    def lazily(x):
        yield x + 1

    def with_distribution(x):
        return torch.distributions.Normal(x, 1.0)

    def with_class(x):
        return type("Made", (), {"value": x * 2})

    readers = {
        lambda x: lambda: x * 2: lambda out: out(),
        lazily: list,
        lambda x: map(torch.sin, [x]): list,
        lambda x: {"a": x + 1}.values(): list,
        lambda x: [x + 1].pop: lambda out: out(),
        lambda x: ValueError(x * 2): lambda out: out.args,
        lambda x: slice(x * 2, None): lambda out: out.start,
        with_distribution: lambda out: out.mean,
        with_class: lambda out: out.value,
    }
    fns = [(jit(fn), read) for fn, read in readers.items()]
    return [read(fn(torch.randn(2))) for fn, read in fns for _ in range(2)]


def test_a_function_jitted_during_the_call_can_be_kept():
    holder = types.SimpleNamespace()

    @jit
    def outer(x):
        holder.scale = jit(lambda t: t * x)
        return holder.scale(x)

    for x in torch.randn(2), torch.randn(2):
        torch.testing.assert_close((outer(x), holder.scale(torch.ones(2))), (x * x, x))


def effects():
    text, pipe, array, heap = io.StringIO(), queue.SimpleQueue(), np.zeros(1), []
    event, logger = threading.Event(), logging.Logger("effects")
    variable, calls = contextvars.ContextVar("calls", default=0), []
    logger.addHandler(logging.StreamHandler(text))

    def redirected():
        with contextlib.redirect_stdout(text):
            print("hello")

    def swallowed():
        with contextlib.suppress(BaseException):
            text.write("a")
        text.write("b")

    def in_finally():
        try:
            text.write("a")
        finally:
            text.write("b")

    def count_in_array():
        array[0] += 1

    def warn():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.warn("careful", stacklevel=1)
        calls.append(len(caught))

    def observe():
        return text.getvalue(), pipe.qsize(), array.tolist(), heap, event.is_set(), variable.get(), calls

    return observe, {
        "print": redirected,
        "swallowed": swallowed,
        "finally": in_finally,
        "map": lambda: list(map(text.write, "ab")),
        "log": lambda: logger.warning("step"),
        "queue": lambda: pipe.put(1),
        "array": count_in_array,
        "heap": lambda: heapq.heappush(heap, -len(heap)),
        "event": lambda: event.set(),
        "context variable": lambda: variable.set(variable.get() + 1),
        "warning": warn,
    }


@pytest.mark.parametrize("name", effects()[1])
def test_an_effect_happens_once_per_call(name):
    def scenario(jit):
        observe, table = effects()
        effect, count = table[name], torch.zeros(1)

        @jit
        def step(x):
            count.add_(1)
            noise = torch.rand(2)
            effect()
            return x + noise

        return [snap((step(torch.randn(2)), count, observe())) for _ in range(4)]

    compare(scenario, fallback="warn")


@faithful(eager_calls=5)
def test_a_lock_is_released_when_the_rehearsal_gives_up(jit):
    lock, text = threading.Lock(), io.StringIO()

    @jit
    def guarded(x):
        with lock:
            text.write("x")
            return x + 1

    acquire = jit(lambda x: x * lock.acquire(blocking=False))
    seen = [guarded(torch.ones(1)) for _ in range(2)], lock.locked()
    return seen, [acquire(torch.ones(1)) for _ in range(3)], text.getvalue()


@faithful(eager_calls=4)
def test_modes_left_changed(jit):
    def switch_off(x):
        torch.set_grad_enabled(False)
        return x * 2

    def widen(x):
        torch.set_default_dtype(torch.float64)
        return torch.ones(1)

    seen = []
    for fn in map(jit, (switch_off, widen)):
        for _ in range(2):
            try:
                seen.append((fn(leaf(2)), torch.is_grad_enabled(), torch.get_default_dtype()))
            finally:
                torch.set_grad_enabled(True)
                torch.set_default_dtype(torch.float32)
    return seen


@compiled
def test_an_error_keeps_the_effects_before_it(jit):
    log, count = [], torch.zeros(1)

    @jit
    def step(matrix, index):
        log.append("start")
        count.add_(1)
        picked = torch.linalg.cholesky(matrix)[index]
        log.append("end")
        return picked

    calls = [(1, 0), (1, 1), (-1, 0), (1, 5), (1, 0)]
    return [snap((attempt(step, torch.eye(2) * s, torch.tensor([i])), count, log)) for s, i in calls]


@faithful(eager_calls=1)
def test_an_error_caught_inside_under_saved_tensor_hooks(jit):
    @jit
    def lookup(table, index):
        try:
            return table.exp()[index]
        except IndexError:
            return table[:1] * 2

    with torch.autograd.graph.save_on_cpu():
        return [lookup(leaf(3), torch.tensor([index])) for index in (0, 1, 7, 2)]


@faithful(eager_calls=6)
def test_a_function_with_effects_of_its_own(jit):
    forwards, backwards, count = [], [], torch.zeros(1)

    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            forwards.append(1)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            backwards.append(1)
            return grad

    class Counted(Logged):
        @staticmethod
        def forward(ctx, x):
            count.add_(1)
            return x * 2

    seen = []
    for function in (Logged, Counted):
        fn = jit(lambda x: function.apply(x).sum() * (2 if x.sum() > 0 else 3))
        for sign in (1.0, -1.0, 1.0):
            fn(leaf(2).abs() * sign).backward()
            seen.append((len(forwards), len(backwards), count.item()))
    return seen


@compiled
def test_a_forward_hook_that_keeps_activations(jit):
    net, kept = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), {}

    @jit
    def probe(x):
        handle = net[0].register_forward_hook(lambda _m, _a, out: kept.update(out=out))
        try:
            return F.relu(net(x))
        finally:
            handle.remove()

    return [snap((probe(torch.randn(2)), kept, len(net[0]._forward_hooks))) for _ in range(3)]


def test_the_profile_and_trace_hooks_are_put_back():
    def profiler(*_):
        pass

    def scenario(jit):
        tracer, text = sys.gettrace(), io.StringIO()
        sys.setprofile(profiler)
        try:
            outs = jit(lambda x: x + 1)(torch.ones(1)), jit(lambda x: x + text.write("a"))(torch.ones(1))
            return outs, sys.getprofile() is profiler, sys.gettrace() is tracer
        finally:
            sys.setprofile(None)

    compare(scenario, fallback="warn")
