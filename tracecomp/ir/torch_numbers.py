"""Symbolic numbers in the form that torch's C++ computes with: the node inside a `torch.SymInt`.

Torch does its arithmetic through these methods, so what it hands to an operator is an exact expression, and
whatever it needs as a plain number is pinned.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

# C++ has no symbolic `double`. While this is set, it gives the plain number that stands for a symbolic one
# on the way from torch's argument parser to the dispatcher.
FLOAT_CARRIER: ContextVar[Callable[[Any], float] | None] = ContextVar("tracecomp_float_carrier", default=None)
_ARGUMENT_PARSERS = ("python_arg_parser.h", "pybind_utils.cpp")


class _Node:
    pytype: type
    sizes: Any

    def wrap_int(self, value: Any) -> NumberNode:
        return NumberNode(value)

    wrap_float = wrap_int

    def wrap_bool(self, value: bool) -> ConditionNode:
        return ConditionNode(lambda: value, None)


class NumberNode(_Node):
    def __init__(self, value: Any) -> None:
        self.value, self.pytype = value, float if isinstance(value, float) else int
        self.sizes = getattr(value, "sizes", None)

    def maybe_as_int(self) -> int | None:
        return self.value if self.sizes is None else None

    def guard_int(self, *_where: Any) -> int:
        return int(self.value)

    int_ = guard_int

    def guard_float(self, file: Any, _line: int) -> float:
        carry = FLOAT_CARRIER.get()
        return carry(self.value) if carry and file.endswith(_ARGUMENT_PARSERS) else float(self.value)

    def __str__(self) -> Any:
        return getattr(self.value, "text", self.value).__str__()

    str = _graph_repr = __str__


class ConditionNode(_Node):
    """Torch builds many conditions that it never asks about, so one leaves its guard only when asked."""

    pytype = bool

    def __init__(self, decide: Callable[[], bool], sizes: Any) -> None:
        self.decide, self.sizes = decide, sizes

    def guard_bool(self, *_where: Any) -> bool:
        return self.decide()

    bool_ = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = guard_bool

    def statically_known_true(self, *_where: Any) -> bool:
        """Torch asks this for shortcuts, to which "no" is always safe."""
        if self.sizes is None:
            return self.decide()
        with self.sizes.assuming() as guards:
            return self.decide() and not guards

    def sym_not(self) -> ConditionNode:
        return ConditionNode(lambda: not self.decide(), self.sizes)

    def sym_and(self, other: ConditionNode) -> ConditionNode:
        return ConditionNode(lambda: self.decide() and other.decide(), self.sizes or other.sizes)

    def sym_or(self, other: ConditionNode) -> ConditionNode:
        return ConditionNode(lambda: self.decide() or other.decide(), self.sizes or other.sizes)

    def sym_ite(self, then: Any, otherwise: Any) -> Any:
        return then if self.decide() else otherwise

    def __str__(self) -> Any:
        return "a condition on symbolic sizes"

    str = _graph_repr = __str__


def _arithmetic(apply: Callable[..., Any]) -> Callable[..., NumberNode]:
    return lambda *nodes: NumberNode(apply(*[node.value for node in nodes]))


def _comparison(apply: Callable[[Any, Any], bool]) -> Callable[..., ConditionNode]:
    return lambda a, b: ConditionNode(lambda: apply(a.value, b.value), a.sizes or b.sizes)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg", "abs")},
    **dict.fromkeys(("truediv", "float_truediv", "int_truediv"), operator.truediv),
    **dict.fromkeys(("floordiv", "int_floordiv"), operator.floordiv),
    **dict.fromkeys(("pow", "float_pow", "pow_by_natural"), operator.pow),
    **{"sym_min": min, "sym_max": max, "ceil": math.ceil, "floor": math.floor, "trunc": math.trunc},
    "sym_float": lambda value: value * 1.0,
}
_QUESTIONS: dict[str, Callable[[_Node], Any]] = {
    "is_int": lambda node: node.pytype is int,
    "is_float": lambda node: node.pytype is float,
    "is_bool": lambda node: node.pytype is bool,
    "is_nested_int": lambda node: False,
    "is_constant": lambda node: node.pytype is not bool and node.sizes is None,
    "has_hint": lambda node: True,
    "clone": lambda node: node,
}
for _name, _answer in _QUESTIONS.items():
    setattr(_Node, _name, _answer)
for _name, _apply in _ARITHMETIC.items():
    setattr(NumberNode, _name, _arithmetic(_apply))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(NumberNode, _name, _comparison(getattr(operator, _name)))


def from_torch(value: Any) -> Any:
    """Our own number for one that torch has wrapped. Any other value stays as it is."""
    if type(value) is torch.SymBool:
        return bool(value)
    return value.node.value if type(value) in (torch.SymInt, torch.SymFloat) else value
