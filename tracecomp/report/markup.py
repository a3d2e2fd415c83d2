"""What all views share. They hold no script and load nothing."""

import functools
import html
import importlib.resources
import os
import re
from pathlib import Path

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_TOKEN = re.compile(
    r"""(?P<comment>(?:^|(?<=\s))\#(?!include|pragma|define|if|endif|else).*|(?<!\S)//\s.*(?<![,:)])$|/\*.*?\*/)
    |(?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
    |(?P<keyword>\#\w+|\b(?:def|del|return|if|else|for|while|in|is|not|and|or|None|True|False|const|static)\b)
    |(?P<call>\b[A-Za-z_][\w.]*(?=\())
    |(?P<number>\b\d[\w.]*(?:(?<=e)[-+]\d+)?)""",
    re.VERBOSE | re.MULTILINE,
)


def escape(text: object) -> str:
    """Anyone's text as HTML. Notebooks would typeset what stands between dollar signs."""
    printable = str(text).encode(errors="backslashreplace").decode()
    return html.escape(printable).replace("$", "&#36;")


def highlight(code: str) -> str:
    """Python or C. A few kinds of token keep a long trace's page small."""
    pieces, done = [], 0
    for token in _TOKEN.finditer(code):
        pieces += [escape(code[done : token.start()]), span(str(token.lastgroup), token[0])]
        done = token.end()
    return "".join(pieces) + escape(code[done:])


def span(kind: str, text: object) -> str:
    return f'<span class="tc-{kind}">{escape(text)}</span>'


def fold(summary: str, body: str, kind: str = "fold", is_open: bool = False) -> str:
    """Both arguments are HTML. A browser does not lay out what is folded."""
    return f'<details class="tc-{kind}"{" open" * is_open}><summary>{summary}</summary>{body}</details>'


def heading(title: str, note: str = "") -> str:
    return f'<div class="tc-title">{escape(title)} {span("note", note)}</div>'


def legend(**keys: str) -> str:
    return (
        f'<div class="tc-legend">{"".join(span(f"key tc-{kind}", text) for kind, text in keys.items())}</div>'
    )


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@functools.cache
def _style() -> str:
    return f"<style>{importlib.resources.files(__package__).joinpath('views.css').read_text()}</style>"


def styled(body: str) -> str:
    return f'{_style()}<div class="tracecomp tex2jax_ignore mathjax_ignore">{body}</div>'


class View:
    """Shows as HTML in a notebook, and as text elsewhere."""

    title = "tracecomp"

    def html(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{self.title}: show it in a notebook, or call .save(path)>"

    def _repr_html_(self) -> str:
        return styled(self.html())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes one HTML file that needs nothing else."""
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            '<meta name="color-scheme" content="light dark">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            f"<title>{escape(self.title)}</title>"
        )
        page = f'<!doctype html><html lang="en"><head>{head}</head><body>{self._repr_html_()}</body></html>\n'
        Path(path).write_text(page, encoding="utf-8")
        return Path(path)
