"""The table of torch functions that the recorder does not simply run, keyed on the function objects.

A handler runs as our own code does: with the recorder's mode off, the builder active and the watcher blind.
It returns the call's result, or NotImplemented to have the call recorded like any other.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from torch import Tensor

from tracecomp.ir.sizes import map_symbolic, pin

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder


class TorchCall(NamedTuple):
    """What a function mode is shown, with stand-ins in place of the caller's tensors."""

    fn: Any
    types: Any
    args: Any
    kwargs: dict[str, Any]
    tensors: list[Tensor]

    @property
    def name(self) -> str:
        name = getattr(self.fn, "__name__", "")
        return self.fn.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name

    def run(self) -> Any:
        return self.fn(*self.args, **self.kwargs)

    def run_pinned(self) -> Any:
        args, kwargs = map_symbolic(pin, (self.args, self.kwargs))
        return self.fn(*args, **kwargs)


Handler: TypeAlias = Callable[["Recorder", TorchCall], Any]
HANDLERS: dict[Any, Handler] = {}
ALSO_UNRECORDED: set[Any] = set()  # Their handlers serve inside what is recorded whole, such as a Function.


def handles(*functions: Any, also_unrecorded: bool = False) -> Callable[[Handler], Handler]:
    """Enters the decorated handler for `functions`. A property is `Tensor.grad.__get__`, or `.__set__`."""

    def enter(handler: Handler) -> Handler:
        assert HANDLERS.keys().isdisjoint(functions), f"one of {functions} has a handler already"
        HANDLERS.update(dict.fromkeys(functions, handler))
        ALSO_UNRECORDED.update(functions if also_unrecorded else ())
        return handler

    return enter


def map_parts(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Keeps each tuple's type: torch returns named ones, and tells a `torch.Size` from a plain one."""
    if isinstance(tree, dict):
        return {key: map_parts(fn, part) for key, part in tree.items()}
    if not isinstance(tree, (tuple, list)):
        return fn(tree)
    return getattr(type(tree), "_make", type(tree))([map_parts(fn, part) for part in tree])
