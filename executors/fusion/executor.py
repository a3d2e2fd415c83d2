"""The base classes of executors that replace regions of primitives by generated code."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tracecomp.executors.base import ClaimLog, Executor, logger
from tracecomp.executors.foreign import is_foreign
from tracecomp.executors.fusion.batching import share_launches
from tracecomp.executors.fusion.loop_ir import Kernel, Limits
from tracecomp.executors.fusion.lower import lower
from tracecomp.executors.fusion.partition import partition
from tracecomp.executors.fusion.region import HOST_NUMBERS, Region
from tracecomp.executors.fusion.specialize import (
    sizes_of,
    with_numbers,
    with_numbers_as_inputs,
    with_sizes_replaced,
)
from tracecomp.executors.torch_executor import restride, through_torch
from tracecomp.ir import BoundSymbol, Kind, Proxy, Symbol, Trace, layout
from tracecomp.ir.sizes import Specializations
from tracecomp.ops import prims
from tracecomp.ops.dtypes import STORED

_MAX_CAT_INPUTS = 32


class Fused(NamedTuple):
    """A compiled region. `fn` takes a tensor for each input, and returns a sequence of the outputs."""

    fn: Callable[..., Sequence[Tensor]]
    source: str = ""
    built: bool = False  # whether a compiler ran, rather than a cache answering
    exact_strides: bool = (
        False  # whether results always have their proxies' strides; if not, they are checked
    )


class FusionFailed(Exception):
    """Raised by an executor that cannot compile a region. The region runs through torch, with a warning."""


class FusionExecutor(Executor):
    """A subclass says what it can fuse, in `declines`, and turns each region of that into a function."""

    max_region_size: float = math.inf  # in operations, views aside
    # If false, a region with symbolic sizes is compiled for each size that occurs. If true, it comes as it
    # is: what the executor finds out about a size is guarded, and `==` means equal for all values.
    takes_symbolic_sizes = False
    # If true, regions also hold `prims.number` and `prims.from_host`, whose numbers a kernel takes by value.
    takes_numbers = False
    # If true, independent regions are joined. A batch of them has `parts`; see `batching.py`.
    shares_launches = False

    def declines(self, bsym: BoundSymbol) -> str | None:
        """Why this executor cannot fuse the primitive `bsym`, or None if it can."""
        return None

    def compile(self, region: Region) -> Fused | Callable[..., Sequence[Tensor]]:
        """Called once for regions that differ only in names."""
        raise NotImplementedError(f"{type(self).__name__} must define compile(region)")

    def start(self, region: Region) -> Callable[[], Fused | Callable[..., Sequence[Tensor]]]:
        """Override this to compile in the background: all regions start before any result is asked for."""
        return lambda: self.compile(region)

    def _partition(self, trace: Trace, log: ClaimLog) -> tuple[list[Any], dict[Region, Hashable]]:
        def accepts(bsym: BoundSymbol) -> bool:
            is_number = self.takes_numbers and bsym.sym in HOST_NUMBERS
            if bsym.sym.executor is not None or (bsym.sym.kind is Kind.CALL and not is_number):
                return False
            reason = self.declines(bsym)
            if reason is not None:
                log.refuse(self, bsym, reason)
            return reason is None

        trace, numbers = with_numbers_as_inputs(trace) if self.takes_numbers else (trace, {})
        steps = partition(trace, accepts, self.max_region_size)
        steps = share_launches(steps, trace, self.max_region_size) if self.shares_launches else steps
        steps = [with_numbers(step, numbers) for step in steps] if numbers else steps
        return steps, {step: step.key() for step in steps if isinstance(step, Region)}

    def claim(self, trace: Trace, log: ClaimLog) -> Trace:
        steps, keys = self._partition(trace, log)
        distinct = {key: region for region, key in keys.items()}
        started = {
            key: log.anticipated.pop((self, key), None) or self._start(region, trace, log)
            for key, region in distinct.items()
        }
        symbols: dict[Hashable, Symbol] = {}
        failures: list[str] = []
        for key, region in distinct.items():
            try:
                result = started[key]()
            except FusionFailed as failure:
                failures.append(str(failure))
                log.refuse(self, region.bound_symbols[-1], str(failure))
                fn = through_torch(region.inputs, region.bound_symbols, tuple(region.outputs), trace)
                symbols[key] = Symbol(
                    region.name, fn, module="through_torch", executor=self, exact_strides=True
                )
                continue
            fused = result if isinstance(result, Fused) else Fused(result)
            if not callable(fused.fn):
                raise TypeError(f"compile(region) must return a function or a Fused, not {fused.fn!r:.60}")
            log.kernels_built += fused.built
            symbols[key] = self._symbol(region, fused)
        if failures:
            self._warn(failures[0])
        logger.debug("%s: %d regions, %d of them distinct", self.name, len(keys), len(distinct))
        bsyms = [_bind(symbols[keys[step]], step) if isinstance(step, Region) else step for step in steps]
        return trace.replace(name=f"{self.name} executor", bound_symbols=bsyms)

    def _warn(self, failure: str) -> None:
        message = f"tracecomp: the {self.name} executor could not build its code, so torch runs that part"
        warnings.warn(f"{message}, more slowly: {failure}", stacklevel=1)

    def _start(self, region: Region, trace: Trace, log: ClaimLog) -> Callable[[], Any]:
        sizes = sizes_of(region)
        if sizes is None:
            return self.start(region)

        def start() -> Callable[[], Fused]:
            own = region if self.takes_symbolic_sizes else with_sizes_replaced(region)
            with sizes.by_form() if own is region else contextlib.nullcontext():
                wait = self.start(own)

            @functools.cache
            def finish() -> Fused:
                result = wait()
                fused = result if isinstance(result, Fused) else Fused(result)
                log.kernels_built += fused.built
                return (
                    fused if fused.exact_strides else fused._replace(fn=_with_strides(fused.fn, own.outputs))
                )

            return finish

        def build() -> Callable[[], Fused]:
            """Later variants are built in a running call, which may be past the point of starting again."""
            if first is None:
                return start()
            try:
                (finish := start())()
                return finish
            except Exception as error:
                logger.debug("building for new sizes failed", exc_info=True)
                self._warn(str(error))
                fused = Fused(
                    through_torch(region.inputs, region.bound_symbols, tuple(region.outputs), trace)
                )
                return lambda: fused

        first: Any = None
        variants = Specializations(sizes, build)
        first = variants.add()

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            return variants.get()().fn(*inputs)

        run.variants = variants  # type: ignore[attr-defined]  # An export builds them ahead.
        return lambda: Fused(run, first().source, exact_strides=True)

    def _symbol(self, region: Region, fused: Fused) -> Symbol:
        # The torch executor checks all that a user's executor returns.
        fn = fused.fn if fused.exact_strides or is_foreign(self) else _with_strides(fused.fn, region.outputs)
        details: dict[str, Any] = {"executor": self, "is_fusion": True, "source": fused.source}
        return Symbol(region.name, fn, module=self.name, exact_strides=True, **details)


def _bind(sym: Symbol, region: Region) -> BoundSymbol:
    last = next(bsym for bsym in reversed(region.bound_symbols) if bsym.sym.kind is not Kind.VIEW)
    outputs = tuple(region.outputs)
    module = statistics.mode(b.module_path for b in region.bound_symbols if b.sym.kind is not Kind.VIEW)
    origin: dict[str, Any] = {"source": last.source, "module_path": module}
    bound = BoundSymbol(sym, region.inputs, {}, outputs, region.bound_symbols, **origin)
    return bound.substitute(region.numbers)


def _with_strides(fn: Callable[..., Any], outputs: Sequence[Proxy]) -> Callable[..., list[Tensor]]:
    def run(*inputs: Tensor) -> list[Tensor]:
        results = fn(*inputs)
        results = [results] if isinstance(results, Tensor) else results or []
        if len(results) != len(outputs):
            raise ValueError(f"a region has {len(outputs)} outputs, but its function returned {len(results)}")
        # Detached, since autograd must not take an output for a view.
        return [restride(tensor, proxy.strides).detach() for tensor, proxy in zip(results, outputs)]

    return run


class LoopExecutor(FusionExecutor):
    """An executor that prints the loop IR. A subclass defines `start_kernel`."""

    max_region_size = 200
    device_type = "cpu"
    limits = Limits()

    def declines(self, bsym: BoundSymbol) -> str | None:
        is_number = bsym.sym in HOST_NUMBERS
        for proxy in bsym.outputs if is_number else (*bsym.inputs, *bsym.outputs):
            if proxy.device.type != self.device_type:
                return f"a tensor is on {proxy.device.type}, not {self.device_type}"
            if proxy.dtype not in STORED:
                return f"{proxy.dtype} is not supported"
            if 0 in proxy.shape:
                return "a tensor is empty"
        if not (is_number or prims.PRIMITIVES.get(bsym.sym.name) is bsym.sym) or bsym.kwargs:
            return "it is not a primitive with positional arguments"
        if bsym.sym is prims.cat and len(bsym.inputs) > _MAX_CAT_INPUTS:
            return f"it joins more than {_MAX_CAT_INPUTS} tensors"
        target = bsym.args[0] if bsym.sym is prims.copy_ else bsym.output
        if bsym.sym in (prims.copy, prims.copy_) and layout.overlaps_itself(target.shape, target.strides):
            return "it writes to overlapping memory"
        return None

    def anticipate(self, trace: Trace, log: ClaimLog) -> None:
        for region, key in self._partition(trace, log)[1].items():
            if (self, key) not in log.anticipated:
                log.anticipated[self, key] = self.start(region)

    def start(self, region: Region) -> Callable[[], Fused]:
        return self.start_kernel(self.lower(region), region)

    def lower(self, region: Region) -> Kernel:
        return lower(region, self.limits)

    def start_kernel(self, kernel: Kernel, region: Region) -> Callable[[], Fused]:
        """Begins to build `kernel`. The function returned waits for the result, or raises FusionFailed.

        The launcher allocates outputs with the shapes and strides of `region.outputs`, and the temporaries.
        It raises `kernel.errors`, and bumps the version of each input in `kernel.written`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define start_kernel(kernel, region)")
