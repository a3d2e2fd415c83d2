"""Triton's kernels reach the right device and stream, and can be captured."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from cuda_support import jit, leaf, needs_simulator, needs_two_gpus, simulator, triton_launches
from fusion_cases import fusions
from torch.testing import assert_close

import tracecomp


def test_triton_claims_a_cuda_trace_and_leaves_the_products_to_torch():
    def fn(x, w):
        return F.gelu(x.softmax(-1) @ w)

    jitted, args = jit(fn, executors=["triton"]), (leaf(8, 16).detach(), leaf(16, 32).detach())
    assert_close(jitted(*args), fn(*args))
    trace = tracecomp.last_traces(jitted)[-1]
    assert ["@triton.jit" in bsym.sym.source for bsym in fusions(trace)] == [True, True]
    assert "mm" in [bsym.sym.name for bsym in trace.bound_symbols]
    jitted(*[arg.cpu() for arg in args])
    assert not fusions(tracecomp.last_traces(jitted)[-1])


def test_launches_go_to_the_current_stream():
    jitted = jit(lambda x: (x * 2).softmax(-1), executors=["triton"])
    x, stream, results = torch.zeros(8, 512, device="cuda"), torch.cuda.Stream(), []
    fresh, busy = torch.randn_like(x), torch.randn((8, 8) if simulator else (8192, 8192), device="cuda")
    jitted(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        busy @ busy  # On a GPU, a kernel on another stream would overtake this, and see zeros.
        results.append(jitted(x.copy_(fresh)))
    torch.cuda.synchronize()
    assert_close(results, [(fresh * 2).softmax(-1)])
    assert simulator is None or simulator.triton_launches[-1].stream == stream.cuda_stream


@needs_simulator
def test_each_alignment_gets_a_kernel_that_holds_for_it():
    """The simulator refuses a pointer that breaks what the kernel was compiled to assume."""
    jitted, memory = jit(lambda a, b: a + b, executors=["triton"]), torch.randn(2000, device="cuda")
    kernels = []
    for offset in (0, 1, 4, 3):
        a, b = memory[:1024], memory[offset : offset + 1024].detach()
        (launch,) = triton_launches(lambda: assert_close(jitted(a.clone(), b), a + b))
        kernels.append(launch.source)
    assert kernels[0] is kernels[2] is not kernels[1] is kernels[3]


@pytest.mark.parametrize("rng", ["eager", "fused"])
def test_a_cuda_graph_captures_forward_and_backward(rng):
    def fn(x, labels):
        return F.cross_entropy(x * 2, labels), F.dropout(x.detach(), 0.5)

    jitted = jit(fn, executors=["triton"], rng=rng)
    x, labels = leaf(8, 100), torch.randint(100, (8,), device="cuda")

    def step(fn):
        loss, dropped = fn(x, labels)
        return loss.detach(), *torch.autograd.grad(loss, x), dropped

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(jitted)
    with torch.cuda.graph(graph, stream=stream):
        *results, dropped = step(jitted)
    masks = []
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_close(results, list(step(fn)[:2]))
        masks.append(dropped == 0)
    assert not torch.equal(*masks)


@needs_two_gpus
def test_a_kernel_runs_on_its_tensors_device():
    x = torch.randn(1000, device="cuda:1")
    assert_close(jit(torch.sin, executors=["triton"])(x), x.sin())
    assert torch.cuda.current_device() == 0


def test_a_bad_label_asserts_on_the_device():
    """In a process of its own, since the assertion ends the CUDA context."""
    script = f"""
{"import simulator" if simulator else ""}
import torch, tracecomp
jitted = tracecomp.jit(torch.nn.functional.cross_entropy, executors=["triton"], fallback="error")
x, labels = torch.randn(4, 9, device="cuda"), torch.zeros(4, dtype=torch.int64, device="cuda")
print("good", jitted(x, labels).item(), flush=True)
jitted(x, labels + 9).item()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "good" in result.stdout and result.returncode and "Target is out of bounds" in result.stderr
