"""The host's time for one small fused kernel on CUDA, beside torch's for `a + b`. Both allocate a result.

With `--simulate` it needs no GPU: launches end in the simulator's driver, which then does nothing. A real
driver adds its own time to both. It fails if the kernel takes twice torch's time or more.
"""

import argparse
import ctypes
import os
import sys
import timeit
from pathlib import Path

MOST = 2.0


def use_idle_driver() -> None:
    """Only the driver is loaded, since the simulator's operators would add to torch's time."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "cuda" / "simulator"))
    import build

    path = build.libraries()[0]
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL).sim_skip_launches(True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="use the simulator's driver")
    if parser.parse_args().simulate:
        use_idle_driver()
    import torch

    import tracecomp

    a, b = (torch.zeros(1024, device="cuda") for _ in range(2))
    jitted = tracecomp.jit(lambda a, b: a + b, executors=["triton"], fallback="error")
    jitted(a, b)
    (kernel,) = [
        step.sym.fn for step in tracecomp.last_traces(jitted)[-1].bound_symbols if step.sym.is_fusion
    ]
    rows = {"torch.add": torch.add, "fused kernel": kernel, "whole jitted call": jitted}
    best = dict.fromkeys(rows, float("inf"))
    for _ in range(100):  # In turns, and in bursts too short to fill the device's queue.
        for name, fn in rows.items():
            seconds = timeit.timeit("fn(a, b)", globals={"fn": fn, "a": a, "b": b}, number=200) / 200
            best[name] = min(best[name], seconds)
            torch.cuda.current_stream().synchronize()
    for name, seconds in best.items():
        print(f"{name:18} {seconds * 1e6:5.2f} us  {seconds / best['torch.add']:4.2f}x")
    return int(best["fused kernel"] >= MOST * best["torch.add"])


if __name__ == "__main__":
    sys.exit(main())
