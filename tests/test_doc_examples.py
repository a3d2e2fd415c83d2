"""The examples that stand alone run, and the reference misses no public name."""

import logging
import re
from pathlib import Path

import pytest

import tracecomp
from tracecomp import extend

DOCS = Path(__file__).parent.parent / "docs"
PAGES = [
    "../README",
    "autograd",
    "export",
    "extending",
    "fallbacks",
    "inspecting",
    "int8",
    "sizes",
    "tracing",
]


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, caplog):
    caplog.set_level(logging.NOTSET, "tracecomp")  # Puts back the level that an example sets.
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "example"})


def test_the_reference_has_every_public_name():
    text = (DOCS / "api.md").read_text()
    assert not [
        name for name in (*tracecomp.__all__, *extend.__all__) if not re.search(rf"[`.]{name}\b", text)
    ]
