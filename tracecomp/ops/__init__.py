"""Operators: primitives, and torch's operators as composites of them or as opaque library calls."""

from tracecomp.ops import calls, lang, prim_gradients, prims

__all__ = ["calls", "lang", "prim_gradients", "prims"]
