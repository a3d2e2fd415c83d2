"""Runs a torch function on symbolic sizes, so that torch itself says how it got each number.

A shadow is a tensor that answers questions about its sizes from a proxy. Torch's composites compute on those
answers, and what they hand to an operator is exact. That operator then runs on the real tensors and the
hints, under autograd, and is recorded with the expressions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.builder import no_builder
from tracecomp.ir.proxy import tensors_in
from tracecomp.ir.sizes import LEAST_SIZE, hint, is_symbolic, map_symbolic, numbers_in, pin, simplest, varies
from tracecomp.ir.torch_numbers import FLOAT_CARRIER, from_torch
from tracecomp.ops.aten import aten
from tracecomp.ops.shadow import OFFSETS, PLAIN_QUESTIONS, QUESTIONS, Shadow
from tracecomp.tracer.dynamic import pin_sizes
from tracecomp.tracer.errors import Raised, Untraceable
from tracecomp.tracer.knowledge import of_operators as facts
from tracecomp.tracer.recording.argument_guards import map_arguments
from tracecomp.tracer.recording.handlers import map_parts

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder

_FIRST_CARRIER = math.ldexp(math.pi, 1000)  # No program has a use for this number, or those just above it.
_FAILED: Any = object()


class _NeedsPlainSizes(Exception):
    """Torch's code for this composite was not written for symbolic sizes."""


