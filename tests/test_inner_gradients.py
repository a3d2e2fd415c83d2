"""A backward inside the jitted function: one step of the trace, which the grad transform expands."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, attempt, cached, compare, compiled, faithful, grads, jit, leaf, snap
from test_autograd import FUNCTIONS, SMOOTH, SPELLED_OUT
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import tracecomp
from tracecomp.extend import OperatorExecutor, Transform, register_augmented_forward, register_backward


def small_net():
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Dropout(0.2), nn.GELU(), nn.Linear(4, 2))


def test_it_is_one_step_until_it_is_expanded():
    fn = jit(lambda x: grad(F.layer_norm(x, (4,)).sin().sum(), x)[0], executors=["torch"])
    fn(leaf(3, 4))
    recorded, *_, last = tracecomp.last_traces(fn)
    assert [b.sym.name for b in recorded.bound_symbols].count("grad") == 1
    assert "cos" not in recorded.python(3) and "backward" not in str(last) and "cos" in str(last)
    x = leaf(3, 4)
    assert_same(recorded.python_callable()(x)[0], fn(x))


@pytest.mark.parametrize("name", SMOOTH)
def test_two_derivatives_inside_and_a_third_outside(name):
    def scenario(jit):
        def twice(*args):
            value = (SPELLED_OUT if fn is twice else {}).get(name, SMOOTH[name])(*args)
            for _ in range(2):
                slopes = grad(value.sin().sum(), args, create_graph=True)
                value = slopes[0].cos().mean() + slopes[1].sin().mean()
            return value, slopes

        fn, args = jit(twice), (leaf(3, 4, dtype=torch.float64), leaf(4, 4, dtype=torch.float64))
        value, slopes = fn(*args)
        return slopes, grad(value, args)

    compare(scenario, executors=["torch"])


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"mark_dirty on a view"}))
def test_after_a_function(name):
    def scenario(jit):
        fn = jit(lambda x, w: grad(FUNCTIONS[name](x, w).sin().sum(), (x, w), allow_unused=True))
        return [fn(leaf(3), leaf(3)) for _ in range(2)], torch.rand(1)

    assert compare(scenario, executors=["torch"])[0].cache_hits == 1


@faithful(eager_calls=6)
def test_a_functions_backward_with_effects_or_changing_nones(jit):
    log, tally = [], torch.zeros(())

    def with_backward(rule):
        class Custom(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, g: rule(g))

        return jit(lambda x, c: grad((Custom.apply(x) * c).sum(), x, allow_unused=True))

    rules = lambda g: log.append(1) or g, lambda g: g * tally.add_(1), lambda g: g if g.sum() > 0 else None
    scales = [torch.full((2,), sign) for sign in (-1.0, 1.0, -1.0)]
    return [[fn(leaf(2), c) for c in scales] for fn in map(with_backward, rules)], log, tally


@pytest.mark.parametrize("reentrant", [False, True])
def test_after_checkpoints(reentrant):
    def scenario(jit):
        net, seen = small_net(), []
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

        @jit
        def step(x):
            hidden = checkpoint(net[1:4], net[0](x), use_reentrant=reentrant)
            loss = checkpoint(net[4], hidden, use_reentrant=reentrant).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        seen = [step(torch.randn(5, 3)) for _ in range(2)]
        return seen, list(net.parameters()), torch.rand(1)

    assert compare(scenario)[0].cache_hits == 1


@faithful(eager_calls=4)
def test_reentrant_checkpoints_keep_their_quirks(jit):
    w = leaf(3)
    blocks = (
        lambda t: [t * w],
        lambda t: t * (1 + torch.is_grad_enabled()),
        lambda t: (t.sin(), w.detach() * 2),
    )
    fns = [jit(lambda x, block=block: checkpoint(block, x, use_reentrant=True)) for block in blocks]
    partial = jit(lambda x: grad(checkpoint(torch.sin, x, use_reentrant=True).sum(), x))
    return [snap(fn(leaf(3))) for fn in fns], attempt(partial, leaf(3))


def test_sizes_stay_symbolic():
    def scenario(jit):
        net = small_net()

        @jit
        def step(x):
            x = x.clone().requires_grad_()
            (slope,) = grad(net(x).square().sum(), x, create_graph=True)
            net.zero_grad()
            (slope.norm(dim=1) - 1).square().mean().backward()
            return slope.detach()

        return [(step(torch.randn(rows, 3)), grads(net)) for rows in range(3, 8)]

    assert compare(scenario)[0].cache_misses == 2


@compiled
def test_accumulation_unused_inputs_and_several_roots(jit):
    a, b, unused = leaf(2, 3), leaf(3, 2).detach().T.requires_grad_(), leaf(1)

    @jit
    def step(x):
        y = (a * x + b).tanh()
        torch.autograd.backward([y, y.sum(), a], [x, None, x], retain_graph=True)
        y.mean().backward(inputs=[b], retain_graph=True)
        return grad(y.sum(), (y, unused, b), materialize_grads=True), grad(a.sum(), unused, allow_unused=True)

    seen = [snap((step(torch.randn(2, 3)), a.grad, b.grad)) for _ in range(3)]
    return seen, unused.grad, b.grad.stride()


@cached
def test_a_freed_graph_stays_freed_and_the_rest_lives(jit):
    @jit
    def step(x, w):
        hidden = (x * w).sin()
        loss, plain = hidden.exp().sum(), (w + 1).sum()
        grad(loss, hidden), grad(plain, w)
        return loss, loss[None], hidden, plain

    seen = []
    for _ in range(2):
        w = leaf(3)
        results = step(torch.randn(3), w)
        seen.append((snap(results), [attempt(lambda r=r: r.sum().backward()) for r in results], w.grad))
    return seen


@cached
def test_hooks_on_intermediates_run_inside_the_trace(jit):
    @jit
    def step(x, w, store):
        first = (x * w).tanh()
        second = first.exp() + first
        mask = x > 0
        first.register_hook(lambda g: store.update(first=g))
        first.register_hook(lambda g: g * mask)
        first.retain_grad()
        second.register_hook(lambda g: g.clamp(-1, 1) + torch.rand(3))
        second.register_hook(lambda g: g * 0).remove()
        second.square().sum().backward()
        return first.grad

    seen = []
    for _ in range(2):
        w, store = leaf(3), {}
        seen.append((step(torch.randn(3), w, store), w.grad, store))
    return seen


@compiled
def test_hooks_on_parameters_and_modules(jit):
    net, log, seen = small_net(), [], []
    step = jit(lambda x: net(x).square().sum().backward())

    def update(parameter):
        with torch.no_grad():
            parameter -= 0.1 * parameter.grad
        parameter.grad = None

    for add in (
        lambda: None,
        lambda: net[0].weight.register_hook(lambda g: log.append(g.sum()) or g * 2),
        lambda: [p.register_post_accumulate_grad_hook(update) for p in net[4].parameters()],
        lambda: net[1].register_full_backward_hook(lambda _, gin, gout: (gin[0] + gout[0],)),
        lambda: net[3].register_full_backward_pre_hook(lambda _, gout: (gout[0].flip(0),)),
    ):
        add()
        for _ in range(2):
            step(torch.randn(5, 3))
            seen.append(snap((grads(net), list(net.parameters()))))
    return seen, log


def test_transforms_and_gradient_rules_apply():
    executor = OperatorExecutor("mine")
    sine = executor.register_operator("sine", fn=torch.sin, like=torch.sin)
    register_augmented_forward(sine)(lambda x: (sine(x), (x.cos(),)))
    register_backward(sine)(lambda slope, g: 3 * g * slope)
    executor.register_implementation(torch.sin, sine)

    class TanhToSin(Transform):
        def transform_trace(self, trace):
            return trace.rewrite(lambda bsym: torch.sin(bsym.args[0]) if bsym.sym.name == "tanh" else None)

    x, options = leaf(4), {"transforms": [TanhToSin()], "executors": [executor]}
    for fn in (lambda x: grad(torch.tanh(x).sum(), x)[0], tracecomp.grad(lambda x: torch.tanh(x).sum())):
        assert_same(jit(fn, **options)(x).detach(), 3 * x.detach().cos())
    assert_same(jit(lambda x: grad(sine(x).sum(), x)[0], executors=[executor])(x), 3 * x.detach().cos())


@compiled
def test_mistakes_raise_as_in_eager_mode(jit):
    def twice(x):
        y = x.sin().sum()
        y.backward()
        y.backward()

    def unused(x):
        return grad(x.sum(), leaf(1))

    programs = twice, unused, lambda x: x.sin().backward(), lambda x: x.sin().backward(torch.ones(3, 2))
    return [(attempt(jit(program), x := leaf(2)), x.grad) for program in programs]
