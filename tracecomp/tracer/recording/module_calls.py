"""Marks each step with its module, and folds steps under calls of torch and calls that extensions want."""

import bisect
import enum
import functools
import inspect
from collections.abc import Collection, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Effect, Proxy, Trace, Uses
from tracecomp.ir.printer import as_written
from tracecomp.ir.proxy import tensors_in
from tracecomp.ops.whole_calls import Frozen, Operand, WholeCall, autocast_now, function_of
from tracecomp.tracer.recording.recorder import Call, Recorder
from tracecomp.tracer.recording.tensors import is_dense_tensor
from tracecomp.tracer.watching.watcher import OnReturn

_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", *_MEMBER_TABLES}
_DEEPEST_OBJECT = 2  # as in `module.config.rope.theta`; modules do not count


class ModuleCalls:
    def __init__(self, recorder: Recorder, targets: Collection[Any]) -> None:
        self.recorder, self.builder, self.snapshot = recorder, recorder.builder, recorder.snapshot
        self.targets = {target: function for target in targets if (function := function_of(target))}
        self.refused: list[tuple[BoundSymbol, str]] = []
        self._spans: list[Call] = []  # the inner calls first
        recorder.watcher.intercept(self._on_target, *self.targets.values())
        recorder.watcher.intercept(self._on_module, nn.Module.__call__)

    def _on_module(self, frame: FrameType) -> OnReturn | None:
        """A module that was made during the call has no path, and counts as part of its caller."""
        found = self.snapshot.node_of(frame.f_locals["self"])
        if found is None:
            return None
        outer, parts = self.builder.module_path, as_written(found.path).split(".")
        parts = [part for part in parts[parts[0] == "self" :] if part != "__self__"]
        self.builder.module_path = ".".join(parts)
        return lambda _result: setattr(self.builder, "module_path", outer)

    def _on_target(self, frame: FrameType) -> OnReturn | None:
        if self.recorder.unrecorded:
            return None
        args, kwargs = _arguments(frame)
        matches = (t for t, function in self.targets.items() if _is_call_of(t, function, frame, args))
        if (target := next(matches, None)) is None:
            return None
        with self.recorder.emitting():
            freezer = _Freezer(self.recorder)
            arguments = freezer.freeze((args, kwargs))
            details = {"target": target, "arguments": arguments, "autocast": autocast_now()}
            sym = WholeCall(target.__name__, module="calls", **details)
            with self.builder.nested() as emitted:
                sym.emit(list(freezer.operands), {}, None)
        start = len(self.builder.bound_symbols)
        return functools.partial(self._on_return, emitted[0], start, freezer.versions)

    def _on_return(self, bsym: BoundSymbol, start: int, versions: dict[Any, int], result: Any) -> None:
        if any(memory.version != version for memory, version in versions.items()):
            self.refused.append((bsym, "it writes to an argument or a buffer"))
        elif self.recorder.watcher.failure is None:
            with self.recorder.emitting():
                output = tuple(map(self.recorder.tensors.read, tensors_in(result)))
            self._spans.append(Call(bsym.replace(output=output), start, len(self.builder.bound_symbols)))

    def fold(self, grouped: list[BoundSymbol], results: Sequence[Proxy]) -> list[BoundSymbol]:
        """`grouped` has the builder's bound symbols, some of them folded under the user's calls of torch."""
        if not self._spans:
            return grouped
        emitted = self.builder.bound_symbols
        place_of = {bsym: place for place, bsym in enumerate(emitted)}
        places = [place_of[bsym if bsym in place_of else bsym.subsymbols[0]] for bsym in grouped]
        uses = Uses(emitted, results)
        for call, start, stop in self._spans:
            inside = slice(bisect.bisect_left(places, start), bisect.bisect_left(places, stop))
            steps = grouped[inside]
            escaping = {p for step in steps for p in step.outputs if uses.last(p) >= stop}
            folded = self._folded(call, steps, escaping.difference(call.outputs))
            if isinstance(folded, str):
                self.refused.append((call, folded))
            else:
                grouped[inside], places[inside] = folded, [start] * len(folded)
        return grouped

    def _folded(
        self, call: BoundSymbol, steps: list[BoundSymbol], escaping: set[Proxy]
    ) -> list[BoundSymbol] | str:
        """Steps whose values are also used later, such as autocast's copies of weights, go in front."""
        ahead: list[BoundSymbol] = []
        inner: list[BoundSymbol] = []
        for step in reversed(steps):
            (inner if escaping.isdisjoint(step.outputs) else ahead).append(step)
            escaping.update(step.inputs if ahead[-1:] == [step] else ())
        made = {proxy for step in inner for proxy in step.outputs}
        if any(step.effects & (Effect.GUARDS | Effect.WRITES) for step in steps):
            return "it reads a tensor's value in Python, or communicates"
        if not call.outputs or len(set(call.outputs)) < len(call.outputs):
            return "it returns no tensor, or one tensor twice"
        if not made.issuperset(call.outputs) or any(Effect.RANDOM in step.effects for step in ahead):
            return "it returns one of its arguments, or its inner values are used after it"
        read = (proxy for step in inner for proxy in step.inputs if proxy not in made)
        operands, inner = list(dict.fromkeys((*call.args, *read))), inner[::-1]
        body = Trace(operands, inner, call.output, function=call.sym.name, names=self.builder.names)
        compiled = functools.cache(body.python_callable)
        call.sym.fn = lambda *tensors: compiled()(*tensors)
        return [*reversed(ahead), call.replace(args=operands, subsymbols=inner)]


