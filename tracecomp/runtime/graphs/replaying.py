"""Decides, for each run of a trace, whether to replay a graph, to capture one, or to do without.

A replay repeats the kernels, and nothing that the host did, so some steps keep a trace out of any graph.
"""

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.executors.base import ClaimLog, logger
from tracecomp.executors.foreign import is_foreign
from tracecomp.ir import BoundSymbol, Effect, Trace
from tracecomp.ir.sizes import Sizes
from tracecomp.ops import attention, prims
from tracecomp.runtime.graphs.graph import Graph, Roles
from tracecomp.runtime.observe import does_work, rerouted
from tracecomp.transforms.ownership import Bases

MAX_GRAPHS = 8  # for one trace
MEMORY_SHARE = 0.5  # of a device. A function whose graphs hold more captures no more.
STALE_AFTER = 128  # runs of each trace without a replay. Such a graph gives way to a new one.
_MAX_SITUATIONS = 256
_PARAMETER_MOVES = 2  # A weight is large, so it may move so often before each replay copies it.
_BYTES_PER_LAUNCH = 4 << 20  # Copying this much takes about as long as a launch.
_ONLY_LAUNCH = ("aten", "prims", "lang", "kernels", "boundary", "on_copies")  # modules of symbols
# These keep a seed on the host, or on the device while captured. Without dropout, nothing reads it.
_DROPOUT_PLACES = {attention.efficient: 5, attention.efficient_backward: 9}


@dataclass(eq=False)
class _Situation:
    """Runs with the same sizes, numbers, settings, stream and thread. They differ only in their tensors."""

    addresses: Sequence[int]  # of the inputs, in the last run that found no graph
    moves: collections.Counter[int] = field(default_factory=collections.Counter)
    graphs: list[Graph] = field(default_factory=list)


class Graphed:
    """Stands for `run`, the function of `trace`. `shown` counts the results that are not merely saved."""

    def __init__(
        self, trace: Trace, run: Callable[..., Any], shown: int | None, sizes: Sizes | None, log: ClaimLog
    ) -> None:
        self.name, self.obstacle = trace.function, _obstacle_in(trace)
        self.outcomes = collections.Counter[str]()  # "" for a replay, or else why there was none
        self._run, self._trace, self._sizes, self._log = run, trace, sizes, log
        self._situations: dict[tuple[Any, ...], _Situation] = {}
        self._runs = 0
        steps = [step for bsym in trace.bound_symbols for step in bsym.leaves()]
        base, self._launches = Bases(steps), sum(map(does_work, trace.bound_symbols))
        written = {base(step.args[0]) for step in steps if step.sym is prims.copy_}
        given = set(trace.args)
        self._roles = Roles(
            [at for at, proxy in enumerate(trace.args) if proxy in written],
            {at for at, proxy in enumerate(trace.args) if proxy.device.type != "cuda"},
            [at for at, p in enumerate(trace.outputs) if p.device.type != "cuda" and base(p) not in given],
            len(trace.outputs) if shown is None else shown,
        )
        self._lends = self._roles.shown < len(trace.outputs)
        proxies = (proxy for step in steps if does_work(step) for proxy in (*step.inputs, *step.outputs))
        self._device: Any = next((proxy.device for proxy in proxies if proxy.device.type == "cuda"), None)
        log.graphed[self] = None

    def for_export(self) -> Callable[..., Any]:
        return self._run

    @property
    def graphs(self) -> list[Graph]:
        return [graph for situation in list(self._situations.values()) for graph in situation.graphs]

    def __call__(self, *args: Any) -> Any:
        self._runs += 1
        if reason := self.obstacle or self._hindrance():
            return self._without_graph(reason, args)
        inputs = args[0] if self._trace.boxed else args
        addresses = [tensor.data_ptr() for tensor in inputs]
        key = (
            (torch_internals.current_cuda_stream(self._device.index), threading.get_ident()),
            self._sizes and repr(self._sizes.current.values),
            torch_internals.kernel_settings(),
        )
        situation = self._situations.get(key)
        for graph in situation.graphs if situation else ():
            if [addresses[at] for at in graph.fixed] == graph.addresses and graph.is_idle():
                return self._replay(graph, inputs)
        if situation is None:
            idle = [each for each, known in list(self._situations.items()) if not known.graphs]
            for each in idle[:-_MAX_SITUATIONS]:
                self._situations.pop(each, None)
            self._situations[key] = _Situation(addresses)
            # This run also warms up the libraries, which cannot start inside a capture.
            return self._without_graph("it is the first with its sizes and numbers", args)
        made = self._capture(situation, key[0], inputs, addresses)
        return self._without_graph(made, args) if isinstance(made, str) else self._replay(made, inputs)

    def _hindrance(self) -> str | None:
        if self._log.observers:
            return "check or profile watches each step"
        if torch.cuda.is_current_stream_capturing():
            return "the caller is capturing a graph of its own"
        if self._lends and torch_internals.top_saved_tensor_hooks():
            return "saved-tensor hooks, such as a checkpoint's, decide what stays in memory"
        return None

    def _without_graph(self, reason: str, args: Sequence[Any]) -> Any:
        self.outcomes[reason] += 1
        return self._run(*args)

    def _replay(self, graph: Graph, inputs: Any) -> Any:
        self.outcomes[""] += 1
        graph.last_use, result = self._runs, graph.replay(inputs)
        if self._trace.boxed:
            inputs.clear()
        return result

    def _capture(
        self, situation: _Situation, queue: Hashable, inputs: Sequence[Tensor], addresses: Sequence[int]
    ) -> Graph | str:
        family = list(self._log.graphed)
        lent = {address for part in family for graph in part.graphs for address in graph.lent_addresses}
        moves = situation.moves
        moves.update(at for at, pair in enumerate(zip(situation.addresses, addresses)) if len(set(pair)) > 1)
        situation.addresses = addresses
        # A backward has a graph for each of its forward's. One that reads other memory will not fit again.
        fitting = [
            graph
            for graph in situation.graphs
            if all(old in lent or old == addresses[at] for at, old in zip(graph.fixed, graph.addresses))
        ]
        count, situation.graphs = len(self.graphs), fitting
        moving = [
            at
            for at, tensor in enumerate(inputs)
            if moves[at] > _PARAMETER_MOVES * isinstance(tensor, torch.nn.Parameter)
            and addresses[at] not in lent
            and at not in self._roles.unused_inputs
        ]
        if sum(inputs[at].nbytes for at in moving) > self._launches * _BYTES_PER_LAUNCH:
            return "copying its inputs would take longer than its launches"
        if self._lack_of_room(family):
            for each in list(self._situations.values()):
                each.graphs = [graph for graph in each.graphs if self._runs - graph.last_use <= STALE_AFTER]
        if len(self.graphs) < count:
            torch.cuda.empty_cache()  # Only this returns a graph's memory.
        if reason := self._lack_of_room(family):
            return reason
        # Graphs that lend nothing have no live memory between replays, so those that take turns share it.
        neighbours = [g for key, s in list(self._situations.items()) if key[0] == queue for g in s.graphs]
        pool = None if self._lends else next((graph.graph.pool() for graph in neighbours), None)
        try:
            graph = Graph(_refusing_syncs(self._trace), inputs, moving, self._roles, self._device, pool)
        except Exception as error:
            logger.debug("capturing failed", exc_info=True)
            message = str(error).partition("\n")[0]
            self.obstacle = f"capturing it raised {type(error).__name__}: {message}"
            return self.obstacle
        situation.graphs = sorted([*situation.graphs, graph], key=lambda each: -len(each.fixed))
        return graph

    def _lack_of_room(self, family: Sequence["Graphed"]) -> str | None:
        if len(self.graphs) >= MAX_GRAPHS:
            return f"it has {MAX_GRAPHS} graphs already, for other sizes or with their saved tensors in use"
        held = sum(graph.bytes for each in family for graph in each.graphs)
        if held > MEMORY_SHARE * torch.cuda.get_device_properties(self._device).total_memory:
            return f"the function's graphs hold {MEMORY_SHARE:.0%} of the device's memory"
        return None


