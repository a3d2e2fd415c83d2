"""What the CUDA tests share. `simulator` is None on a GPU."""

import sys

import pytest
import torch

import tracecomp

simulator = sys.modules.get("simulator")
needs_simulator = pytest.mark.skipif(simulator is None, reason="reads the simulator's counters")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def jit(target, **options):
    """With the default executors, and no way to run eagerly."""
    return tracecomp.jit(target, **{"fallback": "error", **options})


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def triton_launches(step):
    """What `step()` launches through Triton: each has a grid, arguments and a stream."""
    start = len(simulator.triton_launches)
    step()
    return simulator.triton_launches[start:]


def count_launches(step):
    """How many kernels `step()` launches, torch's and Triton's together."""
    before = simulator.torch_launches()
    return len(triton_launches(step)) + simulator.torch_launches() - before


def count_syncs(step):
    before = simulator.syncs()
    step()
    return simulator.syncs() - before
