"""The names that a code object can read, found without interpreting it."""

import dis
from dataclasses import dataclass
from types import CodeType

_GLOBAL_ACCESS = {dis.opmap[name] for name in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")}
_LOAD_GLOBAL, _IMPORT_NAME = dis.opmap["LOAD_GLOBAL"], dis.opmap["IMPORT_NAME"]
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
_NEXT_ARGUMENT = ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "PRECALL", "CALL")


@dataclass(frozen=True)
class CodeFacts:
    globals: list[str]
    imports: list[str]
    attributes: list[str]  # with string constants, which may reach getattr
    reflects: bool  # takes an object's attributes as a whole


def facts_about(code: CodeType) -> CodeFacts:
    used_globals, imports, raw, extension = {}, [], code.co_code, 0
    for opcode, low in zip(raw[::2], raw[1::2]):  # Many times faster than `dis`.
        argument = extension | low
        extension = argument << 8 if opcode == dis.EXTENDED_ARG else 0
        if opcode == _LOAD_GLOBAL:
            used_globals[code.co_names[argument >> 1]] = None
        elif opcode in _GLOBAL_ACCESS:
            used_globals[code.co_names[argument]] = None
        elif opcode == _IMPORT_NAME:
            imports.append(code.co_names[argument])
    constants = [part for c in code.co_consts for part in (c if type(c) in (tuple, frozenset) else (c,))]
    strings = [
        name for text in constants if type(text) is str and " " not in text for name in text.split(".")
    ]
    reflects = not {"__dict__", "__getattribute__", "attrgetter"}.isdisjoint(code.co_names)
    return CodeFacts(list(used_globals), imports, [*code.co_names, *strings], reflects)


def computes_attribute_names(code: CodeType) -> bool:
    """False if each getattr in `code` takes its name straight from a constant or a local variable."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    calls = [at for at, step in enumerate(steps) if step.opname == "LOAD_GLOBAL" and step.argval in _BY_NAME]
    for at in calls:
        name = at + 2  # After the builtin and the object.
        while steps[name].opname == "LOAD_ATTR":
            name += 1
        if steps[name].opname not in _NEXT_ARGUMENT[:3]:
            return True
        after = name + 1 + (steps[name + 1].opname in _NEXT_ARGUMENT[:4])  # Skips a simple default.
        if steps[name].opname != "LOAD_CONST" and steps[after].opname not in ("PRECALL", "CALL"):
            return True
        if steps[after].opname.startswith(("BINARY", "FORMAT", "BUILD_STRING", "CONVERT", "LOAD_METHOD")):
            return True
    return not calls
