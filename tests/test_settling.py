"""A call that needs a new trace every time stops getting one, and leaves the work to its children."""

import inspect

import pytest
import torch
from oracle import assert_same, jit, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracecomp
from tracecomp.runtime import settling
from tracecomp.runtime.api import jitted_function

pytestmark = pytest.mark.filterwarnings("ignore::tracecomp.RetraceWarning")


class Labelled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, label):
        return (self.inner(x, label) if type(self.inner) is Labelled else self.inner(x)) * len(label)


def run(fast, labels):
    for label in labels:
        x = torch.randn(4)
        assert_same(fast(x, f"run {label}"), fast.__wrapped__(x, f"run {label}"))
    return tracecomp.stats(fast)


def test_the_children_take_over_at_any_depth():
    fast = jit(Labelled(Labelled(nn.Linear(4, 4))), fallback="warn")
    with pytest.warns(tracecomp.FallbackWarning, match="each call needs a new trace") as caught:
        assert run(fast, range(30)).cache_misses == settling.FREE_TRACES
    assert "mostly for label" in str(caught.pop(tracecomp.FallbackWarning).message)
    middle, linear = (child.counts for child in jitted_function(fast).descent.children.values())
    assert middle.cache_misses == settling.FREE_TRACES_OF_A_CHILD
    assert (linear.calls, linear.cache_misses, linear.eager_calls) == (middle.eager_calls, 1, 0)


@pytest.mark.filterwarnings("ignore::tracecomp.FallbackWarning")
@pytest.mark.parametrize("labels", [[*range(12)] * 2, [*range(12)] + [12] * 32], ids=["cycle", "steady"])
def test_calls_that_do_come_again_are_compiled_after_all(labels):
    fast = jit(Labelled(nn.Linear(4, 4)), fallback="warn")
    eager_calls = run(fast, labels).eager_calls
    assert 0 < eager_calls == run(fast, [label for label in labels if labels.count(label) > 1]).eager_calls


@pytest.mark.parametrize(
    "target, options",
    [
        (Labelled(nn.Tanh()), {"fallback": "error"}),
        (Labelled(nn.Tanh()), {"fallback": "warn", "dynamic": False}),
        (Labelled(torch.tanh), {"fallback": "warn"}),
    ],
)
def test_it_goes_on_where_that_was_asked_for_or_no_child_could_take_over(target, options):
    assert run(jit(target, **options), range(12)).cache_misses == 12


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 2**13)
        self.fusible = nn.Sequential(nn.LayerNorm(4), nn.GELU())

    def evaluate(self, x):
        return self.large(self.fusible(self.small(x)))


def test_a_child_with_a_few_small_operators_ends_up_called_directly():
    fast = tracecomp.jit(Parent())
    for x in torch.randn(40, 2, 4):
        assert_same(fast.evaluate(x), fast.__wrapped__.evaluate(x))
    calls = [child.counts.calls for child in jitted_function(fast).descent.children.values()]
    assert calls == [settling.CALLS_BEFORE_JUDGING, 40, 40]


def test_a_checkpointed_call_is_recomputed_as_it_ran():
    labelled, parent = jit(Labelled(nn.Tanh()), fallback="warn"), tracecomp.jit(Parent())

    def gradient(labelled, parent, x):
        parts = [checkpoint(labelled, x, "a" * count, use_reentrant=False) for count in range(12)]
        parts += [checkpoint(parent.evaluate, x, use_reentrant=False) for _ in range(20)]
        return torch.autograd.grad(sum(part.mean() for part in parts), x)

    x = leaf(2, 4)
    assert_same(gradient(labelled, parent, x), gradient(labelled.__wrapped__, parent.__wrapped__, x))
    assert tracecomp.stats(labelled).eager_calls == 0
    assert {child.counts.calls for child in jitted_function(parent).descent.children.values()} == {40}


def test_reading_a_signature_leaves_sizes_symbolic():
    def by_signature(x):
        return x * len(inspect.signature(run).parameters)

    fast = jit(by_signature)
    for x in map(torch.randn, range(2, 7)):
        assert_same(fast(x), by_signature(x))
    assert tracecomp.stats(fast).cache_misses == 2
