"""Decides which sizes and numbers become variables, and makes them."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tracecomp.ir import Proxy, layout, proxies_in
from tracecomp.ir.sizes import LEAST_SIZE, Sizes, hint, hints, is_symbolic, numbers_in, pin


class SizeHistory:
    """What a jitted function's rehearsals have seen. Whatever has changed once stays symbolic."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic, self.is_new = dynamic, True
        self.first_seen: dict[tuple[Any, int], Any] = {}  # by place and turn
        self.changed: set[Any] = set()
        self.measured_lines: set[str] = set()  # where data has decided the size of a result

    def varies(self, place: Any, value: Any, is_argument: bool, turn: int) -> bool:
        """A call may come to one place in several turns. What changes in one is expected to in all."""
        if self.first_seen.setdefault((place, turn), value) != value:
            self.changed.add(place)
        return self.dynamic is not False and (place in self.changed or bool(self.dynamic and is_argument))


class Variables:
    """The variables of one rehearsal, each with the expression that gives its value in the prologue."""

    def __init__(self, history: SizeHistory) -> None:
        self.history, self.sizes = history, Sizes()
        self.expressions: dict[str, str] = {}  # by the variable's name
        self.varying: set[Proxy] = set()  # the inputs whose shape or strides may change
        self.exact_types_matter = False
        self._dimensions: dict[int, Any] = {}  # by hint
        self.may_have_changed, history.is_new = bool(history.dynamic) or not history.is_new, False
        self._measured_lines = frozenset(history.measured_lines)
        self._turns: dict[Any, Iterator[int]] = collections.defaultdict(itertools.count)  # by place

    def _new(self, value: Any, origin: str, expression: str, minimum: int | None = None) -> Any:
        variable = self.sizes.variable(value, origin, minimum, from_data=expression == "None")
        self.expressions[variable.text] = expression
        if minimum is not None:
            self.sizes.assume(f"{variable.text} >= {minimum}", variable.variables)
        return variable

    def statements(self) -> list[str]:
        """They name each value, and list them all as `sizes`. What data decides is None so far."""
        variables = self.sizes.variables
        lines = [
            f"{each.name} = {None if each.from_data else self.expressions.get(each.name, each.origin)}"
            for each in variables
        ]
        return [*lines, f"sizes = [{', '.join(each.name for each in variables)}]"]

    def number(self, value: Any, path: str, expression: str, is_argument: bool) -> Any:
        """`value`, or a variable in its place."""
        if type(value) not in (int, float):
            return value
        varies = self.history.varies(path, value, is_argument, next(self._turns[path]))
        return self._new(value, path, expression) if varies and abs(value) < 2**53 else value

    def describe_input(self, tensor: torch.Tensor, path: str, expression: str, is_argument: bool) -> Proxy:
        is_argument = is_argument and not isinstance(tensor, torch.nn.Parameter)
        shape: list[Any] = list(tensor.shape)
        # Tensors under keys that have no name, such as an optimizer's state, share a path.
        varies = functools.partial(self.history.varies, turn=next(self._turns[path, "tensor"]))
        for dim, size in enumerate(tensor.shape):
            if varies((path, tensor.ndim, dim), size, is_argument) and size >= LEAST_SIZE:
                # Equal sizes are usually one size. If they part, that costs one more trace.
                if size not in self._dimensions:
                    origin, fetch = f"{path}.shape[{dim}]", f"{expression}.shape[{dim}]"
                    self._dimensions[size] = self._new(size, origin, fetch, LEAST_SIZE)
                shape[dim] = self._dimensions[size]
        observed = tensor.stride()
        moves = [varies((path, "stride", dim), step, False) for dim, step in enumerate(observed)]

        def on_gap(dim: int) -> Any:
            if not moves[dim] or observed[dim] < LEAST_SIZE:
                return observed[dim]
            step = f".stride({dim})"
            return self._new(observed[dim], path + step, expression + step, LEAST_SIZE)

        proxy = Proxy(shape, tensor.dtype, tensor.device, layout.generalize_strides(shape, observed, on_gap))
        if any(moves) or any(map(is_symbolic, shape)):
            self.varying.add(proxy)
        return proxy

    def number_from_data(self, value: Any, where: str) -> Any:
        """What `item` returns. A float varies from the start, since a kernel may round it otherwise."""
        origin = f"{'a float' if type(value) is float else 'an int'} read at {where}"
        if type(value) is float:
            self.history.changed.add(origin)
        return self.number(value, origin, "None", is_argument=False)

    def expects_measured_sizes(self, where: str) -> bool:
        """Whether a result at that line may have a symbolic size, even if no operand has one."""
        dynamic = self.history.dynamic
        return where in self._measured_lines if dynamic is None else dynamic

    def measured_size(
        self, size: int, place: Any, where: str, given: Sequence[Any] | None, by_data: bool
    ) -> Any:
        """A size of a result for which there is no rule. Each call checks it, so it is free to be a guess.

        As with inputs, equal sizes are taken for one until they part. `given` are those of the operands,
        or None if the result has to stay static.
        """
        history, turn = self.history, next(self._turns[place])
        is_new = (place, turn) not in history.first_seen
        changed = history.varies(place, size, by_data, turn)
        if given is None:
            return size
        alike = {repr(other): other for other in given if hint(other) == size}
        may_follow = not by_data and any(map(is_symbolic, alike.values() if alike or not is_new else given))
        if size < LEAST_SIZE or not (changed or may_follow):
            return size
        if len(alike) == 1 and is_symbolic(guess := alike.popitem()[1]):
            return guess
        history.changed.add(place)
        return self._new(size, f"a result at {where}", "None", LEAST_SIZE)


def pin_sizes(tree: Any) -> None:
    """Pins the numbers in `tree`, and the sizes and strides of its proxies."""
    for number in numbers_in((tree, [(proxy.shape, proxy.strides) for proxy in proxies_in(tree)])):
        pin(number)


def like_observed(expected: Proxy, tensor: torch.Tensor) -> Proxy | None:
    """A proxy for `tensor` with the symbolic shape that a rule expects, if that rule is right."""
    strides = layout.generalize_strides(expected.shape, tensor.stride())
    if hints(expected.shape) != tensor.shape or strides is None:
        return None
    return Proxy(expected.shape, tensor.dtype, tensor.device, strides)
