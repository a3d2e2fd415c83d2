"""The operators that optimizers, clipping and the gradient scaler call. tests/cuda runs these on CUDA too."""

import math

import pytest
import torch
from oracle import assert_same, snap

import tracecomp
from tracecomp.ir import Kind
from tracecomp.ops import prims
from tracecomp.ops.aten import REGISTRY, aten

SHAPES = [(3, 5), (40,), ()]
FOREACH = [sym.overload for sym in REGISTRY if sym.name.startswith("_foreach")]


@pytest.fixture
def device():
    return "cpu"


def tensors(device, dtype=torch.float32, low=0.1):
    return [(torch.rand(shape) * 0.8 + low).to(device, dtype) for shape in SHAPES]


def opaque_calls(jitted):
    leaves = [leaf.sym for bsym in tracecomp.last_traces(jitted)[0].bound_symbols for leaf in bsym.leaves()]
    calls = [sym for sym in leaves if sym.kind is Kind.CALL and sym not in (prims.number, prims.from_host)]
    return [sym for sym in calls if sym.module != "boundary"]


def agrees(fn, make_arguments, calls=2, **options):
    """Compares what `fn` returns and what it leaves in its arguments, which are new for each call."""
    jitted = tracecomp.jit(
        lambda *args: fn(*args), **{"executors": ["torch"], "fallback": "error", **options}
    )
    for call in range(calls):
        observed = []
        for each in (jitted, fn):
            torch.manual_seed(call)
            arguments = make_arguments(call)
            observed.append(snap([each(*arguments), arguments]))
        assert_same(*observed)
    return jitted


def arguments_of(op, device):
    makers = {
        "List[Tensor]": lambda: tensors(device),
        "List[number]": lambda: [0.3, 2, 0.7],
        "number": lambda: 0.6,
        "Tensor": lambda: torch.rand((), device=device),
    }
    positional = [str(argument.type) for argument in op._schema.arguments if not argument.kwarg_only]
    return [makers[kind]() for kind in positional if kind in makers]


def test_every_foreach_rule_in_place_and_out_of_place(device):
    def all_of(ops):
        return lambda *arguments: [op(*args) for op, args in zip(ops, arguments)]

    twins = [getattr(getattr(aten, f"{op._opname}_", None), op._overloadname, None) for op in FOREACH]
    ops = [*FOREACH, *filter(None, twins)]
    assert len(ops) > 120
    assert not opaque_calls(agrees(all_of(ops), lambda _: [arguments_of(op, device) for op in ops]))


def test_foreach_gradients(device):
    ops = [op for op in FOREACH if not op._schema.is_mutable and op is not aten._foreach_max.default]
    arguments = [arguments_of(op, device) for op in ops]
    leaves = [
        x.requires_grad_()
        for args in arguments
        for arg in args
        if type(arg) is list
        for x in arg[:1]
        if torch.is_tensor(x)
    ]

    def fn(*arguments):
        return torch.stack([op(*args)[0].sum() for op, args in zip(ops, arguments)]).sum()

    jitted = tracecomp.jit(fn, executors=["torch"], fallback="error")
    assert_same(*(torch.autograd.grad(each(*arguments), leaves) for each in (jitted, fn)))


def test_entries_of_a_list_that_share_memory_are_written_in_turn():
    def fn(a, b):
        torch._foreach_add_([a, a, a[1:]], 1)
        torch._foreach_copy_([a, b], [b * 2, a])
        torch._foreach_mul_([b[0], b], b[0] + 0)

    agrees(fn, lambda _: [torch.randn(4), torch.randn(4)])


def test_numbers_on_the_host_mix_with_a_list_on_the_device(device):
    def fn(xs, steps, rate):
        torch._foreach_add_(steps, 1)
        torch._foreach_mul_(xs, rate)
        return torch._foreach_div(xs, steps), torch._foreach_neg([*xs, *steps])

    arguments = lambda _: [tensors(device), [torch.rand(()) for _ in SHAPES], torch.rand(())]
    assert not opaque_calls(agrees(fn, arguments))


