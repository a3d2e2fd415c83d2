"""Records the call of a function marked with `disable` as one step, which Python runs on every call.

A rehearsal leaves no mark, so it never runs such an island. It goes on with an example of what the island has
returned before, and each call checks the real result against that, as the prologue checks inputs.
"""

import collections
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import Effect, Proxy, Symbol, layout
from tracecomp.ir.proxy import tensors_in
from tracecomp.ir.sizes import hints
from tracecomp.ops import boundary, prims
from tracecomp.tracer.errors import MeetsIsland, Untraceable
from tracecomp.tracer.knowledge.table import Switches
from tracecomp.tracer.recording import data_sizes
from tracecomp.tracer.recording.recorder import Recorder
from tracecomp.tracer.recording.tensors import is_dense_tensor, with_dummy_history
from tracecomp.tracer.watching import kinds, objects
from tracecomp.tracer.watching.epilogue import Epilogue
from tracecomp.tracer.watching.objects import MISSING, DescriptorFields
from tracecomp.tracer.watching.snapshot import Snapshot
from tracecomp.tracer.watching.source import tuple_of

this_thread = threading.local()  # `log` is that of the running call, if its function has islands
_KEPT_VALUES = 4096


class Form(NamedTuple):
    """All that a trace assumes of one part of a result, apart from the sizes of a tensor."""

    kind: Any  # None stands for one of the tensors that the island was given
    detail: Any
    parts: tuple["Form", ...] = ()


def form_of(value: Any, given: Sequence[Tensor], leaves: list[Any]) -> Form:
    """Adds its new tensors and its numbers to `leaves`."""
    kind = type(value)
    if (place := next((at for at, tensor in enumerate(given) if tensor is value), None)) is not None:
        return Form(None, place)
    if isinstance(value, Tensor) and torch_internals.has_plain_memory(value) and is_dense_tensor(value):
        memory = torch_internals.storage_id
        shared = tuple(at for at, t in enumerate(given) if is_dense_tensor(t) and memory(t) == memory(value))
        leaves.append(value)
        return Form(Tensor, (value.dtype, value.device, value.ndim, value.requires_grad, shared))
    if kind is float or (kind is int and abs(value) < 2**53):
        leaves.append(value)
        return Form(kind, None)
    if kind in (list, dict) or (objects.is_bare_tuple(value) and kind is not torch.Size):
        keys, items = (tuple(value), value.values()) if kind is dict else ((), value)
        return Form(kind, keys, tuple(form_of(item, given, leaves) for item in items))
    return Form(object, (kind, repr(value), value)) if objects.is_atom(value) else Form(NotImplemented, kind)


def _filled(form: Form, given: Sequence[Tensor], next_leaf: Callable[[Form], Any]) -> Any:
    if form.kind is NotImplemented:
        remedy = "Return tensors and numbers, in tuples, lists and dicts"
        raise Untraceable(f"its disabled function returns a {form.detail.__name__}", remedy)
    if form.kind is None or form.kind is object:
        return given[form.detail] if form.kind is None else form.detail[-1]
    if form.kind in (Tensor, int, float):
        return next_leaf(form)
    items = [_filled(part, given, next_leaf) for part in form.parts]
    if form.kind in (list, dict):
        return items if form.kind is list else dict(zip(form.detail, items))
    return tuple.__new__(form.kind, items)


