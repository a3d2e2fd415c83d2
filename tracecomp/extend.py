"""The public way to add executors, gradient rules and passes."""

from collections.abc import Callable
from typing import Any, TypeVar

from tracecomp.executors.base import Executor
from tracecomp.executors.fusion import FusionExecutor, Region
from tracecomp.executors.operator_executor import OperatorExecutor
from tracecomp.ir import BoundSymbol, InvalidTrace, Proxy, Symbol, Trace
from tracecomp.ops import prims
from tracecomp.transforms.base import Transform

__all__ = [
    "BoundSymbol",
    "Executor",
    "FusionExecutor",
    "InvalidTrace",
    "OperatorExecutor",
    "Proxy",
    "Region",
    "Symbol",
    "Trace",
    "Transform",
    "prims",
    "register_augmented_forward",
    "register_backward",
]

Rule = TypeVar("Rule", bound=Callable[..., Any])


def _register(sym: Symbol, field: str) -> Callable[[Rule], Rule]:
    if not isinstance(sym, Symbol):
        raise TypeError(f"gradient rules belong to a symbol from register_operator, not to {sym!r}")

    def decorate(rule: Rule) -> Rule:
        setattr(sym, field, rule)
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
