"""A slice moves up through the steps that treat each row alone."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, jit

import tracecomp

WIDTH = 8


def rows_of_products(jitted):
    trace = [t for t in tracecomp.last_traces(jitted) if t.name in ("simplify", "skip unread rows")][-1]
    return [b.output.shape[-2] for b in trace.bound_symbols if b.sym.name in ("mm", "addmm", "bmm")]


def checked(fn, shape=(3, 10, WIDTH), **options):
    jitted = jit(fn, **options)
    for _ in range(2):
        inputs = torch.randn(shape), torch.randn(WIDTH, WIDTH) / 3
        got, want = jitted(*inputs), fn(*inputs)
        assert_same(got, want)
        assert got.stride() == want.stride()
    return jitted


def block(x, w):
    x = F.layer_norm(x + F.linear(x, w, w[0]), (WIDTH,), w[1], w[2])
    return x + F.gelu(x @ w)


@pytest.mark.parametrize(
    ("pick", "rows"),
    [
        (lambda h: h[:, 0], 3),
        (lambda h: h[:, -1], 3),
        (lambda h: h[:, 1::3], 9),
        (lambda h: h[:, 2:6].transpose(0, 1), 12),
        (lambda h: h[:, 2:6].flatten(0, 1), 12),
        (lambda h: h[1], 30),
        (lambda h: h.flatten(0, 1)[7:9], 30),
        (lambda h: h[:, 1:], 30),
        (lambda h: h[..., 0], 30),
        (lambda h: h[:, 0] + h[:, 1], 30),
        (lambda h: h[:, 0] + h.mean(1), 30),
        (lambda h: h.softmax(1)[:, 0], 30),
        (lambda h: h.cumsum(1)[:, -1], 30),
    ],
)
def test_products_get_only_the_rows_that_are_read(pick, rows):
    assert rows_of_products(checked(lambda x, w: pick(block(x, w)) * 2)) == [rows] * 2


def test_a_returned_slice_still_shows_all_of_its_base():
    def fn(x, w):
        return block(x, w)[:, 0]

    x, w = torch.randn(3, 10, WIDTH), torch.randn(WIDTH, WIDTH)
    assert_same(jit(fn)(x, w)._base.flatten(), fn(x, w)._base.flatten())


def test_a_strided_view_of_a_slice_reaches_the_other_rows():
    checked(lambda x, w: block(x, w)[:, 0].as_strided((4, WIDTH), (WIDTH, 1)) * 2)


def test_a_write_to_another_row_keeps_its_place():
    def fn(x, w):
        h = block(x, w)
        first = h[:, 0]
        h.mul_(h.sum(1, keepdim=True))
        return first * 2

    checked(fn)


def test_an_unread_row_still_reaches_the_weight_gradient():
    def gradient(wrap):
        x, w = torch.ones(3, 10, WIDTH), torch.ones(WIDTH, WIDTH, requires_grad=True)
        x[0, 5, 2] = torch.inf
        wrap(lambda x, w: (x @ w)[:, 0].sum())(x, w).backward()
        return w.grad

    assert_same(gradient(jit), gradient(lambda fn: fn))


def test_changing_sizes_share_a_trace():
    def fn(x, w):
        return block(x, w)[:, -1].softmax(-1)

    jitted = jit(fn, dynamic=True)
    for batch, length in ((4, 4), (3, 9), (5, 2), (2, 17)):
        inputs = torch.randn(batch, length, WIDTH), torch.randn(WIDTH, WIDTH)
        assert_same(jitted(*inputs), fn(*inputs))
    assert tracecomp.stats(jitted).cache_misses <= 2
    assert "skip unread rows" in [trace.name for trace in tracecomp.last_traces(jitted)]


def test_a_stepped_slice_serves_odd_and_even_lengths():
    def fn(x, w):
        return (x @ w)[:, ::2] * 2

    jitted = jit(fn, dynamic=True)
    for length in (6, 7):
        inputs = torch.randn(3, length, WIDTH), torch.randn(WIDTH, WIDTH)
        assert_same(jitted(*inputs), fn(*inputs))
    assert tracecomp.stats(jitted).cache_misses == 1


STEPS = [
    lambda h, old, w: h @ w,
    lambda h, old, w: F.linear(h, w, w[0]),
    lambda h, old, w: torch.addmm(old.flatten(0, 1), h.flatten(0, 1), w, beta=0.5).view(h.shape),
    lambda h, old, w: torch.bmm(h, w.expand(len(h), -1, -1)),
    lambda h, old, w: (h @ old.mT).softmax(-1) @ old,
    lambda h, old, w: h.tanh() + old,
    lambda h, old, w: h - old.mean(0),
    lambda h, old, w: h - h.amax(1, keepdim=True),
    lambda h, old, w: h * old[:, :1],
    lambda h, old, w: F.layer_norm(h, (WIDTH,)),
    lambda h, old, w: h.unflatten(-1, (2, -1)).softmax(-1).flatten(-2),
    lambda h, old, w: h.transpose(0, 1).contiguous().view(h.shape),
    lambda h, old, w: h.transpose(0, 1).contiguous().transpose(0, 1).clone().contiguous(),
    lambda h, old, w: torch.where(old > 0, h.double(), 0.5).float(),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    chance = random.Random(seed)
    shape = chance.choice([(1, 6), (4, 4), (2, 8), (8, 2), (3, 1), (8, 8)])
    steps = [(chance.choice(STEPS), chance.randrange(count + 1)) for count in range(5)]
    dim = chance.choice([dim for dim in (0, 1) if shape[dim] > 1])
    index = (slice(None),) * dim + (chance.choice([0, -1, slice(1, None, 2), slice(0, 1)]),)

    def fn(x, w):
        values = [x]
        for step, old in steps:
            values.append(step(values[-1], values[old], w))
        return (values[-1] @ w)[index] @ w

    checked(fn, (*shape, WIDTH), executors=["torch"])
