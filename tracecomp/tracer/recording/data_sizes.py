"""Variables that data decides: the size of a result such as `nonzero`'s, and the number that `item` reads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracecomp.ir import Effect, Proxy, Shape, Symbol
from tracecomp.ops.aten import aten, symbol_for
from tracecomp.ops.prims import GuardFailed


def shape_with_count(op: Any, operands: Sequence[Any], result: Any) -> tuple[Shape, int] | None:
    """The result's shape, and which dimension of it is the count. None for other operators."""
    source: Proxy = operands[0]
    if op is aten.nonzero.default:
        return (0, source.ndim), 0
    if op is aten.masked_select.default:
        return (0,), 0
    if op is aten.index.Tensor:
        (dim, mask), *others = [(dim, index) for dim, index in enumerate(operands[1]) if index is not None]
        if not others:
            return (*source.shape[:dim], 0, *source.shape[dim + mask.ndim :]), dim
    return None


def _decider(variable: Any) -> Callable[[Any], None]:
    """Gives `variable` its value in the running call, and checks the guards that waited for it."""
    sizes, (place,) = variable.sizes, variable.variables

    @functools.cache
    def guards() -> tuple[str, Callable[[Sequence[Any]], bool]]:
        def last_decided(variables: frozenset[int]) -> int:
            return max((each for each in variables if sizes.variables[each].from_data), default=-1)

        text = " and ".join(
            c for c, guard in sizes.call_guards.items() if last_decided(guard.variables) == place
        )
        return text, sizes.function(text or "True")

    def decide(value: Any) -> None:
        values = sizes.current.values
        values[place] = value
        text, hold = guards()
        if not hold(values):
            raise GuardFailed(f"the value from {sizes.variables[place].origin} no longer meets {text}")

    return decide


def counting(op: Any, count: Any, dim: int) -> Symbol:
    """`op`, whose result gives the variable `count` its value."""
    decide = _decider(count)

    def run(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = op(*args, **kwargs)
        decide(result.shape[dim])
        return result

    return Symbol(symbol_for(op).name, run, module="counting", effects=Effect.RAISES | Effect.GUARDS)


def reading(number: Any) -> Symbol:
    """Gives the variable `number` the value that its operand holds."""
    decide, effects = _decider(number), Effect.RAISES | Effect.GUARDS
    return Symbol(number.text, lambda tensor: decide(tensor.item()), module="read", effects=effects)
