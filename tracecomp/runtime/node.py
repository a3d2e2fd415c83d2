"""Compiles one autograd node: a forward, its saved tensors, and a backward for each pattern of cotangents."""

import contextlib
import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from tracecomp.ir import BoundSymbol, Proxy, Shape, Trace, layout, substitute
from tracecomp.ops import lang, prims
from tracecomp.runtime.passes import Passes
from tracecomp.transforms.cleanup import drop_gradient_marks
from tracecomp.transforms.dce import live_part
from tracecomp.transforms.grad import augmented_forward, backward
from tracecomp.transforms.ownership import Bases, detach_aliases, give_own_memory
from tracecomp.transforms.rematerialize import choose_saved, computing, next_to_producers, residuals_of
from tracecomp.transforms.simplify import Simplifier, simplify

Pattern = tuple[Shape | None, ...]  # the strides of each output's cotangent, or None if it has none


@dataclass
class Memory:
    """What a node has to respect about the values that it shares with the rest of the call."""

    owners: set[Proxy]  # the caller gets them as tensors of their own
    overwritten: set[Proxy]  # inputs that the call writes to
    unsaved: set[Proxy]  # the caller may write to them before backward; grows as views of them are found
    free: set[Proxy]  # inputs that may be saved, at no cost

    def isolate(self, trace: Trace) -> Trace:
        """Gives outputs memory of their own where they need it, and notes those that still share some."""
        trace = give_own_memory(trace, [p for p in trace.outputs if p in self.owners], self.overwritten)
        self.follow_views(trace.bound_symbols, trace.outputs)
        return trace

    def follow_views(self, bsyms: Sequence[BoundSymbol], outputs: Sequence[Proxy]) -> None:
        base = Bases(bsyms)
        for marked in (self.unsaved, self.overwritten):
            marked.update([base(proxy) for proxy in outputs if proxy in marked])
            marked.update(proxy for bsym in bsyms for proxy in bsym.outputs if base(proxy) in marked)


@dataclass
class Backward:
    history: list[Trace]
    differentiable: Trace  # before executors claim it
    run: Callable[[list[Any]], Any] | None = None


