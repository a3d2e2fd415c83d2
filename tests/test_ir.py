"""Traces print as the Python that runs, and the verifier names what is wrong with a bad one."""

import math

import pytest
import torch
from oracle import jit, leaf

import tracecomp
from tracecomp.ir import BoundSymbol, Builder, Effect, InvalidTrace, Proxy, Symbol, Trace, layout, verify
from tracecomp.ir.printer import Printer
from tracecomp.transforms.cleanup import free_after_last_use
from tracecomp.transforms.dce import dce
from tracecomp.transforms.flatten import to_primitives


def build(fn, *shapes):
    with Builder() as builder:
        args = [Proxy(shape, torch.float32, torch.device("cpu")) for shape in shapes]
        output = fn(*args)
    return Trace(args, builder.bound_symbols, output, names=builder.names)


def test_a_trace_runs_as_it_prints():
    def fn(x, y):
        return {"sum": (x.sin() * y).sum(0), "rest": [None, 2, x[1:] > 0]}

    trace, args = build(fn, (2, 3), (3,)), (torch.randn(2, 3), torch.randn(3))
    for form in (trace, trace.replace(bound_symbols=to_primitives(trace.bound_symbols))):
        verify(form)
        compile(form.python(depth=3), "trace", "exec")
        torch.testing.assert_close(free_after_last_use(form).python_callable()(*args), fn(*args))


@pytest.mark.parametrize(
    "value",
    [-0.0, math.inf, -math.inf, (1,), [], {"a\n'": slice(None, 2)}, ..., torch.int8, 1j, b"x", 2**70],
    ids=repr,
)
def test_a_printed_value_evaluates_to_itself(value):
    printer = Printer()
    assert repr(eval(printer.value(value), printer.namespace)) == repr(value)


@pytest.mark.parametrize("name", ["t0", "c0", "lambda", "a b\nraise", "1st", "computation", "args"])
def test_any_text_can_name_a_symbol(name):
    sym = Symbol(name, lambda x, **_: x + 1, lambda x, **_: x.like())
    trace = build(lambda x: sym(sym(x), **{name: 1}), (2,))
    assert trace.python_callable()(torch.zeros(2)).tolist() == [2, 2]


def test_the_verifier_names_the_pass_and_the_mistake():
    trace = build(lambda x: x.sin().cos(), (2,))
    trace = trace.replace(name="my pass", bound_symbols=to_primitives(trace.bound_symbols))
    first, second = trace.bound_symbols
    with trace.builder():
        wrong = second.output.like(shape=(3,))
    mistakes = {
        "has no value": [second, first],
        "assigned a second time": [first, first, second],
        "the trace's result": [first],
        r"gives f32\[2\], not f32\[3\]": [first, second.replace(output=wrong)],
    }
    for message, bsyms in mistakes.items():
        with pytest.raises(InvalidTrace, match=f"after my pass: .*{message}"):
            verify(trace.replace(bound_symbols=bsyms))


def test_rewrite_checks_the_replacement():
    trace = build(lambda x: x.sin() + 1, (2,))
    swapped = trace.rewrite(lambda bsym: bsym.args[0].cos() if bsym.sym.name == "sin" else None)
    assert swapped.python_callable()(torch.zeros(2)).tolist() == [2, 2]
    with pytest.raises(InvalidTrace, match="its replacement is"):
        trace.rewrite(lambda bsym: bsym.args[0].sum())


def test_dce_keeps_effects_and_blanks_unused_outputs():
    pair = Symbol("pair", meta=lambda x: (x.like(), x.like()))
    effectful = [Symbol(effect.name, meta=Proxy.like, effects=effect) for effect in Effect]

    def fn(x):
        x.exp(), [sym(x) for sym in effectful]
        return pair(x)[1]

    kept = dce(build(fn, (2,))).bound_symbols
    assert [bsym.sym for bsym in kept] == [*effectful, pair]
    assert kept[-1].output[0] is None and len(kept[-1].with_all_outputs().outputs) == 2


def test_a_composite_has_the_effects_of_its_steps():
    step = BoundSymbol(Symbol("draw", effects=Effect.RANDOM), (), {}, None)
    assert BoundSymbol(Symbol("whole"), (), {}, None, [step]).effects is Effect.RANDOM


def test_proxies_explain_misuse():
    (x,) = build(lambda x: x, (2,)).args
    with pytest.raises(TypeError, match="no value to branch on"):
        bool(x)
    with pytest.raises(RuntimeError, match="while a trace is built"):
        x.like()


@pytest.mark.parametrize("shape", [(24,), (6, 4), (2, 12), (2, 3, 2, 2), (1, 2, 1, 12), (4, 6)])
def test_view_strides_agree_with_torch(shape):
    base = torch.empty(2, 3, 8)
    for tensor in (
        base[..., :4],
        base[..., ::2],
        base[..., :4].transpose(0, 1),
        base[:1, :, :4].expand(2, 3, 4),
    ):
        strides = layout.view_strides(tensor.shape, tensor.stride(), shape)
        viewed = tensor.reshape(shape)
        assert (strides is not None) == (viewed.data_ptr() == tensor.data_ptr())
        assert strides is None or layout.same_layout(shape, strides, viewed.stride())


def test_the_first_trace_shows_the_calls_that_the_user_wrote():
    attention = torch.nn.MultiheadAttention(4, 2)
    fn = jit(lambda x: torch.nn.functional.gelu(attention(x, x, x, need_weights=False)[0]))
    fn(leaf(3, 1, 4))
    bsyms = tracecomp.last_traces(fn)[0].bound_symbols
    assert bsyms[-1].sym.name == "gelu" and bsyms[-1].subsymbols and bsyms[-1].source.file == __file__
    if hasattr(torch.overrides, "redispatch_function"):
        assert {"linear", "scaled_dot_product_attention"} <= {bsym.sym.name for bsym in bsyms}
