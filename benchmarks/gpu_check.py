"""Checks the GPU executors on this machine's GPU, in under 8 minutes: first the tests, then the speed.

    python benchmarks/gpu_check.py [-k PATTERN] [--scale 8] [--minutes 7.5] [--skip-tests]

It needs torch with CUDA, Triton and what tests/cuda/requirements.txt lists, but no network and no install of
tracecomp. It fails if a test fails, a result differs from eager mode's, or time runs out. Speed is reported.
"""

import argparse
import functools
import importlib.util
import os
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402
from worker import COMPILERS, Job, Runner, build_workload, seconds_per_call  # noqa: E402
from workloads import GROUPS, Workload  # noqa: E402

import tracecomp  # noqa: E402

TESTS = ("tests/test_triton.py", "tests/test_fused_rng.py", "tests/cuda")
GROUP_OF = {name: group for group in ("kernels", "models") for name in GROUPS[group]}
SHARE_FOR_TESTS = 0.6  # of the time. The compilers fill their disk caches meanwhile.
TOLERANCE = 0.1  # of the norm of eager mode's bfloat16 values


def run_python(arguments: Sequence[str], deadline: float) -> str:
    """Returns what went wrong, if anything."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    limits = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    try:
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | limits | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
            timeout=max(deadline - time.monotonic(), 0),
        )
    except subprocess.TimeoutExpired:
        return f"ran out of time: python {' '.join(arguments):.200}"
    if "pytest" in arguments:
        print(result.stdout.strip().rpartition("\n")[2], flush=True)
    return (result.stdout + result.stderr)[-4000:] if result.returncode else ""


def pytest_shards(count: int) -> list[list[str]]:
    paths = [*TESTS, *["tests/nvfuser"] * bool(importlib.util.find_spec("nvfuser_direct"))]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    listed = subprocess.run(
        [sys.executable, *pytest, "--co", *paths], cwd=ROOT, capture_output=True, text=True
    )
    if listed.returncode:
        sys.exit(f"The tests could not be collected:\n{listed.stdout}{listed.stderr}")
    tests = [line for line in listed.stdout.splitlines() if "::" in line]
    return [[*pytest, *tests[shard::count]] for shard in range(min(count, len(tests)))]


def workload(name: str, options: argparse.Namespace) -> Workload:
    return build_workload(Job(GROUP_OF[name], name, "", options.device, "bfloat16", options.scale, Path()))


def values(runner: Runner) -> list[torch.Tensor]:
    """The outputs, gradients and inputs after one seeded step."""
    torch.manual_seed(1)
    groups = runner.step(), [leaf.grad for leaf in runner.leaves if leaf.grad is not None], runner.leaves
    return [torch.cat([tensor.detach().flatten().float() for tensor in group]) for group in groups if group]


def compare(name: str, options: argparse.Namespace) -> str:
    """Prints one row of times, and returns what went wrong, if anything."""
    torch.compiler.reset()
    runners = {compiler: Runner(workload(name, options), compiler) for compiler in COMPILERS}
    pairs = zip(values(runners["tracecomp"]), values(runners["eager"]), strict=True)
    is_right = all((got - want).norm() <= TOLERANCE * want.norm() for got, want in pairs)
    rounds: dict[str, list[float]] = {compiler: [] for compiler in COMPILERS}
    for _ in range(options.rounds + 1):
        for compiler, runner in runners.items():
            rounds[compiler].append(seconds_per_call(runner.step, 10, options.device))
    eager, compiled, ours = (statistics.median(rounds[compiler][1:]) * 1e3 for compiler in COMPILERS)
    print(
        f"| {name} | {eager:.3f} | {compiled:.3f} | {ours:.3f} | {eager / ours:.2f} | {compiled / ours:.2f} |"
    )
    if not runners["tracecomp"].ran_whole():
        return f"{name} ran eagerly"
    return "" if is_right else f"{name} differs from eager mode"


def print_bandwidths(names: Sequence[str], options: argparse.Namespace, deadline: float) -> list[str]:
    """Times each Triton launch by itself, against a copy of 256 MB."""
    import kernel_counts

    from tracecomp.executors.triton import TritonExecutor
    from tracecomp.executors.triton.interpreter import InterpretingExecutor

    executor = InterpretingExecutor() if options.device == "cpu" else TritonExecutor()
    device = kernel_counts.Recorded(executor.device(torch.device(options.device)))
    executor.device = lambda _: device  # type: ignore[method-assign,assignment]
    source = torch.ones(1 << 28, dtype=torch.uint8, device=options.device)
    ceiling = 2 * source.nbytes / device.seconds(functools.partial(torch.empty_like(source).copy_, source))
    print(f"\nA copy moves {ceiling / 1e9:.0f} GB/s.\n")
    print_header("workload", "kernel", "MB", "µs", "share of copy bandwidth")

    def rows(name: str) -> str:
        runner = Runner(workload(name, options), "eager")
        runner.fn = tracecomp.jit(runner.fn, executors=[executor], fallback="error")
        device.calls.clear()
        runner.step()
        for launch, run in device.calls:
            moved, seconds = kernel_counts.bytes_moved(launch), device.seconds(run)
            share = moved / seconds / ceiling
            print(f"| {name} | {launch.name} | {moved / 1e6:.1f} | {seconds * 1e6:.1f} | {share:.0%} |")
        return "" if device.calls else f"{name} launched no Triton kernel"

    return [attempt(rows, name, deadline) for name in names]


def attempt(measure: Callable[[str], str], name: str, deadline: float) -> str:
    if time.monotonic() > deadline:
        return f"no time was left for {name}"
    try:
        return measure(name)
    except Exception as error:  # The other workloads are still worth their figures.
        return f"{name} raised {type(error).__name__}: {error}"


def print_header(*columns: str) -> None:
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", metavar="PATTERN", help="only workloads whose name matches")
    parser.add_argument("--scale", type=int, default=8, help="multiplies the batch size")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each compiler takes")
    parser.add_argument("--minutes", type=float, default=7.5, help="nothing new starts after this")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--device", default="cuda", help="cpu tries this script on Triton's interpreter")
    parser.add_argument("--warm", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        sys.exit(
            "There is no GPU that torch can use. Without one, run `make test` or benchmarks/gpu_kernels.py."
        )
    warnings.filterwarnings("error", "tracecomp")  # A failed build must not pass for a slow kernel.
    if options.warm:
        for compiler in COMPILERS[1:]:
            Runner(workload(options.warm, options), compiler).step()
        return 0

    start, names = time.monotonic(), [name for name in GROUP_OF if re.search(options.k, name)]
    machine = "no GPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{machine}, torch {torch.__version__}, bfloat16, scale {options.scale}", flush=True)
    tests = [] if options.skip_tests else pytest_shards(max(options.jobs // 2, 1))
    script = [str(Path(__file__).resolve()), f"--scale={options.scale}", f"--device={options.device}"]
    warmers = [[*script, "--warm", name] for name in reversed(names)]  # The models take longest.
    run = functools.partial(run_python, deadline=start + SHARE_FOR_TESTS * 60 * options.minutes)
    with ThreadPoolExecutor(options.jobs) as pool:
        problems = list(pool.map(run, tests + warmers))[: len(tests)]

    deadline = start + 60 * options.minutes
    problems += print_bandwidths([name for name in names if GROUP_OF[name] == "kernels"], options, deadline)
    print()
    print_header("workload", "eager ms", "torch.compile ms", "tracecomp ms", "x eager", "x torch.compile")
    problems += [attempt(functools.partial(compare, options=options), name, deadline) for name in names]
    for problem in filter(None, problems):
        print(f"\nFAILED: {problem}")
    print(f"\n{'Failed' if any(problems) else 'Passed'} in {time.monotonic() - start:.0f} s.")
    return int(any(problems))


if __name__ == "__main__":
    sys.exit(main())
