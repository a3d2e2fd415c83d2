"""Operators: primitives, and torch's operators as composites of them or as opaque library calls."""

from tracecomp.ops import (  # noqa: F401  (importing a family registers it)
    activations,
    attention,
    calls,
    comparisons,
    convolution,
    factories,
    foreach,
    indexing,
    lang,
    linalg,
    losses,
    normalization,
    optimizers,
    pointwise,
    pooling,
    prim_gradients,
    prims,
    random,
    rearranging,
    recurrent,
    reductions,
    sorting,
    views,
)

__all__ = ["calls", "lang", "prim_gradients", "prims"]
