"""Decides which sizes and numbers become variables, and makes them."""

from collections.abc import Sequence
from typing import Any

import torch

from tracecomp.ir import Proxy, layout
from tracecomp.ir.sizes import LEAST_SIZE, Sizes, hints, is_symbolic


class SizeHistory:
    """What a jitted function's rehearsals have seen. Whatever has changed once stays symbolic."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self._first_seen: dict[Any, Any] = {}
        self._changed: set[Any] = set()

    def expect_change(self, place: Any) -> None:
        self._changed.add(place)

    def varies(self, place: Any, value: Any, is_argument: bool) -> bool:
        if self._first_seen.setdefault(place, value) != value:
            self._changed.add(place)
        return self.dynamic is not False and (place in self._changed or bool(self.dynamic and is_argument))


class Variables:
    """The variables of one rehearsal, each with the expression that gives its value in the prologue."""

    def __init__(self, history: SizeHistory) -> None:
        self.history, self.sizes = history, Sizes()
        self.expressions: list[str] = []
        self.varying: set[Proxy] = set()  # the inputs whose shape or strides may change
        self.exact_types_matter = False
        self._dimensions: dict[int, Any] = {}  # by hint
        self._data_dependent = 0

    def _new(self, value: Any, origin: str, expression: str, minimum: int | None = None) -> Any:
        self.expressions.append(expression)
        variable = self.sizes.variable(value, origin, minimum, from_data=expression == "None")
        if minimum is not None:
            self.sizes.assume(f"{variable.text} >= {minimum}", variable.variables)
        return variable

    def number(self, value: Any, path: str, expression: str, is_argument: bool) -> Any:
        """`value`, or a variable in its place. Torch treats 0 and 1 specially, so those stay as they are."""
        if type(value) not in (int, float) or not self.history.varies(path, value, is_argument):
            return value
        return value if value in (0, 1, -1) or not abs(value) < 2**53 else self._new(value, path, expression)

    def describe_input(self, tensor: torch.Tensor, path: str, expression: str, is_argument: bool) -> Proxy:
        is_argument = is_argument and not isinstance(tensor, torch.nn.Parameter)
        shape: list[Any] = list(tensor.shape)
        for dim, size in enumerate(tensor.shape):
            if self.history.varies((path, tensor.ndim, dim), size, is_argument) and size >= LEAST_SIZE:
                # Equal sizes are usually one size. If they part, that costs one more trace.
                if size not in self._dimensions:
                    origin, fetch = f"{path}.shape[{dim}]", f"{expression}.shape[{dim}]"
                    self._dimensions[size] = self._new(size, origin, fetch, LEAST_SIZE)
                shape[dim] = self._dimensions[size]
        observed = tensor.stride()
        moves = [self.history.varies((path, "stride", dim), step, False) for dim, step in enumerate(observed)]

        def on_gap(dim: int) -> Any:
            if not moves[dim] or observed[dim] < LEAST_SIZE:
                return observed[dim]
            return self._new(
                observed[dim], f"{path}.stride({dim})", f"{expression}.stride({dim})", LEAST_SIZE
            )

        proxy = Proxy(shape, tensor.dtype, tensor.device, layout.generalize_strides(shape, observed, on_gap))
        if any(moves) or any(map(is_symbolic, shape)):
            self.varying.add(proxy)
        return proxy

    def number_from_data(self, value: Any, where: str) -> Any:
        """What `item` returns. A float varies from the start, since a kernel may round it otherwise."""
        self._data_dependent += 1
        origin = f"number {self._data_dependent}, read at {where}"
        if type(value) is float:
            self.history.expect_change(origin)
        return self.number(value, origin, "None", is_argument=False)

    def size_from_data(self, size: int, where: str) -> Any:
        """The size of a result such as `nonzero`'s."""
        self._data_dependent += 1
        varies = self.history.varies((where, self._data_dependent), size, is_argument=True)
        return (
            self._new(size, f"data at {where}", "None", LEAST_SIZE) if varies and size >= LEAST_SIZE else size
        )


def symbolic_sizes_in(proxies: Sequence[Proxy]) -> list[Any]:
    return [size for proxy in proxies for size in (*proxy.shape, *proxy.strides) if is_symbolic(size)]


def like_observed(expected: Proxy, tensor: torch.Tensor) -> Proxy | None:
    """A proxy for `tensor` with the symbolic shape that a rule expects, if that rule is right."""
    strides = layout.generalize_strides(expected.shape, tensor.stride())
    if hints(expected.shape) != tensor.shape or strides is None:
        return None
    return Proxy(expected.shape, tensor.dtype, tensor.device, strides)
