"""How a kernel's function gets into an exported folder.

`export` copies the Python of each function that a trace calls, with the functions, classes and plain values
that it refers to. A value that holds anything else, such as an address, a compiler or a cache of this
process, says what to copy in its place: it has `for_export()`, as a method or from `exported_as`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Value = TypeVar("Value")


class Rebuilt(NamedTuple):
    """Stands for `fn(*args)`, which is called once, when the folder is loaded."""

    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()


class CSource(NamedTuple):
    """Exported as a C file and its binary. It loads as a `ctypes.CDLL`."""

    text: str


class TritonSource(NamedTuple):
    """Exported as a Python file. It loads as the `triton.jit` function `name`."""

    text: str
    name: str


def exported_as(value: Value, stand_in: Callable[[], Any]) -> Value:
    """Returns `value`, in whose place `export` will copy what `stand_in()` returns."""
    value.for_export = stand_in  # type: ignore[attr-defined]
    return value
