"""Text that is made from a changing number or a tensor, on its way into a message.

Such a value is formatted as a placeholder, which the epilogue fills in for each call. That is only right if
the program does nothing with the text but show it. So the bytecode says at which calls the text will arrive,
and each of them has to turn out to be a message. If one does not, the call is rehearsed again with real text.
"""

import bisect
import dis
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from tracecomp.tracer.watching.bytecode import steps_of
from tracecomp.tracer.watching.epilogue import Replay

Site = tuple[CodeType, int]  # an instruction, by its position among the code's steps

_PLACEHOLDER = re.compile("\u2983\u2e3a(\\d+)\u2e3a\u2984")  # Rare, and yet `repr` leaves it as it is.
_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_PUSH_NOTHING = ("STORE_", "POP_", "JUMP", "KW_NAMES", "NOP", "RETURN_", "RAISE_", "LIST_", "DICT_", "SET_")
_CANNOT_FOLLOW = ("COPY", "SWAP", "FOR_ITER", "YIELD_VALUE")
_RETURNED = -1
_plain_sites: set[Site] = set()  # where a rehearsal has found that real text is needed


class Texts:
    def __init__(self) -> None:
        self._values: list[Replay] = []
        self.expected: dict[Site, set[Site]] = {}  # calls that get a placeholder, and where it was made
        self._messages: set[Site] = set()

    def placeholder(self, frame: FrameType | None, value: Replay) -> str | None:
        """For the text that `frame` is making, if it may stay unknown. None stands for a message's own."""
        if frame is not None:
            origin = site_of(frame)
            if origin in _plain_sites or not self._expect(frame, [origin[1]], {origin}):
                return None
        self._values.append(value)
        return f"\u2983\u2e3a{len(self._values) - 1}\u2e3a\u2984"

    def _expect(self, frame: FrameType, starts: list[int], origins: set[Site]) -> bool:
        ends = _consumers(frame.f_code, starts)
        if ends is None:
            return False
        for end in ends - {_RETURNED}:
            self.expected.setdefault((frame.f_code, end), set()).update(origins)
        caller = frame.f_back
        if _RETURNED not in ends or caller is None or caller.f_code is spell.__code__:
            return True
        return makes_text(caller) and self._expect(caller, [site_of(caller)[1]], origins)

    def follow_into(self, frame: FrameType) -> None:
        """A function of the program's, such as a wrapper of `print`, may have been given a placeholder."""
        if frame.f_back is None or (site := site_of(frame.f_back)) not in self.expected:
            return
        names = {name for name, value in frame.f_locals.items() if self.is_in(value)}
        stays_here = names and names.isdisjoint(frame.f_code.co_cellvars)
        if stays_here and self._expect(frame, _loads(frame.f_code, names), self.expected[site]):
            self._messages.add(site)

    def note_message(self, frame: FrameType) -> None:
        self._messages.add(site_of(frame))

    def learn(self) -> bool:
        """Whether a placeholder may have gone astray. The next rehearsal then makes real text there."""
        astray = [origins for site, origins in self.expected.items() if site not in self._messages]
        _plain_sites.update(*astray)
        return bool(astray)

    def is_in(self, value: Any) -> bool:
        if type(value) in (tuple, dict):  # as `*args` and `**kwargs`
            items = value.values() if type(value) is dict else value
            return any(type(item) is str and self.is_in(item) for item in items)
        return type(value) is str and bool(self._values) and _PLACEHOLDER.search(value) is not None

    def filled(self, text: str) -> Any:
        """For the epilogue."""
        if not self.is_in(text):
            return text
        parts = _PLACEHOLDER.split(text)
        return Replay("".join, (tuple(self._values[int(p)] if at % 2 else p for at, p in enumerate(parts)),))


def spell(value: Any, args: Any = ()) -> str:
    """As `print` and `logging` do. All text that is made under this frame goes into a message."""
    return str(value) % args if args else str(value)


def makes_text(frame: FrameType) -> bool:
    """Whether the text that `frame` has asked for will be the result of its instruction, with no padding."""
    code, at = site_of(frame)
    step = steps_of(code)[at]
    padded = step.opname == "FORMAT_VALUE" and step.arg & 4  # type: ignore[operator]
    return not padded and step.opname in (*_CALLS, "FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE")


def site_of(frame: FrameType) -> Site:
    steps = steps_of(frame.f_code)
    return frame.f_code, bisect.bisect_right(steps, frame.f_lasti, key=lambda step: step.offset) - 1


def _loads(code: CodeType, names: set[str]) -> list[int]:
    def reads(step: dis.Instruction) -> bool:
        variables = step.argval if type(step.argval) is tuple else (step.argval,)  # Python 3.13 pairs them.
        return "LOAD_FAST" in step.opname and not names.isdisjoint(variables)

    return [at for at, step in enumerate(steps_of(code)) if reads(step)]


def _consumers(code: CodeType, starts: list[int]) -> set[int] | None:
    """The calls that take the text which these steps push, also once it is joined to more or has a name."""
    steps, found, pending = steps_of(code), set(), list(starts)
    for start in pending:
        at = None if steps[start].opname.count("_FAST") > 1 else _consumer(steps, start)
        if at is None:
            return None
        step = steps[at]
        plain = step.opname == "FORMAT_SIMPLE" or (step.opname == "FORMAT_VALUE" and not step.arg)
        adds = step.opname == "BINARY_OP" and "+" in step.argrepr
        if step.opname in _CALLS or step.opname == "RETURN_VALUE":
            found.add(at if step.opname in _CALLS else _RETURNED)
        elif plain or adds or step.opname in ("BUILD_STRING", "LIST_EXTEND"):
            pending += {at}.difference(pending)
        elif step.opname == "STORE_FAST":
            pending += set(_loads(code, {step.argval})).difference(pending)
        else:
            return None
    return found


def _consumer(steps: list[dis.Instruction], start: int) -> int | None:
    """The step that takes from the stack what the one at `start` has pushed."""
    above = 0
    for at in _path_from(steps, start):
        name, arg = steps[at].opname, steps[at].arg
        if name in _CANNOT_FOLLOW or "BACKWARD" in name or name.startswith("STORE_FAST_"):
            return None
        effect = -(arg or 0) - 1 if name == "CALL" else dis.stack_effect(steps[at].opcode, arg, jump=False)
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            taken = 1
        elif "LIST_TO_TUPLE" in steps[at].argrepr:  # the arguments of a call with a star
            taken = 0
        elif name.startswith(("LOAD_", "PUSH_NULL")):
            taken = max(0, 1 - effect)
        else:
            taken = (not name.startswith(_PUSH_NOTHING)) - effect
        if taken > above:
            return at
        above += effect
    return None


def _path_from(steps: list[dis.Instruction], start: int) -> Iterator[int]:
    """Both arms of a conditional expression leave the stack alike, so one is enough."""
    resume = 0
    for at in range(start + 1, len(steps)):
        if steps[at].offset >= resume:
            yield at
            resume = steps[at].argval if steps[at].opname == "JUMP_FORWARD" else 0
