"""Finds the line of a store to a Python object. The tracer only sees the object differ after the call."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from tracecomp.ir import SourceLine
from tracecomp.runtime.function import JittedFunction
from tracecomp.tracer.knowledge.origins import Origin, origin_of_namespace
from tracecomp.tracer.watching import objects


def line_of_store(function: JittedFunction, args: Any, kwargs: Any) -> SourceLine | None:
    """One rehearsal finds the first place that changes. Another reads it after each of the user's lines."""
    readers: list[Callable[[], Any]] = []
    running: list[SourceLine] = []  # for each of the user's frames
    line, seen = None, None

    def find(snapshot: Any, *_: Any) -> None:
        for node, _items in snapshot.changed_containers():
            readers.append(functools.partial(objects.items_of, node.value))
        for store, changes in snapshot.changed_fields():
            readers.extend(functools.partial(store.fields.get, key) for key in changes)

    def follow(frame: FrameType, event: str, _arg: Any) -> Any:
        nonlocal line, seen
        if event == "call" and origin_of_namespace(frame.f_globals) is not Origin.USER:
            return None
        before, seen = seen, readers[0]()
        if running and not objects.same(before, seen):
            line = running[-1]
        if event != "call":
            running.pop()
        if event != "return":
            running.append(SourceLine(frame.f_code.co_filename, frame.f_lineno))
        return follow

    function.rehearse(args, kwargs, find)
    debugger = sys.gettrace()
    sys.settrace(follow if readers else debugger)
    try:
        function.rehearse(args, kwargs, None)
    finally:
        sys.settrace(debugger)
    return line
