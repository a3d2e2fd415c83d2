"""The names that a code object can read, found without interpreting it."""

import dis
import functools
import itertools
import re
import sys
from collections.abc import Callable, Collection, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

_GLOBAL_ACCESS = {dis.opmap[name] for name in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")}
_LOAD_GLOBAL, _IMPORT_NAME = dis.opmap["LOAD_GLOBAL"], dis.opmap["IMPORT_NAME"]
_LOADS_BY_NAME = ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL")
_NAMED_ACCESS = {*dis.hasname, *dis.hasfree} - {dis.opmap.get(name) for name in ("LOAD_CLOSURE", "MAKE_CELL")}
_MATCH_CLASS, _IS, _LOAD_CONST = (dis.opmap[name] for name in ("MATCH_CLASS", "IS_OP", "LOAD_CONST"))
_TAKE_ALL = {"__dict__", "__getattribute__", "__getstate__", "vars"}
_FORMAT_FIELD = re.compile(r"\{\w*\.([\w.]+)")


class CodeFacts(NamedTuple):
    globals: Sequence[str] = ()
    imports: Sequence[str] = ()
    attributes: Sequence[str] = ()  # with string constants, which may reach getattr
    consumed: Sequence[str] = ()  # attributes and variables that it does more with than call `append`
    reflects: bool = False  # takes an object's attributes as a whole
    follows_paths: bool = False  # may do so to any depth
    looks_up_modules: bool = False  # may read `sys.modules`
    texts: Sequence[str] = ()  # its string constants
    compares_identity: bool = False  # has an `is` whose right side is no constant


@functools.lru_cache(4096)
def facts_about(code: CodeType) -> CodeFacts:
    used_globals: dict[str, None] = {}
    imports, raw, extension, previous, compares = [], code.co_code, 0, 0, False
    follows_paths = not {"attrgetter", "methodcaller"}.isdisjoint(code.co_names)
    for opcode, low in zip(raw[::2], raw[1::2]):  # Many times faster than `dis`.
        argument = extension | low
        extension = argument << 8 if opcode == dis.EXTENDED_ARG else 0
        if opcode in _GLOBAL_ACCESS:
            used_globals[code.co_names[argument >> 1 if opcode == _LOAD_GLOBAL else argument]] = None
        elif opcode == _IMPORT_NAME:
            imports.append(code.co_names[argument])
        compares |= opcode == _IS and previous != _LOAD_CONST
        previous = opcode
    constants = [part for c in code.co_consts for part in (c if type(c) in (tuple, frozenset) else (c,))]
    texts = [text for text in constants if type(text) is str]
    paths = [text for text in texts if " " not in text]
    paths += [field for text in texts for field in _FORMAT_FIELD.findall(text)]
    strings = [name for path in paths for name in path.split(".")]
    takes_all = _MATCH_CLASS in raw[::2] or not _TAKE_ALL.isdisjoint(code.co_names)
    return CodeFacts(
        globals=list(used_globals),
        imports=imports,
        attributes=[*code.co_names, *strings, *_writers_taken(code)],
        consumed=[*_consumed_names(code), *strings],
        reflects=follows_paths or takes_all,
        follows_paths=follows_paths,
        looks_up_modules="modules" in code.co_names,
        texts=texts,
        compares_identity=compares,
    )


def as_value(name: str) -> str:
    """Counts among the attributes of code that takes this method without calling it at once."""
    return f"{name} as a value"


def _writers_taken(code: CodeType) -> list[str]:
    if {"write", "writelines"}.isdisjoint(code.co_names):
        return []
    return [as_value(s.argval) for s in steps_of(code) if s.opname == "LOAD_ATTR" and not _loads_method(s)]


@functools.lru_cache(256)
def steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PRECALL")]


def _consumed_names(code: CodeType) -> Sequence[str]:
    passes_cells_on = code.co_freevars and any(type(constant) is CodeType for constant in code.co_consts)
    if "append" not in code.co_names and not passes_cells_on:
        return code.co_names + code.co_freevars
    return [
        step.argval
        for step, following in itertools.pairwise(steps_of(code))
        if step.opcode in _NAMED_ACCESS
        and not (step.opname in _LOADS_BY_NAME and _loads_method(following) and following.argval == "append")
    ]


def _loads_method(step: dis.Instruction) -> bool:
    """One that is called at once. From Python 3.12, LOAD_ATTR has a flag for that."""
    return step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "|self" in step.argrepr)


class Lines:
    """Lets some names count as read only once a line that mentions them has run.

    A tokenizer's batch carries a list of objects that are new on each call. Its `__getitem__` names that
    list, in a branch that a model never takes. Guarding the list would cost a trace for every call.
    """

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
