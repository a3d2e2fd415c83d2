"""The Triton executor: it builds the launches of each region, and the function that allocates and runs."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import torch

from tracecomp import torch_internals
from tracecomp.executors.fusion import Fused, FusionFailed, LoopExecutor, Region
from tracecomp.executors.fusion.loop_ir import Kernel, Limits, Role
from tracecomp.executors.fusion.specialize import define_launcher, number_lines, sizes_of
from tracecomp.executors.triton.autotune import autotuned
from tracecomp.executors.triton.device import Device, Runner
from tracecomp.executors.triton.generator import Launch, generate
from tracecomp.executors.triton.long_rows import cut_long_rows
from tracecomp.executors.triton.multi_tensor import plan_batch
from tracecomp.executors.triton.tiling import MAX_COLUMN, MAX_ROW, MAX_STRIDED_ROW, MIN_ROWS, Tuning


class TritonExecutor(LoopExecutor):
    """With `autotune`, each region's first call times several launch shapes. None asks TRACECOMP_AUTOTUNE."""

    device_type = "cuda"
    takes_symbolic_sizes = takes_numbers = shares_launches = True
    limits = Limits(
        min_rows=MIN_ROWS,
        max_serial=MAX_ROW,
        guards_long_rows=True,
        max_column=MAX_COLUMN,
        max_strided_row=MAX_STRIDED_ROW,
        uniform_sweeps=True,
        fewest_phases=True,
        reuses_temporaries=False,
    )

    def __init__(self, name: str = "triton", autotune: bool | None = None) -> None:
        super().__init__(name)
        self.autotune = autotune

    def device(self, device: torch.device) -> Device:
        return _gpu(torch.cuda.current_device() if device.index is None else device.index)

    def lower(self, region: Region) -> Kernel:
        return super().lower(cut_long_rows(region, self.limits))

    def start(self, region: Region) -> Callable[[], Fused]:
        if not region.parts:
            return super().start(region)
        kernel, launches = plan_batch(region, self.limits)
        return self.start_launches(kernel, region, lambda _: launches)

    def start_kernel(self, kernel: Kernel, region: Region) -> Callable[[], Fused]:
        plan = functools.partial(generate, kernel, region.name, sizes_of(region))
        return self.start_launches(kernel, region, plan)

    def start_launches(
        self, kernel: Kernel, region: Region, plan: Callable[[Tuning], Sequence[Launch]]
    ) -> Callable[[], Fused]:
        def start(launches: Sequence[Launch]) -> Callable[[], Fused]:
            waits = [self.device(region.device).start(launch) for launch in launches]

            @_as_fusion_failure()
            def finish() -> Fused:
                runners = [wait() for wait in waits]
                fn = _launcher(kernel, region, launches, runners)
                source = "\n".join(launch.listing for launch in launches)
                return Fused(fn, source, any(runner.built for runner in runners), exact_strides=True)

            return finish

        wanted = os.environ.get("TRACECOMP_AUTOTUNE", "0") not in ("", "0")
        try:
            with _as_fusion_failure():
                if wanted if self.autotune is None else self.autotune:
                    return autotuned(plan, start, self.device(region.device), kernel.written)
                return start(plan(Tuning()))
        except FusionFailed as failure:
            return functools.partial(_raise, failure)


def _raise(error: Exception) -> Fused:
    raise error


@functools.cache
def _gpu(index: int) -> Device:
    from tracecomp.executors.triton.gpu import Gpu  # Importing Triton takes a second.

    return Gpu(index)


@contextlib.contextmanager
def _as_fusion_failure() -> Iterator[None]:
    """Triton reports a missing driver, a missing C compiler and a rejected kernel with many error types."""
    try:
        yield
    except Exception as error:
        raise FusionFailed(f"{type(error).__name__}: {error}") from error


def _launcher(
    kernel: Kernel, region: Region, launches: Sequence[Launch], runners: Sequence[Runner]
) -> Callable[..., Sequence[torch.Tensor]]:
    inputs, device = [buffer.name for buffer in kernel.inputs], region.device
    layouts = {buffer: (proxy.shape, proxy.strides) for buffer, proxy in zip(kernel.outputs, region.outputs)}
    layouts |= {b: ((b.size,), (1,)) for each in launches for b in each.buffers if b.role is Role.TEMPORARY}
    lines = number_lines(kernel)
    lines += [f"{b.name} = empty({shape}, {strides}, {b.dtype})" for b, (shape, strides) in layouts.items()]
    lines += [f"run{n}({', '.join(b.name for b in each.buffers)})" for n, each in enumerate(launches)]
    if kernel.written:
        lines.append(f"increment_version([{', '.join(inputs[place] for place in kernel.written)}])")
    lines.append(f"return ({''.join(f'{buffer.name}, ' for buffer in kernel.outputs)})")
    if device.type == "cuda":  # Both allocating and launching go to the current device.
        lines = [f"before = exchange_device({device.index})", "try:", *(f"    {line}" for line in lines)]
        lines += ["finally:", f"    if before != {device.index}:", "        restore_device(before)"]
    namespace = {
        **{"torch": torch, "exchange_device": torch_internals.exchange_cuda_device},
        "restore_device": torch_internals.restore_cuda_device,
        "empty": torch_internals.empty_strided_cuda
        if device.type == "cuda"
        else torch_internals.empty_strided_cpu,
        "increment_version": torch.autograd.graph.increment_version,
        **{f"run{n}": runner.run for n, runner in enumerate(runners)},
    }
    return define_launcher(inputs, lines, namespace, sizes_of(region))


triton_executor = TritonExecutor()
