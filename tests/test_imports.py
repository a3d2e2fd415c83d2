"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

import tracecomp

ROOT = Path(tracecomp.__file__).parent
LAYERS = [
    {"torch_internals", "collector", "spilling"},
    {"ir"},
    {"ops"},
    {"tracer", "transforms"},
    {"executors"},
    {"extend"},
    {"runtime"},
    {"report", "backend", "exporting"},
]


def modules():
    """Each module's name inside the package, with those that it imports, also in functions and for types."""
    tops = [path for path in ROOT.iterdir() if path.name != "__init__.py"]
    paths = [path for top in tops for path in (top.rglob("*.py") if top.is_dir() else ROOT.glob(top.name))]
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
        if path.suffix == ".py"
    }
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for full in (prefix + alias.name for alias in node.names):
                    if full.startswith("tracecomp."):
                        target = full.removeprefix("tracecomp.")
                        graph[name].add(target if target in files else target.rpartition(".")[0])
    return graph


def test_a_layer_imports_only_itself_and_lower_ones():
    height = {name: place for place, layer in enumerate(LAYERS) for name in layer}
    upward = {
        (name, target)
        for name, targets in modules().items()
        for target in targets
        for ours, theirs in [(name.split(".")[0], target.split(".")[0])]
        if ours != theirs and height.get(theirs, len(LAYERS)) >= height[ours]
    }
    assert not upward


def test_the_files_of_ir_form_no_circle():
    graph = {name: targets - {"ir"} for name, targets in modules().items() if name.startswith("ir.")}
    assert "ir.symbol" in graph["ir.trace"]
    graphlib.TopologicalSorter(graph).prepare()
