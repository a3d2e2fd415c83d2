"""The net under the tracer: compares what a trace gives with what a rehearsal of the same call gave."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.executors.foreign import is_foreign
from tracecomp.ir import BoundSymbol, Effect, SourceLine, Trace
from tracecomp.ir.sizes import numbers_in
from tracecomp.ops import prims
from tracecomp.ops.aten import aten, symbol_for
from tracecomp.ops.dtypes import HALVES, STORED
from tracecomp.runtime.observe import does_work
from tracecomp.runtime.pipeline import Entry
from tracecomp.runtime.shortfalls import Fallback
from tracecomp.torch_internals.catalogue import is_capturing
from tracecomp.tracer import Recording, Untraceable
from tracecomp.tracer.modes import RandomState
from tracecomp.tracer.rehearsal import OnResult
from tracecomp.tracer.watching.objects import MISSING, same
from tracecomp.tracer.watching.observation import Observation
from tracecomp.transforms.dce import dce

_SAMPLED = 256  # elements of each result
_UNINITIALIZED = (
    *(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default),
    *(aten.empty_strided.default, aten.new_empty_strided.default, aten.empty_permuted.default),
)


class VerifyFailed(AssertionError):
    """Under `jit(verify=n)`, a compiled call did not do what the function does."""


def _is_comparable(entry: Entry) -> bool:
    """Whether the trace is meant to give the very values that its rehearsal had."""
    options, passes = entry.program.passes.options, entry.program.passes
    draws_its_own = options.rng == "fused" and entry.rewinds is not None
    if options.transforms or any(map(is_foreign, passes.executors)) or draws_its_own:
        return False
    undefined, pending = set(map(symbol_for, _UNINITIALIZED)), list(entry.history[-1].bound_symbols)
    for bsym in pending:
        pending += () if bsym.effects & Effect.RANDOM else bsym.subsymbols  # Dropout fills an empty tensor.
    return not any(bsym.sym in undefined or Effect.COMMUNICATES in bsym.effects for bsym in pending)


def _is_rough(trace: Trace) -> bool:
    tensors = (proxy for bsym in trace.bound_symbols for proxy in (*bsym.inputs, *bsym.outputs))
    return any(proxy.dtype in HALVES or proxy.device.type == "cuda" for proxy in tensors)  # TF32


def _line_of(trace: Trace, place: int) -> SourceLine | None:
    result = trace.outputs[place]
    return next((b.source for b in trace.bound_symbols if any(p is result for p in b.outputs)), None)


class Net:
    """Checks a few elements of each result in a trace's first call, where only a gross error shows."""

    def __init__(self, name: str) -> None:
        self._name, self._samples = name, list[Tensor | None]()
        self.calls = 0  # that are still to be compared in full

    def note(self, _snapshot: Any, tensors: Any, _result: Any, outputs: Sequence[Tensor]) -> None:
        if not is_capturing():
            self._samples = [None if tensors.ref(t).buffer.is_overwritten else _sample(t) for t in outputs]

    def rehearse(self, record: Callable[[OnResult], Recording]) -> "Witness | None":
        return Witness(record) if self.calls > 0 and not is_capturing() else None

    def check_outputs(
        self, entry: Entry, inputs: Sequence[Any], outputs: Sequence[Tensor], random_state: RandomState | None
    ) -> Fallback | None:
        """`random_state` is from before the call."""
        samples, self._samples, trace = self._samples, [], entry.recording.trace
        for place, (want, output) in enumerate(zip(samples, outputs)):
            if want is None or (got := _sample(output)) is None:
                continue
            distance = _distance(got, want) if got.shape == want.shape else math.inf
            if distance < 0.05 or (distance < 0.3 and _is_rough(trace)):
                continue
            if not _is_comparable(entry):
                return None
            if got.shape != want.shape or not _is_sensitive(entry, inputs, place, distance, random_state):
                reason = "its trace gives other values than its rehearsal"
                return Fallback(reason, "Please report this", _line_of(trace, place))
        return None

    def check_call(self, entry: Entry, witness: "Witness | None", result: Any) -> None:
        if witness is not None and (difference := witness.difference(entry, result)):
            raise VerifyFailed(f"the compiled {self._name} differs from the function: {difference}")
        self.calls -= 1
        entry.net = self if self.calls > 0 else None


