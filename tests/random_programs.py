"""Seeded random programs of primitives, and a comparison of any fusion executor with the torch executor."""

import math
import random

import torch

from tracecomp.executors.base import ClaimLog
from tracecomp.executors.torch_executor import torch_executor
from tracecomp.ir import Builder, Proxy, Symbol, Trace, layout, verify
from tracecomp.ops import lang, prims
from tracecomp.transforms.dce import dce

# Stands for a library call: it ends regions, and changes values so that a wrong order shows.
opaque = Symbol("opaque", lambda a: a * 0.5, lambda a: a.like())

SMALL_SHAPES = [(6, 8), (4, 6, 10), (3, 5, 7), (2, 3, 4, 6), (48,), (12, 12), (5, 33), (8, 3), (), (2, 1, 20)]
LARGE_SHAPES = [(300, 260), (6, 9000), (70001,), (8, 20, 24, 18), (20000, 3), (40, 5, 300), (2, 150, 2, 130)]


def build_trace(fn, *tensors):
    """The flat trace of `fn`, which is called on proxies."""
    with Builder() as builder:
        args = [Proxy.describing(tensor) for tensor in tensors]
        output = fn(*args)
    bsyms = [leaf for bsym in builder.bound_symbols for leaf in bsym.leaves()]
    return dce(Trace(args, bsyms, output, names=builder.names))


def claim(executor, trace, log=None):
    claimed = executor.claim(trace, log or ClaimLog())
    verify(claimed)
    return claimed


def run(trace, tensors):
    """The trace's results on copies of `tensors`, followed by those copies."""
    copies = [prims.run_copy(tensor, tensor.stride()) for tensor in tensors]
    results = torch_executor.claim(trace, ClaimLog()).python_callable()(*copies)
    return [*(results if isinstance(results, (tuple, list)) else [results]), *copies]


def compare(claimed, trace, tensors, **tolerances):
    for got, want in zip(run(claimed, tensors), run(trace, tensors), strict=True):
        torch.testing.assert_close(got, want, equal_nan=True, **tolerances)
        assert got is None or layout.same_layout(want.shape, got.stride(), want.stride())


def random_program(seed, shapes=SMALL_SHAPES, steps=14, dtype=torch.float64):
    """A trace and its inputs. Values stay near 1, so that rounding errors stay small."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = rng.choice(shapes)

    def tensor():
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
        gap = rng.choice((1, 1, 1, 1, 2))
        strides = [stride * gap for stride in layout.strides_in_order(shape, list(order))]
        return prims.run_copy(torch.randn(shape, generator=generator, dtype=dtype), strides)

    tensors = [tensor() for _ in range(3)]
    return build_trace(lambda *args: _Program(rng, args).build(steps), *tensors), tensors


class _Program:
    def __init__(self, rng, args):
        self.rng, self.args, self.values = rng, args, list(args)
        self.limit = 4 * max(args[0].numel(), 50)

    def build(self, steps):
        moves = [self.binary] * 4 + [self.unary, self.normalize, self.reduce] * 2
        moves += [
            self.reshape,
            self.permute,
            self.narrow,
            self.cat,
            self.gather,
            self.mask,
            self.outer,
            opaque,
        ]
        moves += [self.roll, lang.contiguous]
        for _ in range(steps):
            value = self.rng.choice(moves)(self.pick())
            if value.numel() <= self.limit:
                self.values.append(value)
        outputs = [self.values[-1], *self.rng.sample(self.values, 3)]
        if self.rng.random() < 0.2:
            prims.require(self.pick() < 1e30, ValueError, "too large")
        if self.rng.random() < 0.35:
            self.write()
        return outputs

    def write(self):
        destinations = [
            self.narrow(a) if self.rng.random() < 0.3 else a for a in self.rng.sample(self.args, 2)
        ]
        for destination, value in [(each, self.partner(each) + 0.5) for each in destinations]:
            prims.copy_(destination, value)

    def pick(self):
        return self.rng.choice(self.values[-4:] if self.rng.random() < 0.7 else self.values)

    def partner(self, a):
        """Some value in the shape of `a`."""
        other = self.rng.choice([value for value in self.values if value.numel() == a.numel()] or [a])
        if other.shape == a.shape[::-1] and self.rng.random() < 0.5:
            return lang.permute(other, reversed(range(a.ndim)))
        return lang.reshape(other, a.shape)

    def dims(self, a):
        return [dim for dim in range(a.ndim) if self.rng.random() < 0.5] or list(range(a.ndim))[-1:]

    def unary(self, a):
        return self.rng.choice((prims.tanh, prims.sin, prims.sigmoid, prims.neg, lambda a: a * 0.75 + 0.25))(
            a
        )

    def binary(self, a):
        return self.rng.choice((lang.add, lang.sub, lang.mul, lang.maximum))(a, self.partner(a))

    def reduce(self, a):
        if self.rng.random() < 0.6:
            return lang.mean(a, self.dims(a))
        return lang.reduce(self.rng.choice((prims.amax, prims.amin)), a, self.dims(a))

    def normalize(self, a):
        return a - prims.tanh(self.reduce(self.partner(a)))

    def reshape(self, a):
        sizes, left = [], a.numel()
        for _ in range(self.rng.randrange(3)):
            sizes.append(self.rng.choice([n for n in range(1, min(left, 400) + 1) if left % n == 0]))
            left //= sizes[-1]
        return lang.reshape(a, self.rng.sample([*sizes, left], len(sizes) + 1))

    def permute(self, a):
        return lang.permute(a, self.rng.sample(range(a.ndim), a.ndim))

    def narrow(self, a, dim=None):
        if not a.ndim:
            return a
        dim = self.rng.randrange(a.ndim) if dim is None else dim
        start, step = (
            self.rng.choice((0, a.shape[dim] // 2, self.rng.randrange(a.shape[dim]))),
            self.rng.choice((1, 1, 2)),
        )
        most = math.ceil((a.shape[dim] - start) / step)
        return lang.narrow(a, dim, start, self.rng.choice((most, self.rng.randint(1, most))), step)

    def cat(self, a):
        if not a.ndim:
            return a
        dim = self.rng.randrange(a.ndim)
        pieces = [self.narrow(self.partner(a), dim), a, self.narrow(lang.full_like(a, 0.5), dim)]
        return lang.cat(self.rng.sample(pieces, self.rng.choice((2, 3))), dim)

    def roll(self, a):
        if not a.ndim:
            return a
        dim = self.rng.randrange(a.ndim)
        half = a.shape[dim] // 2
        return lang.cat([-lang.narrow(a, dim, half, a.shape[dim] - half), lang.narrow(a, dim, 0, half)], dim)

    def gather(self, a):
        if not a.ndim:
            return a
        dim = self.rng.randrange(a.ndim)
        index = lang.fmod(lang.positions(a, self.rng.randrange(a.ndim)) * 7, a.shape[dim] + 2) - 1
        return prims.gather(a, dim, self.narrow(lang.expand(index, a.shape), dim))

    def mask(self, a):
        return lang.where(lang.positions(a, 0) <= lang.positions(a, a.ndim - 1), a, -1.0) if a.ndim else a

    def outer(self, a):
        row = self.reduce(self.pick())
        return lang.reshape(a, (*a.shape, 1)) * lang.reshape(row, (row.numel(),)) if a.ndim < 4 else a
