"""Runs one ordinary job from each of nine libraries in eager mode, under tracecomp and under torch.compile.

    make bench-libraries ARGS="[-k PATTERN] [--without-torch-compile]"

It needs espeak-ng, which speaks to Whisper, and downloads about 700 MB of weights. Each compiler has a
process of its own and an empty cache. They take turns at the same passes, and each pass has new inputs.

The compiled share comes from two more passes under torch's profiler, one of them with tracecomp switched off.
It is the part of that pass's operator time that the other no longer spends outside compiled calls and their
backwards. So the optimizer, the loss and the preparation of data all count against it.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from compare import describe_hardware
from library_jobs import JOBS
from worker import CACHE_VARIABLES, COMPILERS

# Shares of a result's norm; integers must be equal. Training magnifies rounding from pass to pass.
FIRST_TOLERANCE, LATER_TOLERANCE = 1e-3, 1e-2
COMPILED_CALL, COMPILED_BACKWARD = "compiled call", "CompiledBackward"


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def processor_time() -> float:
    """With that of the C compilers that have finished."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def operator_time(events: Iterable[Any]) -> float:
    """Of the outermost operators, leaving out those that compiled code calls."""
    return sum(
        event.cpu_time_total if re.fullmatch(r"\w+::\w+", event.name) else operator_time(event.cpu_children)
        for event in events
        if event.name not in (COMPILED_CALL, COMPILED_BACKWARD)
    )


class Runner:
    """One job under one compiler."""

    def __init__(self, job: str, compiler: str, one_core: bool = False) -> None:
        self.compiler, self.unreported = compiler, 0.0
        self.clock = processor_time if one_core else time.perf_counter
        if one_core:
            torch.set_num_threads(1)
        seed(0)
        self.one_pass = JOBS[job](self.compile)

    def compile(self, model: torch.nn.Module) -> torch.nn.Module:
        start = self.clock()
        if self.compiler == "tracecomp":
            model = importlib.import_module("tracecomp").jit(model)
        elif self.compiler == "torch.compile":
            model.compile()  # torch.compile's wrapper would leave `generate` and `encode` eager.
        self.model, self.unreported = model, self.clock() - start
        return model

    def run(self, number: int) -> tuple[float, dict[str, np.ndarray]]:
        """The first pass's seconds include the compiler's import."""
        seed(number)
        start, self.unreported = self.clock() - self.unreported, 0.0
        results = self.one_pass()
        return self.clock() - start, {name: np.asarray(value) for name, value in results.items()}

    def uncompiled_time(self, number: int) -> float:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            self.run(number)
        return operator_time(event for event in profiler.events() if event.cpu_parent is None)

    def coverage(self, number: int) -> tuple[int, float]:
        """The traces so far, with those of the modules under it, and the compiled share of a pass."""
        import tracecomp
        from tracecomp.runtime.api import jitted_function

        root = jitted_function(self.model)
        traces = sum(each.counts.cache_misses for each in (root, *root.descent.children.values()))
        marked = torch.profiler.record_function(COMPILED_CALL)(type(root)._run)
        with mock.patch.object(type(root), "_run", marked):
            left = self.uncompiled_time(number)
        with tracecomp.disabled():
            return traces, 1 - left / self.uncompiled_time(number)


