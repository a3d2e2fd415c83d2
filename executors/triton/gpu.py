"""Runs compiled launches on a GPU. Nothing here waits for the device, so CUDA graphs can capture it."""

from __future__ import annotations

import ctypes
import functools
import inspect
import re
import struct
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import torch
import triton
import triton.testing
from triton.runtime import driver

from tracecomp.executors.portable import TritonSource, exported_as
from tracecomp.executors.triton import build, functions
from tracecomp.executors.triton.device import Device, Runner
from tracecomp.executors.triton.generator import ALIGNMENT, Launch
from tracecomp.ir.printer import define
from tracecomp.ir.sizes import is_symbolic
from tracecomp.ops import prims

# CUlaunchConfig: the grid's width; the rest of the grid, the block and shared memory; the stream.
_CONFIG = "I24sP16x"
_SLOTS = {"i32": "i4x", "i64": "q", "fp64": "d"}  # Each argument takes 8 bytes.
_SCRATCH_POINTERS = 2  # Triton's compiler appends these to every kernel's arguments.


class _Frame(threading.local):
    """The memory that `cuLaunchKernelEx` reads: a CUlaunchConfig, the arguments, and their addresses."""

    def __init__(self, count: int) -> None:
        first, count = struct.calcsize(_CONFIG) // 8, count + _SCRATCH_POINTERS
        memory = (ctypes.c_uint64 * (first + count))()
        addresses = (ctypes.c_void_p * count)(
            *(ctypes.addressof(memory) + 8 * (first + n) for n in range(count))
        )
        self.parts = memoryview(memory).cast("B"), ctypes.byref(memory), ctypes.byref(addresses)


@functools.cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _standing_alone(source: str) -> str:
    """With the device functions in the same file."""
    own = inspect.getsource(functions).replace("prims.RANDOM_MIXERS", repr(prims.RANDOM_MIXERS))
    return re.sub(r"(?m)^from tracecomp.*\n|\bfn\.", "", f"{own}\n\n{source}")


def _exported_runner(launch: Launch) -> Callable[..., None]:
    kernel: Any = TritonSource(_standing_alone(launch.source), launch.name)
    numbers, options = launch.numbers, build.options_of(launch)

    def run(*arguments: Any) -> None:
        programs, *sizes = numbers()
        kernel[(programs,)](*arguments, *sizes, **options)

    return run


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"{torch.cuda.get_device_name(index)}, Triton {triton.__version__}"
        with torch.cuda.device(index):
            self.target = driver.active.get_current_target()
        self._builds: dict[Hashable, Future[build.Binary]] = {}  # under way; batches share their kernels

    def start(self, launch: Launch) -> Callable[[], Runner]:
        key = launch.source, launch.warps, (*launch.signature.values(), *launch.divisible)
        is_first = key not in self._builds
        future = self._builds[key] = self._builds.get(key) or build.submit(launch, self.target)

        def finish() -> Runner:
            self._builds.pop(key, None)
            binary = future.result()
            run = exported_as(self._runner(launch, binary.kernel), lambda: _exported_runner(launch))
            return Runner(run, binary.built and is_first)

        return finish

    def _runner(self, launch: Launch, kernel: Any) -> Callable[..., None]:
        """Triton's own launcher takes several times as long, so it serves only the unusual calls."""
        index, numbers = self.index, launch.numbers
        names = list(launch.signature)[: len(launch.buffers)]
        pointers = [place for place, name in enumerate(names) if launch.signature[name].startswith("*")]
        with torch.cuda.device(index):
            kernel[1, 1, 1]  # This loads the binary. One that cannot load has to fail now.

        @functools.cache
        def variant(misaligned: frozenset[int]) -> Any:
            return build.compile_launch(launch, self.target, misaligned).kernel if misaligned else kernel

        def through_triton(*arguments: Any) -> None:
            programs, *sizes = numbers()
            misaligned = frozenset(place for place in pointers if arguments[place] % ALIGNMENT)
            with torch.cuda.device(index):
                variant(misaligned)[programs, 1, 1](*arguments, *sizes)

        block = struct.pack("6I", 1, 1, launch.warps * self.target.warp_size, 1, 1, kernel.metadata.shared)
        layout = struct.Struct(_CONFIG + "".join(_SLOTS.get(kind, "P") for kind in launch.signature.values()))
        needs_scratch = kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size
        sizes = ", ".join(["programs", *launch.sizes])
        is_static = not any(map(is_symbolic, (launch.programs, *launch.sizes.values())))
        lines = [
            f"def run({', '.join(names)}):",
            *(f"{names[place]} = {names[place]}.data_ptr()" for place in pointers),
            f"{sizes}, = {tuple(numbers()) if is_static else 'numbers()'}",
            "memory, config, arguments = frames.parts",
            f"pack(memory, 0, programs, {block!r}, stream({index}), {', '.join(launch.signature)})",
            f"misaligned = ({' | '.join(names[place] for place in pointers) or 0}) % {ALIGNMENT}",
            # The driver refuses a thread that has no context yet. Triton makes one, or reports the error.
            f"if misaligned or {'True' if needs_scratch else 'launch(config, function, arguments, None)'}:",
            f"    through_triton({', '.join(names)})",
        ]
        namespace = {
            **{"numbers": numbers, "frames": _Frame(len(launch.signature)), "pack": layout.pack_into},
            **{"stream": driver.active.get_current_stream, "through_triton": through_triton},
            **{"launch": _libcuda().cuLaunchKernelEx, "function": ctypes.c_void_p(kernel.function)},
        }
        return define("run", "\n    ".join(lines), namespace)

    def can_time(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def seconds(self, run: Callable[[], object]) -> float:
        with torch.cuda.device(self.index):
            return triton.testing.do_bench(run, warmup=5, rep=25, return_mode="median") / 1000
