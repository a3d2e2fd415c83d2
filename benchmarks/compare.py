"""Measures tracecomp, torch.compile and eager mode in one run.

    python benchmarks/compare.py kernels|models|field|steps|latency [-k PATTERN] [--json FILE]

Each compiler has a process of its own. They take turns, so a change in the machine's speed hits all
alike. A step is forward plus backward, or forward alone where the workload does not train. A first
call includes importing the compiler: "cold" starts from an empty disk cache, and "warm" is a new
process with the cache that the cold one left. A row is invalid if tracecomp ran a call eagerly, or
its outputs, gradients or updated inputs differ from eager mode's.

For kernels, the bandwidth limit is the time of a plain copy of the least bytes that a step must move:
inputs, outputs, cotangents and gradients once each, and one input again for a nonlinear backward.
An update in place can beat it, since a copy also has to fetch the lines that it overwrites.
"""

import argparse
import contextlib
import datetime
import functools
import json
import math
import multiprocessing
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from chart import markdown_tables
from peers import INFERENCE_PEERS
from worker import COMPILERS, Job, seconds_per_call, serve
from workloads import GROUPS

SECONDS_PER_TURN = 0.15
TOLERANCES = {"float64": 1e-6, "float32": 1e-2, "bfloat16": 1e-1, "float16": 1e-1}

Timer = Callable[[int], float]  # From a number of repeats to the seconds that each took.


@contextlib.contextmanager
def started(job: Job) -> Iterator[tuple[Connection, float]]:
    """A new worker, and the seconds of its first call."""
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=serve, args=(far_end, job))
    process.start()
    far_end.close()
    try:
        yield pipe, pipe.recv()
        pipe.send(None)
        process.join(10)
    finally:
        process.kill()


def ask(pipe: Connection, request: int | str) -> Any:
    pipe.send(request)
    return pipe.recv()


def copy_timer(moved_bytes: int, device: str) -> Timer:
    """A copy moves each byte twice: once in, once out."""
    source = torch.ones(max(1, moved_bytes // 8), dtype=torch.float32, device=device)
    target = torch.zeros_like(source)
    return lambda repeats: seconds_per_call(lambda: target.copy_(source), repeats, device)


def take_turns(timers: dict[str, Timer], rounds: int) -> dict[str, float]:
    """Median milliseconds. An extra first round finds how many repeats fill a turn."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name, timer in timers.items():
            time.sleep(0.03)  # Lets the previous process's threads stop spinning.
            repeats = math.ceil(SECONDS_PER_TURN / min(times[name], default=SECONDS_PER_TURN))
            times[name].append(timer(repeats))
    return {name: statistics.median(seconds[1:]) * 1e3 for name, seconds in times.items()}


def faults(figures: dict[str, Any], eager: dict[str, Any], dtype: str) -> list[str]:
    found = [] if figures["whole"] else ["ran partly uncompiled"]
    for name, want in eager["samples"].items():
        got = figures["samples"][name]
        if len(got) != len(want) or not math.dist(want, got) <= TOLERANCES[dtype] * math.hypot(*want):
            found.append(f"{name} differ from eager mode's")
    return found


def measure(workload: str, args: argparse.Namespace, cache: Path) -> dict[str, Any]:
    folder = cache / f"{workload}-{args.device}-{args.dtype}-{args.scale}"
    jobs = [
        Job(args.group, workload, compiler, args.device, args.dtype, args.scale, folder / compiler)
        for compiler in args.compilers
    ]
    results: dict[str, dict[str, Any]] = {}
    timers: dict[str, Timer] = {}
    with contextlib.ExitStack() as workers:
        for job in jobs:
            cold = not job.cache.exists()
            pipe, first = workers.enter_context(started(job))
            results[job.compiler] = ask(pipe, "inspect")
            results[job.compiler] |= {"cold_s": first if cold else None, "warm_s": first}
            timers[job.compiler] = functools.partial(ask, pipe)
        least_bytes = results["eager"]["least_bytes"]
        if args.group == "kernels":
            timers["copy"] = copy_timer(least_bytes, args.device)
        milliseconds = take_turns(timers, args.rounds)

    for job in jobs:
        figures = results[job.compiler]
        figures |= {"step_ms": milliseconds[job.compiler]}
        figures["faults"] = faults(figures, results["eager"], args.dtype)
        if job.compiler != "eager" and figures["cold_s"] is not None:
            with started(job) as (_, first):
                figures["warm_s"] = first

    kept = ("step_ms", "cold_s", "warm_s", "saved_mb", "peak_mb", "faults")
    row: dict[str, Any] = {name: {key: figures[key] for key in kept} for name, figures in results.items()}
    if "copy" in milliseconds:
        row["limit"] = {"least_mb": least_bytes / 1e6, "step_ms": milliseconds["copy"]}
    return row


def describe_hardware(device: str) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.machine()}, {torch.get_num_threads()} threads"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("-k", default="", metavar="PATTERN", help="only workloads whose name matches")
    parser.add_argument("--without-torch-compile", action="store_true", help="it takes most of the time")
    peers = "also compare with these, on the workloads named *_infer alone"
    parser.add_argument("--peers", nargs="+", default=[], choices=INFERENCE_PEERS, help=peers)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=TOLERANCES)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the batch size")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each compiler takes")
    parser.add_argument("--cache", type=Path, help="keep kernels here; a second run has no cold figures")
    parser.add_argument("--json", type=Path, help="also write the figures here, for chart.py")
    args = parser.parse_args()
    try:
        args.workloads = [name for name in GROUPS[args.group] if re.search(args.k, name)]
    except re.error as error:
        parser.error(f"-k is not a regular expression: {error}")
    if args.peers:
        args.workloads = [name for name in args.workloads if name.endswith("_infer")]
        if not args.workloads:
            parser.error("--peers needs a workload whose name ends in _infer")
    if not args.workloads:
        parser.error(f"-k matches none of {', '.join(GROUPS[args.group])}")
    if min(args.scale, args.rounds) < 1:
        parser.error("--scale and --rounds must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    args.compilers = ["eager", "tracecomp"] if args.without_torch_compile else list(COMPILERS)
    args.compilers[-1:-1] = dict.fromkeys(args.peers)
    return args


def main() -> int:
    args = parse_arguments()
    report = {key: getattr(args, key) for key in ("group", "device", "dtype", "scale", "compilers")}
    report |= {"hardware": describe_hardware(args.device), "torch": torch.__version__}
    report |= {"date": str(datetime.date.today()), "rows": {}}
    failed = False
    for workload in args.workloads:
        try:
            with tempfile.TemporaryDirectory() as empty:
                row = report["rows"][workload] = measure(workload, args, args.cache or Path(empty))
        except (EOFError, ConnectionError):
            print(f"{workload}: a worker process died, so this row is left out", file=sys.stderr)
            failed = True
            continue
        failed |= bool(row["tracecomp"]["faults"])
        steps = ", ".join(f"{name} {figures['step_ms']:.4g} ms" for name, figures in row.items())
        print(f"{workload}: {steps}", *row["tracecomp"]["faults"], sep="; ", file=sys.stderr, flush=True)
        if args.json:
            args.json.write_text(json.dumps(report, indent=1) + "\n")
    if report["rows"]:
        print(markdown_tables(report))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
