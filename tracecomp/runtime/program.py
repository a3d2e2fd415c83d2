"""Joins a call's compiled nodes, and the operators that torch runs between them, into one function."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tracecomp.ir import BoundSymbol, Effect, Proxy, Scope, Trace
from tracecomp.ir.sizes import Sizes
from tracecomp.ops import prims
from tracecomp.runtime.bridge import Bridge, SymbolicBridge
from tracecomp.runtime.contexts import within
from tracecomp.runtime.node import Memory, Node
from tracecomp.runtime.observe import Subroutine
from tracecomp.runtime.passes import Passes
from tracecomp.transforms.ownership import Bases, detach_aliases
from tracecomp.transforms.segments import Dataflow, Segment, boundaries, split


@dataclass
class Part:
    segment: Segment
    inputs: list[Proxy]
    outputs: list[Proxy]
    history: list[Trace]  # empty if torch runs it
    node: Node | None = None
    scope: Scope | None = None  # the one it runs in, once linked


class Program:
    """Plans at once, and builds kernels only in `link`."""

    def __init__(
        self, flow: Dataflow, cuts: Collection[int], unsaved: Collection[Proxy], passes: Passes, no_grad: bool
    ) -> None:
        self.flow, self.passes = flow, passes
        self.needs_no_grad = not no_grad  # Some argument requires grad, and grad mode will be on.
        trace, segments = flow.trace, split(flow, cuts)
        self._places = {proxy: place for place, proxy in enumerate((*trace.args, *trace.outputs))}
        base = Bases(trace.bound_symbols)
        overwritten = {base(bsym.args[0]) for bsym in trace.bound_symbols if bsym.sym is prims.copy_}
        owners = {proxy for proxy in trace.outputs if proxy not in flow.views}
        self.memory = Memory(owners, overwritten, set(unsaved), set(trace.args).difference(unsaved))
        ends = boundaries([segment.bound_symbols for segment in segments], trace.outputs)
        self.parts = [self._plan(segment, *end) for segment, end in zip(segments, ends)]

    @property
    def nodes(self) -> list[Node]:
        return [part.node for part in self.parts if part.node is not None]

    @property
    def saved(self) -> tuple[Proxy, ...]:
        return tuple(dict.fromkeys(proxy for node in self.nodes for proxy in node.saved))

    @property
    def guards_after_saving(self) -> bool:
        """Whether a guard can fail when a pack hook has already been called."""
        later = itertools.dropwhile(lambda part: not (part.node or part.segment.by_torch), self.parts)
        bsyms = (bsym for part in itertools.islice(later, 1, None) for bsym in part.segment.bound_symbols)
        return bool(self.flow.reaches) and any(Effect.GUARDS in bsym.effects for bsym in bsyms)

    def _plan(self, segment: Segment, inputs: list[Proxy], outputs: list[Proxy]) -> Part:
        if segment.by_torch:
            self.memory.follow_views(segment.bound_symbols, ())
            return Part(segment, inputs, outputs, [])
        inputs.sort(key=lambda proxy: (proxy not in segment.wrt, self._places.get(proxy, len(self._places))))
        outputs.sort(key=lambda proxy: self._places.get(proxy, len(self._places)))
        trace = self.flow.trace.replace(args=inputs, bound_symbols=segment.bound_symbols, function="forward")
        history = [trace.replace(output=tuple(outputs))]
        if segment.reaches:
            node = Node(history[0], inputs[: len(segment.wrt)], self.flow.reaches, self.memory, self.passes)
            return Part(segment, inputs, outputs, node.history, node)
        self.passes.run(self.passes.pipeline.each_plain_part, history, self)
        return Part(segment, inputs, outputs, history[1:])

    def hide_history(self, trace: Trace) -> Trace:
        """Views made under no_grad would still claim to require grad."""
        return detach_aliases(trace, trace.outputs) if self.needs_no_grad else trace

    def link(self, recomputed: dict[int, Scope] | None = None) -> Trace:
        """Builds the parts, and gives the trace that calls them. `recomputed` gives stages a scope."""
        scopes, trace, sizes = recomputed or {}, self.flow.trace, self.passes.sizes
        calls = [self._call(part, place) for place, part in enumerate(self.parts)]
        for part in self.parts:
            added = scopes.get(part.segment.stage) if _can_run_twice(part) else None
            part.scope = added or part.segment.scope
        runs = itertools.groupby(zip(self.parts, calls), lambda pair: pair[0].scope)
        groups = [(scope, [call for _, call in run]) for scope, run in runs]
        bsyms, ends = [], boundaries([group for _, group in groups], trace.outputs)
        for (scope, group), (inputs, outputs) in zip(groups, ends):
            if scope is None:
                bsyms += group
                continue
            block = self._linked(Trace(inputs, group, tuple(outputs), function="block", names=trace.names))
            changing = [proxy in self.memory.unsaved for proxy in inputs] if scope in scopes.values() else []
            fn = functools.partial(_run_block, scope, sizes, changing, self.passes.callable(block))
            sym = Subroutine(scope.name, fn, effects=Effect.GUARDS, exact_strides=True, callee=block)
            bsyms.append(BoundSymbol(sym, inputs, {}, tuple(outputs)))
        return self._linked(trace.replace(bound_symbols=bsyms))

    def _linked(self, trace: Trace) -> Trace:
        return self.passes.run(self.passes.pipeline.linking, [trace]).replace(name="link")

    def callable(self, linked: Trace) -> Callable[..., Any]:
        """Where `linked` only passes its arguments on, this is the function that it calls."""
        if len(linked.bound_symbols) != 1 or not _is_whole(linked.bound_symbols[0], linked):
            return self.passes.callable(linked)
        fn, sizes = linked.bound_symbols[0].sym.fn, linked.sizes
        return fn if sizes is None else lambda *inputs: sizes.call_with(inputs[-1], fn, *inputs[:-1])

    def _call(self, part: Part, place: int) -> BoundSymbol:
        if part.segment.by_torch:
            return part.segment.bound_symbols[0]
        fn: Callable[..., Any]
        if part.node is not None:
            again, sizes = functools.partial(_compile_again, self.passes), self.passes.sizes
            fn = Bridge(part.node, again) if sizes is None else SymbolicBridge(part.node, again, sizes)
            name, hidden = f"node{place}", [None] * (len(part.node.outputs) - len(part.outputs))
        else:
            fn, name, hidden = self.passes.lower(part.history), f"part{place}", []
            fn = functools.partial(within, torch.no_grad, fn) if self.needs_no_grad else fn
        guarded = any(Effect.GUARDS in bsym.effects for bsym in part.segment.bound_symbols)
        effects = Effect.GUARDS if guarded else Effect.NONE
        sym = Subroutine(name, fn, effects=effects, exact_strides=True, callee=part.history[-1])
        return BoundSymbol(sym, part.inputs, {}, (*part.outputs, *hidden))


def _can_run_twice(part: Part) -> bool:
    """Writes, and views of the caller's tensors, have to be made once and on the tensors themselves."""
    bsyms = part.segment.bound_symbols
    once = Effect.WRITES | Effect.PYTHON
    return not any(b.effects & once or (part.segment.by_torch and b.sym.aliases) for b in bsyms)


