"""`grad`, `value_and_grad` and `vjp`, against torch.func."""

import pytest
import torch
import torch.nn.functional as F
from oracle import jit, leaf
from torch.testing import assert_close

import tracecomp


def loss(x, params, power=2):
    return (F.linear(x, params["w"], params["b"][0]).tanh() ** power).sum()


def arguments():
    return torch.randn(3, 4), {"w": torch.randn(2, 4), "b": [torch.randn(2)], "unused": torch.randn(1)}


@pytest.mark.parametrize("outer", [lambda fn: fn, jit], ids=["plain", "jitted"])
@pytest.mark.parametrize("argnums", [0, 1, (1, 0), -1], ids=str)
def test_value_and_grad(argnums, outer):
    fn = outer(tracecomp.value_and_grad(jit(loss), argnums))
    for mode in (torch.enable_grad, torch.no_grad):
        args = arguments()
        with mode():
            value, found = fn(*args, power=3)
        assert_close((found, value), torch.func.grad_and_value(loss, argnums)(*args, power=3))
        assert not value.requires_grad


def test_derivatives_of_any_order():
    fn, point = jit(lambda x: x.sin() * x), torch.tensor(0.3)
    reference = fn.__wrapped__
    for _ in range(3):
        fn, reference = tracecomp.grad(jit(fn)), torch.func.grad(reference)
        assert_close(fn(point), reference(point))


def test_nested_derivatives_are_not_confused():
    def outer(x):
        return x * tracecomp.grad(lambda y: x + y)(x) + tracecomp.grad(lambda y: x * y * y)(x)

    assert_close(tracecomp.grad(jit(outer))(torch.tensor(2.0)), torch.tensor(9.0))


def test_a_gradient_can_be_trained_through():
    x, w = torch.randn(3), leaf(3)
    found = tracecomp.grad(jit(lambda t: (t * w).sin().sum()))(x)
    assert_close(*(torch.autograd.grad(g.square().sum(), w) for g in (found, w * (x * w).cos())))


def test_vjp_can_be_called_again_and_inside_jit():
    fn = jit(lambda a, b: {"product": a * b, "index": a.argmax(), "parts": (a.exp(), b)})
    a, b = torch.randn(3), torch.randn(3)

    def pulled(a, b, seed):
        result, pull_back = tracecomp.vjp(fn, a, b)
        cotangent = {"product": seed, "index": result["index"], "parts": (seed, seed * 2)}
        return pull_back(cotangent), pull_back(cotangent)

    for run in (pulled, jit(pulled)):
        seed = torch.randn(3)
        assert_close(run(a, b, seed), [(seed * (b + a.exp()), seed * (a + 2))] * 2)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="0-dim tensor, not shape"):
        tracecomp.grad(jit(torch.sin))(torch.ones(2))
    with pytest.raises(TypeError, match=r"torch\.int64"):
        tracecomp.grad(jit(torch.sum))(torch.arange(2))
    with pytest.raises(TypeError, match="argnums=2"):
        tracecomp.grad(jit(torch.sum), 2)(torch.ones(2))
    with pytest.raises(ValueError, match="2 cotangents"):
        tracecomp.vjp(jit(torch.sin), torch.ones(2))[1]([torch.ones(2)] * 2)