def serve(pipe: Connection, job: str, compiler: str, one_core: bool, folder: Path) -> None:
    """Answers with the results of the runner's methods. What the libraries print goes to a file."""
    os.environ.update({variable: str(folder / variable.lower()) for variable in CACHE_VARIABLES})
    with open(folder / "output.txt", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    runner = Runner(job, compiler, one_core)
    pipe.send(None)
    with contextlib.suppress(EOFError):
        for method, number in iter(pipe.recv, None):
            pipe.send(getattr(runner, method)(number))


@dataclass
class Contestant:
    """The near end of a runner's process."""

    pipe: Connection
    process: Any
    folder: Path
    seconds: list[float] = field(default_factory=list)
    results: list[dict[str, np.ndarray]] = field(default_factory=list)
    gave_up: str = ""

    @property
    def warm_seconds(self) -> list[float]:
        return self.seconds[len(self.seconds) // 2 :]

    def receive(self, limit: float | None = None) -> Any:
        if not self.pipe.poll(limit):
            self.gave_up = "over the limit"
            self.process.kill()
            return None
        try:
            return self.pipe.recv()
        except EOFError:
            self.gave_up = "failed"
            print((self.folder / "output.txt").read_text()[-3000:], file=sys.stderr)
            return None

    def ask(self, method: str, number: int, limit: float | None = None) -> Any:
        if self.gave_up:
            return None
        self.pipe.send((method, number))
        return self.receive(limit)

    def take_turn(self, number: int, limit: float) -> None:
        if answer := self.ask("run", number, max(0, limit - sum(self.seconds))):
            self.seconds.append(answer[0])
            self.results.append(answer[1])


@contextlib.contextmanager
def started(job: str, compiler: str, one_core: bool, folder: Path) -> Iterator[Contestant]:
    folder.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=serve, args=(far_end, job, compiler, one_core, folder))
    process.start()
    far_end.close()
    try:
        yield Contestant(pipe, process, folder)
        pipe.close()
        process.join(10)
    finally:
        process.kill()


def agree(got: np.ndarray, want: np.ndarray, number: int) -> bool:
    tolerance = 0 if want.dtype.kind != "f" else LATER_TOLERANCE if number else FIRST_TOLERANCE
    return got.shape == want.shape and np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


def verdict(ours: Contestant, eager: Contestant) -> str:
    passes = enumerate(zip(ours.results, eager.results))
    differing = {name for n, (got, want) in passes for name in want if not agree(got[name], want[name], n)}
    return ours.gave_up or eager.gave_up or (f"no: {', '.join(sorted(differing))}" if differing else "yes")


def warm_speed(contestant: Contestant, eager: Contestant) -> str:
    """Passes differ in size, so each is compared with eager mode's own."""
    ratios = [theirs / ours for theirs, ours in zip(eager.warm_seconds, contestant.warm_seconds)]
    return contestant.gave_up or eager.gave_up or f"{statistics.median(ratios):.2f}x"


def measure(job: str, args: argparse.Namespace, cache: Path) -> dict[str, str]:
    with contextlib.ExitStack() as stack:
        rivals = {
            name: stack.enter_context(started(job, name, args.one_core, cache / job / name))
            for name in args.compilers
        }
        for contestant in rivals.values():
            contestant.receive()
        for number in range(args.passes):
            for contestant in rivals.values():
                contestant.take_turn(number, args.limit)
        eager, ours = rivals["eager"], rivals["tracecomp"]
        coverage = ours.ask("coverage", args.passes - 1)
    return {
        "Job": job,
        "Matches": verdict(ours, eager),
        "Traces": str(coverage[0]) if coverage else "",
        "Compiled": f"{coverage[1]:.0%}" if coverage else "",
        "Eager pass (s)": eager.gave_up or f"{statistics.median(eager.warm_seconds):.2f}",
        **{f"Warm, {name}": warm_speed(rivals[name], eager) for name in args.compilers[1:]},
        "All passes (s)": " / ".join(each.gave_up or f"{sum(each.seconds):.1f}" for each in rivals.values()),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", metavar="PATTERN", help="only jobs whose name matches")
    parser.add_argument("--without-torch-compile", action="store_true", help="it takes most of the time")
    parser.add_argument("--one-core", action="store_true", help="one thread and CPU time, for a busy machine")
    parser.add_argument("--passes", type=int, default=6, help="the later half count as warm")
    parser.add_argument("--limit", type=float, default=600, help="seconds for a compiler's passes of one job")
    parser.add_argument("--cache", type=Path, help="keep kernels and the jobs' output here")
    args = parser.parse_args()
    try:
        args.jobs = [name for name in JOBS if re.search(args.k, name)]
    except re.error as error:
        parser.error(f"-k is not a regular expression: {error}")
    if not args.jobs:
        parser.error(f"-k matches none of {', '.join(JOBS)}")
    if args.passes < 2:
        parser.error("--passes must be at least 2")
    args.compilers = ["eager", "tracecomp"] if args.without_torch_compile else list(COMPILERS)
    return args


def main() -> int:
    args, failed = parse_arguments(), False
    if args.one_core:
        torch.set_num_threads(1)
    print(f"{describe_hardware('cpu')}, torch {torch.__version__}, {args.passes} passes\n")
    for job in args.jobs:
        with tempfile.TemporaryDirectory() as empty:
            row = measure(job, args, args.cache or Path(empty))
        if job == args.jobs[0]:
            print(f"| {' | '.join(row)} |\n| --- | --- |{' ---: |' * (len(row) - 2)}")
        print(f"| {' | '.join(row.values())} |", flush=True)
        failed |= row["Matches"] != "yes"
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