def _sample(tensor: Tensor) -> Tensor | None:
    if tensor.dtype not in STORED and tensor.dtype not in (torch.complex64, torch.complex128):
        return None
    count = tensor.numel()
    places = torch.arange(0, count, count // _SAMPLED | 1, device=tensor.device)  # An odd step crosses rows.
    return tensor.detach().take(places).cpu()


def _distance(got: Tensor, want: Tensor) -> float:
    """As a share of the values' size, or else of their number."""
    if not (want.is_floating_point() or want.is_complex()):
        return float((got != want).sum()) / max(1, len(want))
    got, want = (t.to(torch.complex128 if t.is_complex() else torch.float64) for t in (got, want))
    differs = ~((got == want) | (got.isnan() & want.isnan()))
    size = float(want.abs().nan_to_num(0, 0).sum()) + 1e-3 * len(want)
    distance = float((got - want)[differs].abs().sum()) / size if size else 0.0
    return distance if distance < math.inf else math.inf


def _is_sensitive(
    entry: Entry, inputs: Sequence[Any], place: int, distance: float, random_state: RandomState | None
) -> bool:
    """Whether the result moves a tenth as far when the inputs' last bits do: then it is rounding."""
    after, generator = RandomState(entry.rewinds or ()), torch.Generator().manual_seed(0)

    def shaken(tensor: Any, ulps: int) -> Any:
        if not isinstance(tensor, Tensor):
            return list(tensor)  # the sizes
        values = tensor.detach()
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)
            values = (values * (1 + noise * ulps * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)
        return prims.run_copy(values, tensor.stride())

    def run(ulps: int) -> Any:
        if random_state is not None:
            random_state.restore()
        with torch_internals.only_saved_tensor_hooks():
            return _sample(entry.run(*[shaken(tensor, ulps) for tensor in inputs])[place])

    try:
        still = run(0)
        return any(_distance(run(ulps), still) >= min(distance, 1) / 10 for ulps in (1, 2, 4, 8))
    except Exception:  # A guard or a check on data is that near to failing.
        return True
    finally:
        after.restore()


class Witness:
    """Everything that one rehearsal left behind, for `jit(verify=n)`."""

    def __init__(self, record: Callable[[OnResult], Recording]) -> None:
        try:
            self._fresh: Recording | str = record(self._note)
        except Untraceable as failure:
            self._fresh = f"{failure.reason}, unlike the trace ({failure.source})"

    def _note(self, snapshot: Any, tensors: Any, result: Any, outputs: Sequence[Tensor]) -> None:
        self._observation = Observation(snapshot.nodes.values())
        used = {id(found.node.value): found.stand_in for found in tensors.all_inputs()}
        self._wanted = self._observation.describe(result, tensors.original, lambda t: used.get(id(t), t))
        self._outputs = list(outputs)

    def difference(self, entry: Entry, result: Any) -> str | None:
        """Call it after the compiled call, which returned `result`."""
        if isinstance(fresh := self._fresh, str):
            return fresh
        if found := _first_other_step(entry.recording.trace, fresh.trace, entry.linked.sizes is not None):
            return found
        if not _is_comparable(entry):
            return None
        got, tolerance = self._observation.describe(result), 5e-2 if _is_rough(fresh.trace) else 1e-3
        for path in self._wanted | got:
            want = self._wanted.get(path, MISSING)
            if found := _differs(got.get(path, MISSING), want, tolerance, path.startswith("the data")):
                copies = (at for at, t in enumerate(self._outputs) if not _differs(want, t, 0, False))
                line = next((_line_of(fresh.trace, at) for at in copies), None)
                return f"{path} {found}" + (f" ({line})" if line else "")
        return None


def _first_other_step(cached: Trace, fresh: Trace, is_symbolic: bool) -> str | None:
    ours, theirs = ([b for b in dce(t).bound_symbols if b.source and b.outputs] for t in (cached, fresh))
    if is_symbolic:
        return _line_of_one_alone(ours, theirs, "trace") or _line_of_one_alone(theirs, ours, "function")

    def text(step: BoundSymbol | None) -> str:
        if step is None:
            return "nothing more"
        return f"{step.sym.name} {list(numbers_in((step.args, step.kwargs)))} at {step.source}"

    for ran, wanted in itertools.zip_longest(ours, theirs):
        if text(ran) != text(wanted):
            return f"the trace goes on with {text(ran)}, but the function with {text(wanted)}"
    return None


def _line_of_one_alone(steps: list[BoundSymbol], others: list[BoundSymbol], owner: str) -> str | None:
    """A trace with variables spells some calls differently: `x ** n` is work, and `x ** 1` is none."""
    lines = {step.source for step in others}
    for step in steps:
        if step.source not in lines and any(does_work(leaf) and leaf.outputs for leaf in step.leaves()):
            return f"only the {owner} runs {step.sym.name} at {step.source}"
    return None


def _differs(got: Any, want: Any, tolerance: float, is_state: bool) -> str | None:
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        floats = type(got) is type(want) is float
        close = floats and math.isclose(got, want, rel_tol=tolerance, abs_tol=tolerance / 100)
        return None if close or same(got, want) else f"is {got!r:.80}, but the function gives {want!r:.80}"
    ours, theirs = (f"{t.dtype}{list(t.shape)}{' with grad' * t.requires_grad}" for t in (got, want))
    if ours != theirs:
        return f"is {ours}, but the function gives {theirs}"
    got, want = got.detach(), want.detach()
    if not want.numel() or (want.dtype not in STORED and not want.is_complex()):
        return None
    margin = 0.0
    if want.is_floating_point() or want.is_complex():
        # An optimizer turns a gradient that is only rounding into a whole step.
        margin = tolerance * max(float(want.abs().nan_to_num(0, 0).max()), 1.0 if is_state else 0.01)
    wrong = ~torch.isclose(got, want, rtol=0, atol=margin, equal_nan=True) if margin else got != want
    if not wrong.any():
        return None
    return f"has {got[wrong][0].item():.7g} where the function gives {want[wrong][0].item():.7g}"
