"""`export`: compiles a function for examples of its inputs, and gathers all that those calls need."""

import contextlib
import functools
import os
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tracecomp import torch_internals
from tracecomp.exporting import loader
from tracecomp.exporting.calls import Call, Weights, blamed_on, inputs_of, with_other_masks, with_other_sizes
from tracecomp.exporting.copying import Copier, ExportError
from tracecomp.exporting.folder import Contents, write_folder
from tracecomp.ir import SourceLine
from tracecomp.ir.printer import Printer, comment
from tracecomp.ir.proxy import map_leaves
from tracecomp.ops import prims
from tracecomp.runtime.api import jit, jitted_function
from tracecomp.runtime.function import JittedFunction
from tracecomp.runtime.module import JittedModule, assigned_forward
from tracecomp.tracer import Untraceable
from tracecomp.tracer.knowledge.origins import Origin, origin_of_namespace
from tracecomp.tracer.watching import objects


class Exported:
    def __init__(self, fn: Any) -> None:
        is_jitted = isinstance(getattr(fn, "__func__", fn), (JittedFunction, JittedModule))
        self._function = jitted_function(fn if is_jitted else jit(fn))
        if _does_more(fn):
            self._function = jit(functools.partial(fn), **vars(self._function.options))
        self._calls: list[Call] = []

    def add(self, /, *args: Any, **kwargs: Any) -> "Exported":
        """Also serves calls like this one, where its shapes or values take another way through the code."""
        try:
            inputs_of(args, kwargs)
            calls = [self._compile(args, kwargs)]
            for find in (with_other_sizes, with_other_masks):
                for example in [example for call in calls for example in find(call)]:
                    with contextlib.suppress(ExportError):  # The function may well reject it.
                        calls.append(self._compile(*example))
            self._contents = _gather(self._function.name, [*self._calls, *calls])
        except ExportError as error:
            raise ExportError(f"{self._function.name} cannot be exported: {error}.") from None
        self._calls += calls
        return self

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Replaces an earlier export there, whole or not at all. `import folder; folder.load()` runs it."""
        return write_folder(Path(folder), self._contents)

    def _compile(self, args: Any, kwargs: Any) -> Call:
        # Copies, so that no argument shares its identity or its memory with another, or with a weight.
        args, kwargs = map_leaves(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
        try:
            with torch.no_grad():
                entry = self._function.compile_for(args, kwargs)
                if effects := entry.recording.effects:  # A message has its line already.
                    line = effects[0].startswith("stores") and _line_of_store(self._function, args, kwargs)
                    where = f" ({line})" if line else ""
                    raise ExportError(f"it {effects[0]}{where}, which an exported call cannot repeat")
                return Call(entry, args, kwargs)
        except Untraceable as failure:
            raise ExportError(f"{failure.reason}{f' ({failure.source})' if failure.source else ''}") from None


def _does_more(fn: Any) -> bool:
    """Whether a call of `fn` is more than one of its jitted function."""
    if not isinstance(fn, nn.Module):
        return isinstance(fn, types.MethodType)
    has_own_call = type(fn).__call__ is not nn.Module.__call__
    return has_own_call or torch_internals.has_forward_hooks(fn) or bool(assigned_forward(fn))


def _line_of_store(function: JittedFunction, args: Any, kwargs: Any) -> SourceLine | None:
    """The tracer only sees that a Python object differs after the call.

    So one rehearsal finds the first place that changes, and another reads it after each of the user's lines.
    """
    readers: list[Callable[[], Any]] = []
    running: list[SourceLine] = []  # for each of the user's frames
    line, seen = None, None

    def find(snapshot: Any, *_: Any) -> None:
        for node, _items in snapshot.changed_containers():
            readers.append(functools.partial(objects.items_of, node.value))
        for store, changes in snapshot.changed_fields():
            readers.extend(functools.partial(store.fields.get, key) for key in changes)

    def follow(frame: types.FrameType, event: str, _arg: Any) -> Any:
        nonlocal line, seen
        if event == "call" and origin_of_namespace(frame.f_globals) is not Origin.USER:
            return None
        before, seen = seen, readers[0]()
        if running and not objects.same(before, seen):
            line = running[-1]
        if event != "call":
            running.pop()
        if event != "return":
            running.append(SourceLine(frame.f_code.co_filename, frame.f_lineno))
        return follow

    function.rehearse(args, kwargs, find)
    debugger = sys.gettrace()
    sys.settrace(follow if readers else debugger)
    try:
        function.rehearse(args, kwargs, None)
    finally:
        sys.settrace(debugger)
    return line


def _gather(name: str, calls: list[Call]) -> Contents:
    printer, weights, copier, sizes = Printer(), Weights(), Copier(loader.HELPERS), threading.local()
    copier.name(sizes, "sizes")
    copier.identify(prims.GuardFailed, loader.InputError)
    functions = [f"call_{place}" for place in range(len(calls))]
    reserved = {*loader.HELPERS, "weights", "kwargs", "CALLS", *functions}
    for taken in reserved:
        printer.bind(taken, loader.HELPERS.get(taken, taken))
    texts = []
    for function, call in zip(functions, calls):
        if call.sizes is not None:
            copier.identify(call.sizes.current, sizes)
        for bsym in call.trace.bound_symbols:
            with blamed_on(bsym):
                own, copier.topic = Printer(), bsym.sym.name
                own.statement(bsym)
                for value in (bsym.sym.fn, *own.namespace.values()):
                    if type(value) is not types.SimpleNamespace:
                        copier.expression(value, bsym.sym.name)
        texts.append(call.python(function, printer, weights))
    weights.check_separate({id(t) for call in calls for p, t in call.weights.items() if p in call.written})
    names = {key: value for key, value in printer.namespace.items() if key not in reserved}
    table = "".join(f"    {key!r}: {copier.expression(value, key)},\n" for key, value in names.items())
    # Python reads an encoding from a comment in the first two lines.
    head = f'"""A function for each kind of call. `load` supplies support.NAMES."""\n\n{comment(name)}'
    model = "\n\n\n".join([head, *texts, f"CALLS = [{', '.join(functions)}]\n"])
    support = f"{copier.text()}\n\nNAMES = {{\n{table}}}\n"
    steps = [bsym for call in calls for bsym in call.trace.bound_symbols]
    devices = {proxy.device for bsym in steps for proxy in (*bsym.inputs, *bsym.outputs)}
    gpus = max(((device.index or 0) + 1 for device in devices if device.type == "cuda"), default=0)
    return Contents(model, support, weights.tensors, copier.c_sources, copier.triton_sources, gpus)


def export(fn: Any, /, *args: Any, **kwargs: Any) -> Exported:
    """Compiles `fn` for inference on inputs like these, without running it. `.save(folder)` writes it out.

    Sizes that are symbolic in a jitted `fn` stay so. Raises ExportError for what torch alone cannot run.
    """
    return Exported(fn).add(*args, **kwargs)
