"""Turns C sources into loaded libraries: in parallel, once each, and through the disk cache.

`submit(source)` starts a build and returns a future; `build(sources)` waits for many. Either gives, for each
source, a `Library` or a `BuildError` (returned, not raised). Sources that wait at the same time share a
compiler run, so submit all that are known before waiting for any.

The cache holds each library under the hash of its contents, and for each source a link: the library's name
and the suffix that the source's symbols have in it.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tracecomp.executors import cache
from tracecomp.executors.cpu import merging, toolchain
from tracecomp.executors.cpu.toolchain import BuildError, Toolchain
from tracecomp.executors.portable import CSource, Rebuilt, exported_as

__all__ = ["BuildError", "Library", "build", "builder_of", "submit", "submit_file"]

_SECTION = "cpu"


class _Symbols(ctypes.CDLL):
    """One source's functions, under the names that the source gave them."""

    def __init__(self, library: ctypes.CDLL, suffix: str, source: str) -> None:
        self._suffix, self._source = suffix, source
        super().__init__(library._name, handle=library._handle)

    def __getitem__(self, name: str) -> Any:
        function = super().__getitem__(name + self._suffix)
        return exported_as(
            function, lambda: Rebuilt(_declared, (self, name, function.argtypes, function.restype))
        )

    def for_export(self) -> Rebuilt:
        return Rebuilt(_connected, (CSource(self._source),))


def _declared(library: ctypes.CDLL, name: str, argtypes: Any, restype: Any) -> Any:
    function = library[name]
    function.argtypes, function.restype = argtypes, restype
    return function


@dataclass(frozen=True)
class Library:
    handle: ctypes.CDLL
    built: bool  # whether this request ran the compiler, rather than finding the library in memory or on disk


def submit(source: str) -> Future[Library | BuildError]:
    return _submit_all([source])[0]


def submit_file(name: str) -> Future[Library | BuildError]:
    """One of the C files in this package."""
    return submit((toolchain.HEADER_FOLDER / name).read_text(encoding="utf-8"))


def builder_of(name: str) -> Any:
    """A cached function that starts `submit_file(name)`. Unlike that, it can be exported."""
    start = functools.cache(functools.partial(submit_file, name))
    return exported_as(start, lambda: functools.partial(_as_it_is, start()))


def _as_it_is(future: Future[Library | BuildError]) -> Future[Library | BuildError]:
    return future


def build(sources: Sequence[str]) -> list[Library | BuildError]:
    return [future.result() for future in _submit_all(sources)]


def _submit_all(sources: Sequence[str]) -> list[Future[Library | BuildError]]:
    futures: list[Future[Library | BuildError]] = [Future() for _ in sources]
    with _queue.changed:  # Workers see all of the sources or none, and so can share them out evenly.
        for source, future in zip(sources, futures):
            future.set_running_or_notify_cancel()
            try:
                tools = toolchain.current()
            except BuildError as error:
                future.set_result(error)
                continue
            key = cache.key(source, tools.fingerprint)
            if handle := _find(key, source):
                future.set_result(Library(handle, built=False))
            else:
                _queue.add(_Job(key, source, tools, merging.prelude(source), [future]))
    return futures


# ---- Loading ----


class _Runtime(ctypes.Structure):
    """`struct runtime` of vector.h."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("fork_join", "thread_index", "team_size", "max_threads")]


def _torch_runtime() -> _Runtime:
    """Torch's OpenMP runtime and `at::get_num_threads`. Without them kernels run serially."""
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "_ZN2at15get_num_threadsEv")
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        runtime = _Runtime(*(ctypes.cast(library[name], ctypes.c_void_p) for name in names))
    except (OSError, AttributeError):
        return _Runtime()
    # libgomp would wait for ever for threads that the child does not have.
    os.register_at_fork(after_in_child=lambda: setattr(runtime, "fork_join", None))
    return runtime


_runtime = _torch_runtime()
_loaded: dict[str, ctypes.CDLL] = {}


def _connected(library: ctypes.CDLL) -> ctypes.CDLL:
    with contextlib.suppress(ValueError):  # The source did not include vector.h.
        ctypes.c_void_p.in_dll(library, "tracecomp_runtime").value = ctypes.addressof(_runtime)
    return library


def _load(name: str, path: Path) -> None:
    _loaded[name] = _connected(ctypes.CDLL(str(path)))


