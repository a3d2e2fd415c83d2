"""The CPU executor: it builds a C kernel for each region, and writes the Python function that calls it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracecomp.executors.cpu import buffers, build
from tracecomp.executors.cpu.generator import Program, generate
from tracecomp.executors.fusion import Fused, FusionFailed, LoopExecutor, Region
from tracecomp.executors.fusion.loop_ir import Kernel
from tracecomp.ir.printer import define


class CpuExecutor(LoopExecutor):
    def start_kernel(self, kernel: Kernel, region: Region) -> Callable[[], Fused]:
        program = generate(kernel)
        allocators = [buffers.allocator(proxy.shape, proxy.strides, proxy.dtype) for proxy in region.outputs]
        allocators += [buffers.allocator((b.size,), (1,), b.dtype, escapes=False) for b in program.allocated]
        future = build.submit(program.source)

        def finish() -> Fused:
            library = future.result()
            if isinstance(library, build.BuildError):
                raise FusionFailed(str(library))
            launch = _launcher(library.handle["kernel"], kernel, program, allocators)
            return Fused(launch, program.source, library.built, exact_strides=True)

        return finish


def _launcher(
    function: Any, kernel: Kernel, program: Program, allocators: Sequence[Callable[[], torch.Tensor]]
) -> Callable[..., Sequence[torch.Tensor]]:
    inputs, outputs = ([buffer.name for buffer in each] for each in (kernel.inputs, kernel.outputs))
    fresh = outputs + [buffer.name for buffer in program.allocated]
    function.argtypes = [ctypes.c_void_p] * (len(inputs) + len(fresh)) + [ctypes.c_int64] * len(program.sizes)
    errors = kernel.errors

    def fail(status: int) -> None:
        if status < 0:
            raise MemoryError("a fused CPU kernel could not allocate its scratch memory")
        error, message = errors[status - 1]
        raise error(message)

    arguments = [f"{name}.data_ptr()" for name in inputs + fresh] + [str(size) for size in program.sizes]
    lines = [f"{name} = new_{name}()" for name in fresh]
    lines += [f"if status := kernel({', '.join(arguments)}):", "    fail(status)"]
    if kernel.written:
        lines.append(f"increment_version([{', '.join(inputs[place] for place in kernel.written)}])")
    lines.append(f"return ({''.join(f'{name}, ' for name in outputs)})")
    namespace = {f"new_{name}": allocate for name, allocate in zip(fresh, allocators)}
    helpers = {"kernel": function, "fail": fail, "increment_version": torch.autograd.graph.increment_version}
    return define("launch", "\n    ".join([f"def launch({', '.join(inputs)}):", *lines]), namespace | helpers)


cpu_executor = CpuExecutor("cpu")