class ShadowCall(torch_internals.DispatchMode):
    """For one call of a torch function. As a mode it stands above autograd, and the recorder's below it."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.tensors = recorder, recorder.tensors
        self._restored = torch_internals.dispatcher_as_now()
        self._casts = torch_internals.any_autocast_enabled()
        self._shadows: dict[int, Shadow] = {}  # by the id of the real tensor
        self._carried: dict[float, Any] = {}
        self._delivered: set[float] = set()
        self._draws = self._depth = 0
        self._can_stay_whole = False  # whether a composite that is running could be recorded as one step

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        token = FLOAT_CARRIER.set(self._carry)
        try:
            result = self._attempt(fn, args, kwargs)
        finally:
            FLOAT_CARRIER.reset(token)
            self._shadows.clear()
        if result is _FAILED:
            self._pin(args, kwargs)
            return fn(*map_symbolic(hint, args), **map_symbolic(hint, kwargs))
        if len(self._delivered) != len(self._carried):
            raise Untraceable("torch computes with a changing float before it calls an operator")
        return result

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet = op.overloadpacket
        if args and type(args[0]) is Shadow:
            if packet in QUESTIONS:
                return QUESTIONS[packet](args[0].proxy, *args[1:])
            if packet in PLAIN_QUESTIONS or packet in OFFSETS:
                return self._answer_plainly(packet, args[0])
        with self.recorder.builder:
            args, kwargs = map_parts(self._unwrap, (args, kwargs or {}))
            on_cuda = any(tensor.is_cuda for tensor in tensors_in(args))
            expand = torch_internals.composite_kernel(op, on_cuda)
            if expand:
                return map_parts(self._wrap, self._expand(op, expand, args, kwargs, on_cuda))
            return map_parts(self._wrap, self._record(op, args, kwargs))

    def _answer_plainly(self, question: Any, shadow: Shadow) -> Any:
        if question in OFFSETS:
            with self.recorder.builder:
                offset = self.tensors.storage_offset(shadow.actual)
            return pin(offset) if question is aten.storage_offset else offset
        answer = QUESTIONS[PLAIN_QUESTIONS[question]](shadow.proxy)
        if self._can_stay_whole and varies(answer):
            raise _NeedsPlainSizes
        return map_symbolic(pin, answer)

    def _carry(self, number: Any) -> float:
        carrier = _FIRST_CARRIER + len(self._carried) * math.ulp(_FIRST_CARRIER)
        self._carried[carrier] = number
        return carrier

    def _wrap(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        proxy, shadow = self.tensors.read(value), self._shadows.get(id(value))
        for size in filter(is_symbolic, proxy.shape):
            if not size >= LEAST_SIZE:  # As for inputs. This also keeps out sizes for which torch raises.
                pin(size)
        if shadow is None:
            if not varies((proxy.shape, proxy.strides)):
                return value
            shadow = self._shadows[id(value)] = torch_internals.with_sizes_in_python(Shadow, value)
        shadow.actual, shadow.proxy = value, proxy
        if value.requires_grad:
            shadow.requires_grad = True
        return shadow

    def _unwrap(self, value: Any) -> Any:
        if type(value) is Shadow:
            if value.requires_grad and not value.actual.requires_grad:  # A factory sets it with no operator.
                value.actual.requires_grad = True
            return value.actual
        if type(value) is float and value in self._carried:
            self._delivered.add(value)
            value = self._carried[value]
        value = from_torch(value)
        return simplest(value) if is_symbolic(value) else value

    def _pin(self, args: Any, kwargs: Any) -> None:
        pin_sizes((args, kwargs, [self.tensors.read(tensor) for tensor in tensors_in((args, kwargs))]))

    def _effects(self, tensors: list[Tensor]) -> Any:
        return self._draws, [self.tensors.ref(tensor).buffer.version for tensor in tensors]

    def _attempt(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`fn` on shadows, or _FAILED if it raises before it has done anything that would show."""
        given, carried = tensors_in((args, kwargs)), dict(self._carried)
        before, (args, kwargs) = self._effects(given), map_parts(self._wrap, (args, kwargs))
        try:
            with self._restored(autograd=False, autocast=self._casts), self, no_builder():
                return map_parts(self._unwrap, fn(*args, **kwargs))
        except Exception as error:
            if self._effects(given) != before:
                raise Raised(f"on symbolic sizes, torch raised {error!r}", "Check its arguments") from None
            self._delivered.update(self._carried.keys() - carried.keys())
            return _FAILED

    def _expand(self, op: Any, kernel: Callable[..., Any], args: Any, kwargs: Any, on_cuda: bool) -> Any:
        outer = self._casts, self._can_stay_whole, self._depth
        self._casts = self._casts and not torch_internals.has_autocast_rule(op, on_cuda)
        is_pure = torch_internals.returns_new_tensors(op) and op.overloadpacket not in facts.WRITE_INSIDE
        stays_whole = is_pure and not self._casts
        self._can_stay_whole, self._depth = self._can_stay_whole or stays_whole, self._depth + 1
        try:
            result = _FAILED
            is_recurrent = stays_whole and op.overloadpacket in facts.RECURRENT
            if not (is_recurrent and varies(self.tensors.read(args[0]).shape)):
                result = self._attempt(functools.partial(_in_parts, op, kernel), args, kwargs)
            if result is _FAILED and stays_whole:
                result = self._record_whole(op, args, kwargs)
            if result is _FAILED and outer[1]:
                raise _NeedsPlainSizes
            if result is _FAILED:
                self._pin(args, kwargs)
                result = self._run(op, args, kwargs)
            return result
        finally:
            self._casts, self._can_stay_whole, self._depth = outer

    def _run(self, op: Any, args: Any, kwargs: Any, may_cast: bool = True) -> Any:
        self._draws += torch.Tag.nondeterministic_seeded in op.tags
        with self._restored(autograd=True, autocast=self._casts and may_cast):
            return op(*map_symbolic(hint, args), **map_symbolic(hint, kwargs))

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        operators = self.recorder.operators
        operators.exact = op, args, kwargs
        try:
            result = self._run(op, args, kwargs, may_cast=False)
            # Its autograd kernel may have called something else, and lengths come back as hints.
            if operators.exact is not None or (op.overloadpacket in facts.RETURN_LENGTHS and not self._depth):
                self._pin(args, kwargs)
            return result
        finally:
            operators.exact = None

    def _record_whole(self, op: Any, args: Any, kwargs: Any) -> Any:
        """As one opaque step, whose results are measured. Gives _FAILED if they are not all new tensors."""
        storage_id, given = torch_internals.storage_id, tensors_in((args, kwargs))
        old, saved = set(map(storage_id, given)), set()
        pack, unpack = torch_internals.top_saved_tensor_hooks()

        def observe(*call: Any) -> None:
            if not old.isdisjoint(map(storage_id, facts.written_tensors(*call))):
                raise Untraceable(f"{op} writes to an operand, which its schema does not say")

        def note_saved(tensor: Tensor) -> Any:
            saved.add(storage_id(tensor))
            return pack(tensor)

        with torch.autograd.graph.saved_tensors_hooks(note_saved, unpack), self.recorder.observed_by(observe):
            result = self._run(op, args, kwargs)
        results = tensors_in(result)
        new = set(map(storage_id, results)) - old
        if not results or len(new) != len(results) or next(numbers_in(result), None) is not None:
            return _FAILED
        self.recorder.operators.record_whole(op, args, kwargs, result)
        for ref in (self.tensors.ref(tensor) for tensor in (*given, *results) if storage_id(tensor) in saved):
            ref.buffer.saved.add(ref.piece)
        return result