def _find(key: str, source: str) -> ctypes.CDLL | None:
    if (link := cache.read(_SECTION, f"{key}.link")) is None:
        return None
    name, _, suffix = link.decode().partition(" ")
    if name not in _loaded and (path := cache.find(_SECTION, name)):
        with contextlib.suppress(OSError):  # Evicted just now, or the folder is mounted noexec.
            _load(name, path)
    return _Symbols(_loaded[name], suffix, source) if name in _loaded else None


# ---- Building ----


@dataclass
class _Job:
    key: str
    source: str
    tools: Toolchain
    prelude: str
    futures: list[Future[Library | BuildError]]
    started: bool = False


def _build_together(jobs: list[_Job]) -> list[ctypes.CDLL]:
    if len(jobs) == 1:
        suffixes, source = [""], jobs[0].source
    else:
        suffixes = [f"_{job.key[:12]}" for job in jobs]
        source = merging.merge({suffix: job.source for suffix, job in zip(suffixes, jobs)})
    with tempfile.TemporaryDirectory(prefix="tracecomp-") as scratch:
        output = Path(scratch, "kernel.so")
        jobs[0].tools.compile(source, output)
        data = output.read_bytes()
        name = f"{cache.key(hashlib.sha256(data).hexdigest())}.so"
        if name not in _loaded:
            _load_new(name, output)
    cache.store(_SECTION, name, data)
    for job, suffix in zip(jobs, suffixes):
        cache.store(_SECTION, f"{job.key}.link", f"{name} {suffix}".encode())
    return [_Symbols(_loaded[name], suffix, job.source) for job, suffix in zip(jobs, suffixes)]


def _load_new(name: str, path: Path) -> None:
    try:
        _load(name, path)
    except OSError:  # The temporary folder may be mounted noexec.
        _load(name, cache.store(_SECTION, name, path.read_bytes()))


def _build_batch(jobs: list[_Job]) -> Sequence[ctypes.CDLL | BuildError]:
    """Halves a batch that fails, so that one bad source costs the others nothing but time."""
    if _queue.closed:
        return [BuildError("the process is exiting")] * len(jobs)
    try:
        return _build_together(jobs)
    except Exception as error:
        if len(jobs) == 1:
            return [error if isinstance(error, BuildError) else BuildError(f"cannot build a kernel: {error}")]
    middle = len(jobs) // 2
    return [*_build_batch(jobs[:middle]), *_build_batch(jobs[middle:])]


class _Queue:
    """Unfinished jobs, and up to one worker thread a core. A worker ends when no job is waiting."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.closed = False
        self._jobs: dict[str, _Job] = {}
        self._workers = 0

    def add(self, job: _Job) -> None:
        """The caller holds `changed`."""
        if job.key in self._jobs:
            self._jobs[job.key].futures += job.futures
            return
        # Threads count themselves in, and start first, so that no interrupt leaves a job without a worker.
        if self._workers < _cores() and sum(not other.started for other in self._jobs.values()) < _cores():
            threading.Thread(target=self._work, name="tracecomp-build", daemon=True).start()
        self._jobs[job.key] = job

    def hold_when_idle(self) -> None:
        self.changed.acquire()
        self.changed.wait_for(lambda: not self._jobs)

    def close(self) -> None:
        with self.changed:
            self.closed = True
            while self._jobs:
                toolchain.kill_compilers()
                self.changed.wait(0.02)

    def _work(self) -> None:
        with self.changed:
            if self._workers >= _cores():
                return
            self._workers += 1
        while jobs := self._take():
            results = _build_batch(jobs)
            with self.changed:
                for job in jobs:
                    del self._jobs[job.key]
                self.changed.notify_all()
                for job, result in zip(jobs, results):
                    for index, future in enumerate(job.futures):
                        future.set_result(
                            result if isinstance(result, BuildError) else Library(result, index == 0)
                        )

    def _take(self) -> list[_Job]:
        """One core's share of the unfinished work. With none left, the calling worker is counted out."""
        with self.changed:
            share = sum(len(job.source) for job in self._jobs.values()) / _cores()
            batch: list[_Job] = []
            for job in self._jobs.values():
                if job.started or (batch and (job.tools, job.prelude) != (batch[0].tools, batch[0].prelude)):
                    continue
                job.started = True
                batch.append(job)
                share -= len(job.source)
                if share <= 0:
                    break
            if not batch:
                self._workers -= 1
            return batch


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _after_fork_in_child() -> None:
    global _queue
    _queue = _Queue()


_queue = _Queue()
# A fork waits for running builds: the child would inherit their futures but not their threads.
os.register_at_fork(
    before=lambda: _queue.hold_when_idle(),
    after_in_parent=lambda: _queue.changed.release(),
    after_in_child=_after_fork_in_child,
)
atexit.register(lambda: _queue.close())
