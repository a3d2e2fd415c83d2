"""Long runs, forked workers, sanitizers, huge tensors, and the limits of a trace."""

import gc
import linecache
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import jit, leaf

import tracecomp
from tracecomp.executors.cpu import toolchain
from tracecomp.tracer.recording import recorder

slow = pytest.mark.skipif(not os.environ.get("TRACECOMP_SLOW_TESTS"), reason="set TRACECOMP_SLOW_TESTS=1")


def growth(step, warm_up, count):
    """How many more blocks Python holds after `count` more steps."""
    blocks = []
    for repeats in (warm_up, count):
        for _ in range(repeats):
            step()
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    return blocks[1] - blocks[0]


def test_ten_thousand_calls_do_not_grow_memory():
    fn, sizes = jit(lambda x: x.sin().sum(), executors=["cpu"]), iter(range(10**6))
    assert growth(lambda: fn(leaf(2 + next(sizes) % 50)).backward(), 200, 10_000) < 500
    assert tracecomp.stats(fn).cache_misses == 2


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=slow)])
def test_functions_made_and_dropped_do_not_grow_memory(count):
    lines = []

    def step():
        jit(lambda x: x.sin().sum(), executors=["cpu"])(leaf(3)).backward()
        lines.append(len(linecache.cache))

    assert growth(step, 30, count) < 200 + 3 * count  # A function that stayed alive would hold thousands.
    assert len(linecache.cache) <= lines[29]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_workers_run_and_compile_after_the_parent_has():
    def normalize(x):
        return (x - x.mean()).tanh()

    known, new = (jit(fn, executors=["cpu"]) for fn in (normalize, lambda x: x.cos() * 3))
    data = torch.randn(4, 200_000)
    known(data[0])  # Large enough to start the parent's threads.
    loader = torch.utils.data.DataLoader(
        data,
        collate_fn=lambda rows: new(known(rows[0])),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    for got, row in zip(loader, data, strict=True):
        torch.testing.assert_close(got, normalize(row).cos() * 3)


def test_a_trace_past_the_limit_runs_eagerly_and_is_not_recorded_again(monkeypatch):
    def long(x):
        for _ in range(60):
            x.add_(1)
        return x * 1

    monkeypatch.setattr(recorder, "MAX_TRACE_LENGTH", 50)
    fn, x = jit(long, fallback="warn"), torch.zeros(1)
    with pytest.warns(UserWarning, match="its trace has over 50 steps"):
        assert [fn(x).item() for _ in range(2)] == [60, 120]
    assert tracecomp.stats(fn).cache_misses == 1


def nested(x, depth):
    return nested(x, depth - 1) if depth else x + 1


def test_calls_may_nest_until_close_to_pythons_own_limit():
    assert jit(lambda x: nested(x, 700))(torch.zeros(1)).item() == 1


def test_nesting_past_that_runs_eagerly():
    def room(depth=0):
        try:
            return room(depth + 1)
        except RecursionError:
            return depth

    depth = room() - 12
    with pytest.warns(UserWarning, match="nest too deeply"):
        assert jit(lambda x: nested(x, depth), fallback="warn")(torch.zeros(1)).item() == 1
    assert sys.getprofile() is None and not torch.overrides.has_torch_function((torch.zeros(1),))


@slow
def test_kernels_run_clean_under_sanitizers():
    queries = (
        [toolchain.current().command[0], f"-print-file-name=lib{name}.so"] for name in ("asan", "ubsan")
    )
    runtimes = [subprocess.check_output(query, text=True).strip() for query in queries]
    if not all(Path(runtime).is_absolute() for runtime in runtimes):
        pytest.skip("the compiler has no runtimes for AddressSanitizer and UBSan")
    environment = os.environ | {
        # Kernels link no library. AddressSanitizer has to find the function that throws exceptions.
        "LD_PRELOAD": " ".join([*runtimes, "libstdc++.so.6"]),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TRACECOMP_CFLAGS": "-fsanitize=address,undefined -fno-sanitize-recover=all",
    }
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), "--count", "20"]
    subprocess.run(command, env=environment, check=True)
    handwritten = [Path(__file__).with_name("test_library_calls.py"), "-k", "causal or winograd or dropout"]
    subprocess.run([sys.executable, "-m", "pytest", *handwritten], env=environment, check=True)


@slow
def test_a_kernel_on_more_than_two_billion_elements():
    """Needs 4.3 GB."""
    x = torch.zeros(2**31 + 37, dtype=torch.uint8)
    places = torch.tensor([0, 2**31 - 1, 2**31, 2**31 + 36])
    x[places] = torch.tensor([1, 2, 3, 4], dtype=torch.uint8)
    fn = jit(lambda x: x * 3 + 1, executors=["cpu"])
    y = fn(x)
    assert any(bsym.sym.is_fusion for bsym in tracecomp.last_traces(fn)[-1].bound_symbols)
    assert y[places].tolist() == [4, 7, 10, 13]
    y[places] = 1
    assert y.min() == y.max() == 1
