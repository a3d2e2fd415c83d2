"""Launches a kernel through Triton's real launcher, and checks what reaches the mock driver."""

import contextlib
import ctypes
import sys
import types

import torch

import tracecomp
from tracecomp.executors.triton import TritonExecutor

state = types.SimpleNamespace(device=0, stream=0x100)


@contextlib.contextmanager
def device(index):
    before, state.device = state.device, index
    yield
    state.device = before


def current_stream(index):
    assert index == state.device == 1
    return state.stream


torch.cuda.is_available = lambda: True
torch.cuda.current_device, torch.cuda.device = lambda: state.device, device
torch.cuda.get_device_name, torch.cuda.get_device_capability = lambda _: "mock", lambda _: (9, 0)
torch._C._cuda_getCurrentRawStream = current_stream


class OnSecondGpu(TritonExecutor):
    device_type = "cpu"

    def device(self, _):
        return super().device(torch.device("cuda", 1))


last_launch = (ctypes.c_longlong * 8).in_dll(ctypes.CDLL("libcuda.so.1"), "last_launch")
jitted = tracecomp.jit(lambda a, b: a + b, executors=[OnSecondGpu()], fallback="error")
assert "triton" not in sys.modules, "only the first build may import Triton"
size, memory = 100_000, torch.zeros(200_000)
for state.stream, offset, module in ((0x100, 0, 1), (0x200, 1, 2), (0x300, 4, 1), (0x400, 3, 2)):
    a, b = torch.zeros(size), memory[offset : offset + size]
    pointers = [tensor.data_ptr() for tensor in (a, b, jitted(a, b))]
    assert list(last_launch) == [196, 128, state.stream, module, *pointers, size], list(last_launch)
    assert state.device == 0
