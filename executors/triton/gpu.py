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
from tracecomp.executors.triton.generator import Launch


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

    def _bind(self, launch: Launch, kernel: Any) -> Callable[..., None]:
        with torch.cuda.device(self.index):  # Triton loads the binary on the current device.
            return kernel[launch.programs, 1, 1]

    def _runner(self, launch: Launch, kernel: Any) -> Callable[..., None]:
        aligned, sizes, index = self._bind(launch, kernel), tuple(launch.sizes.values()), self.index
        current_stream = driver.active.get_current_stream

        @functools.cache
        def variant(misaligned: frozenset[int]) -> Callable[..., None]:
            return self._bind(launch, build.compile_launch(launch, self.target, misaligned).kernel)

        def run(*tensors: torch.Tensor) -> None:
            if torch.cuda.current_device() != index:
                with torch.cuda.device(index):
                    return run(*tensors)
            pointers, chosen = [tensor.data_ptr() for tensor in tensors], aligned
            if functools.reduce(operator.or_, pointers, 0) % build.ALIGNMENT:
                chosen = variant(frozenset(n for n, at in enumerate(pointers) if at % build.ALIGNMENT))
            chosen(*pointers, *sizes, stream=current_stream(index))

        return run

    def can_time(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def seconds(self, run: Callable[[], object]) -> float:
        with torch.cuda.device(self.index):
            return triton.testing.do_bench(run, warmup=5, rep=25, return_mode="median") / 1000
