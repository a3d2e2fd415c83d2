"""One captured graph, with the copies that keep each call's tensors apart from every other call's.

An input is read where it lies, if it has stayed there so far, and is otherwise copied in. Results are copied
out. Tensors that are only saved for backward are *lent*: the graph does not run again while one is alive.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.collector import collector_paused
from tracecomp.ir import layout
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.torch_internals import copy_each, storage_id, version_of

_one_at_a_time = threading.Lock()


class Roles(NamedTuple):
    """Of a trace's arguments and results, by position."""

    written: Collection[int]
    unused_inputs: Collection[int]
    unused_results: Collection[int]  # attention's seeds, which the trace has on the host
    shown: int  # So many results reach the caller. Those after them are only saved.


class _View(NamedTuple):
    source: int
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int  # from the source's first element
    is_view: bool  # to autograd


@functools.cache
def _capturing_stream(replaying: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS keeps scratch memory for each stream, so graphs that may run at once are captured apart."""
    return torch.cuda.Stream(replaying.device)


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, it neither waits for the device nor empties the allocator's cache."""
    stream = torch.cuda.current_stream(device)
    side = _capturing_stream(stream)
    with _one_at_a_time, collector_paused(), torch.cuda.stream(side), contextlib.ExitStack() as stack:
        side.wait_stream(stream)
        stack.callback(stream.wait_stream, side)
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The first run has shown the trace's.
        with torch.inference_mode(False):  # This makes the tensors that hold the generator's state.
            graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield


def _memory(tensor: Tensor) -> Tensor:
    """`tensor`, or where elements share an address, the run of memory that it shows."""
    if not layout.overlaps_itself(tensor.shape, tensor.stride()):
        return tensor
    return tensor.as_strided((layout.extent(tensor.shape, tensor.stride()),), (1,))


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


class Graph:
    def __init__(
        self,
        run: Callable[[list[Tensor]], Any],
        inputs: Sequence[Tensor],
        moving: Sequence[int],
        roles: Roles,
        device: torch.device,
        pool: Any,
    ) -> None:
        """Captures `run` without running its kernels. It gets copies of the inputs in `moving`."""
        self._moving, self._copied_back = moving, [n for n, at in enumerate(moving) if at in roles.written]
        self.fixed = [at for at in range(len(inputs)) if at not in {*moving, *roles.unused_inputs}]
        self.addresses = [inputs[at].data_ptr() for at in self.fixed]
        self.graph, self.last_use, given = torch.cuda.CUDAGraph(), 0, list(inputs)
        reserved = torch.cuda.memory_reserved(device)
        with torch.inference_mode(False), torch.no_grad():
            for at in moving:
                given[at] = _like(inputs[at])
            self._copies = [_memory(given[at]) for at in moving]
        self._overlapping = [n for n, at in enumerate(moving) if self._copies[n] is not given[at]]
        versions = {at: version_of(given[at]) for at in roles.written}
        with _capturing(self.graph, pool, device):
            result = run(list(given))
        self._bumped = [at for at, before in versions.items() if version_of(given[at]) != before]
        self.bytes = max(torch.cuda.memory_reserved(device) - reserved, 0)
        self._plan_results(result, given, roles)

    def _plan_results(self, result: Any, given: Sequence[Tensor], roles: Roles) -> None:
        """`_result` gets positions in a list of the inputs, what is lent, copied results, and views."""
        tensors = tensors_in(result)
        if not all(map(torch_internals.has_plain_memory, tensors)):
            raise NotImplementedError("a result is sparse, or otherwise more than plain memory")
        unused = {id(tensors[at]) for at in roles.unused_results}
        shown = {storage_id(tensor) for tensor in (*given, *tensors[: roles.shown])}
        known = set(map(id, given))
        distinct = [tensor for tensor in {id(t): t for t in tensors}.values() if id(tensor) not in known]
        lent = [tensor for tensor in distinct if id(tensor) in unused or storage_id(tensor) not in shown]
        self._lent = [torch.zeros((), dtype=t.dtype, device="cpu") if id(t) in unused else t for t in lent]
        self.lent_addresses = {t.data_ptr() for t in self._lent if t.is_cuda and t.numel()}
        values, self._results, self._views = [*given, *lent], list[Tensor](), list[_View]()
        sharing: dict[int, list[Tensor]] = {}
        for tensor in given:
            sharing.setdefault(storage_id(tensor), []).append(tensor)
        known.update(map(id, lent))
        rest = sorted((t for t in distinct if id(t) not in known), key=torch_internals.is_view)
        for tensor in rest:
            if storage_id(tensor) not in sharing:
                count = tensor.untyped_storage().nbytes() // tensor.itemsize
                is_whole = tensor.numel() == count and layout.is_dense(tensor.shape, tensor.stride())
                self._results.append(tensor if is_whole else tensor.as_strided((count,), (1,), 0))
                sharing[storage_id(tensor)] = self._results[-1:]
        values += self._results
        places = {id(tensor): at for at, tensor in enumerate(values)}
        for tensor in (each for each in rest if id(each) not in places):
            base = torch_internals.view_base(tensor)
            source: Any = base if id(base) in places else _holder(tensor, sharing[storage_id(tensor)])
            if source.dtype is not tensor.dtype or tensor.is_conj():
                raise NotImplementedError("its results show one tensor's memory in several ways")
            offset = int(tensor.storage_offset() - source.storage_offset())
            places[id(tensor)], is_view = len(values) + len(self._views), base is not None
            self._views.append(_View(places[id(source)], tensor.shape, tensor.stride(), offset, is_view))
        self._result = map_leaves(Tensor, lambda tensor: places[id(tensor)], result)
        self._storages = [tensor.untyped_storage() for tensor in self._lent if tensor.is_cuda]
        self._idle_counts: list[int] | None = None

    def is_idle(self) -> bool:
        return list(map(torch_internals.use_count, self._storages)) == self._idle_counts

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        if self._idle_counts is None:  # By now the capture's own references are gone.
            self._idle_counts = list(map(torch_internals.use_count, self._storages))
        moving = [inputs[at] for at in self._moving]
        for n in self._overlapping:
            moving[n] = _memory(moving[n])
        if moving:
            copy_each(self._copies, moving)
        self.graph.replay()
        fresh = [_like(tensor) for tensor in self._results]
        if targets := [*fresh, *(moving[n].data for n in self._copied_back)]:
            copy_each(targets, [*self._results, *(self._copies[n] for n in self._copied_back)])
        torch.autograd.graph.increment_version([inputs[at] for at in self._bumped])
        values = [*inputs, *(tensor.data for tensor in self._lent), *fresh]
        for source, shape, strides, offset, is_view in self._views:
            view = values[source].as_strided(shape, strides, values[source].storage_offset() + offset)
            values.append(view if is_view else view.detach())
        return map_leaves(int, values.__getitem__, self._result)


def _holder(view: Tensor, candidates: Sequence[Tensor]) -> Tensor:
    """Inputs that share a storage now need not share one later."""
    start = view.storage_offset()
    holders = (t for t in candidates if 0 <= start - t.storage_offset() < layout.extent(t.shape, t.stride()))
    return next(holders, candidates[0])
