"""Joins C sources into one, because starting the compiler costs more than a typical kernel does.

Each source's file-scope names get a suffix through the preprocessor. The scan for them is not a C parser: if
it errs, the joined source fails to compile or to load, and the builder takes the sources one at a time.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

_INCLUDE = '#include "vector.h"'
_COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_DEFINED_MACRO = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_EXTERN = re.compile(r"\bextern\b[^;]*;")
_BRACKET = re.compile(r"([(){}\[\]])")
_ENUM_HEAD = re.compile(r"\benum\b\s*\w*\s*$")
_DECLARED_NAME = re.compile(r"\b(?!_|(?:enum|struct|union|sizeof)\b)([A-Za-z]\w*)\s*[({\[=;,}]")


def prelude(source: str) -> str:
    """The directives up to the inclusion of vector.h. Only sources that agree on them can be joined."""
    before, include, _ = source.partition(_INCLUDE)
    return "\n".join(_DIRECTIVE.findall(before + include)) if include else ""


def merge(sources_by_suffix: Mapping[str, str]) -> str:
    lines = [prelude(next(iter(sources_by_suffix.values())))]
    for suffix, source in sources_by_suffix.items():
        names = sorted(set(_DECLARED_NAME.findall(_EXTERN.sub("", "".join(_file_scope(source))))))
        macros = _DEFINED_MACRO.findall(source.split(_INCLUDE, 1)[-1])
        lines += [f"#define {name} {name}{suffix}" for name in names]
        lines.append(source)
        lines += [f"#undef {name}" for name in names + macros]
    return "\n".join(lines) + "\n"


def _file_scope(source: str) -> Iterator[str]:
    """The text outside all brackets, with the bodies of enums, whose constants are file-scope names too."""
    code = _DIRECTIVE.sub("", _COMMENT_OR_STRING.sub(" ", source))
    pieces = _BRACKET.split(code)
    depth, in_enum = 0, False
    for text, bracket in zip(pieces[::2], pieces[1::2] + [";"]):
        if depth == 0:
            in_enum = bracket == "{" and bool(_ENUM_HEAD.search(text))
        if depth == 0 or (depth == 1 and in_enum):
            yield re.sub(r"=[^,;]*", "=", text) + bracket  # Initialisers use names; they declare none.
        depth += 1 if bracket in "({[" else -1
