"""The collectives of `torch.distributed`, as symbols that return new values for what they would write to."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tracecomp.ir import Effect, Symbol
from tracecomp.ir.proxy import map_leaves

_thread = threading.local()


def started() -> int:
    """How many collectives this thread's compiled code has started. Other ranks have seen each of them."""
    return getattr(_thread, "started", 0)


@functools.cache
def collective(fn: Callable[..., Any]) -> Symbol:
    """`fn` writes to its first positional argument, if it has one. The symbol does so on a copy."""

    def run(*args: Any, **options: Any) -> Any:
        args = map_leaves(Tensor, Tensor.detach, args)
        copies = map_leaves(Tensor, Tensor.clone, args[:1])
        _thread.started = started() + 1
        fn(*copies, *args[1:], **options)
        return copies[0] if copies else None

    return Symbol(fn.__name__, run, module="dist", effects=Effect.WRITES | Effect.COMMUNICATES)
