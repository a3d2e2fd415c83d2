"""Turns C sources into loaded libraries: in parallel, once each, and through the disk cache.

`submit(source)` starts a build and returns a future; `build(sources)` waits for many. Either gives, for each
source, a `Library` or a `BuildError` (returned, not raised).
"""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from tracecomp.executors import cache

HEADER_FOLDER = Path(__file__).parent
FLAGS = (
    "-O2",
    "-march=native",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fPIC",
    "-shared",
    "-nostdlib",
    "-pipe",
    "-Wno-psabi",
    "-Werror=implicit-function-declaration",
)


class BuildError(Exception):
    """A kernel could not be built or loaded. The message says why."""


@dataclass(frozen=True)
class Library:
    handle: ctypes.CDLL
    built: bool  # whether this request ran the compiler, rather than finding the library in memory or on disk


class _Runtime(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("fork_join", "thread_index", "team_size", "max_threads")]


_runtime = _Runtime()
_torch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
for _field, _symbol in zip(
    _Runtime._fields_,
    ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "_ZN2at15get_num_threadsEv"),
):
    setattr(_runtime, _field[0], ctypes.cast(_torch[_symbol], ctypes.c_void_p))
_pool = ThreadPoolExecutor(2)


def _make(source: str) -> Library | BuildError:
    headers = [path.read_text() for path in sorted(HEADER_FOLDER.glob("*.h"))]
    name = cache.key(source, *headers, *FLAGS) + ".so"
    path = cache.find("cpu", name)
    built = path is None
    if path is None:
        with tempfile.TemporaryDirectory() as scratch:
            command = ["cc", *FLAGS, "-I", str(HEADER_FOLDER), "-x", "c", "-", "-o", f"{scratch}/k.so"]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                return BuildError(done.stderr)
            path = cache.store("cpu", name, Path(scratch, "k.so").read_bytes())
    handle = ctypes.CDLL(str(path))
    ctypes.c_void_p.in_dll(handle, "tracecomp_runtime").value = ctypes.addressof(_runtime)
    return Library(handle, built)


def submit(source: str) -> Future[Library | BuildError]:
    return _pool.submit(_make, source)


def build(sources: Sequence[str]) -> list[Library | BuildError]:
    return [future.result() for future in [submit(source) for source in sources]]
