"""What can be known of a kernel without running it: its traffic, its registers and the width of its loads."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from tracecomp.executors.base import ClaimLog
from tracecomp.executors.fusion import Fused, Region
from tracecomp.executors.fusion.loop_ir import Buffer, Kernel, volume
from tracecomp.executors.fusion.schedule import Access
from tracecomp.executors.torch_executor import through_torch
from tracecomp.executors.triton import build
from tracecomp.executors.triton.device import Device, Runner
from tracecomp.executors.triton.executor import TritonExecutor
from tracecomp.executors.triton.generator import Launch
from tracecomp.executors.triton.phases import PhaseWriter
from tracecomp.executors.triton.tiling import Tuning
from tracecomp.ir import Trace

_LARGE_BYTES = 64 << 10  # A smaller operand may have less than one wide load for each thread.
_LOCATION = re.compile(r"\.loc\s+(?P<file>\d+) (?P<line>\d+)")
_LOAD = re.compile(r"ld\.global[\w.:]*?(?:\.v(?P<lanes>\d))?\.[bufs](?P<bits>\d+)\s")


class PlanningExecutor(TritonExecutor):
    """Lists the launches that CPU tensors of any size would get, and lets torch compute the results."""

    device_type = "cpu"
    takes_symbolic_sizes = takes_numbers = False

    def __init__(self) -> None:
        super().__init__()
        self.launched: list[Launch] = []

    def anticipate(self, trace: Trace, log: ClaimLog) -> None:
        """Nothing is built, so nothing starts early."""

    def claim(self, trace: Trace, log: ClaimLog) -> Trace:
        self._trace = trace
        return super().claim(trace, log)

    def start_launches(
        self, kernel: Kernel, region: Region, plan: Callable[[Tuning], Sequence[Launch]]
    ) -> Callable[[], Fused]:
        launches = plan(Tuning())
        compute = through_torch(region.inputs, region.bound_symbols, tuple(region.outputs), self._trace)

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            self.launched += launches
            return compute(*inputs)

        return lambda: Fused(run, "\n".join(launch.listing for launch in launches))


class Recorded(Device):
    """Passes launches on to another device, and keeps each with its tensors, to be timed alone."""

    def __init__(self, device: Device) -> None:
        self.device, self.name = device, device.name
        self.calls: list[tuple[Launch, Callable[[], None]]] = []

    def start(self, launch: Launch) -> Callable[[], Runner]:
        runner = self.device.start(launch)()

        def run(*tensors: Tensor) -> None:
            self.calls.append((launch, functools.partial(runner.run, *tensors)))
            runner.run(*tensors)

        return lambda: runner._replace(run=run)

    def seconds(self, run: Callable[[], object]) -> float:
        return self.device.seconds(run)


def bytes_moved(launch: Launch) -> int:
    """Each phase is taken to fetch an element once, and to find it in a cache if it needs it again."""
    if not launch.phases:  # A batch streams through its buffers. One that it also writes counts once.
        return sum(buffer.size * buffer.dtype.itemsize for buffer in set(launch.buffers))
    total = 0
    for phase in launch.phases:
        for accesses in (phase.loaded.values(), phase.stored):
            counts: dict[Buffer, dict[Hashable, int]] = defaultdict(dict)
            for access in accesses:
                assert access.buffer is not None
                counts[access.buffer][access.footprint] = _points(access)
            total += sum(min(sum(n.values()), b.size) * b.dtype.itemsize for b, n in counts.items())
    return total


def _points(access: Access) -> int:
    return volume(
        {loop for axis in access.position.axes for loop in (axis.value.axes if axis.value else [axis])}
    )


class Usage(NamedTuple):
    registers: int  # for each thread
    spilled_bytes: int
    contiguous_load_bits: Sequence[int]  # of each instruction that loads from a large, contiguous operand


def usages(launches: Sequence[Launch], arch: int) -> list[Usage]:
    """Compiles the launches for that compute capability, which takes no GPU."""
    futures = [build.submit(launch, GPUTarget("cuda", arch, 32)) for launch in launches]
    return [usage(launch, future.result().kernel) for launch, future in zip(launches, futures)]


def usage(launch: Launch, kernel: Any) -> Usage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    figures = {name: int(number) for name, number in re.findall(r"(\w+):(\d+)", text)}
    # A kernel that calls no function has a stack only for spills. Triton's own count reads LOCAL.
    return Usage(figures["REG"], figures["STACK"] + figures["LOCAL"], _load_bits(launch, kernel.asm["ptx"]))


def _load_bits(launch: Launch, ptx: str) -> list[int]:
    """The PTX names the source line of each instruction, and each line holds one load."""
    streamed = {
        line for phase in launch.phases for line, access in phase.loaded.items() if _streams(phase, access)
    }
    source, wanted, is_inline, found = launch.source.splitlines(), False, False, []
    ours = re.search(r'\.file\s+(\d+) "[^"]*<tracecomp_kernel_', ptx)
    assert ours is not None, "the PTX has no line numbers"
    for line in ptx.splitlines():
        if line.endswith("inline asm"):  # Lines inside count on from the source line, and mean nothing.
            is_inline = "begin" in line
        elif not is_inline and (at := _LOCATION.search(line)):
            wanted = at["file"] == ours[1] and source[int(at["line"]) - 1].strip() in streamed
        elif wanted and (load := _LOAD.search(line)):
            found.append(int(load["lanes"] or 1) * int(load["bits"]))
    return found


def _streams(phase: PhaseWriter, access: Access) -> bool:
    """Whether the access is large, and contiguous along the tile's lanes."""
    assert access.buffer is not None
    is_large = access.elements * access.buffer.dtype.itemsize >= _LARGE_BYTES
    return is_large and access.position.stride(list(phase.splits)[-1]) == 1
