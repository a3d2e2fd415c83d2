"""Runs passes for one compilation: times them, keeps their traces, and checks those of users."""

import collections
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracecomp.collector import collector_paused
from tracecomp.executors.base import ClaimLog, Executor, logger
from tracecomp.executors.foreign import blaming, is_foreign
from tracecomp.ir import InvalidTrace, Trace, verify
from tracecomp.ir.sizes import Sizes
from tracecomp.runtime import progress
from tracecomp.runtime.observe import observable
from tracecomp.transforms.base import Transform
from tracecomp.transforms.cleanup import drop_gradient_marks, free_after_last_use
from tracecomp.transforms.flatten import to_primitives


@dataclass
class Passes:
    executors: Sequence[Executor]
    transforms: Sequence[Transform]
    log: ClaimLog
    sizes: Sizes | None = None  # if any are symbolic
    seconds: collections.defaultdict[str, float] = field(
        default_factory=lambda: collections.defaultdict(float)
    )

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with progress.showing(name), collector_paused():
                yield
        finally:
            self.seconds[name] += (elapsed := time.perf_counter() - start)
            logger.debug("%s took %.3f s", name, elapsed)

    def keep(self, history: list[Trace], name: str, trace: Trace) -> Trace:
        history.append(trace := trace.replace(name=name))
        if os.environ.get("TRACECOMP_VERIFY"):
            verify(trace)
        return trace

    def run(
        self, history: list[Trace], name: str, apply: Callable[[Trace], Trace], owner: object = None
    ) -> Trace:
        """Applies a pass to the last trace of `history`. One that changes nothing leaves no new trace."""
        foreign = owner is not None and is_foreign(owner)
        with self.timed(name), blaming(name) if foreign else contextlib.nullcontext():
            trace = apply(history[-1])
        if trace is history[-1]:
            return trace
        if foreign:
            _check_signature(name, history[-1], trace)
            verify(trace.replace(name=name))
        return self.keep(history, name, trace)

    def anticipate(self, trace: Trace) -> None:
        """Starts the builds that `lower` will ask for. Only the first executor's regions are known."""
        if not self.transforms and self.sizes is None:
            with self.timed(f"{self.executors[0].name} executor"):
                self.executors[0].anticipate(_primitives(trace), self.log)

    def lower(self, history: list[Trace]) -> Callable[..., Any]:
        """From primitives to the function that runs."""
        for transform in self.transforms:
            self.run(history, transform.name, transform.transform_after_autodiff, transform)
        history[-1] = _primitives(history[-1])
        for executor in self.executors:
            self.run(history, f"{executor.name} executor", lambda t: executor.claim(t, self.log), executor)  # noqa: B023
        for executor in self.executors:
            self.run(history, "tune library calls", executor.tune)
        trace = self.run(history, "free after last use", free_after_last_use)
        with self.timed("print"):
            return observable(trace, self.log.observers)


def _primitives(trace: Trace) -> Trace:
    return drop_gradient_marks(trace.replace(bound_symbols=to_primitives(trace.bound_symbols)))


def _check_signature(name: str, before: Trace, after: object) -> None:
    if not isinstance(after, Trace):
        raise InvalidTrace(f"{name} must return a Trace, not {after!r:.60}")
    for old, new in ((before.args, after.args), (before.outputs, after.outputs)):
        if [proxy.name for proxy in old] != [proxy.name for proxy in new]:
            raise InvalidTrace(f"{name} changes the trace's arguments or results; use trace.rewrite")