def _in_parts(op: Any, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = _RESTATED[op](*args, **kwargs) if op in _RESTATED else NotImplemented
    if result is not NotImplemented:
        return result
    args, kwargs = map_arguments(op, lambda kind, n: pin(n) if kind == "float" else n, args, kwargs)
    return kernel(*args, **kwargs)


# Composites that would pin a symbolic number in C++, restated. NotImplemented lets torch's own run.


def _dropout(a: Tensor, p: float, train: bool, in_place: bool, by_channel: bool) -> Any:
    if not (train and 0 < p < 1 and a.numel() and (a.ndim >= 2 if by_channel else is_symbolic(p))):
        return NotImplemented
    if a.is_cuda and not (in_place or by_channel):
        return torch.native_dropout(a, p, train)[0]
    noise = a.new_empty((*a.shape[:2], *[1] * (a.ndim - 2))) if by_channel else torch.empty_like(a)
    noise.bernoulli_(1 - p).div_(1 - p)
    return a.mul_(noise) if in_place else a * noise


def _batch_norm(a: Tensor, *arguments: Any) -> Any:
    *tensors, training, momentum, eps, _cudnn = arguments
    sizes = (tensor.numel() for tensor in tensors if tensor is not None)
    if not (is_symbolic(momentum) and a.numel() and all(size == a.shape[1] for size in sizes)):
        return NotImplemented
    return aten.native_batch_norm.default(a, *tensors, training, momentum, float(eps))[0]


def _upsample(plain: Any, a: Tensor, sizes: Any, *arguments: Any) -> Any:
    *options, factors = arguments
    if (sizes is None) == (factors is None) or len(sizes or factors) != a.ndim - 2:
        return NotImplemented
    if sizes is None:
        pairs = zip(a.shape[2:], factors)
        sizes = [size * int(by) if by.is_integer() else math.trunc(size * by) for size, by in pairs]
    return plain(a, sizes, *options, *(factors or ()))


_RESTATED: dict[Any, Callable[..., Any]] = {
    aten.dropout.default: functools.partial(_dropout, in_place=False, by_channel=False),
    aten.dropout_.default: functools.partial(_dropout, in_place=True, by_channel=False),
    aten.feature_dropout.default: functools.partial(_dropout, in_place=False, by_channel=True),
    aten.feature_dropout_.default: functools.partial(_dropout, in_place=True, by_channel=True),
    aten.batch_norm.default: _batch_norm,
}
for _packet in facts.UPSAMPLERS:
    _RESTATED[_packet.vec] = functools.partial(_upsample, _packet.default)
