"""Finds the symbolic values behind the plain numbers in an operator's arguments.

Torch runs on hints, so by the time a call reaches the dispatcher its sizes are integers again. One that the
user passed is recognised as such. One that torch worked out is trusted only from functions known to do no
more than copy and multiply sizes. Anything else pins every size that the call could have looked at.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir import Proxy, proxies_in
from tracecomp.ir.sizes import hint, hints, is_symbolic, numbers_in, pin
from tracecomp.ops.aten import aten
from tracecomp.tracer.dynamic import symbolic_sizes_in

_COPY_SIZES = {
    *("linear", "matmul", "__matmul__", "__rmatmul__", "bmm", "einsum", "outer", "tensordot", "mv", "addmm"),
    *("reshape", "flatten", "unflatten", "ravel", "broadcast_to", "broadcast_tensors", "contiguous", "to"),
    *("layer_norm", "rms_norm", "group_norm", "batch_norm", "norm", "linalg_vector_norm", "normalize"),
    *("scaled_dot_product_attention", "softmax", "log_softmax", "dropout", "dropout_", "embedding", "where"),
    *("view_as", "reshape_as", "expand_as", "__getitem__", "__setitem__", "chunk", "repeat_interleave"),
    *("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "softplus", "relu6", "stack"),
    *("conv1d", "conv2d", "conv3d", "max_pool2d", "avg_pool2d"),
}
# Their numbers are only ever operands, so they may differ from call to call.
_TAKE_SYMBOLIC_NUMBERS = {
    *("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "remainder", "floor_divide"),
    *("arange", "full", "full_like", "new_full", "fill", "scalar_tensor", "masked_fill", "lerp"),
    *("clamp", "clamp_min", "clamp_max", "addcmul", "addcdiv", "triu", "tril"),
}
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
_NOT_SIZES = (
    "stride",
    "padding",
    "dilation",
    "output_padding",
    "groups",
    "step",
    "ignore_index",
    "padding_idx",
)


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(aten, name.strip("_"), None)
    variants = packet.overloads() if hasattr(packet, "overloads") else []
    return any(torch.Tag.pointwise in getattr(packet, variant).tags for variant in variants)


def _agree(candidates: Sequence[Any]) -> Any:
    """Values with one hint cannot be told apart, so they are required to stay equal."""
    return next(first for first in candidates if all(first == other for other in candidates))


class SizeArguments:
    """For one call of a torch function."""

    def __init__(self, fn: Any, name: str, args: Any, kwargs: Any, operands: Sequence[Proxy]) -> None:
        self.copies_sizes = name in _COPY_SIZES or name.endswith("_like") or _is_pointwise(name)
        self.direct = (args, kwargs) if torch_internals.is_overload(fn) else None
        self.numbers = [n for n in numbers_in((args, kwargs)) if not isinstance(n, bool)]
        self.lists = [list(a) for a in (*args, *kwargs.values()) if isinstance(a, (tuple, list))]
        self.lists += [self.numbers]  # as in `x.view(2, 3)`
        self.lists = [items for items in self.lists if all(isinstance(item, int) for item in items)]
        self.unused = {id(number): number for number in self.numbers if is_symbolic(number)}
        self.proxies = list(operands)
        self._pin_what_torch_computes_with(name, args, kwargs)

    def _pin_what_torch_computes_with(self, name: str, args: Any, kwargs: Any) -> None:
        """Where a function that otherwise only copies sizes derives a number from one."""
        shape, derived = self.proxies[0].shape if self.proxies else (), []
        if name == "scaled_dot_product_attention":
            heads = [proxy.shape[-3] for proxy in self.proxies[:3] if kwargs.get("enable_gqa")]
            derived = [shape[-1], *heads]
        elif name.startswith("conv") and name in _COPY_SIZES:  # Padding can follow from the filter's size.
            derived = list(self.proxies[1].shape if len(self.proxies) > 1 else shape)
        elif name == "chunk":
            derived = [shape[kwargs.get("dim", args[2] if len(args) > 2 else 0)]]
        elif name == "cross_entropy" and self.proxies[1].ndim == len(shape):  # The target is probabilities.
            derived = list(shape)
        elif name == "cross_entropy" and kwargs.get("label_smoothing"):
            derived = list(shape[1:2] or shape)
        for size in derived:
            pin(size)

    def finish(self) -> None:
        """A number that reached no operator was used up by torch itself."""
        for number in self.unused.values():
            pin(number)

    def pin_all(self) -> None:
        for value in (*self.numbers, *symbolic_sizes_in(self.proxies)):
            pin(value)

    def lift(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The operator's arguments, whose tensors are already proxies, with their symbolic numbers back."""
        self.proxies += proxies_in((args, kwargs))
        name = torch_internals.operator_name(op)[1].removesuffix("_")
        args, kwargs = list(args), dict(kwargs)
        for position, (argument, kind) in enumerate(torch_internals.argument_kinds(op)):
            holder, place = (args, position) if position < len(args) else (kwargs, argument)
            if holder is kwargs and argument not in kwargs:
                continue
            value = holder[place]
            if self.direct is not None and (kind == "size" or name in _TAKE_SYMBOLIC_NUMBERS):
                holder[place] = self._as_passed(position, argument, value)
            elif kind == "size" and argument not in _NOT_SIZES and value is not None:
                holder[place] = (
                    self._lone_size(value) if isinstance(value, int) else self._sizes(op, args, value)
                )
            elif type(value) in (int, float) and (kind == "number" or name in ("triu", "tril")):
                holder[place] = self._number(value, may_vary=name in _TAKE_SYMBOLIC_NUMBERS)
            elif kind and not self.copies_sizes and "dim" not in argument and argument != "reduction":
                numbers = [number for number in numbers_in(value) if number not in (-1, 0, 1)]
                if not all(map(self._passed, numbers)):
                    self.pin_all()
        return tuple(args), kwargs

    def _used(self, value: Any) -> Any:
        for number in numbers_in(value):
            self.unused.pop(id(number), None)
        return value

    def _as_passed(self, position: int, argument: str, value: Any) -> Any:
        assert self.direct is not None
        args, kwargs = self.direct
        passed = args[position] if position < len(args) else kwargs.get(argument)
        return self._used(passed) if any(map(is_symbolic, numbers_in(passed))) else value

    def _passed(self, value: Any) -> list[Any]:
        return [number for number in self.numbers if hint(number) == value]

    def _number(self, value: Any, may_vary: bool) -> Any:
        if passed := self._passed(value):
            same_kind = [number for number in passed if isinstance(number, type(value))]
            return self._used(_agree(same_kind)) if may_vary and len(same_kind) == len(passed) else value
        is_a_size = any(hint(size) == value for size in symbolic_sizes_in(self.proxies))
        if value not in (0, 1) and (is_a_size or not self.copies_sizes):
            self.pin_all()
        return value

    def _lone_size(self, value: int) -> Any:
        if candidates := [number for number in self._passed(value) if isinstance(number, int)]:
            return self._used(_agree(candidates))
        if not self.copies_sizes or any(map(is_symbolic, self.numbers)):
            self.pin_all()
        return value

    def _size(self, value: int) -> Any:
        """One entry of a shape."""
        candidates = [number for number in self._passed(value) if isinstance(number, int)]
        if self.copies_sizes and value > 1:
            candidates += [size for proxy in self.proxies for size in proxy.shape if hint(size) == value]
        if candidates:
            return self._used(_agree(candidates))
        if not self.copies_sizes or any(map(is_symbolic, self.numbers)) or self._could_be_derived(value):
            self.pin_all()
        return value

    def _could_be_derived(self, value: int) -> bool:
        return 1 < value < 2**62 and any(value % hint(size) == 0 for size in symbolic_sizes_in(self.proxies))

    def _sizes(self, op: Any, args: Any, values: Sequence[int]) -> list[Any]:
        for items in self.lists:
            if len(items) == len(values) and all(hint(a) in (b, -1) for a, b in zip(items, values)):
                exact = hints(items) == tuple(values)
                if exact or op in _RESHAPES:
                    return self._used(items)
        if self.copies_sizes and op in _RESHAPES:
            return self._reshaped(args[0].shape, values)
        if self.copies_sizes and op is aten.expand.default:
            old = (1,) * (len(values) - args[0].ndim) + args[0].shape
            return [size if hint(size) == new != 1 else self._size(new) for size, new in zip(old, values)]
        runs = self._runs(values) if self.copies_sizes else []
        return list(_agree(runs)) if runs else [self._size(value) for value in values]

    def _runs(self, values: Sequence[int]) -> list[tuple[Any, ...]]:
        """Consecutive dimensions, of the call's tensors or among its arguments, that have these values."""
        shapes = [*(proxy.shape for proxy in self.proxies), *map(tuple, self.lists)]
        runs = [shape[start : start + len(values)] for shape in shapes for start in range(len(shape))]
        return [run for run in runs if hints(run) == tuple(values)]

    def _reshaped(self, old: Sequence[Any], values: Sequence[int]) -> list[Any]:
        """Pairs groups of old dimensions with groups of new ones that hold as many elements."""
        if 0 in values or 0 in hints(old):
            self.pin_all()
            return list(values)
        whole = math.prod(hints(old))
        remaining = [whole // -math.prod(values) if value == -1 else value for value in values]
        sources = [size for size in old if hint(size) != 1]
        result: list[Any] = []
        while remaining:
            group, total = [remaining.pop(0)], 1
            while hint(total) != math.prod(group):
                if hint(total) < math.prod(group):
                    total = total * sources.pop(0)
                else:
                    group.append(remaining.pop(0))
            result += [total] if len(group) == 1 else self._factors(total, group)
        return result

    def _factors(self, total: Any, values: list[int]) -> list[Any]:
        if not is_symbolic(total):
            return values
        runs = [run for run in self._runs(values) if repr(math.prod(run)) == repr(total)]
        if runs:
            return self._used(list(_agree(runs)))
        inner = [self._size(value) for value in values[1:]]
        return [total // math.prod(inner), *inner]
