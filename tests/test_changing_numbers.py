"""Python's own arithmetic on sizes and numbers that change: it settles, and raises where eager mode does."""

import functools
import math
import types
from math import sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, attempt, jit, leaf

import tracecomp

TABLE = torch.linspace(0, 1, 200).view(50, 4)


def traces_for(fn, calls, **options):
    fast = jit(fn, **options)
    for args in calls:
        outcomes = []
        for each in (fast, fn):
            torch.manual_seed(0)
            outcomes.append(attempt(each, *args))
        assert_same(*outcomes)
    assert not tracecomp.stats(fast).eager_calls
    return tracecomp.stats(fast).cache_misses


def counted(x):
    return x.ne(0).sum()


SETTLE = {
    "len": lambda x, n, p: x / len(x) + len([x, x]),
    "int": lambda x, n, p: x[: int(len(x) * 0.7)] * int(n * p) + int(counted(x)) + int("3"),
    "float": lambda x, n, p: x * float(n) / float(x.abs().max()),
    "math": lambda x, n, p: x * math.cos(math.pi * n / 40) / sqrt(len(x)) + math.log(p, 2) * math.ceil(p),
    "math on a tensor": lambda x, n, p: x * math.exp(x.mean()) if math.isfinite(x.sum()) else x,
    "round and abs": lambda x, n, p: x * round(p * n) + abs(p - 0.3) + round(p, 1),
    "min and max": lambda x, n, p: x * max(0.0, x.mean().item()) + min(p, 0.35, 1 / n),
    "powers": lambda x, n, p: x.abs() ** (p + 3) * (1 - 0.9**n) * n**-1,
    "type": lambda x, n, p: x * n if type(len(x)) is int and {float: True}.get(type(p)) else x,
    "int beside isinstance": lambda x, n, p: x * int(n) if isinstance(n, (int, float)) else x,
    "tolist": lambda x, n, p: x.flatten().split((counted(x) // 4 * torch.tensor([1, 3])).tolist()),
    "a subscript in a tensor": lambda x, n, p: TABLE[counted(x) // 4] + TABLE[None, ..., n, :] + x,
    "a bound in a tensor": lambda x, n, p: TABLE[: counted(x) // 4] * x,
    "a tensor of numbers": lambda x, n, p: (
        torch.tensor([len(x), n]),
        torch.as_tensor([n, p]),
        torch.tensor(p),
    ),
    "dropout": lambda x, n, p: (
        F.dropout(x.t(), p),
        F.dropout1d(x[None], p),
        F.dropout(x + 1, p, inplace=True),
    ),
    "noise": lambda x, n, p: torch.empty_like(x).normal_(0, p) + torch.randn(x.shape),
    "half precision": lambda x, n, p: x.bfloat16() * p / n,
    "int32": lambda x, n, p: x.int() + n,
    "lists of tensors": lambda x, n, p: torch._foreach_mul([x, x], [p, 1 - p]),
    "a running average": lambda x, n, p: (F.batch_norm(x, m := x[0] * 0, x[1] * 0, None, None, True, p), m),
}


@pytest.mark.parametrize("name", SETTLE)
def test_two_traces_serve_all_values(name):
    calls = [(torch.randn(3 + 2 * step, 4), 2 + step, 0.6 - step / 10) for step in range(6)]
    assert traces_for(SETTLE[name], calls) == 2


RAISE = {
    "an unused root": (lambda x, p: (math.sqrt(p), x + 1)[1], (4.0, 9.0, -1.0)),
    "an unused root of data": (lambda x, p: (math.sqrt((x.sum() * p).item()), x + 1)[1], (4.0, 9.0, -1.0)),
    "an unused power": (lambda x, p: (10.0**p, x + 1)[1], (4.0, 9.0, 400.0)),
    "a caught error": (lambda x, p: x * len(str(attempt(lambda: math.log(p) * 0))), (-4.0, -9.0, 2.0)),
    "an integer divisor": (lambda x, n: x.long() % n, (3, 2, 0)),
    "a bound beyond the dtype": (lambda x, p: x.half().clamp(max=p), (0.5, 0.25, 1e5)),
    "a negative size": (lambda x, n: (torch.zeros(n), x + 1)[1], (3, 4, -2)),
    "a position": (lambda x, n: (x[:1][n - 3], x + 1)[1], (2, 3, 4)),
    "an unused product": (lambda x, n: (x @ x[:n].t().t(), x + 1)[1], (3, 4, 2)),
    "an unused topk": (lambda x, n: (x.topk(n), x + 1)[1], (2, 3, 5)),
    "sections": (lambda x, n: x.split([2, n])[0] + 1, (3, 2, 1)),
    "an odd width": (lambda x, n: F.glu(x.repeat(1, 3)[:, :n]), (4, 6, 7)),
}


@pytest.mark.parametrize("name", RAISE)
def test_an_error_for_some_values_is_raised_for_them(name):
    fn, values = RAISE[name]
    fast, x = jit(fn, fallback="warn"), torch.ones(4, 4)
    assert attempt(fn, x, values[1]) is not None
    for value in values:
        assert_same(attempt(fast, x, value), attempt(fn, x, value))
    assert name == "a caught error" or isinstance(attempt(fn, x, values[-1]), str)


def test_a_loop_on_a_changing_number_gives_a_short_trace():
    def anneal(x, noise, count):
        for _ in range(60):
            noise, count = noise - 0.01 * noise, count - count // 50
        return x * noise + count

    fast = jit(anneal)
    for noise, count in ((2.0, 900), (3.0, 1000), (4.0, 1100)):
        assert_same(fast(torch.ones(2), noise, count), anneal(torch.ones(2), noise, count))
    assert tracecomp.stats(fast).cache_misses == 2
    assert len(tracecomp.last_traces(fast)[-1].python()) < 10_000


def test_the_classes_stay_themselves_wherever_code_compares_them():
    def is_plain(value):
        return type(value) is int

    def fn(x):
        return x * len(x) * is_plain(3) + torch.ones(1, dtype=float) * float(len(x))

    traces_for(fn, [(torch.ones(rows),) for rows in (2, 3, 4)])
    assert globals().keys().isdisjoint({"int", "float", "len", "type"})


def test_a_type_that_is_asked_for_out_of_sight_keeps_sizes_static():
    fn = lambda x: x * (2 if int in map(type, x.shape) else 3)
    assert traces_for(fn, [(torch.ones(rows),) for rows in (2, 3, 4)]) == 3


def test_numpy_pins_only_the_size_that_it_is_given():
    calls = [(torch.ones(rows, columns),) for rows, columns in ((2, 5), (3, 6), (4, 6))]
    assert traces_for(lambda x: x * np.sqrt(x.shape[1]), calls) == 2


def test_a_cache_with_a_way_round_it_is_not_filled_with_symbolic_sizes():
    @functools.lru_cache(8)
    def recipe(shape):
        return [shape[0], 2, shape[1] // 2]

    def split(x):
        try:
            return x.view(recipe(x.shape))
        except TypeError:
            return x.view(recipe.__wrapped__(x.shape))

    fast = jit(split)
    for rows in range(3, 9):
        assert fast(torch.ones(rows, 8)).shape == (rows, 2, 4)
    assert (tracecomp.stats(fast).cache_misses, recipe.cache_info().currsize) == (2, 1)


def test_cond_takes_a_trace_for_each_branch_and_gives_zeros_for_what_the_other_uses():
    fast = jit(lambda x, y: torch.cond(x.sum() > 0, lambda x, y: x.sin(), lambda x, y: x * y, (x, y)))
    for sign in (1, -1, 1, -1):
        x, y = (sign * torch.rand(3)).requires_grad_(), leaf(3)
        got = torch.autograd.grad(fast(x, y).sum(), (x, y))
        assert_same(got, (x.cos().detach(), torch.zeros(3)) if sign > 0 else (y.detach(), x.detach()))
    assert tracecomp.stats(fast).cache_misses == 2


def test_cond_is_refused_if_the_other_branch_may_hold_parameters():
    held = types.SimpleNamespace(weight=leaf(3))
    fast = jit(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * held.weight, (x,)))
    with pytest.raises(tracecomp.CompileError, match="not among the operands"):
        fast(torch.ones(3))
    with torch.no_grad():
        assert_same(fast(-torch.ones(3)), -held.weight)


def test_a_numpy_number_beside_a_changing_one_keeps_its_dtype():
    tenth = np.float64(0.1)
    traces_for(lambda n: torch.tensor([n, tenth]), [(2,), (3,), (4,)])
