"""A jitted module is still the module."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from oracle import assert_same, attempt, cached, compare, compiled, faithful, grads, jit, leaf, snap
from torch import nn
from torch.nn.utils import parametrize

import tracecomp
from tracecomp.runtime.module import restore_module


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
def test_an_assigned_forward_survives_a_second_jit(jit):
    fast = jit(nn.Linear(2, 2))
    fast.forward = functools.partial(halved, fast.forward)
    return jit(fast)(torch.ones(2))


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


@faithful(eager_calls=4)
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


@compiled
def test_a_shallow_copy_has_attributes_of_its_own(jit):
    fast = jit(nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0)))
    twin = copy.copy(fast)
    twin.note, twin.training = 1, False
    return hasattr(fast, "note"), fast.training, twin[0] is fast[0], twin(torch.ones(2))


def halved(inner, x):
    return inner(x) / 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("kept_as_attribute", [False, True])
def test_an_assigned_forward_is_copied_and_follows_the_copy(duplicate, kept_as_attribute):
    fast, x = jit(nn.Linear(2, 2)), torch.ones(2)
    if kept_as_attribute:
        fast.old_forward = fast.forward
    fast.forward = functools.partial(halved, fast.forward)
    twin = duplicate(fast)
    nn.init.constant_(twin.bias, 5.0)
    assert_same(twin(x), (twin.weight @ x + 5) / 2)
    assert (tracecomp.stats(twin).calls, tracecomp.stats(fast).calls) == (1, 0)
    assert_same(copy.copy(fast)(x), fast(x))


@pytest.mark.parametrize("on_the_original", [False, True])
def test_parametrizations_come_and_go(on_the_original):
    def scenario(jit):
        model, x, seen = nn.Linear(2, 2), torch.ones(2), []
        fast = jit(model)
        target = model if on_the_original else fast
        for change in (
            lambda: parametrize.register_parametrization(target, "weight", nn.Tanh()),
            lambda: parametrize.register_parametrization(target, "bias", nn.Sigmoid()),
            lambda: parametrize.remove_parametrizations(target, "weight"),
            lambda: parametrize.remove_parametrizations(target, "bias"),
        ):
            change()
            seen.append(
                snap((fast(x), model(x), copy.deepcopy(fast)(x), fast.weight, list(fast.state_dict())))
            )
            seen.append((fast.__class__.__name__, type(model).__name__))
        return seen

    assert compare(scenario)[0].calls == 4


def test_a_class_that_watches_its_subclasses_is_not_told():
    class Layer(nn.Module):
        kinds = []  # noqa: RUF012

        def __init_subclass__(cls):
            plain = cls.forward
            cls.forward = lambda self, x: plain(self, x) + 1
            cls.kinds.append(cls.__name__)

    class Double(Layer):
        __slots__ = ("unused",)

        def forward(self, x):
            return x * 2

    fast = jit(Double())
    assert fast(torch.ones(())) == 3 and Layer.kinds == ["Double"] and tracecomp.stats(fast).calls == 1


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_sees_the_plain_module(strict):
    model, x = nn.Sequential(nn.Linear(2, 2), jit(nn.LayerNorm(2))), torch.randn(3, 2)
    exported = torch.export.export(jit(model), (x,), strict=strict)
    assert list(exported.state_dict) == list(model.state_dict())
    assert_same(exported.module()(x * 2), model(x * 2))


def test_a_module_stored_in_format_1_loads():
    options = {"executors": None, "transforms": (), "fallback": "error", "memory_budget": None}
    model, x = nn.Linear(2, 2), torch.ones(2)
    loaded = restore_module(1, model, options | {"dynamic": None, "rng": "eager"})
    assert_same(loaded(x), model(x))
    with pytest.raises(RuntimeError, match="newer tracecomp"):
        restore_module(99, model, options)
