"""The executor that closes every list: it runs whatever is left through torch."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tracecomp.executors.base import ClaimLog, Executor
from tracecomp.executors.foreign import checked, is_foreign
from tracecomp.executors.portable import exported_as
from tracecomp.ir import BoundSymbol, Proxy, Symbol, Trace, layout, map_proxies
from tracecomp.ir.sizes import is_symbolic
from tracecomp.ops import prims
from tracecomp.transforms.ownership import redefine


def restride(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """`tensor` with the given strides, copied only if it has others."""
    if tensor.stride() == strides or layout.same_layout(tensor.shape, tensor.stride(), strides):
        return tensor
    return prims.run_copy(tensor, strides)


class TorchExecutor(Executor):
    def claim(self, trace: Trace, log: ClaimLog) -> Trace:
        """Generated kernels rely on strides, so they are checked wherever a callee may pick its own."""
        guarded: dict[Any, Symbol] = {}
        bsyms = [_with_checks(bsym, guarded) for bsym in trace.bound_symbols]
        unchecked = [bsym for bsym in bsyms if not (bsym.sym.exact_strides or bsym.sym.is_fusion)]
        loose = {p for b in unchecked for p in b.outputs if any(map(is_symbolic, p.shape)) or p.numel() > 1}
        trace = trace.replace(bound_symbols=bsyms)
        return redefine(trace, loose, lambda new, old: RESTRIDE.emit((new, old.strides), {}, old))


def _with_checks(bsym: BoundSymbol, known: dict[Any, Symbol]) -> BoundSymbol:
    """Uses of a user's symbol that declare the same results share one symbol, and so one name."""
    if bsym.sym.executor is None or not is_foreign(bsym.sym.executor):
        return bsym
    key = bsym.sym, repr(map_proxies(lambda p: (p.type_text(), p.strides), bsym.all_output or bsym.output))
    if key not in known:
        known[key] = copy.copy(bsym.sym)
        known[key].fn, known[key].exact_strides = checked(bsym), True
    return bsym.replace(sym=known[key])


torch_executor = TorchExecutor("torch")
RESTRIDE = Symbol("restride", restride, executor=torch_executor, exact_strides=True, aliases=True)


def through_torch(
    args: Sequence[Proxy], bsyms: Sequence[BoundSymbol], output: Any, like: Trace
) -> Callable[..., Any]:
    """A function that runs `bsyms`, a part of the trace `like`, one at a time through torch."""

    @functools.cache
    def compiled() -> Callable[..., Any]:
        part = Trace(args, bsyms, output, function="through_torch", names=like.names)
        return torch_executor.claim(part, ClaimLog()).python_callable()

    return exported_as(lambda *tensors: compiled()(*tensors), compiled)


_ANY_LAYOUT = {
    prims.reshape: Symbol("reshape", Tensor.reshape),
    prims.copy: Symbol("copy", lambda tensor, _strides: tensor.clone()),
}


def any_layout(trace: Trace) -> Callable[..., Any]:
    """Runs a trace of primitives on tensors whose memory cannot be relied on, such as vmap's."""
    bsyms = [bsym.replace(sym=_ANY_LAYOUT.get(bsym.sym, bsym.sym)) for bsym in trace.bound_symbols]
    return trace.replace(bound_symbols=bsyms).python_callable()
