"""The entry point behind `torch.compile(model, backend="tracecomp")`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracecomp.runtime.api import jit


def compile_graph(
    graph: "torch.fx.GraphModule",
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of the pieces that torch has cut a program into. `options` are those of `jit`."""
    if mode is not None:
        raise ValueError(f"the tracecomp backend has no mode {mode!r}; pass jit's options as options={{...}}")
    _ = graph.code  # Torch generates `forward` lazily, and that work must not be recorded.
    return jit(graph.forward, **(options or {}))
