"""Counts what can be counted of the Triton kernels without a GPU, for each `kernels` workload.

    python benchmarks/gpu_kernels.py [WORKLOAD ...] [--dtype bfloat16] [--arch 90] [--scale 1] [--source]

Fails unless forward takes at most 2 launches and backward at most 3, nothing spills, and contiguous data is
loaded 128 bits at a time.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # Runs from a checkout with nothing installed.

import kernel_counts
import torch
from torch import Tensor
from workloads import GROUPS, Workload

import tracecomp
from tracecomp.executors.triton.generator import Launch
from tracecomp.ir import Trace

MOST_LAUNCHES = {"forward": 2, "backward": 3}
FULL_WIDTH = 128


class Step(NamedTuple):
    """One direction of a workload."""

    launches: Sequence[Launch]
    unfused: Sequence[str]  # the operators that torch would launch
    least_bytes: int


def tensors_of(result: object) -> list[Tensor]:
    results = result if isinstance(result, tuple) else (result,)
    return [tensor for tensor in results if isinstance(tensor, Tensor)]


def size(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def unfused(trace: Trace) -> list[str]:
    """The steps that make new memory without a generated kernel."""
    steps = [bsym.sym for bsym in trace.bound_symbols if bsym.outputs]
    return [sym.name for sym in steps if sym.executor is None and not sym.aliases]


def plan(workload: Workload) -> dict[str, Step]:
    """At the least, forward reads its arguments and writes its results. Backward reads cotangents, writes
    gradients, and reads what was saved or else the arguments, whichever is smaller."""
    executor = kernel_counts.PlanningExecutor()
    jitted = tracecomp.jit(workload.fn, executors=[executor], fallback="error")
    arguments = workload.leaves()
    before = [tensor.detach().clone() for tensor in arguments]
    outputs = tensors_of(jitted(*workload.args))
    written = [tensor for tensor, old in zip(arguments, before) if not torch.equal(tensor, old)]
    least = size(arguments) + size(outputs) + size(written)
    steps = {"forward": Step(list(executor.launched), unfused(tracecomp.last_traces(jitted)[-1]), least)}
    if workload.train:
        executor.launched.clear()
        leaves = [tensor for tensor in arguments if tensor.requires_grad]
        gradients = torch.autograd.grad(outputs, leaves, [torch.ones_like(output) for output in outputs])
        trace = tracecomp.last_backward_traces(jitted)[-1]
        saved = max(sum(proxy.nbytes for proxy in trace.args) - size(outputs), 0)
        least = size(outputs) + size(gradients) + min(saved, size(arguments))
        steps["backward"] = Step(list(executor.launched), unfused(trace), least)
    return steps


def report(name: str, direction: str, step: Step, arch: int) -> list[str]:
    """Prints one row, and returns what misses its bound."""
    usages = kernel_counts.usages(step.launches, arch)
    count, moved = len(step.launches) + len(step.unfused), sum(map(kernel_counts.bytes_moved, step.launches))
    spilled = sum(usage.spilled_bytes for usage in usages)
    narrowest = min((bits for usage in usages for bits in usage.contiguous_load_bits), default=None)
    registers = max(usage.registers for usage in usages)
    print(
        f"| {name} | {direction} | {count} | {moved / 1e6:.2f} | {step.least_bytes / 1e6:.2f} "
        f"| {moved / step.least_bytes:.2f} | {registers} | {spilled} | {narrowest or '-'} |",
        flush=True,
    )
    misses = {
        " ".join([f"takes {count} launches", *step.unfused]): count > MOST_LAUNCHES[direction],
        f"spills {spilled} bytes": spilled > 0,
        f"loads contiguous data {narrowest} bits at a time": (narrowest or FULL_WIDTH) < FULL_WIDTH,
    }
    return [f"{name} {direction} {text}" for text, is_missed in misses.items() if is_missed]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--arch", type=int, default=90, help="compute capability, such as 80 or 90")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch size")
    parser.add_argument("--source", action="store_true", help="also print the kernels")
    options = parser.parse_args(arguments)
    builders = GROUPS["kernels"]
    if unknown := set(options.workloads) - set(builders):
        parser.error(f"unknown workload {min(unknown)!r}; choose from {', '.join(builders)}")

    print("| workload | pass | launches | MB moved | least MB | ratio | registers | spilled | load bits |")
    print("|" + " --- |" * 9)
    torch.set_default_dtype(getattr(torch, options.dtype))
    misses = []
    for name in options.workloads or builders:
        for direction, step in plan(builders[name](options.scale)).items():
            misses += report(name, direction, step, options.arch)
            for launch in step.launches if options.source else ():
                print(launch.listing)
    for miss in misses:
        print(f"MISSED: {miss}")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
