"""What is saved goes through autograd, and dies when it would in eager mode, without the cycle collector."""

import contextlib
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import attempt, cached, compare, compiled, faithful, grads, jit, leaf, no_cycle_collector
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


def memory_of(tensor):
    return weakref.ref(tensor.untyped_storage())


class Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad


def raises(x):
    raise KeyError(x.exp().shape)


def hooked(x):
    y = x.exp()
    y.register_hook(lambda grad: grad * 2)
    return y.sin()


def offloads(x):
    with save_on_cpu():
        return x.sin().cos()


LIFETIMES = {
    "saves its output": lambda x: x.exp(),
    "returns a view": lambda x: x.sin().exp()[1:],
    "writes to its input": lambda x: x.mul_(2).exp(),
    "opaque operator": lambda x: torch.linalg.matrix_exp(x.view(2, 2)),
    "function": lambda x: Passes.apply(x).exp(),
    "checkpoint": lambda x: checkpoint(torch.exp, x.sin(), use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(lambda t: t.exp(), x, use_reentrant=True),
    "save_on_cpu": offloads,
    "hook": hooked,
    "inner grad": lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
    "failed guard": lambda x: x.exp() * x.sum().item(),
    "gives up": lambda x: x.exp() * io.StringIO().write("a"),
    "gives up in an operator": lambda x: x.exp() * x.detach().numpy().sum(),
    "gives up at the end": lambda x: (y := x.exp(), iter([y]))[1],
    "raises": raises,
    "operator raises": lambda x: x.exp() @ torch.ones(9),
    "raises on data": lambda x: x.exp()[(x.detach() * 0).long() + 9],
}


@pytest.mark.parametrize("name", LIFETIMES)
@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_nothing_waits_for_the_cycle_collector(name):
    fn = jit(LIFETIMES[name], fallback="warn")
    with contextlib.suppress(KeyError, RuntimeError, IndexError):
        LIFETIMES[name](leaf(4) * 2)  # Torch's first checkpoint imports modules, which keep its frames.
    with no_cycle_collector():
        for _ in range(3):
            x, y = leaf(4) * 2, None
            with contextlib.suppress(KeyError, RuntimeError, IndexError):
                y = fn(x)
            refs = [memory_of(t) for t in (x, y) if isinstance(t, torch.Tensor)]
            del x, y
            assert all(ref() is None for ref in refs)


@compiled
def test_objects_passed_in_are_not_kept(jit):
    class Batch:
        def __init__(self):
            self.x = torch.randn(3)
            self.history = [self.x + 1]

        def scale(self, t):
            return t * self.x

    fn, seen = jit(lambda batch, method, closure: closure(method(batch.x)) + batch.history[0]), []
    with no_cycle_collector():
        for _ in range(2):
            batch = Batch()
            fn(batch, batch.scale, lambda t, x=batch.x: t + x)
            refs = weakref.ref(batch), memory_of(batch.x)
            del batch
            seen.append([ref() is None for ref in refs])
    return seen


@compiled
def test_replaced_state_is_not_kept(jit):
    net, seen = nn.Sequential(nn.Linear(2, 2)), []
    fast = jit(net)
    with no_cycle_collector():
        for _ in range(2):
            fast(torch.randn(2)).sum().backward()
            old = memory_of(net[0].weight)
            net[0] = nn.Linear(2, 2)
            seen.append(old() is None)
    return seen


@cached
def test_saved_tensors_are_released_during_backward(jit):
    """When the first layer's gradient arrives, nothing that later layers saved is left."""
    net = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.Tanh())))
    fast, seen = jit(net), []
    with no_cycle_collector():
        for _ in range(2):
            refs, x = [], leaf(2, 4)

            def pack(tensor):
                refs.append(memory_of(stored := tensor.detach().clone()))
                return stored

            x.register_hook(lambda _: seen.append(sum(ref() is not None for ref in refs)))
            with saved_tensors_hooks(pack, lambda t: t):
                loss = fast(x).sum()
            loss.backward()
    return seen


UNPACKERS = {
    "transposed": lambda t: t.mT.contiguous().mT if t.ndim > 1 else t,
    "with gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "offset": lambda t: torch.cat([t.flatten()] * 2)[t.numel() :].view(t.shape),
}


@pytest.mark.parametrize("name", UNPACKERS)
def test_an_unpack_hook_may_return_other_strides(name):
    def scenario(jit):
        net = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.ReLU(), nn.Dropout(0.2), nn.Linear(6, 2))
        fast = jit(net)  # Eager mode's layer norm misreads statistics with gaps, so it gets none.
        with saved_tensors_hooks(torch.Tensor.detach, torch.clone if fast is net else UNPACKERS[name]):
            loss = fast(leaf(2, 3, 4)).square().sum()
        loss.backward()
        return grads(net)

    compare(scenario)


@compiled
def test_second_derivatives_under_hooks_and_checkpoint(jit):
    fn, seen = jit(lambda x, w: F.layer_norm((x @ w).tanh(), (3,)).exp().sum()), []
    for recompute in (True, False):
        x, w = leaf(2, 3), leaf(3, 3)
        with save_on_cpu():
            loss = checkpoint(fn, x, w, use_reentrant=False) if recompute else fn(x, w)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        slope.square().sum().backward()
        seen.append((x.grad, w.grad))
    return seen


@compiled
def test_recomputation_finds_the_same_trace(jit):
    """Between forward and backward, newer traces are made for other values."""
    fn = jit(lambda t: t.exp().sin() if t.sum() > 0 else t.tanh() * t)
    inputs = [torch.full((3,), value, requires_grad=True) for value in (1.0, -1.0, 0.5)]
    sum(checkpoint(fn, x, use_reentrant=False).sum() for x in inputs).backward()
    return [x.grad for x in inputs]


@cached
def test_retain_graph_and_version_checks(jit):
    fn, seen = jit(lambda x, w, bias: (x * w + bias).exp()), []
    for changed in ("x", "w", "bias", "out", None):
        x, w, bias = leaf(3) + 0, leaf(3), leaf(3) + 0
        out = fn(x, w, bias)
        loss = out.sum()
        loss.backward(retain_graph=True)
        if changed:
            {"x": x, "w": w, "bias": bias, "out": out}[changed].detach().mul_(2)
        seen.append((attempt(loss.backward), w.grad.clone(), attempt(loss.backward)))
    return seen


@faithful(eager_calls=1)
def test_hooks_opened_inside(jit):
    def forward(x):
        with saved_tensors_hooks(lambda t: t.detach().round(), lambda t: t):
            return x.sin().square().sum()

    x = leaf(3)
    jit(forward)(x).backward()
    return x.grad


def test_the_rehearsal_does_not_hold_activations():
    def chain(x):
        refs = []
        for _ in range(6):
            x = x.sin()
            refs.append(weakref.ref(x))
        return x, sum(ref() is not None for ref in refs)

    assert jit(chain)(leaf(3))[1] == 1