def _obstacle_in(trace: Trace) -> str | None:
    steps = [bsym for bsym in trace.bound_symbols if does_work(bsym) or bsym.effects]
    for bsym in steps:
        if reason := _obstacle(bsym):
            return f"{_named(bsym)} {reason}"
    devices = {p.device for bsym in steps for p in (*bsym.inputs, *bsym.outputs) if p.device.type == "cuda"}
    return None if len(devices) == 1 else f"it launches kernels on {len(devices)} CUDA devices"


def _obstacle(bsym: BoundSymbol) -> str | None:
    sym = bsym.sym
    if Effect.GUARDS in bsym.effects:
        return "reads a tensor's value on the host"
    if is_foreign(sym.executor) if sym.executor is not None else sym.module not in _ONLY_LAUNCH:
        return "may do more than launch kernels"
    writers = (step.sym for step in bsym.leaves() if Effect.WRITES in step.effects)
    if any(writer is not prims.copy_ and not writer.aliases for writer in writers):
        return "has an effect on the host"
    if any(isinstance(arg, torch.Generator) for arg in (*bsym.args, *bsym.kwargs.values())):
        return "draws from a generator other than the default one"
    if sym in _DROPOUT_PLACES:
        dropout = bsym.args[_DROPOUT_PLACES[sym] :][:1]
        return "keeps the seed of its dropout on the host" if any(p != 0 for p in dropout) else None
    if any(proxy.device.type != "cuda" for proxy in (*bsym.inputs, *bsym.outputs)):
        return "uses a tensor that is not on a CUDA device"
    return None


def _refusing_syncs(trace: Trace) -> Callable[[list[torch.Tensor]], Any]:
    """The function to capture. A sync would spoil the capture and the generator, so torch raises before one.

    Draws are exempt: the first one in a capture waits for another stream, which is allowed.
    """

    def run(bsym: BoundSymbol, /, *args: Any, **kwargs: Any) -> Any:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return bsym.sym.fn(*args, **kwargs)
        except RuntimeError as error:
            raise RuntimeError(f"{_named(bsym)}: {error}") from error
        finally:
            torch.cuda.set_sync_debug_mode(before)

    guarded = rerouted(trace, run, lambda b: b.sym.executor is None and Effect.RANDOM not in b.effects)
    return guarded.replace(boxed=True).python_callable()


def _named(bsym: BoundSymbol) -> str:
    return f"{bsym.sym} ({bsym.source})" if bsym.source else str(bsym.sym)
