"""The public way to add executors, gradient rules and passes."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from tracecomp.executors.base import Executor
from tracecomp.executors.custom_operator import Operator
from tracecomp.executors.foreign import blaming
from tracecomp.executors.fusion import Fused, FusionExecutor, FusionFailed, Region
from tracecomp.executors.operator_executor import OperatorExecutor
from tracecomp.ir import BoundSymbol, Effect, InvalidTrace, Kind, Proxy, Scope, Symbol, Trace, map_proxies
from tracecomp.ops import boundary, prims
from tracecomp.transforms.base import Transform
from tracecomp.transforms.patterns import replace_pattern
from tracecomp.transforms.replace_calls import ReplaceCalls

__all__ = [
    "BoundSymbol",
    "Effect",
    "Executor",
    "Fused",
    "FusionExecutor",
    "FusionFailed",
    "InvalidTrace",
    "Kind",
    "OperatorExecutor",
    "Proxy",
    "Region",
    "ReplaceCalls",
    "Scope",
    "Symbol",
    "Trace",
    "Transform",
    "constant",
    "map_proxies",
    "prims",
    "register_augmented_forward",
    "register_backward",
    "replace_pattern",
]

Rule = TypeVar("Rule", bound=Callable[..., Any])


def _register(sym: Symbol, field: str) -> Callable[[Rule], Rule]:
    if not isinstance(sym, Operator):
        raise TypeError(f"gradient rules belong to a symbol from register_operator, not to {sym!r}")

    def decorate(rule: Rule) -> Rule:
        @functools.wraps(rule)
        def named(*args: Any, **kwargs: Any) -> Any:
            with blaming(f"the {field.replace('_', ' ')} of {sym}"):
                return rule(*args, **kwargs)

        setattr(sym, field, named)
        return rule

    return decorate


def register_augmented_forward(sym: Symbol) -> Callable[[Rule], Rule]:
    """Decorates `rule(*args)`, which returns (outputs, a tuple of residuals).

    Without one, the residuals are the arguments.
    """
    return _register(sym, "augmented_forward")


def register_backward(sym: Symbol) -> Callable[[Rule], Rule]:
    """Decorates `rule(*residuals, *cotangents)`, which returns a gradient or None for each tensor argument.

    There is a cotangent for each output. It is None if that output is unused.
    """
    return _register(sym, "backward")


def constant(tensor: Tensor) -> Proxy:
    """A proxy for the values that `tensor` has now, for use in a rule or a rewrite."""
    return boundary.constant(tensor.detach().clone())