class Example:
    """What an island has returned. Unless it `is_exact`, it keeps too few values to hold on to memory."""

    def __init__(self, result: Any, given: Sequence[Tensor], is_exact: bool) -> None:
        leaves: list[Any] = []
        self.form = form_of(result, given, leaves)
        self.given_sizes = [size for tensor in given if is_dense_tensor(tensor) for size in tensor.shape]
        tensors = [_as_tensor(leaf).detach() for leaf in leaves]
        self.layouts = [(t.shape, layout.memory_order(t.shape, t.stride())) for t in tensors]
        self.values = [t.flatten() if is_exact else t.flatten()[:_KEPT_VALUES].clone() for t in tensors]

    def tensors_for(self, sizes: Sequence[int]) -> list[Tensor]:
        """A guess for arguments of these sizes. If it is wrong, the next rehearsal has the real result."""
        follows, made = dict(zip(self.given_sizes[::-1], sizes[::-1])), []
        for values, (known, order) in zip(self.values, self.layouts):
            shape = [follows.get(size, size) if size > 1 else size for size in known]
            tensor = values.new_empty_strided(shape, layout.strides_in_order(shape, order))
            repeats = -(-tensor.numel() // max(1, len(values)))
            made.append(tensor.copy_(values.repeat(repeats)[: tensor.numel()].view(shape)))
        return made


def _as_tensor(leaf: Any) -> Tensor:
    dtype = torch.int64 if type(leaf) is int else torch.float64
    return leaf if isinstance(leaf, Tensor) else torch.scalar_tensor(leaf, dtype=dtype, device="cpu")


@dataclass(eq=False)
class Island:
    """One call of an island in a trace."""

    name: str
    prepare: Callable[..., Any]  # It makes the stores so far, and gives the function and its arguments.
    tensors: int  # The first operands are for `prepare`. The next are the new values of `written`.
    written: list[int]  # inputs, by their places among the objects that the prologue fetches
    read: list[int]  # the same, for those that the trace has used so far
    has_messages: bool
    modes: dict[Switches, Any]
    inference_mode: bool
    form: Form


_Row = tuple[Any, ...]  # a path, the expression that fetches its owner, a getter and a setter


def _field(path: str, owner: str, fields: type[objects.Fields], key: Any) -> _Row:
    fast = operator.methodcaller("get", key, MISSING)
    get = fast if fields is objects.DictFields else lambda holder: fields(holder).get(key)
    return path, owner, get, lambda holder, value: fields(holder).set(key, value)


class Places:
    """Where a trace reads or stores to Python's state, which an island may change unseen."""

    def __init__(self, snapshot: Snapshot, epilogue: Epilogue) -> None:
        rows: list[_Row] = []
        for node in snapshot.nodes.values():
            is_idle = node.is_module_table and type(node.value) in (collections.OrderedDict, set)  # of hooks
            if node.items is not None and not is_idle and (node.appends or not node.is_unread):
                path = None if node.is_unread else node.path  # None for a list that the trace only appends to
                rows.append((path, node.expression, objects.items_of, objects.refill))
            if node.uses_grad:
                rows.append(_field(f"{node.path}.grad", node.expression, DescriptorFields, Tensor.grad))
            if type(node.value) is not dict or not kinds.is_library(node.value):
                for store in node.stores:
                    for key in store.read | store.changes().keys():
                        name = getattr(key, "__name__", key)
                        path = node.path if name in (None, "cell_contents") else f"{node.path}.{name}"
                        rows.append(_field(path, store.expression, type(store.fields), key))
        self.paths, owners, self._getters, self._setters = ([row[at] for row in rows] for at in range(4))
        self._place = epilogue.place_of(tuple_of(owners))

    def read(self, fetched: Sequence[Any]) -> list[Any]:
        return list(map(operator.call, self._getters, fetched[self._place]))

    def stores(
        self, fetched: Sequence[Any], now: list[Any], wanted: list[Any]
    ) -> dict[int, Callable[[], None]]:
        """Those that would turn one reading into the other, by the number of their place."""
        pairs, owners = enumerate(zip(now, wanted)), fetched[self._place]
        changed = [at for at, (old, new) in pairs if old is not new and not objects.same(old, new)]
        return {at: functools.partial(self._setters[at], owners[at], wanted[at]) for at in changed}


class IslandRecorder:
    def __init__(self, recorder: Recorder, epilogue: Epilogue) -> None:
        self.recorder, self.epilogue = recorder, epilogue
        self.tensors, self.snapshot = recorder.tensors, recorder.snapshot
        self.outputs: list[Proxy] = []  # As outputs of the trace, they keep their own memory and history.
        self.keys: list[Any] = []  # of the islands so far

    def record(self, key: Any, name: str, fn: Any, args: Any, kwargs: Any) -> Any:
        self.recorder.watcher.check_runs_once(f"calls the disabled function {name}")
        nodes = self.snapshot.nodes
        with self.recorder.emitting():
            given, log = tensors_in((args, kwargs)), getattr(this_thread, "log", None)
            example = log and log.example_for(key, len(self.keys), self.keys.count(key))
            if log is None or example is None:
                raise MeetsIsland([n.value for n in nodes.values() if objects.is_a(n.value, Tensor)])
            self.keys.append(key)
            island, operands = self._describe(name, (fn, args, kwargs), example.form, log.owner.writes[key])
            leaves = iter(self._emit(island, operands, example, given))
        return _filled(
            island.form, given, lambda form: next(leaves) if form.kind is Tensor else next(leaves).item()
        )

    def _describe(self, name: str, call: Any, form: Form, writes: Any) -> tuple[Island, list[Proxy]]:
        watcher, edits, inputs = self.recorder.watcher, self.recorder.edits, self.tensors.all_inputs()
        for found in inputs:
            if id(found.node.value) in writes:
                raise Untraceable(f"the disabled {name} writes to {found.node.path}, which it has used")
            if found.is_tracked or found.is_rebased or found.gets_new_data or found.layout_changes:
                raise Untraceable(f"the disabled {name} could not see what it does to {found.node.path}")
        before = Epilogue(self.snapshot, self.tensors.original, self.epilogue.fetched)
        messages, watcher.messages = watcher.messages, []
        prepare = before.write_so_far(call, [*messages, *edits.grads.values()])
        for replay in edits.grads.values():
            if node := self.snapshot.node_of(self.tensors.original(replay.args[0])):
                node.uses_grad = True
        operands = []
        for tensor in before.tensors:
            has_history = self.tensors.tracks_grad and not edits.is_used_up(tensor)
            operands.append(self.tensors.operand(tensor, has_history))
            if (memory := self.tensors.ref(tensor).buffer).input is None:
                memory.frozen = f"a tensor that {name} may have kept"
        self.outputs += operands
        written = [found for found in inputs if found.write_modes]
        operands += [prims.stop_gradient(found.buffer.value) for found in written]
        island = Island(
            name,
            prepare.python_callable(),
            len(before.tensors),
            [self.epilogue.place_of(found.node.expression) for found in written],
            [self.epilogue.place_of(found.node.expression) for found in inputs],
            bool(messages),
            {switch: switch.get() for switch in watcher.switched},
            torch.is_inference_mode_enabled(),
            form,
        )
        return island, operands

    def _emit(
        self, island: Island, operands: list[Proxy], example: Example, given: list[Tensor]
    ) -> list[Tensor]:
        """Returns a tensor for each tensor and number in the result."""
        with torch_internals.dispatch_modes_disabled():
            made = example.tensors_for([size for t in given if is_dense_tensor(t) for size in t.shape])
        forms: list[Form] = []
        _filled(island.form, given, forms.append)
        sizes = [size for tensor in given for size in self.tensors.read(tensor).shape]
        where, proxies = self.recorder.operators.where, list[Proxy]()
        shapes, check = data_sizes.measure(self.snapshot.variables, made, island.name, where, sizes, False)
        for place, (tensor, form, shape) in enumerate(zip(made, forms, shapes)):
            strides = layout.strides_in_order(shape, layout.memory_order(hints(shape), tensor.stride()))
            proxies.append(proxy := Proxy(shape, tensor.dtype, tensor.device, strides))
            proxy.requires_grad, shared = form.detail[-2:] if form.kind is Tensor else (False, ())
            with torch_internals.dispatch_modes_disabled():
                made[place] = with_dummy_history(tensor) if proxy.requires_grad else tensor
            aliases = [self.tensors.ref(given[at]) for at in shared]
            for ref in (self.tensors.add(made[place], proxy), *aliases):
                ref.buffer.frozen = f"memory that {island.name} has returned"
        if any(proxy.requires_grad for proxy in proxies):  # It may reach parameters that the trace does not.
            operands.append(boundary.new_leaf(prims.full((), 0.0, torch.float32, torch.device("cpu"))))
            operands[-1].requires_grad = True
            self.recorder.edits.obstacle = f"the disabled function {island.name}"

        def run(*tensors: Tensor) -> tuple[Tensor, ...]:
            results = tuple(map(_as_tensor, this_thread.log.run_step(island, tensors)))
            check(results)
            return results

        effects = Effect.RANDOM | Effect.RAISES | Effect.GUARDS | Effect.PYTHON
        Symbol(island.name, run, module="disabled", effects=effects).emit(operands, {}, tuple(proxies))
        self.outputs += proxies
        return made
