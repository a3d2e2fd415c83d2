"""A call that needs a new trace every time stops getting one, and leaves the work to its children."""

import pytest
import torch
from oracle import assert_same, jit
from torch import nn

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
