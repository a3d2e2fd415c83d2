"""Compares a jitted call with eager mode on a sample from PyTorch's operator database (OpInfo)."""

import functools
import itertools
import os
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tracecomp
from tracecomp.ir import Kind

EVERYTHING = os.environ.get("TRACECOMP_OPINFO") == "all"


@functools.cache
def entries(dtype, device="cpu"):
    """Imported late, since that takes seconds."""
    with warnings.catch_warnings(action="ignore"), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal import common_methods_invocations as database

    # Some entries seed the generator inside the call. `observe` does that for all of them.
    database.wrapper_set_seed = lambda fn, *args, **kwargs: fn(*args, **kwargs)
    return [op for op in database.op_db if dtype in op.supported_dtypes(device) and "empty" not in op.name]


def samples(op, dtype, count, device="cpu"):
    """`count` samples, picked by a fixed shuffle."""
    torch.manual_seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    found = list(
        itertools.islice(
            op.sample_inputs(device, dtype, requires_grad=differentiable), 60 if EVERYTHING else 12
        )
    )
    return [found[index] for index in torch.randperm(len(found))[:count]]


def layout(tensor):
    if tensor.layout != torch.strided or not tensor.numel():
        return None
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def observe(fn, sample, scale):
    """The values that a call gives and leaves in its arguments, and the facts that must match exactly."""

    def fresh(tensor):
        copy = tensor.detach().clone()
        if copy.layout == torch.strided and copy.is_floating_point():
            copy *= scale
        return copy.requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, fresh, ((sample.input, *sample.args), sample.kwargs))
    torch.manual_seed(0)
    results = tree_leaves(fn(*args, **kwargs))
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    given = [arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, torch.Tensor)]
    outputs, inputs = ([tensor for tensor in group if tensor.requires_grad] for group in (tensors, given))
    grads = ()
    if outputs and inputs:
        cotangents = [torch.randn(output.shape, dtype=output.dtype).to(output.device) for output in outputs]
        grads = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    facts = [(tensor.requires_grad, tensor.device, layout(tensor)) for tensor in tensors]
    others = [repr(result) for result in results if not isinstance(result, torch.Tensor)]
    return [*tensors, *given, *grads], (facts, others)


def distance(got, exact):
    return (got.double() - exact.double()).nan_to_num(0, 0, 0).norm()


def assert_same(got, want, exact=None):
    """Half-precision values may differ by more if ours are no further from `exact()` than eager's."""
    assert got[1] == want[1]
    for place, (ours, eager) in enumerate(zip(got[0], want[0], strict=True)):
        if eager is None or not (eager.is_floating_point() or eager.is_complex()):
            torch.testing.assert_close(ours, eager, rtol=0, atol=0)
            continue
        half = eager.dtype is torch.bfloat16
        rtol, atol = (3e-2, 3e-2) if half else (1e-3, 1e-4)
        try:
            torch.testing.assert_close(ours, eager, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError:
            if (
                not half
                or exact is None
                or ours.shape != eager.shape
                or not ours.isnan().equal(eager.isnan())
            ):
                raise
            reference = exact()[0][place]
            assert distance(ours, reference) <= distance(eager, reference), "further from float64 than eager"


def in_float64(fn):
    """`fn` computed in float64 on the same rounded operands. Only its results are rounded."""

    def widened(*args, **kwargs):
        def widen(tensor):
            return tensor.double() if tensor.dtype is torch.bfloat16 else tensor

        def narrow(tensor):
            return tensor.bfloat16() if tensor.dtype is torch.float64 else tensor

        args, kwargs = tree_map_only(torch.Tensor, widen, (args, kwargs))
        return tree_map_only(torch.Tensor, narrow, fn(*args, **kwargs))

    return widened


def eager_answers(op, sample):
    """What eager mode observes at each scale. It raises if eager mode does, or has no stable answer."""
    wanted = {scale: observe(op.op, sample, scale) for scale in (1.0, 0.75)}
    assert_same(observe(op.op, sample, 1.0), wanted[1.0])
    return wanted


def compare(op, sample, wanted, executors):
    """Returns the jitted function once it has matched the answers `wanted`."""
    jitted = tracecomp.jit(lambda *args, **kwargs: op.op(*args, **kwargs), executors=executors)
    for scale, want in wanted.items():
        assert_same(observe(jitted, sample, scale), want, lambda: observe(in_float64(op.op), sample, scale))
    return jitted


def check(op, sample, executors):
    """As `compare`, or None if eager mode has no answer."""
    try:
        wanted = eager_answers(op, sample)
    except Exception:
        return None
    return compare(op, sample, wanted, executors)


def ran_eagerly(jitted):
    return tracecomp.stats(jitted).eager_calls > 0


def is_fusible(jitted):
    if ran_eagerly(jitted):
        return False
    leaves = [leaf for bsym in tracecomp.last_traces(jitted)[0].bound_symbols for leaf in bsym.leaves()]
    return bool(leaves) and all(leaf.sym.kind is not Kind.CALL for leaf in leaves)
