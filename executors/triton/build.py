"""Compiles launches with Triton, several at a time. Triton keeps the binaries in its own cache on disk."""

import functools
import hashlib
import linecache
import os
import sys
import time
import types
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import triton
from triton.compiler import ASTSource, CompilationError

from tracecomp.executors.fusion.loop_ir import Role
from tracecomp.executors.triton.generator import ALIGNMENT, Launch

_OPTIONS = {
    "enable_fp_fusion": False,  # Eager mode rounds a product before it adds to it,
    "enable_reflect_ftz": False,  # and keeps subnormal numbers.
    "sanitize_overflow": False,  # Integers wrap around, in kernels with assertions too.
    "num_stages": 1,
}


class Binary(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    built: bool  # whether the compiler ran, rather than a cache answering


@functools.cache
def load(source: str) -> types.ModuleType:
    """Triton reads a kernel's text back through `inspect`, which finds it in `linecache`."""
    name = f"tracecomp_kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    filename = f"<{name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, filename, "exec"), vars(module))
    return module


def options_of(launch: Launch) -> dict[str, Any]:
    return _OPTIONS | {"num_warps": launch.warps, "debug": launch.has_checks}


def compile_launch(launch: Launch, target: Any, misaligned: frozenset[int] = frozenset()) -> Binary:
    """`misaligned` lists the places of the pointers that are no multiple of ALIGNMENT."""
    divisible = [b.role is not Role.NUMBER and n not in misaligned for n, b in enumerate(launch.buffers)]
    divisible += launch.divisible
    hints = {(place,): [["tt.divisibility", ALIGNMENT]] for place, holds in enumerate(divisible) if holds}
    source = ASTSource(getattr(load(launch.source), launch.name), launch.signature, {}, hints)
    start = time.time()
    for tries_left in (2, 1, 0):
        try:
            kernel = triton.compile(source, target=target, options=options_of(launch))
            break
        # In some releases of Python, `ast.parse` fails if another thread interrupts it. Triton may wrap that.
        except (SystemError, CompilationError):
            if not tries_left:
                raise
    return Binary(kernel, any(os.path.getmtime(path) >= start for path in kernel.metadata_group.values()))


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), thread_name_prefix="tracecomp-triton")


def submit(launch: Launch, target: Any) -> Future[Binary]:
    load(launch.source)
    return _pool(os.getpid()).submit(compile_launch, launch, target)
