"""The table itself. A row is a fact about one object, and the fact's class is its column."""

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

Fact = TypeVar("Fact")
Rows = Callable[[Any], None]

_ROWS: dict[tuple[type, int], tuple[Any, Any]] = {}  # A row keeps its object, and so its id, alive.
_WAITING: dict[str, list[Rows]] = {}
_C_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType)


def know(fact: Any, *subjects: Any) -> None:
    """A later row replaces an earlier one of the same column."""
    for subject in map(_definition, subjects):
        _ROWS[type(fact), id(subject)] = fact, subject


def known(column: type[Fact], subject: Any) -> Fact | None:
    row = _ROWS.get((column, id(subject))) or _ROWS.get((column, id(_definition(subject))))
    return None if row is None else row[0]


def _definition(subject: Any) -> Any:
    """A method is a new object each time it is bound, so what its class holds stands for it."""
    if type(subject) is types.MethodType:
        return subject.__func__
    if type(subject) not in (types.BuiltinMethodType, types.MethodWrapperType):
        return subject
    owner, name = subject.__self__, subject.__name__
    for cls in (*(owner.__mro__ if issubclass(type(owner), type) else ()), *type(owner).__mro__):
        member = cls.__dict__.get(name)
        if type(member) in _C_METHODS:
            return member
    return subject


def c_functions(*owners: Any) -> list[Any]:
    """The functions written in C that these modules or classes define themselves."""
    members = (member for owner in owners for member in vars(owner).values())
    bare = (m.__func__ if type(m) is staticmethod or is_bound_by_pybind(m) else m for m in members)
    return [member for member in bare if type(member) in (types.BuiltinFunctionType, *_C_METHODS)]


def is_bound_by_pybind(member: Any) -> bool:
    """It wraps each method in a built-in class that Python does not export."""
    return type(member).__name__ == "instancemethod"


def present(owner: Any, *names: str) -> list[Any]:
    """Those of these attributes that this version and build has."""
    return [getattr(owner, name) for name in names if hasattr(owner, name)]


def once_loaded(*names: str) -> Callable[[Rows], Rows]:
    """For rows about a module that we must not import: the decorated function gets it once it is there."""

    def wait(rows: Rows) -> Rows:
        for name in names:
            _WAITING.setdefault(name, []).append(rows)
        return rows

    return wait


def enter_loaded_modules() -> None:
    for name in [name for name in _WAITING if sys.modules.get(name) is not None]:
        for rows in _WAITING.pop(name):
            rows(sys.modules[name])
