"""The columns of the table that the watcher reads."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple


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
