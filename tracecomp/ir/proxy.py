"""Proxy: a tensor's name and metadata, without its data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tracecomp.ir.builder import current_builder
from tracecomp.ir.layout import Shape, Size, contiguous_strides, dense_strides
from tracecomp.ir.sizes import hint

# Filled by tracecomp.ops, which knows what `a + b` or a torch function appends to a trace.
OPERATORS: dict[str, Callable[..., Any]] = {}

_NESTED = (tuple, list, dict)


@functools.cache
def _element_text(dtype: torch.dtype, device: torch.device) -> str:
    name = str(dtype).removeprefix("torch.")
    for long, short in {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}.items():
        name = name.replace(long, short)
    return name if device.type == "cpu" else f"{device} {name}"


def _operator(name: str, reflected: bool = False) -> Callable[..., Proxy]:
    if reflected:
        return lambda self, other: OPERATORS[name](other, self)
    return lambda *operands: OPERATORS[name](*operands)


class Proxy:
    """A value in a trace. At run time its tensor has exactly this shape, strides, dtype and device.

    `==` is elementwise, as on tensors: compare proxies with `is`, and look them up in sets and dicts.
    """

    __slots__ = ("device", "dtype", "name", "requires_grad", "shape", "strides")

    def __init__(
        self,
        shape: Sequence[Size],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[Size] | None = None,
    ) -> None:
        self.name = f"t{next(current_builder().names)}"
        self.shape: Shape = tuple(shape)
        self.strides: Shape = contiguous_strides(shape) if strides is None else tuple(strides)
        self.dtype = dtype
        self.device = device
        self.requires_grad = False  # As recorded. The grad transform works out its own answer.

    @staticmethod
    def describing(tensor: torch.Tensor) -> Proxy:
        return Proxy(tensor.shape, tensor.dtype, tensor.device, tensor.stride())

    def like(
        self,
        shape: Sequence[Size] | None = None,
        dtype: torch.dtype | None = None,
        strides: Sequence[Size] | None = None,
    ) -> Proxy:
        """A new proxy for a shape rule to return: dense, and like this one where nothing else is said."""
        if shape is None:
            shape = self.shape
            strides = dense_strides(shape, self.strides) if strides is None else strides
        return Proxy(shape, dtype or self.dtype, self.device, strides)

    def twin(self, *_: object) -> Proxy:
        """A new proxy with these very strides. It serves as a shape rule, whatever other arguments follow."""
        return Proxy(self.shape, self.dtype, self.device, self.strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """For weighing costs: where sizes are symbolic, it is the size in the call being compiled."""
        return hint(self.numel()) * self.dtype.itemsize

    def numel(self) -> Size:
        return math.prod(self.shape)

    def type_text(self) -> str:
        return f"{_element_text(self.dtype, self.device)}{list(self.shape)}"

    def __repr__(self) -> str:
        return f"{self.name}: {self.type_text()}"

    def __bool__(self) -> bool:
        raise TypeError(f"{self!r} is a proxy and has no value to branch on; use torch.where")

    @classmethod
    def __torch_function__(cls, fn: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return OPERATORS["call"](fn, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a proxy has no attribute {name!r}")
        if not callable(getattr(torch.Tensor, name)):
            return OPERATORS["call"](getattr, self, name)
        return lambda *args, **kwargs: OPERATORS["call"](getattr(torch.Tensor, name), self, *args, **kwargs)

    def __getitem__(self, index: Any) -> Proxy:
        return OPERATORS["call"](torch.Tensor.__getitem__, self, index)

    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")
    __matmul__ = _operator("matmul")


def proxies_in(tree: Any) -> list[Proxy]:
    """The proxies in nested tuples, lists and dicts, in order and with repeats."""
    if type(tree) is Proxy:
        return [tree]
    if isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, (tuple, list)):
        return []
    found: list[Proxy] = []
    for item in tree:
        if type(item) is Proxy:
            found.append(item)
        elif type(item) is not int and isinstance(item, _NESTED):
            found += proxies_in(item)
    return found


def map_leaves(kind: type | tuple[type, ...], fn: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `fn` to each instance of `kind` in nested tuples, lists and dicts."""
    if isinstance(tree, kind):
        return fn(tree)
    if isinstance(tree, (tuple, list)):
        items = [map_leaves(kind, fn, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: map_leaves(kind, fn, item) for key, item in tree.items()}
    return tree


def leaves_in(kind: type | tuple[type, ...], tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(kind, found.append, tree)
    return found


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return leaves_in(torch.Tensor, tree)


def map_proxies(fn: Callable[[Proxy], Any], tree: Any) -> Any:
    return map_leaves(Proxy, fn, tree)


def substitute(tree: Any, replacements: Mapping[Proxy, Any]) -> Any:
    return map_leaves(Proxy, lambda proxy: replacements.get(proxy, proxy), tree)
