"""What keeps a trace out of a CUDA graph. A replay repeats the kernels, and nothing that the host did."""

from collections.abc import Callable
from typing import Any

import torch

from tracecomp.executors.foreign import is_foreign
from tracecomp.ir import BoundSymbol, Effect, Trace
from tracecomp.ops import attention, prims
from tracecomp.runtime.observe import does_work, rerouted

_ONLY_LAUNCH = ("aten", "prims", "lang", "kernels", "boundary", "on_copies")  # modules of symbols
# These keep a seed on the host, or on the device while captured. Without dropout, nothing reads it.
_DROPOUT_PLACES = {attention.efficient: 5, attention.efficient_backward: 9}


def obstacle_in(trace: Trace) -> str | None:
    steps = [bsym for bsym in trace.bound_symbols if does_work(bsym) or bsym.effects]
    for bsym in steps:
        if reason := _obstacle(bsym):
            return f"{_named(bsym)} {reason}"
    devices = {p.device for bsym in steps for p in (*bsym.inputs, *bsym.outputs) if p.device.type == "cuda"}
    return None if len(devices) == 1 else f"it launches kernels on {len(devices)} CUDA devices"


def _obstacle(bsym: BoundSymbol) -> str | None:
    sym = bsym.sym
    if Effect.GUARDS in bsym.effects:
        return "reads a tensor's value on the host"
    if is_foreign(sym.executor) if sym.executor is not None else sym.module not in _ONLY_LAUNCH:
        return "may do more than launch kernels"
    writers = (step.sym for step in bsym.leaves() if Effect.WRITES in step.effects)
    if any(writer is not prims.copy_ and not writer.aliases for writer in writers):
        return "has an effect on the host"
    if any(isinstance(arg, torch.Generator) for arg in (*bsym.args, *bsym.kwargs.values())):
        return "draws from a generator other than the default one"
    if sym in _DROPOUT_PLACES:
        dropout = bsym.args[_DROPOUT_PLACES[sym] :][:1]
        return "keeps the seed of its dropout on the host" if any(p != 0 for p in dropout) else None
    if any(proxy.device.type != "cuda" for proxy in (*bsym.inputs, *bsym.outputs)):
        return "uses a tensor that is not on a CUDA device"
    return None


def refusing_syncs(trace: Trace) -> Callable[[list[torch.Tensor]], Any]:
    """The function to capture. A sync would spoil the capture and the generator, so torch raises before one.

    Draws are exempt: the first one in a capture waits for another stream, which is allowed.
    """

    def run(bsym: BoundSymbol, /, *args: Any, **kwargs: Any) -> Any:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return bsym.sym.fn(*args, **kwargs)
        except RuntimeError as error:
            raise RuntimeError(f"{_named(bsym)}: {error}") from error
        finally:
            torch.cuda.set_sync_debug_mode(before)

    guarded = rerouted(trace, run, lambda b: b.sym.executor is None and Effect.RANDOM not in b.effects)
    return guarded.replace(boxed=True).python_callable()


def _named(bsym: BoundSymbol) -> str:
    return f"{bsym.sym} ({bsym.source})" if bsym.source else str(bsym.sym)