def _arguments(frame: FrameType) -> tuple[list[Any], dict[str, Any]]:
    names, more, more_keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    args = [*(values[name] for name in names[:count]), *values.get(more, ())]  # type: ignore[arg-type]
    return args, {name: values[name] for name in names[count:]} | values.get(more_keywords, {})  # type: ignore[arg-type]


def _is_call_of(target: Any, function: FunctionType, frame: FrameType, args: list[Any]) -> bool:
    """Subclasses share a `forward`, and the functions from one factory share their code."""
    if function.__code__ is not frame.f_code:
        return False
    if isinstance(target, type):
        return bool(args) and type(args[0]) is target
    cells = zip(frame.f_code.co_freevars, function.__closure__ or ())
    return all(frame.f_locals.get(name) is cell.cell_contents for name, cell in cells)


class _Freezer:
    """Copies all that a replacement may read of a call's arguments, and has it guarded."""

    def __init__(self, recorder: Recorder) -> None:
        self.tensors, self.grad_enabled = recorder.tensors, torch.is_grad_enabled()
        self.operands: dict[Proxy, Operand] = {}
        self.versions: dict[Any, int] = {}  # of the operands' memory
        self._frozen: dict[int, Any] = {}

    def freeze(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, (tuple, list)):
            return (list if isinstance(value, list) else tuple)(self.freeze(item, depth) for item in value)
        if isinstance(value, dict):
            return {key: self.freeze(item, depth) for key, item in value.items()}
        if isinstance(value, Tensor):
            if type(value) not in (Tensor, nn.Parameter) or not is_dense_tensor(value):
                return Frozen(type(value))
            if id(value) not in self._frozen:
                proxy, memory = self.tensors.operand(value, self.grad_enabled), self.tensors.ref(value).buffer
                self.versions[memory] = memory.version
                self._frozen[id(value)] = self.operands.setdefault(proxy, Operand(len(self.operands)))
        elif id(value) not in self._frozen:
            is_code = callable(value) or isinstance(value, (ModuleType, enum.Enum, int, float))
            if not isinstance(value, nn.Module) and (is_code or not hasattr(value, "__dict__")):
                return value
            self._freeze_object(value, depth + (not isinstance(value, nn.Module)))
        return self._frozen[id(value)]

    def _freeze_object(self, value: Any, depth: int) -> None:
        frozen = self._frozen[id(value)] = Frozen(type(value))
        if depth > _DEEPEST_OBJECT:
            return
        names = [name for name in vars(value) if name not in _BOOKKEEPING]
        self.tensors.snapshot.add_names(names)
        frozen.attributes = {name: self.freeze(vars(value)[name], depth) for name in names}
        if isinstance(value, nn.Module):
            frozen.has_hooks = torch_internals.has_forward_hooks(value)
            for table in _MEMBER_TABLES:
                frozen.attributes |= frozen.attributes[table]


def group_calls(bsyms: list[BoundSymbol], calls: list[Call], results: list[Proxy]) -> list[BoundSymbol]:
    """Folds each call's operators under it, unless something later reads one of its inner values."""
    uses = Uses(bsyms, results)
    grouped, done = [], 0
    for call in calls:
        steps = bsyms[call.start : call.stop]
        made = {proxy for step in steps for proxy in step.outputs}
        known = made | set(call.bsym.inputs)
        escapes = any(uses.last(proxy) >= call.stop for proxy in made - set(call.bsym.outputs))
        closed = all(proxy in known for step in steps for proxy in step.inputs)
        if steps and closed and not escapes and made.issuperset(call.bsym.outputs) and call.start >= done:
            scope, path = steps[0].scope, steps[0].module_path
            grouped += bsyms[done : call.start]
            grouped.append(call.bsym.replace(subsymbols=steps, scope=scope, module_path=path))
            done = call.stop
    return grouped + bsyms[done:]
