"""A jitted module is still the module."""

import copy
import inspect
import pickle

import torch
from oracle import attempt, cached, compiled, faithful, grads, jit, leaf, snap
from torch import nn

import tracecomp


class Counter(nn.Module):
    """Counts upwards."""

    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(2, 2), nn.Dropout(0.5)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, gain=1.0):
        self.calls += 1
        return self.drop(self.linear(x)) * gain

    def generate(self, x):
        return self(self.forward(x))


def test_it_looks_like_the_module():
    model = Counter()
    fast = jit(model)
    assert isinstance(fast, Counter) and repr(fast) == repr(model) and fast.__doc__ == model.__doc__
    assert list(fast.state_dict()) == list(model.state_dict()) and fast.linear is model.linear
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    fast.note = 1
    assert model.note == 1 and fast.eval() is fast and not model.training


def test_other_methods_go_through_the_compiled_forward_and_the_original_stays_eager():
    model = Counter()
    fast = jit(model)
    model(torch.ones(2))
    fast.generate(torch.ones(2))
    assert tracecomp.stats(fast).calls == 2 and model.calls == 3


@compiled
def test_conversions_and_loading(jit):
    fast, seen = jit(Counter()), []
    changes = (
        fast.train,
        fast.double,
        lambda: fast.load_state_dict(Counter().state_dict()),
        lambda: fast.load_state_dict(Counter().state_dict(), assign=True),
        lambda: fast.to(torch.bfloat16).eval(),
        lambda: fast.requires_grad_(False),
    )
    for change in changes:
        change()
        seen.append(snap((fast(torch.ones(2, dtype=fast.linear.weight.dtype)), fast.calls)))
    return seen


@compiled
def test_copies_are_independent(jit):
    fast = jit(Counter().eval())
    fast(torch.ones(2))
    parent = nn.ModuleList([fast, fast])
    twins = [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), *copy.deepcopy(parent), copy.copy(fast)]
    for place, twin in enumerate(twins):
        nn.init.constant_(twin.linear.bias, place)
    return [snap((model(torch.ones(2)), model.calls)) for model in (fast, *twins)], twins[2] is twins[3]


def test_copies_are_jitted_with_the_same_options():
    twin = pickle.loads(pickle.dumps(jit(Counter(), memory_budget=10**6)))
    twin(torch.ones(2))
    assert tracecomp.stats(twin).cache_misses == 1


@cached
def test_hooks_on_the_module_itself_run_once(jit):
    fast, log = jit(Counter()), []
    fast.register_forward_pre_hook(lambda module, args: log.append(module is fast))
    fast.register_forward_hook(lambda module, args, out: out + len(log))
    fast.register_full_backward_hook(lambda module, gin, gout: log.append(gin))
    outs = [fast(leaf(2)) for _ in range(3)]
    sum(outs).sum().backward()
    return outs, log, grads(fast)


@compiled
def test_wrapping_forward_as_libraries_do(jit):
    fast = jit(Counter().eval())
    inner = fast.forward
    fast.forward = lambda x: inner(x) + 1
    wrapped = fast(torch.ones(2))
    del fast.forward
    return wrapped, fast(torch.ones(2))


@compiled
def test_containers_and_jitted_children(jit):
    stack = jit(nn.Sequential(jit(nn.Linear(2, 2)), nn.Tanh(), jit(Counter())))
    x = torch.ones(2)
    return stack(x), stack[:2](x), len(stack), stack[2].calls, list(stack.state_dict())


@compiled
def test_recurrent_and_reparametrized_modules(jit):
    seen = []
    for model in (nn.GRU(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))):
        fast = jit(model)
        for _ in range(2):
            fast(torch.randn(3, 2))[0].sum().backward()
            fast.float()
        seen.append(grads(model))
    return seen


@compiled
def test_a_jitted_forward_method_serves_every_instance(jit):
    class Scaled(nn.Linear):
        @jit
        def forward(self, x):
            return super().forward(x) * self.in_features

    return [Scaled(size, 2)(torch.ones(size)) for size in (2, 2, 3)]


@faithful
def test_torch_func_and_subclasses(jit):
    class Tagged(torch.Tensor):
        pass

    fast, x = jit(nn.Linear(2, 2)), torch.randn(3, 2)
    fast(x)
    swapped = {name: torch.ones_like(p) for name, p in fast.named_parameters()}
    return (
        torch.func.functional_call(fast, swapped, x),
        torch.vmap(fast)(x),
        torch.func.jacfwd(fast)(x[0]),
        type(fast(x.as_subclass(Tagged))).__name__,
        attempt(fast, x.to_sparse()),
        attempt(fast, "text"),
    )