class Node:
    """`trace` takes the values in `wrt` first. Only the outputs in `differentiable` get cotangents."""

    def __init__(
        self, trace: Trace, wrt: list[Proxy], differentiable: Container[Proxy], memory: Memory, passes: Passes
    ) -> None:
        self.wrt, self.passes, self.memory, self._differentiable = wrt, passes, memory, differentiable
        self.backwards: dict[Pattern, Backward] = {}
        self.last_backward: Backward | None = None
        self._lock = threading.Lock()
        self._simplifier = Simplifier()
        history = [trace]
        passes.run(passes.pipeline.each_node, history, self)
        self.history = history[1:]

    def augment(self, forward: Trace) -> Trace:
        self._augmented = augmented_forward(forward, self.wrt)
        return self._augmented.trace

    def simplify(self, forward: Trace) -> Trace:
        """Each backward will share the values that it finds."""
        return simplify(forward, self._simplifier)

    def choose_saved(self, forward: Trace) -> Trace:
        """Writes the usual backward, and makes `forward` return what that needs as well."""
        outputs = [proxy for proxy in forward.outputs if proxy in self._differentiable]
        seeds = {proxy: layout.dense_strides(proxy.shape, proxy.strides) for proxy in outputs}
        emitted = self._differentiate(seeds)
        forward = self._save_for(forward, emitted)
        self.usual_pattern: Pattern = tuple(seeds.get(proxy) for proxy in self.outputs)
        self.backwards[self.usual_pattern] = self._assemble(emitted)
        return forward

    def _differentiate(self, seeds: dict[Proxy, Shape]) -> list[Trace]:
        """The backward as the rules wrote it, and simplified. Both still read the forward's values."""
        forward = self._augmented.trace
        with self.passes.timed("grad"), forward.builder() as builder:
            cotangents = {proxy: proxy.like(strides=strides) for proxy, strides in seeds.items()}
            found = backward(self._augmented, cotangents)
            # Autograd takes a gradient over without a copy only if it has its leaf's layout.
            layouts = {p: layout.dense_strides(p.shape, p.strides) for p in self.wrt if p in found}
            results = [
                prims.alias(lang.with_strides(found[p], layouts[p])) if p in found else None for p in self.wrt
            ]
        labels = {cotangent: f"the cotangent of {proxy.name}" for proxy, cotangent in cotangents.items()}
        raw = Trace([*labels], builder.bound_symbols, (*results,), "grad", "backward", forward.names, labels)
        with self.passes.timed("simplify"):
            return [raw, simplify(raw, self._simplifier)]

    def _save_for(self, forward: Trace, emitted: list[Trace]) -> Trace:
        memory, differentiable = self.memory, self._differentiable
        producers, free = self._simplifier.producers, memory.free.intersection(forward.args)
        # A second derivative needs what the rules asked for, also where simplifying has gone around it.
        asked_for = substitute(residuals_of(emitted[0]), self._simplifier.replacements)
        self._residuals = choose_saved(emitted[1], producers, free, memory.unsaved, asked_for)
        bsyms = computing(forward.bound_symbols, self._residuals, forward.args, producers)
        memory.follow_views(bsyms, forward.outputs)
        with forward.builder() as builder:
            self.saved = [
                prims.copy(p, layout.dense_strides(p.shape, p.strides)) if p in memory.unsaved else p
                for p in self._residuals
            ]
        # Saved intermediates are outputs too, so that they have a history when backward is differentiated.
        known, active = {*forward.args, *forward.outputs}, self._augmented.active
        hidden = {s: p for s, p in zip(self.saved, self._residuals) if p in active and s not in known}
        self.outputs, self._shown = [*forward.outputs, *hidden], len(forward.outputs)
        self._seeded = [hidden.get(proxy, proxy) for proxy in self.outputs]
        self.constant_outputs = [at for at, p in enumerate(forward.outputs) if p not in differentiable]
        bsyms = next_to_producers(bsyms + builder.bound_symbols, len(forward.bound_symbols))
        trace = forward.replace(bound_symbols=bsyms, output=(tuple(self.outputs), tuple(self.saved)))
        return detach_aliases(trace, self.outputs)

    def _assemble(self, emitted: list[Trace]) -> Backward:
        """Makes a function of a backward: it gets the saved tensors, and recomputes the rest near its use."""
        raw, simplified = emitted
        cotangents, late = simplified.args, set(simplified.args)
        with self.passes.timed("rematerialize"), simplified.builder() as builder:
            for saved, residual in zip(self.saved, self._residuals):
                if saved is not residual:
                    prims.alias.emit((lang.with_strides(saved, residual.strides),), {}, residual)
            dependent = []
            for bsym in simplified.bound_symbols:
                if not late.isdisjoint(bsym.inputs):
                    dependent.append(bsym)
                    late.update(bsym.outputs)
            renames = {b.output: b for b in simplified.bound_symbols if b.sym is prims.alias}
            given = [*self._residuals, *cotangents]
            body = computing(dependent, simplified.outputs, given, {**self._simplifier.producers, **renames})
            labels = {**dict.fromkeys(self.saved, "saved"), **simplified.labels}
            bsyms = live_part(builder.bound_symbols + body, simplified.outputs)
            whole = simplified.replace(args=list(labels), bound_symbols=bsyms, labels=labels)
        history: list[Trace] = []
        self.passes.keep(history, "grad", _closed(raw))
        self.passes.keep(history, "simplify", _closed(simplified))
        self.passes.keep(history, "rematerialize", whole)
        return Backward(history, whole)

    def backward_for(self, pattern: Pattern) -> Backward:
        with self._lock:
            if pattern not in self.backwards:
                self.backwards[pattern] = self.new_backward(pattern)
            return self.backwards[pattern]

    def new_backward(self, pattern: Pattern) -> Backward:
        seeds = {proxy: strides for proxy, strides in zip(self._seeded, pattern) if strides is not None}
        return self._assemble(self._differentiate(seeds))

    def _runnable(self, backward: Backward) -> Trace:
        whole, owners = backward.differentiable, []
        # A cotangent may pass through as it is, as in eager mode.
        base, passing = Bases(whole.bound_symbols), set(whole.args[len(self.saved) :])
        for gradient in whole.outputs:
            owners += [] if base(gradient) in passing else [gradient]
            passing.discard(base(gradient))
        return give_own_memory(backward.history[-1], owners, ()).replace(boxed=True)

    def backward_history(self) -> list[Trace]:
        """Of the backward that ran last, or else of the usual one."""
        self.lowered(backward := self.last_backward or self.backwards[self.usual_pattern])
        return backward.history

    def lowered_forward(self) -> Callable[..., Any]:
        """The usual backward's kernels build at the same time."""
        with contextlib.suppress(Exception):  # `lowered` meets it again, if that backward is ever run.
            self.passes.anticipate(self._runnable(self.backwards[self.usual_pattern]))
        return self.passes.lower(self.history, self._shown)

    def lowered(self, backward: Backward) -> Callable[[list[Any]], Any]:
        with self._lock:
            if backward.run is None:
                history = [*backward.history[:-1], self._runnable(backward)]
                try:
                    backward.run = self.passes.lower(history)
                except Exception as error:
                    self.passes.give_up_backward(error)
                    unfused = [drop_gradient_marks(self._runnable(backward))]
                    linked = self.passes.run(self.passes.pipeline.linking, unfused)
                    history[len(backward.history) :], backward.run = [linked], self.passes.callable(linked)
                backward.history = history
            return backward.run


def _closed(trace: Trace) -> Trace:
    """With the forward's values that it reads as arguments."""
    made = {*trace.args, *(proxy for bsym in trace.bound_symbols for proxy in bsym.outputs)}
    residuals = dict.fromkeys(p for bsym in trace.bound_symbols for p in bsym.inputs if p not in made)
    return trace.replace(args=[*residuals, *trace.args])