def scaling(device, call):
    """No scaler, then a scaled step, and then one that overflowed."""
    flags = {
        "grad_scale": torch.full((), 4.0, device=device),
        "found_inf": torch.full((), call - 1.0, device=device),
    }
    return flags if call else {}


def steps(device):
    return [torch.full((), count, device=device) for count in (1.0, 7.0, 300.0)]


ADAM = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-3}
SGD = {"momentum": 0.9, "dampening": 0.0, "nesterov": False, "is_first_step": False}
# The operator, which lists of state it is given, whether it counts steps, and its options.
FUSED = {
    "adam": (torch._fused_adam_, (True, True, False), True, ADAM | {"amsgrad": False}),
    "amsgrad": (torch._fused_adam_, (True, True, True), True, ADAM | {"amsgrad": True, "maximize": True}),
    "adamw": (torch._fused_adamw_, (True, True, False), True, ADAM | {"amsgrad": False}),
    "sgd": (torch._fused_sgd_, (False,), False, SGD | {"momentum": 0.0}),
    "dampened": (torch._fused_sgd_, (True,), False, SGD | {"dampening": 0.3, "weight_decay": 0.0}),
    "nesterov": (torch._fused_sgd_, (True,), False, SGD | {"nesterov": True, "maximize": True}),
    "first sgd": (torch._fused_sgd_, (True,), False, SGD | {"is_first_step": True}),
    "adagrad": (torch._fused_adagrad_, (True,), True, {"lr_decay": 0.1, "eps": 1e-3}),
}


@pytest.mark.parametrize(
    ("dtype", "rate"), [(torch.float32, float), (torch.bfloat16, torch.tensor)], ids=["f32", "bf16"]
)
@pytest.mark.parametrize("name", FUSED)
def test_fused_steps(name, dtype, rate, device):
    op, states, counts, options = FUSED[name]

    def arguments(call):
        lists = [tensors(device, dtype), tensors(device, dtype, low=-0.4)]
        lists += [tensors(device, dtype) if used else [] for used in states] + [steps(device)] * counts
        return lists, {"lr": rate(0.5), "weight_decay": 0.2, "maximize": False} | options | scaling(
            device, call
        )

    jitted = agrees(lambda lists, keywords: op(*lists, **keywords), arguments, calls=3)
    assert bool(opaque_calls(jitted)) == ((op, dtype, device) == (torch._fused_sgd_, torch.bfloat16, "cpu"))


def test_a_fused_step_leaves_unscaled_gradients_unwritten(device):
    def fn(*lists):
        torch._fused_sgd_(*lists, [], lr=0.1, weight_decay=0.0, maximize=False, **SGD | {"momentum": 0.0})

    trace = tracecomp.last_traces(agrees(fn, lambda _: [tensors(device), tensors(device)]))[0]
    assert sum(bsym.sym is prims.copy_ for bsym in trace.bound_symbols) == len(SHAPES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_unscaling_finds_what_is_not_finite(dtype, device):
    def arguments(call):
        gradients = [*tensors(device, dtype), torch.empty(0, device=device, dtype=dtype)]
        gradients[call % 3].view(-1)[-1] = (math.inf, math.nan, -math.inf, 1.0, 1.0)[call]
        return (
            gradients,
            torch.full((1,), float(call == 4), device=device),
            torch.full((), 0.25, device=device),
        )

    assert not opaque_calls(agrees(torch._amp_foreach_non_finite_check_and_unscale_, arguments, calls=5))


def test_the_scale_grows_backs_off_and_never_overflows(device):
    states = [(8.0, 0, 0.0), (8.0, 2, 0.0), (8.0, 2, 1.0), (8.0, 1, 2.0), (3e38, 2, 0.0)]

    def arguments(call):
        dtypes = torch.float32, torch.int32, torch.float32
        return [torch.full((), x, dtype=dtype, device=device) for x, dtype in zip(states[call], dtypes)]

    jitted = agrees(lambda *args: torch._amp_update_scale_(*args, 2.0, 0.5, 3), arguments, len(states))
    assert not opaque_calls(jitted) and tracecomp.stats(jitted).cache_misses == 1
