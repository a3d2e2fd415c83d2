"""Runs Triton tests on the GPU where there is one, and otherwise on Triton's interpreter."""

import pytest
import torch

from tracecomp.ir.proxy import map_leaves

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget

from tracecomp.executors.triton import TritonExecutor, build
from tracecomp.executors.triton.interpreter import InterpretingExecutor

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")


def new_executor(autotune=False):
    return (TritonExecutor if ON_GPU else InterpretingExecutor)(autotune=autotune)


def compile_all(launches, architectures):
    """The interpreter accepts code that the compiler rejects, so both have to see every kernel."""
    distinct = {(launch.source, launch.warps): launch for launch in launches}.values()
    futures = [build.submit(each, GPUTarget("cuda", arch, 32)) for each in distinct for arch in architectures]
    assert futures and all(future.result().kernel.asm["cubin"] for future in futures)


def moved(trace, device):
    """`trace` as if it had been recorded on `device`. Its proxies are changed in place."""

    def move(bsym):
        for proxy in (*bsym.inputs, *bsym.outputs):
            proxy.device = device
        args = map_leaves(torch.device, lambda _: device, bsym.args)
        return bsym.replace(args=args, subsymbols=[move(step) for step in bsym.subsymbols])

    for proxy in trace.args:
        proxy.device = device
    return trace.replace(bound_symbols=[move(bsym) for bsym in trace.bound_symbols])


def on_device(tensor):
    """Keeps gaps in the strides, which `to` would close."""
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=DEVICE)
    return empty.copy_(tensor)
