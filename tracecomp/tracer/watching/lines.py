"""Lets some names count as read only once a line that mentions them has run.

A tokenizer's batch carries a list of objects that are new on each call. Its `__getitem__` names that list, in
a branch that a model never takes. Guarding the list would cost a trace for every call.
"""

import dis
import sys
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any


class Lines:
    def __init__(self) -> None:
        self.names: dict[CodeType, dict[int | None, list[str]]] = {}

    def hold_back(self, code: CodeType, names: Collection[str]) -> Collection[str]:
        """Those of `names` that `reached` will report for this code. Under a debugger, there are none."""
        if not names or sys.gettrace() not in (None, _no_lines):
            return ()
        by_line: dict[int | None, list[str]] = {}
        for step in dis.get_instructions(code):
            if step.opcode in dis.hasname and step.argval in names:
                by_line.setdefault(step.positions and step.positions.lineno, []).append(step.argval)
        if not all(by_line):  # An instruction with no line gives no event.
            return ()
        self.names[code] = by_line
        return names

    def follow(self, frame: FrameType, on_event: Callable[[FrameType, str, Any], None]) -> None:
        def on_line(frame: FrameType, event: str, arg: Any) -> Any:
            if event == "line":
                on_event(frame, event, arg)
            return on_line

        frame.f_trace = on_line
        sys.settrace(_no_lines)

    def reached(self, frame: FrameType) -> list[str]:
        return self.names[frame.f_code].pop(frame.f_lineno, [])


def _no_lines(frame: FrameType, event: str, arg: Any) -> None:
    """A frame's own trace hook runs only while the thread has one."""
