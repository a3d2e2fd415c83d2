"""Rewrites each call of a module class, or of a Python function, as a whole."""

from collections.abc import Callable
from typing import Any

from tracecomp.ir import BoundSymbol, Trace
from tracecomp.ops.whole_calls import WholeCall, as_outputs, function_of
from tracecomp.transforms.base import Transform


class ReplaceCalls(Transform):
    """`replacement` has the parameters of `target`, or of its `forward`. It returns None to keep a call."""

    def __init__(self, target: Any, replacement: Callable[..., Any]) -> None:
        if function_of(target) is None or not callable(replacement):
            wanted = "a module class or a Python function, and a function"
            raise TypeError(f"ReplaceCalls takes {wanted}, not {target!r} and {replacement!r}")
        self.target, self.replacement = target, replacement
        self.targets = self.whole_calls = (target,)

    @property
    def name(self) -> str:
        return f"{type(self).__name__}({self.target.__name__})"

    def transform_trace(self, trace: Trace) -> Trace:
        return trace.rewrite(self._replace, nested=True)

    def _replace(self, bsym: BoundSymbol) -> Any:
        if not isinstance(bsym.sym, WholeCall) or bsym.sym.target is not self.target:
            return None
        result = bsym.sym.adapt(self.replacement)(*bsym.args)
        return None if result is None else as_outputs(bsym, result)
