"""The table itself. A row is a fact about one object, and the fact's class is its column."""

import enum
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Fact = TypeVar("Fact")
Rows = Callable[[Any], None]

_ROWS: dict[tuple[type, int], tuple[Any, Any]] = {}  # A row keeps its object, and so its id, alive.
_WAITING: dict[str, list[Rows]] = {}
_C_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType)
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType, type(re.compile("").match))  # `types` lacks it.


class Call(enum.Enum):
    """Of a function written in C. A call of one that has no row in any column ends the rehearsal."""

    SEEN = enum.auto()  # All that it reads and changes is in its arguments, or shows as operators.
    DROPPED = enum.auto()  # It only marks a place for a profiler, so a trace need not repeat it.
    # These are seen as well, once the watcher has taken note.
    APPENDS = enum.auto()
    REFLECTS = enum.auto()  # It reads attributes that no code names.
    FETCHES = enum.auto()  # It takes no arguments, and gives objects that are older than the call.
    UNLOCKS = enum.auto()  # the end of a `with` block, whose beginning gives no event
    LOOKS_FOR_MODES = enum.auto()


class Reads(NamedTuple):
    """Of a function that reads a setting. The prologue requires that `get()` gives the same again."""

    get: Callable[[], Any]


class Switches(NamedTuple):
    """Of a function that changes a setting whose effect shows in the operators. It must end as it began."""

    get: Callable[[], Any]
    put: Callable[[Any], Any]


class Replaced(NamedTuple):
    """Of a function: wherever the call finds it, a rehearsal runs `by(watcher, function, *args, **kwargs)`.

    For what needs the arguments of a function written in C, or has to keep it from running.
    """

    by: Callable[..., Any]


class InstancesReplaced(NamedTuple):
    """Of a class: as `Replaced` for its instances, and their methods are looked up in the table too."""

    by: Callable[..., Any] | None = None


class Prepared(NamedTuple):
    """Of a code object: `by(function)` is called on each function with that code, as soon as it is found."""

    by: Callable[[Any], None]


class Code(enum.IntEnum):
    """Of a package, a module or a code object: how far its Python is trusted. A level includes the lower."""

    WATCHED = enum.auto()  # like the user's own
    FIXED_GLOBALS = enum.auto()  # It keeps no settings in its globals.
    PLUMBING = enum.auto()  # It reads no attribute of the user's, and the recorder sees what it does.
    TRUSTED = enum.auto()  # It may call any C function.
    MUTED = enum.auto()  # Nothing that runs below it belongs to the program.


class Instances(enum.Enum):
    """Of a class, or of all the classes of a package."""

    FIXED = enum.auto()  # They have no state that matters, so their identity is guard enough.
    HIDDEN = enum.auto()  # Their state is out of sight, as is that of any unknown class written in C.
    FORWARD_CALLS = enum.auto()  # They are called in C, but only pass the call on, or compute on arguments.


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
    if type(subject) not in _BOUND:
        return subject
    owner, name = subject.__self__, subject.__name__
    for cls in (*(owner.__mro__ if issubclass(type(owner), type) else ()), *type(owner).__mro__):
        member = cls.__dict__.get(name)
        if type(member) in _C_METHODS:
            return member
    return subject


def c_functions(*owners: Any) -> set[Any]:
    """The functions written in C that these modules or classes define themselves."""
    members = (member for owner in owners for member in vars(owner).values())
    bare = (m.__func__ if type(m) is staticmethod or is_bound_by_pybind(m) else m for m in members)
    return {member for member in bare if type(member) in (types.BuiltinFunctionType, *_C_METHODS)}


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
