"""docs/operators.md is generated from the registry."""

import runpy
from pathlib import Path


def test_the_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "make_operators.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run python docs/make_operators.py"
