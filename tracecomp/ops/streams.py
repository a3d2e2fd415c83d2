"""Steps that order work on CUDA streams. Each keeps its place, so no work moves past one."""

import torch
from torch.cuda import Event, Stream

from tracecomp.ir import Effect, Symbol

_step = Symbol.running(module="streams", effects=Effect.WRITES | Effect.COMMUNICATES)


@_step
def switch(before: Stream, stream: Stream) -> None:
    with torch.cuda.device(stream.device):  # Setting a stream would also set the device.
        torch.cuda.set_stream(stream)


@_step
def hand_over(tensor: torch.Tensor, maker: Stream, reader: Stream) -> None:
    """`reader` waits for `tensor`, whose memory is not reused until `reader` is done with it."""
    reader.wait_stream(maker)
    tensor.record_stream(reader)


record, wait, wait_stream = _step(Event.record), _step(Event.wait), _step(Stream.wait_stream)
record_stream = _step(torch.Tensor.record_stream)
SYNCHRONIZERS = {fn: _step(fn) for fn in (Event.synchronize, Stream.synchronize, torch.cuda.synchronize)}
