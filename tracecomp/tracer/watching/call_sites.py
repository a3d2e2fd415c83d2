"""Lets `len`, `int`, `float`, `type` and `math` take symbolic numbers, which Python would make plain.

A class cannot be substituted for a whole rehearsal, since code also compares types with it. So a global
shadows it only between two events of a frame whose code does nothing but call it, or pass it to `isinstance`.
"""

import dis
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Container, Sequence
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from tracecomp.ir.sizes import computed, hint, is_symbolic
from tracecomp.tracer.dynamic import Variables
from tracecomp.tracer.knowledge.table import Replaced, know
from tracecomp.tracer.watching.bytecode import steps_of
from tracecomp.tracer.watching.substitutes import Substitute

_CONVERSIONS = ("__int__", "__float__", "__index__")  # Python checks the type of what these return.
_PARTS_OF_TYPES = ("LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE")


def _as_number(value: Any) -> Any:
    is_single = isinstance(value, Tensor) and not value.is_complex() and value.numel() == 1
    return value.item() if is_single else value


def _len(_watcher: Any, _len: Any, value: Any, /) -> Any:
    is_tensor = isinstance(value, Tensor) and type(value).__len__ is Tensor.__len__
    return value.shape[0] if is_tensor and value.ndim else len(value)


def _convert(_watcher: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return kind(*args, **kwargs)
    if not is_symbolic(value := _as_number(args[0])):
        return kind(value)
    return value if isinstance(value, kind) else math.trunc(value) if kind is int else value * 1.0


def _type(_watcher: Any, _type: Any, value: Any, /) -> type:
    return type(hint(value))


def _extreme(_watcher: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Among floats that needs no branch. With an int among them, the result's type would."""
    if len(args) > 1 and not kwargs and all(type(hint(arg)) is float for arg in args):
        return computed(fn.__name__, fn, *args)
    return fn(*args, **kwargs)


def _math(_watcher: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    numbers = [_as_number(arg) for arg in args]
    if kwargs or not any(map(is_symbolic, numbers)):
        return fn(*numbers, **kwargs)
    return computed(f"math.{fn.__name__}", fn, *numbers)


def _test(holds: Callable[[Any], bool], _watcher: Any, fn: Any, value: Any, /) -> bool:
    number = _as_number(value)
    return holds(number) if is_symbolic(number) else fn(number)


know(Replaced(_math), math.sqrt, math.exp, math.expm1, math.log, math.log2, math.log10, math.log1p, math.pow)
know(Replaced(_math), math.sin, math.cos, math.tan, math.asin, math.acos, math.atan, math.atan2, math.hypot)
know(Replaced(_math), math.sinh, math.cosh, math.tanh, math.erf, math.fabs, math.fmod, math.gcd, math.isqrt)
know(Replaced(functools.partial(_test, lambda number: number != number)), math.isnan)
know(Replaced(functools.partial(_test, lambda number: abs(number) == math.inf)), math.isinf)
know(Replaced(functools.partial(_test, lambda number: abs(number) < math.inf)), math.isfinite)

_BUILTINS: Any = {len: _len, int: _convert, float: _convert, type: _type, min: _extreme, max: _extreme}
_SUBSTITUTES = {fn.__name__: Substitute(fn, by) for fn, by in _BUILTINS.items()}


def _use(steps: Sequence[dis.Instruction], at: int) -> str:
    """What the code does with the global at `steps[at]`: "call", "isinstance", "inspect" or "pass"."""
    step, following = steps[at], steps[at + 1]
    if following.opname in ("LOAD_ATTR", "LOAD_METHOD", "IS_OP", "COMPARE_OP", "BINARY_SUBSCR"):
        return "inspect"
    if step.opname == "LOAD_GLOBAL" and (step.arg or 0) & 1:
        ends = (s for s in steps[at:] if s.opname == "CALL" and _start(s) == _start(step))
        makes_a_class = step.argval == "type" and getattr(next(ends, None), "arg", 1) != 1
        return "inspect" if makes_a_class else "call"  # That takes its module from the caller's frame.
    call = next(itertools.dropwhile(lambda s: s.opname in _PARTS_OF_TYPES, steps[at:]))
    tests = (s for s in steps if s.opname == "LOAD_GLOBAL" and s.argval in ("isinstance", "issubclass"))
    is_tested = call.opname == "CALL" and _start(call) in filter(None, map(_start, tests))
    return "isinstance" if is_tested else "pass"


def _start(step: dis.Instruction) -> Any:
    """A call starts where the name of its function does."""
    place = step.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


@functools.lru_cache(4096)
def _uses_in(code: CodeType) -> dict[str, set[str]]:
    steps = steps_of(code)
    uses: dict[str, set[str]] = {}
    for at, step in enumerate(steps):
        if step.opname.endswith(("_GLOBAL", "_NAME")) and step.argval in _SUBSTITUTES:
            uses.setdefault(step.argval, set()).add(_use(steps, at))
    return uses


def _may_call(code: CodeType, name: str) -> bool:
    """Many times faster than `dis`."""
    return bytes((dis.opmap["LOAD_GLOBAL"], (2 * code.co_names.index(name) + 1) % 256)) in code.co_code


class CallSites:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.watched: dict[CodeType, bool] = {}  # with whether it can make the first variable itself
        self.shown: list[tuple[dict[str, Any], str]] = []

    def add(self, code: CodeType, names: Container[str]) -> None:
        """`names` are the globals that `code` uses."""
        if self.variables.history.dynamic is not False and any(name in names for name in _SUBSTITUTES):
            # The name is looked up before its argument is worked out, which may read a tensor.
            may_read_a_tensor = any(n in names and _may_call(code, n) for n in ("int", "float", "type"))
            self.watched[code] = may_read_a_tensor or self.variables.may_have_changed

    def show(self, frame: FrameType) -> None:
        """For the frame that runs next."""
        if not (self.watched[frame.f_code] or self.variables.sizes.variables):
            return
        for name, uses in _uses_in(frame.f_code).items():
            if name in frame.f_globals or frame.f_code.co_name in _CONVERSIONS:
                continue
            if "call" in uses and uses <= {"call", "isinstance"}:
                self.shown.append((frame.f_globals, name))
                frame.f_globals[name] = _SUBSTITUTES[name]
            elif name == "type" and uses & {"call", "pass"}:
                # `inspect` asks about callables and classes, and many a forward reads a signature.
                self.variables.exact_types_matter |= frame.f_globals is not vars(inspect)

    def withdraw(self) -> None:
        while self.shown:
            namespace, name = self.shown.pop()
            del namespace[name]
