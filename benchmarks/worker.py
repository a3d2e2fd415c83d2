"""One compiler's process in a comparison: it reports on its first call, then times steps on request."""

import importlib
import os
import re
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import field  # noqa: F401  (registers its workloads)
import torch
from peers import INFERENCE_PEERS
from torch import Tensor
from torch.utils._pytree import tree_leaves
from workloads import GROUPS, Workload

COMPILERS = ("eager", "torch.compile", "tracecomp")
MODULES = dict.fromkeys(("torch.compile", "frozen"), "torch._inductor.compile_fx")
CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRACECOMP_CACHE_DIR")
SAMPLES_PER_TENSOR = 512


@dataclass(frozen=True)
class Job:
    group: str
    workload: str
    compiler: str
    device: str
    dtype: str
    scale: int
    cache: Path


def seconds_per_call(fn: Callable[[], Any], repeats: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        fn()
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats


class Runner:
    def __init__(self, work: Workload, compiler: str) -> None:
        self.work, self.compiler, self.fn = work, compiler, work.fn
        self.leaves = work.leaves()
        self.cotangents: list[Tensor] = []
        if compiler == "torch.compile":
            self.fn = torch.compile(work.fn)
        elif compiler == "tracecomp":
            self.fn = importlib.import_module("tracecomp").jit(work.fn)
        elif compiler in INFERENCE_PEERS:
            with torch.no_grad():
                self.fn = INFERENCE_PEERS[compiler](work.fn, work.args)

    def step(self) -> list[Tensor]:
        for tensor in self.leaves:
            tensor.grad = None
        with torch.set_grad_enabled(self.work.train):
            result = self.fn(*self.work.args)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if self.work.train:
            if not self.cotangents:
                generator = torch.Generator().manual_seed(2)
                self.cotangents = [torch.rand(t.shape, generator=generator).to(t) for t in outputs]
            torch.autograd.backward(outputs, self.cotangents)
        return outputs

    def ran_whole(self) -> bool:
        """False if a call fell back to eager mode, or broke its graph."""
        if self.compiler == "tracecomp":
            return importlib.import_module("tracecomp").stats(self.fn).eager_calls == 0
        if self.compiler in ("torch.compile", "frozen"):
            counters = torch._dynamo.utils.counters
            return not counters["graph_break"] and not counters["unimplemented"]
        return True

    def inspect_step(self) -> dict[str, Any]:
        """Runs one seeded step, and reports what it saved, what it had to move, and what it computed."""
        saved: dict[int, int] = {}

        def pack(tensor: Tensor) -> Tensor:
            saved[address(tensor)] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        before = [sample(tensor) for tensor in self.leaves]
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = self.step()
        gradients = [tensor.grad for tensor in self.leaves if tensor.grad is not None]
        written = [tensor for tensor, old in zip(self.leaves, before) if sample(tensor) != old]
        moved = [*self.leaves, *written, *outputs, *self.cotangents, *gradients]
        given = set(map(address, self.leaves))
        groups = {"outputs": outputs, "inputs": self.leaves, "gradients": gradients}
        return {
            "saved_mb": sum(size for start, size in saved.items() if start not in given) / 1e6,
            "least_bytes": sum(tensor.nbytes for tensor in moved) + self._least_reread(saved),
            "samples": {name: [x for t in group for x in sample(t)] for name, group in groups.items()},
        }

    def _least_reread(self, saved: dict[int, int]) -> int:
        """A backward pass reads at least the largest differentiable input again, unless it saved less."""
        constants = {address(tensor) for tensor in self.leaves if not tensor.requires_grad}
        largest = max((tensor.nbytes for tensor in self.leaves if tensor.requires_grad), default=0)
        return min(largest, sum(size for start, size in saved.items() if start not in constants))


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def sample(tensor: Tensor) -> list[float]:
    places = torch.randint(tensor.numel(), (SAMPLES_PER_TENSOR,), generator=torch.Generator().manual_seed(0))
    return tensor.detach().flatten()[places.to(tensor.device)].double().tolist()


def resident_bytes(name: str) -> int | None:
    """None where there is no Linux /proc."""
    status = Path("/proc/self/status")
    found = re.search(rf"{name}:\s+(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def peak_megabytes(runner: Runner, device: str, resident_before: int | None) -> float | None:
    """On a GPU, torch's peak allocation. On the CPU, the process's growth since before its first call."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        seconds_per_call(runner.step, 2, device)
        return torch.cuda.max_memory_allocated(device) / 1e6
    if resident_before is None:
        return None
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    seconds_per_call(runner.step, 2, device)
    return ((resident_bytes("VmHWM") or 0) - resident_before) / 1e6


def build_workload(job: Job) -> Workload:
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, job.dtype))
    with torch.device(job.device):
        work = GROUPS[job.group][job.workload](job.scale)
    torch.set_default_dtype(torch.float32)
    return work


def serve(pipe: Connection, job: Job) -> None:
    """Sends the first call's seconds. Then answers "inspect", or a number of steps to time, until None."""
    warnings.simplefilter("ignore")
    for variable in CACHE_VARIABLES:
        os.environ[variable] = str(job.cache / variable.lower())
    work = build_workload(job)

    start = time.perf_counter()
    if job.compiler != "eager":  # Importing counts towards the first call, but not towards its memory.
        importlib.import_module(MODULES.get(job.compiler, job.compiler))
    resident_before = resident_bytes("VmRSS")
    runner = Runner(work, job.compiler)
    seconds_per_call(runner.step, 1, job.device)
    pipe.send(time.perf_counter() - start)

    while (request := pipe.recv()) is not None:
        if request == "inspect":
            peak = peak_megabytes(runner, job.device, resident_before)
            pipe.send(runner.inspect_step() | {"peak_mb": peak, "whole": runner.ran_whole()})
        else:
            seconds_per_call(runner.step, max(1, request // 4), job.device)
            pipe.send(seconds_per_call(runner.step, request, job.device))
