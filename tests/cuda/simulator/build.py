"""Compiles the simulator's two libraries, once for each version of their source and of torch."""

import hashlib
import importlib.metadata
import os
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
CUDA_HEADERS = ("nvidia/cu13/include", "nvidia/cuda_runtime/include", "triton/backends/nvidia/include")


def libraries():
    """The driver and the kernels. The kernels include ATen's headers, which takes most of a minute."""
    if not (SITE / "torch/lib/libtorch_cuda.so").exists():
        raise ImportError("the simulator needs a CUDA build of torch, which `make test-cuda` installs")
    includes = [f"-I{SITE / folder}" for folder in CUDA_HEADERS]
    driver = _compiled("driver.cpp", "libcuda.so.1", "-O1", "-Wl,-soname,libcuda.so.1", "-ldl", *includes)
    torch = f"-I{SITE}/torch/include", f"-L{SITE}/torch/lib", "-lc10", "-ltorch_cpu"
    return driver, _compiled("kernels.cpp", "kernels.so", "-O0", *torch)


def _compiled(source, name, *flags):
    text = (HERE / source).read_text() + (HERE / "driver.h").read_text() + importlib.metadata.version("torch")
    cache = Path(os.environ.get("TRACECOMP_TEST_CACHE") or HERE.parents[2] / "build")
    library = cache / "simulator" / hashlib.sha256(text.encode()).hexdigest()[:16] / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_name("lock")):
        if not library.exists():
            unfinished = library.with_name("unfinished")
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-w", HERE / source]
            subprocess.run([*command, "-o", unfinished, *flags], check=True)
            unfinished.rename(library)
    return library
