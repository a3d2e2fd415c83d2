"""Runs compiled launches on a GPU. Nothing here waits for the device, so CUDA graphs can capture it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.testing
from triton.runtime import driver

from tracecomp.executors.triton import build
from tracecomp.executors.triton.device import Device, Runner
from tracecomp.executors.triton.generator import ALIGNMENT, Launch
from tracecomp.ir.sizes import hint

_KEPT_GRIDS = 64


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"{torch.cuda.get_device_name(index)}, Triton {triton.__version__}"
        with torch.cuda.device(index):
            self.target = driver.active.get_current_target()

    def start(self, launch: Launch) -> Callable[[], Runner]:
        future = build.submit(launch, self.target)

        def finish() -> Runner:
            binary = future.result()
            return Runner(self._runner(launch, binary.kernel), binary.built)

        return finish

    def _runner(self, launch: Launch, kernel: Any) -> Callable[..., None]:
        index, current_stream, aligned = self.index, driver.active.get_current_stream, frozenset[int]()

        @functools.cache
        def variant(misaligned: frozenset[int]) -> Any:
            return build.compile_launch(launch, self.target, misaligned).kernel if misaligned else kernel

        @functools.lru_cache(_KEPT_GRIDS)
        def bound(misaligned: frozenset[int], programs: int) -> Callable[..., None]:
            with torch.cuda.device(index):  # Triton loads the binary on the current device.
                return variant(misaligned)[programs, 1, 1]

        bound(aligned, hint(launch.programs))  # A binary that cannot load has to fail now.

        def run(*tensors: torch.Tensor) -> None:
            if torch.cuda.current_device() != index:
                with torch.cuda.device(index):
                    return run(*tensors)
            pointers, misaligned = [tensor.data_ptr() for tensor in tensors], aligned
            if functools.reduce(operator.or_, pointers, 0) % ALIGNMENT:
                misaligned = frozenset(n for n, at in enumerate(pointers) if at % ALIGNMENT)
            programs, *sizes = launch.numbers()
            bound(misaligned, programs)(*pointers, *sizes, stream=current_stream(index))

        return run

    def can_time(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def seconds(self, run: Callable[[], object]) -> float:
        with torch.cuda.device(self.index):
            return triton.testing.do_bench(run, warmup=5, rep=25, return_mode="median") / 1000
