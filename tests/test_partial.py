"""What is compiled when a whole call cannot be, and how the user hears of it."""

import gc
import threading
import warnings
import weakref

import pytest
import torch
from oracle import assert_same, grads, jit, leaf, no_cycle_collector
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracecomp
from tracecomp.runtime.api import jitted_function


def through_numpy(x):
    return x * torch.from_numpy(x.detach().numpy().round())


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return through_numpy(x)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def compiled_calls(fast):
    children = jitted_function(fast).descent.children.values()
    return {child.name: child.counts.calls - child.counts.eager_calls for child in children}


def test_children_are_compiled_at_any_depth_with_one_warning():
    net = nn.Sequential(mlp(), nn.Sequential(ThroughNumpy(), mlp()))
    fast, callers = jit(net, fallback="warn"), []
    net[1].register_forward_hook(lambda module, args, out: callers.append(module))
    with pytest.warns(tracecomp.FallbackWarning, match=r"numpy.*compiled: 0 \(Sequential\), 1.1 ") as caught:
        for _ in range(3):
            x = leaf(2, 4)
            assert_same(*(torch.autograd.grad(f(x).sum(), [x, *net.parameters()]) for f in (fast, net)))
    assert [warning.filename for warning in caught] == [__file__] and callers == [net[1]] * 6
    expected = {"0 (Sequential)": 3, "1 (Sequential)": 0, "1.0 (ThroughNumpy)": 0, "1.1 (Sequential)": 3}
    assert compiled_calls(fast) == expected
    report = str(tracecomp.explain(fast))
    assert "1.1 (Sequential)" in report and "% of the time" in report and "100% of the time" not in report


@pytest.mark.filterwarnings("ignore::tracecomp.FallbackWarning")
def test_a_function_descends_but_not_into_modules_made_for_one_call():
    net = mlp()
    fast = jit(lambda x: nn.Softsign()(net(through_numpy(x))), fallback="warn")
    for _ in range(5):
        x = torch.randn(4)
        assert_same(fast(x), fast.__wrapped__(x))
        gc.collect()
    assert compiled_calls(fast) == {"Sequential": 5}


@pytest.mark.filterwarnings("ignore::tracecomp.FallbackWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_an_eager_call_recomputes_what_it_computed(reentrant):
    net, seen = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)), []

    def fn(x):
        return checkpoint(net, through_numpy(x), use_reentrant=reentrant)

    x = leaf(2, 4)
    for run in (jit(fn, fallback="warn"), fn):
        net.zero_grad()
        run(x).exp().sum().backward()
        seen.append(grads(net))
    assert_same(*seen)


@pytest.mark.filterwarnings("ignore::tracecomp.FallbackWarning")
def test_other_threads_and_later_calls_do_not_descend():
    net, other = mlp(), mlp()

    def fn(x):
        worker = threading.Thread(target=other, args=(through_numpy(x),))
        worker.start(), worker.join()
        return net(x)[int(x[0])]

    fast = jit(fn, fallback="warn")
    with pytest.raises(IndexError):
        fast(torch.full((4,), 9.0))
    other(torch.ones(4))
    assert list(compiled_calls(fast).values()) == [1]


@pytest.mark.filterwarnings("ignore::tracecomp.FallbackWarning")
def test_descent_keeps_no_module_alive():
    with no_cycle_collector():
        net, fast = mlp(), jit(lambda module, x: module(through_numpy(x)), fallback="warn")
        fast(net, torch.ones(4))
        weight = weakref.ref(net[0].weight)
        del net
        assert weight() is None


def test_methods_that_go_past_forward_compile_the_modules_that_they_call():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(), mlp()

        def __call__(self, x):
            return self.decoder(x)

        def encode(self, x):
            """Only the first half."""
            return self.encoder(x).tolist()

    model, x = Wrapper(), torch.randn(4)
    fast = jit(model)
    assert_same((fast.encode(x), fast(x)), (model.encode(x), model(x)))
    assert compiled_calls(fast) == {"encoder (Sequential)": 1, "decoder (Sequential)": 1}
    assert fast.encode.__doc__ == model.encode.__doc__ and type(fast).encode is Wrapper.encode


def test_the_off_switch(monkeypatch):
    fast, x = jit(mlp()), torch.ones(4)
    fast(x)
    with tracecomp.disabled(), warnings.catch_warnings(action="error"):
        assert type(fast(x).grad_fn).__name__ == "TanhBackward0"
        jit(through_numpy)(x)
    assert type(fast(x).grad_fn).__name__ != "TanhBackward0" and tracecomp.stats(fast).calls == 2
    monkeypatch.setenv("TRACECOMP_DISABLE", "1")
    assert type(jit(mlp())(x).grad_fn).__name__ == "TanhBackward0"


@pytest.mark.parametrize(
    ("inner", "outer", "lost"),
    [
        ({"transforms": [tracecomp.Autocast()]}, {}, "transforms"),
        ({"executors": ["cpu"]}, {"executors": ["torch"]}, "executors"),
        ({"executors": ["torch"], "dynamic": True}, {}, None),
    ],
)
def test_a_function_inside_another_warns_once_of_the_options_that_it_loses(inner, outer, lost):
    part = tracecomp.jit(mlp(), **inner)
    whole = tracecomp.jit(lambda x: part(x) + 1, **outer)
    with warnings.catch_warnings(record=True, action="always") as caught:
        whole(torch.ones(4)), whole(torch.ones(2, 4))
    assert [f"without its own {lost}" in str(warning.message) for warning in caught] == [True] * bool(lost)
    assert all(warning.filename == __file__ for warning in caught)


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.filterwarnings("error")
def test_a_scheduler_takes_a_jitted_step_for_the_optimizers_own(scheduler_first):
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=1.0)
    schedule = scheduler_first and torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step = fast = jit(optimizer.step)
    schedule = schedule or torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        weight.grad = torch.ones(())
        optimizer.step(), schedule.step()
    assert weight == 1 - 1.75 and tracecomp.stats(fast).calls == 3


@pytest.mark.filterwarnings("ignore::tracecomp.FallbackWarning")
@pytest.mark.parametrize("fails", [lambda x: x.ndim == 1, lambda x: x.shape[0] > 2], ids=["rank", "size"])
def test_shapes_that_cannot_be_compiled_do_not_use_up_the_tries_of_others(fails):
    fast = jit(lambda x: through_numpy(x) if fails(x) else x.sin(), fallback="warn")
    for x in [torch.randn(size) for size in range(3, 30)] + [torch.randn(2, 3) for _ in range(3)]:
        assert_same(fast(x), fast.__wrapped__(x))
    assert tracecomp.stats(fast).cache_hits == 2


@pytest.mark.parametrize(
    ("change", "report"),
    [
        (lambda step: {"label": f"run {step}"}, r"label changed, as from 'run \d+' to 'run \d+'\. Use"),
        (lambda step: {"x": torch.ones(step + 2)}, r"x\.shape changed, as from \(\d+,\) to \(\d+,\)\. See"),
    ],
)
def test_a_value_that_keeps_changing_is_named_once(change, report):
    fast = jit(lambda x, label: sum(x.unbind()) + len(label))
    with pytest.warns(tracecomp.RetraceWarning, match=report) as caught:
        for step in range(12):
            fast(**{"x": torch.ones(2), "label": ""} | change(step))
    assert len(caught) == 1
