"""`torch.func` inside a jitted function."""

import pytest
import torch
import torch.nn.functional as F
from oracle import attempt, cached, compare, faithful, grads, leaf, snap
from torch import func, nn


def energy(x, w):
    return F.layer_norm(F.gelu(x @ w), (3,)).softmax(-1).square().sum() + x.exp().mean()


def pulled_twice(x, w):
    value, pull_back = func.vjp(lambda t: (t @ w).tanh(), x)
    return pull_back(value), pull_back(x)


PROGRAMS = {
    "vmap": lambda x, w: func.vmap(lambda row: (row @ w).relu().cumsum(0), out_dims=1)(x),
    "nested vmap": lambda x, w: func.vmap(func.vmap(torch.dot, (None, 1)), (0, None), chunk_size=1)(x, w),
    "random vmap": func.vmap(
        lambda x, w: F.dropout(x) + torch.rand(3) * w[0], (0, None), randomness="different"
    ),
    "grad": func.grad_and_value(energy, argnums=(0, 1)),
    "grad of grad": func.grad(lambda x, w: func.grad(energy)(x, w).square().sum(), argnums=1),
    "detach and no_grad": func.grad(lambda x, w: (x.detach() * x * torch.no_grad()(energy)(x, w)).sum()),
    "per sample": func.vmap(func.grad(energy, argnums=1), (0, None)),
    "vjp": pulled_twice,
    "jacrev": func.jacrev(lambda x, w: (x @ w).sin()[0], argnums=(0, 1)),
    "jacfwd": func.jacfwd(lambda x, w: (x @ w).sin()[0] * 2 + 1),
    "jvp": lambda x, w: func.jvp(lambda t: energy(t, w), (x,), (x.cos(),)),
    "hessian": lambda x, w: func.hessian(energy)(x[0], w),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_outer_gradients(name):
    def scenario(jit):
        fn, seen = jit(PROGRAMS[name]), []
        for _ in range(2):
            x, w = torch.randn(2, 3), leaf(3, 3)
            result = fn(x, w)
            total = sum(part.sin().sum() for part in torch.utils._pytree.tree_leaves(result))
            seen.append((snap(result), total.requires_grad and torch.autograd.grad(total, w)))
        with torch.no_grad():
            return seen, fn(x, w)

    assert compare(scenario, executors=["torch"])[0].cache_hits == 1


@cached
def test_an_ensemble_and_a_physics_loss_in_a_whole_step(jit):
    nets = [nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)) for _ in range(2)]
    weights, _ = func.stack_module_state(nets)

    @jit
    def step(points):
        slopes = func.vmap(func.jacrev(nets[0]))(points)
        guesses = func.vmap(lambda each: func.functional_call(nets[1], each, points))(weights)
        loss = slopes.square().mean() + guesses.sin().mean()
        loss.backward()
        return loss.detach()

    return [step(torch.randn(5, 2)) for _ in range(3)], grads(nets[0]), [w.grad for w in weights.values()]


@faithful(eager_calls=2)
def test_values_sizes_and_mistakes_are_not_baked_in(jit):
    branching = jit(func.grad(lambda x: x.sin().sum() if x.sum() > 0 else (x * x.tolist()[0]).sum()))
    counting = jit(lambda x: func.vmap(lambda row: row * len(row))(x) * len(x))
    hooked = jit(func.grad(lambda x: (x.register_hook(lambda g: g * 2), x.sum())[1]))
    return (
        [branching(torch.full((2,), value)) for value in (1.0, -1.0, -2.0, 3.0)],
        [counting(torch.randn(size, size + 1)) for size in (2, 3, 4, 5)],
        [hooked(torch.randn(2)) for _ in range(2)],
        attempt(jit(func.vmap(lambda x: x.item())), torch.ones(2)),
        attempt(jit(func.vmap(lambda x: x + torch.rand(1))), torch.ones(2)),
    )
