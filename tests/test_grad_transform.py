"""The grad transform on its own: residuals hang on every proxy output, and missing gradients stay missing."""

import itertools

import pytest
import torch
from oracle import jit, leaf
from test_ir import build

import tracecomp
from tracecomp.ir import Effect, InvalidTrace, Symbol, Trace, verify
from tracecomp.transforms.dce import dce
from tracecomp.transforms.grad import augmented_forward, backward


def multiples(arrange):
    """A symbol for `arrange(2 * x, 3 * x, 5 * x)`, and a list of the cotangents that its backward gets."""
    received = []

    def pull_back(x, *cotangents):
        received.append(cotangents)
        factors = flat(arrange(2.0, 3.0, 5.0))
        terms = [
            cotangent * factor for cotangent, factor in zip(cotangents, factors) if cotangent is not None
        ]
        return sum(terms[1:], terms[0])

    sym = Symbol(
        "multiples",
        lambda x: arrange(2 * x, 3 * x, 5 * x),
        lambda x: arrange(x.like(), x.like(), x.like()),
        backward=pull_back,
    )
    return sym, received


def flat(tree):
    return [leaf for item in tree for leaf in flat(item)] if isinstance(tree, (tuple, list)) else [tree]


def gradients(trace, *args):
    """Runs the forward and the backward of the sum of all outputs. None stands for a missing gradient."""
    forward = augmented_forward(trace, trace.args)
    with trace.builder() as builder:
        found = backward(forward, {output: torch.ones_like(output) for output in trace.outputs})
    bsyms = [*forward.trace.bound_symbols, *builder.bound_symbols]
    joint = Trace(trace.args, bsyms, [found.get(arg) for arg in trace.args], names=trace.names)
    verify(joint)
    return joint.python_callable()(*args)


ARRANGEMENTS = {
    "flat": lambda a, b, c: (a, b, c),
    "nested": lambda a, b, c: ((a, [b]), c),
    "among literals": lambda a, b, c: (None, a, 7, b, "text", c),
}
SUBSETS = [subset for size in (1, 2, 3) for subset in itertools.combinations(range(3), size)]


@pytest.mark.parametrize("used", SUBSETS, ids=str)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_residuals_are_reachable_from_each_output_that_survives_dce(arrangement, used):
    sym, received = multiples(ARRANGEMENTS[arrangement])

    def fn(x):
        proxies = [item for item in flat(sym(x)) if hasattr(item, "shape")]
        return [proxies[place] for place in used]

    trace = dce(build(fn, (2,)))
    (bsym,) = trace.bound_symbols
    residuals = augmented_forward(trace, trace.args).residuals
    assert len(bsym.outputs) == len(used)
    assert len({residuals[output] for output in bsym.outputs}) == 1
    assert residuals[bsym.outputs[0]].values[0] is trace.args[0]
    assert gradients(trace, torch.ones(2))[0].tolist() == [sum((2, 3, 5)[place] for place in used)] * 2
    assert [sum(cotangent is not None for cotangent in given) for given in received] == [len(used)]


def test_a_repeated_output_passes_its_gradient_once():
    sym, _ = multiples(lambda a, b, c: (a, a, b))
    trace = dce(build(lambda x: (lambda out: out[0] + out[1])(sym(x)), (2,)))
    assert gradients(trace, torch.ones(2))[0].tolist() == [4, 4]


def test_an_input_that_is_passed_through_keeps_its_gradient():
    sym = Symbol(
        "with_double",
        lambda x: (x, 2 * x),
        lambda x: (x, x.like()),
        backward=lambda x, same, double: double * 2 if same is None else same + double * 2,
    )
    trace = dce(build(lambda x: (lambda same, double: same * 10 + double)(*sym(x.sin())), (2,)))
    assert gradients(trace, torch.zeros(2))[0].tolist() == [12, 12]


def test_an_effect_with_only_literal_outputs_is_kept_in_forward_and_skipped_in_backward():
    calls = []

    def never(*_):
        raise AssertionError("its backward ran")

    note = Symbol(
        "note",
        lambda x: (calls.append(x), 3),
        lambda x: (None, 3),
        effects=Effect.RAISES,
        augmented_forward=never,
        backward=never,
    )
    trace = dce(build(lambda x: x * note(x)[1], (2,)))
    assert note in [bsym.sym for bsym in augmented_forward(trace, trace.args).trace.bound_symbols]
    assert gradients(trace, torch.ones(2))[0].tolist() == [3, 3]
    assert len(calls) == 1


def test_none_from_a_rule_propagates():
    first = Symbol("first", torch.add, lambda a, b: a.like(), backward=lambda a, b, grad: (grad, None))
    trace = build(lambda a, b: first(a, b.exp().sin()), (2,), (2,))
    assert gradients(trace, torch.ones(2), torch.ones(2))[1] is None


@pytest.mark.parametrize(
    ("rule", "message"),
    [(lambda x, grad: grad.sum(), "as the gradient of"), (lambda x, grad: (grad, grad), "2 gradients for 1")],
)
def test_a_wrong_rule_is_named(rule, message):
    sym = Symbol("wrong", torch.neg, lambda x: x.like(), backward=rule)
    with pytest.raises(InvalidTrace, match=f"backward of wrong gives .*{message}"):
        gradients(build(sym, (2,)), torch.ones(2))


def test_an_unused_output_costs_no_work_and_no_zeros():
    fn, a, b = jit(lambda a, b: torch.var_mean(a.sin() * b.detach(), 0) + (b.tanh(),)), leaf(4, 3), leaf(4, 3)
    fn(a, b)[1].sum().backward()
    assert a.grad is not None and b.grad is None
    names = {bsym.sym.name for bsym in tracecomp.last_backward_traces(fn)[-1].bound_symbols}
    assert not names & {"full", "zeros", "zeros_like"}


def test_a_gradient_that_no_rule_covers_is_an_error():
    sym = Symbol(
        "pair",
        lambda x: (2 * x, 3 * x),
        lambda x: (x.like(), x.like()),
        vjp=lambda g, outs, x: 2 * g,
        auxiliary_outputs=1,
    )
    assert gradients(build(lambda x: sym(x)[0], (2,)), torch.ones(2))[0].tolist() == [2, 2]
    with pytest.raises(NotImplementedError, match="rule of pair does not cover all of its outputs"):
        gradients(build(lambda x: sum(sym(x)), (2,)), torch.ones(2))
