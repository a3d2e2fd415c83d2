"""What a call needs if it switches CUDA streams."""

from collections.abc import Callable
from typing import Any

import torch

from tracecomp.ir import Proxy, Trace
from tracecomp.ops import streams


def _callers_streams(trace: Trace) -> dict[torch.device, Any]:
    """For each device whose stream the trace switches. The prologue guards them."""
    return {b.args[0].device: b.args[0] for b in reversed(trace.bound_symbols) if b.sym is streams.switch}


def hand_over_values(trace: Trace) -> Trace:
    """A trace frees values sooner than Python does, and makes writes to one tensor depend on each other.

    So the user's own waits may not cover a value that crosses from one stream to another.
    """
    if not (current := _callers_streams(trace)):
        return trace
    known_to: dict[Proxy, list[Any]] = {}  # the stream that made each value, and then those that have it
    with trace.builder() as builder:
        for bsym in trace.bound_symbols:
            builder.follow(bsym)
            if bsym.sym is streams.switch:
                current[bsym.args[1].device] = bsym.args[1]
            for proxy in bsym.inputs if bsym.sym is not streams.record_stream else ():
                if proxy in known_to and (reader := current[proxy.device]) not in known_to[proxy]:
                    streams.hand_over.emit((proxy, known_to[proxy][0], reader), {}, None)
                    known_to[proxy].append(reader)
            bsym.emit()
            known_to.update({p: [current[p.device]] for p in bsym.outputs if p.device in current})
    return trace.replace(bound_symbols=builder.bound_symbols)


def keeping_callers_streams(run: Callable[..., Any], linked: Trace) -> Callable[..., Any]:
    """A guard may fail, or a step raise, while another stream is current."""
    callers = _callers_streams(linked).values()

    def switching_back(*inputs: Any) -> Any:
        try:
            return run(*inputs)
        except BaseException:
            for stream in callers:
                streams.switch.fn(None, stream)
            raise

    return switching_back if callers else run