def _run_block(scope: Scope, sizes: Sizes | None, changing: list[bool], block: Any, *tensors: Any) -> Any:
    """Backward may run it again, when other sizes are current and `changing` inputs have been written to."""
    if changing:
        tensors = tuple([prims.run_copy(t, t.stride()) if flag else t for t, flag in zip(tensors, changing)])
    if sizes is not None:
        block = functools.partial(sizes.call_with, sizes.current.values, block)
    return scope.run(block, *tensors)


def _is_whole(call: BoundSymbol, trace: Trace) -> bool:
    """The one part takes the trace's arguments and returns its results, in the same order."""
    if not isinstance(call.sym, Subroutine):
        return False
    pairs = ((call.args, trace.args), (call.output[: len(trace.output)], trace.output))
    return all(list(map(id, ours)) == list(map(id, theirs)) for ours, theirs in pairs)


def _compile_again(passes: Passes, trace: Trace, wrt: Sequence[Proxy]) -> Callable[..., Any]:
    """A backward under create_graph is one more forward to differentiate."""
    trace = trace.replace(output=(*trace.output,))
    program = Program(Dataflow.of(trace, wrt, ()), (), (), passes, no_grad=False)
    run = program.callable(program.link())
    return lambda *tensors: run(*tensors)[: len(trace.output)]
