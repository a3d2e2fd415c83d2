"""`jit`, and the way from its result back to the compiler's state."""

import functools
import types
from collections.abc import Sequence
from typing import Any

from torch import nn

from tracecomp.executors.base import Executor
from tracecomp.runtime.function import JittedFunction
from tracecomp.runtime.module import JittedModule, jit_module
from tracecomp.runtime.options import Options
from tracecomp.transforms.base import Transform


def jit(
    fn_or_module: Any = None,
    /,
    *,
    executors: Sequence[Executor | str] | None = None,
    transforms: Sequence[Transform] = (),
    fallback: str = "warn",
    memory_budget: int | None = None,
    dynamic: bool | None = None,
    rng: str = "eager",
    verify: int = 0,
    cuda_graphs: bool = False,
) -> Any:
    """Compiles a function, a method or a module. Also works as `@jit` and `@jit(...)`.

    Args:
        executors: objects or names, in order of priority. Torch always closes the list.
        transforms: passes of your own, run in order.
        fallback: what a call that cannot be compiled does: "warn" runs it eagerly, "error" raises.
        memory_budget: the most bytes of activations to save for backward.
        dynamic: whether sizes may be symbolic.
        rng: "eager" draws what eager mode draws; "fused" lets kernels draw dropout masks themselves.
        verify: how many of each trace's calls are also rehearsed. A difference raises VerifyFailed.
        cuda_graphs: whether to capture each forward and backward that recurs in a CUDA graph, and replay it.
    """
    options = Options(executors, transforms, fallback, memory_budget, dynamic, rng, verify, cuda_graphs)
    return functools.partial(_wrap, options) if fn_or_module is None else _wrap(options, fn_or_module)


def _wrap(options: Options, target: Any) -> Any:
    if isinstance(target, nn.Module):
        return jit_module(target, options)
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(_wrap(options, target.__func__))
    if not callable(target):
        raise TypeError(f"jit takes a function or an nn.Module, not {type(target).__name__}")
    return JittedFunction(target, options)


def jitted_function(target: Any) -> JittedFunction:
    if isinstance(target, JittedModule):
        return target._tracecomp.function
    function = target.__func__ if isinstance(target, types.MethodType) else target
    if not isinstance(function, JittedFunction):
        raise TypeError(f"expected what tracecomp.jit returned, not {type(target).__name__}")
    return function
