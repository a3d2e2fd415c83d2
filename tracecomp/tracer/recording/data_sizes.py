"""Variables that get their values as the trace runs: the sizes of a result, and the numbers in a tensor."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir import Effect, Proxy, Symbol, layout, proxies_in
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ir.sizes import Sizes, evaluator, is_symbolic, map_symbolic, numbers_in, pin
from tracecomp.ops import boundary
from tracecomp.ops.aten import AtenSymbol, aten
from tracecomp.ops.prims import GuardFailed
from tracecomp.tracer.dynamic import Variables

_GUARD = Effect.RAISES | Effect.GUARDS


def _made_at_first_use(make: Callable[[], Any]) -> Callable[[], Any]:
    """By then all guards are known. An export takes the result; see executors/portable.py."""
    cached: Any = functools.cache(make)
    cached.for_export = lambda: functools.partial(operator.getitem, (cached(),), 0)
    return cached


def _decider(sizes: Sizes, places: range) -> Callable[[Sequence[Any]], None]:
    """Gives those variables their values in the running call, and checks the guards that waited for them."""

    def waits(variables: frozenset[int]) -> bool:
        return max((each for each in variables if sizes.variables[each].from_data), default=-1) in places

    @_made_at_first_use
    def plan() -> Any:
        named = [(at, sizes.function(v.origin)) for at, v in enumerate(sizes.variables) if waits(v.sources)]
        text = " and ".join(text for text, guard in sizes.call_guards.items() if waits(guard.variables))
        return named, text, sizes.function(text or "True"), sizes.variables[places.start].origin

    def decide(found: Sequence[Any]) -> None:
        values, (named, text, hold, origin) = sizes.current.values, plan()
        values[places.start : places.stop] = found
        try:
            for place, evaluate in named:
                values[place] = evaluate(values)
            if hold(values):
                return
        except (ArithmeticError, ValueError, TypeError) as error:
            text = f"what Python computes from it: {error}"
        raise GuardFailed(f"{origin}, now {list(found)}, no longer fits {text}")

    return decide


def shape_depends_on_data(op: Any, operands: Any, options: Any) -> bool:
    if torch.Tag.dynamic_output_shape not in op.tags:
        return op is aten._pack_padded_sequence.default  # It lacks the tag.
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in proxies_in(operands[1]))
    return options.get("output_size") is None


def measure(
    variables: Variables, results: list[Tensor], step: Any, where: str, given: list[Any] | None, by_data: bool
) -> tuple[list[list[Any]], Callable[[Sequence[Tensor]], None]]:
    """The shapes of results that have no rule, and what checks a call's and reads new variables off them.

    `given` are the sizes of the operands, or None if the results have to stay static.
    """
    first, shapes = len(variables.sizes.variables), [list(tensor.shape) for tensor in results]
    sources: list[tuple[int, int]] = []  # for each new variable, which result and dimension has its value
    for place, shape in enumerate(shapes):
        for dim, size in enumerate(shape):
            shape[dim] = variables.measured_size(size, (where, step, place, dim), where, given, by_data)
            if given is not None and len(variables.sizes.variables) > first + len(sources):
                sources.append((place, dim))
                given = [*given, shape[dim]]
    decide = _decider(variables.sizes, range(first, first + len(sources))) if sources else None
    expected = _made_at_first_use(lambda: [evaluator(shape) for shape in shapes])

    def check(results: Sequence[Tensor]) -> None:
        if decide is not None:
            decide([results[place].shape[dim] for place, dim in sources])
        boundary.check_shapes.fn(step, where, [tuple(shape()) for shape in expected()], results)

    return list(shapes), check


def emit_measured(
    variables: Variables, sym: AtenSymbol, args: Any, kwargs: Any, result: Any, where: str, may_vary: bool
) -> Any:
    """Emits an operator that has no shape rule. Each call checks its results, or takes sizes from them."""
    op, operands = sym.overload, proxies_in((args, kwargs))
    given = [n for n in numbers_in([[proxy.shape for proxy in operands], args]) if isinstance(n, int)]
    if (by_data := shape_depends_on_data(op, args, kwargs)) or op.namespace != "aten":
        variables.history.measured_lines.add(where)
    earlier = len(variables.sizes.variables)
    found, check = measure(variables, tensors_in(result), op, where, given if may_vary else None, by_data)
    has_new_sizes = len(variables.sizes.variables) > earlier

    def describe(tensor: Tensor) -> Proxy:
        strides = layout.generalize_strides(shape := found.pop(0), tensor.stride())
        shape = shape if strides is not None else map_symbolic(pin, shape)
        return Proxy(shape, tensor.dtype, tensor.device, strides or tensor.stride())

    output = map_leaves(Tensor, describe, result)
    if not has_new_sizes:
        proxies = proxies_in(sym.emit(args, kwargs, output, effects=Effect.RAISES))
        shapes = [proxy.shape for proxy in proxies]
        # Custom operators do not say whether their shapes depend on data. For nearly all, they do not.
        may_differ = op.namespace == "aten" or any(map(is_symbolic, given))
        effects = Effect.GUARDS if may_differ else Effect.NONE
        boundary.check_shapes.emit((op, where, shapes, proxies), {}, None, effects=effects)
        return output

    def run(*args: Any, **kwargs: Any) -> Any:
        check(tensors_in(result := op(*args, **kwargs)))
        return result

    measured = dataclasses.replace(sym, fn=run, module="measured", effects=sym.effects | _GUARD)
    return measured.emit(args, kwargs, output)


def read_numbers(variables: Variables, proxy: Proxy, values: list[Any], where: str) -> list[Any] | None:
    """The `values` that `proxy` holds, with variables for those that change. None if none of them does."""
    first = len(variables.sizes.variables)
    numbers = [variables.number_from_data(value, where) for value in values]
    varying = [place for place, number in enumerate(numbers) if is_symbolic(number)]
    if not varying:
        return None
    fixed = {place: repr(number) for place, number in enumerate(numbers) if not is_symbolic(number)}
    decide = _decider(variables.sizes, range(first, first + len(varying)))

    def run(tensor: torch.Tensor) -> None:
        found = tensor.flatten().tolist() if len(values) > 1 else [tensor.item()]
        if any(repr(found[place]) != text for place, text in fixed.items()):
            raise GuardFailed(f"a tensor's value, read at {where}, has changed")
        decide([found[place] for place in varying])

    Symbol(numbers[varying[0]].text, run, module="read", effects=_GUARD).emit((proxy,), {}, None)
    return numbers
