"""Gradients as functions. They compose with each other and with `jit`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.runtime.api import jit
from tracecomp.runtime.function import JittedFunction
from tracecomp.runtime.module import JittedModule
from tracecomp.tracer.recording.graph_edits import leaves_of


def _variable(tensor: Tensor) -> Tensor:
    """A tensor of its own to differentiate by, which keeps any history that `tensor` has."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"cannot differentiate with respect to a tensor of {tensor.dtype}")
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _linearize(call: Callable[[Any], Any], primals: Any) -> tuple[Any, Callable[[Any, bool], Any]]:
    outer_grad = torch.is_grad_enabled()
    with torch.enable_grad():
        variables = map_leaves(Tensor, _variable, primals)
        result = call(variables)
    inputs, outputs = tensors_in(variables), tensors_in(result)
    # With other leaves, someone else may want to differentiate the results.
    nested = outer_grad and not set(map(id, leaves_of(outputs))) <= set(map(id, inputs))

    def pull_back(cotangent: Any, retain_graph: bool) -> Any:
        given = tensors_in(cotangent)
        if len(given) != len(outputs):
            counts = f"{len(outputs)} tensors, but {len(given)} cotangents came"
            raise ValueError(f"the function returned {counts}")
        places = [place for place, output in enumerate(outputs) if output.requires_grad]
        create_graph = torch.is_grad_enabled() and (nested or any(c.requires_grad for c in given))
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if places:
            ends, seeds = [outputs[place] for place in places], [given[place] for place in places]
            keep = retain_graph or create_graph
            found = torch.autograd.grad(ends, inputs, seeds, keep, create_graph, allow_unused=True)
        filled = (torch.zeros_like(t) if gradient is None else gradient for t, gradient in zip(inputs, found))
        return map_leaves(Tensor, lambda _: next(filled), variables)

    return (result if nested else map_leaves(Tensor, Tensor.detach, result)), pull_back


_compiled_for_vjp: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _call(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


def vjp(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Returns `fn(*args)`, and a function from its cotangent to a tuple with a gradient for each argument."""
    if isinstance(fn, (JittedFunction, JittedModule)):
        compiled: Callable[..., Any] = fn
    else:  # Traces are kept with the function's code, so that a lambda made on each step finds them again.
        owner = getattr(fn, "__code__", None) or (fn if isinstance(fn, torch.nn.Module) else type(fn))
        compiled = functools.partial(_compiled_for_vjp.setdefault(owner, jit(_call)), fn)
    result, pull_back = _linearize(lambda variables: compiled(*variables), args)
    return result, lambda cotangent: pull_back(cotangent, True)


def value_and_grad(fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    """Makes a function that gives the scalar `fn(*args)` and its gradient for the arguments at `argnums`.

    Those arguments may be tensors, or nested lists, tuples and dicts of them. An unused one gets zeros.
    """
    compiled = fn if isinstance(fn, (JittedFunction, JittedModule)) else jit(fn)
    places = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    def evaluate(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if not all(-len(args) <= place < len(args) and tensors_in(args[place]) for place in places):
            raise TypeError(f"{argnums=} must point at tensors among the {len(args)} positional arguments")

        def call(variables: Any) -> Tensor:
            chosen = {place % len(args): variable for place, variable in zip(places, variables)}
            value = compiled(*[chosen.get(place, arg) for place, arg in enumerate(args)], **kwargs)
            if not isinstance(value, Tensor) or value.ndim:
                got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise TypeError(f"grad needs a function that returns a 0-dim tensor, not {got}; see vjp")
            return value

        value, pull_back = _linearize(call, tuple(args[place] for place in places))
        gradients = pull_back(torch.ones_like(value), False)
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return evaluate


def grad(fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    """As `value_and_grad`, without the value."""
    both = value_and_grad(fn, argnums)
    return lambda *args, **kwargs: both(*args, **kwargs)[1]
