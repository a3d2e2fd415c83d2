"""Where code was loaded from, which decides how far it is trusted. What it calls itself decides nothing."""

import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

from tracecomp.tracer.knowledge.table import Code, Fact, Instances, is_bound_by_pybind, known

_STANDARD_FOLDERS = {sysconfig.get_path("stdlib"), os.path.dirname(os.__file__)}


class Origin(enum.Enum):
    """A package has a row in this column. The standard library needs none."""

    USER = enum.auto()  # or any library that the table does not hold
    STANDARD = enum.auto()
    TORCH = enum.auto()
    NUMPY = enum.auto()
    OURS = enum.auto()


def enclosing(namespace: dict[str, Any]) -> Iterator[Any]:
    """The loaded module whose globals these are, and then the packages around it."""
    name = namespace.get("__name__")
    if type(name) is str and _is_namespace_of(namespace, sys.modules.get(name)):
        while name:
            yield sys.modules.get(name)
            name = name.rpartition(".")[0]


def _is_namespace_of(namespace: dict[str, Any], module: Any) -> bool:
    """Some modules, such as `torch.backends.cudnn`, put an object that wraps them in their place."""
    members = getattr(module, "__dict__", None)
    if members is None or members is namespace:
        return members is namespace
    return any(type(inner) is type(sys) and vars(inner) is namespace for inner in members.values())


def inherited(column: type[Fact], namespace: dict[str, Any]) -> Fact | None:
    """The row of this module, or else of the nearest package around it."""
    return next(filter(None, (known(column, module) for module in enclosing(namespace))), None)


def origin_of_namespace(namespace: dict[str, Any]) -> Origin:
    if _is_standard(getattr(namespace.get("__spec__"), "origin", None)):
        return Origin.STANDARD
    return inherited(Origin, namespace) or Origin.USER


@functools.cache
def _is_standard(location: str | None) -> bool:
    if type(location) is not str or location in ("built-in", "frozen"):
        return type(location) is str
    inside = (location[len(folder) :] for folder in _STANDARD_FOLDERS if location.startswith(folder + os.sep))
    return any(not {"site-packages", "dist-packages"} & set(path.split(os.sep)) for path in inside)


def home_of(cls: type) -> dict[str, Any]:
    """The globals of the module that defines a class. One made at run time only claims to have one."""
    has_home = type(cls.__module__) is str and (is_written_in_c(cls) or is_importable(cls))
    return getattr(sys.modules.get(cls.__module__), "__dict__", {}) if has_home else {}


def origin_of_class(cls: type) -> Origin:
    return origin_of_namespace(home_of(cls))


def about_instances(cls: type) -> Instances | None:
    """The row of a class, or else of one of its bases, or else of its package."""
    own = next(filter(None, (known(Instances, base) for base in cls.__mro__)), None)
    return own or inherited(Instances, home_of(cls))


def is_immutable_type(cls: type) -> bool:
    return bool(cls.__flags__ & 1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


def is_written_in_c(cls: type) -> bool:
    """Only such a class has a constructor or methods of its own that are written in C."""
    if is_immutable_type(cls):
        return True
    new, init = vars(cls).get("__new__"), vars(cls).get("__init__")
    has_its_own = getattr(new, "__self__", None) is cls or getattr(init, "__objclass__", None) is cls
    return has_its_own or is_bound_by_pybind(init)


def is_importable(value: Any) -> bool:
    """Whether its name leads to this class or function, or it is built in. Then no call has made it."""
    holder: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        holder = getattr(holder, "__dict__", {}).get(name)
    return holder is value or (isinstance(value, type) and is_immutable_type(value))


def trust_in(namespace: dict[str, Any]) -> Code:
    standard = origin_of_namespace(namespace) is Origin.STANDARD
    return inherited(Code, namespace) or (Code.FIXED_GLOBALS if standard else Code.WATCHED)
