"""Runs passes for one compilation: times them, keeps their traces, and checks those of users."""

import collections
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tracecomp.executors.base import ClaimLog, Executor, logger
from tracecomp.ir import InvalidTrace, Trace, verify
from tracecomp.transforms.base import Transform
from tracecomp.transforms.cleanup import drop_gradient_marks, free_after_last_use
from tracecomp.transforms.flatten import to_primitives


def _is_ours(owner: object) -> bool:
    return type(owner).__module__.startswith("tracecomp.") and type(owner).__name__ != "OperatorExecutor"


@dataclass
class Passes:
    executors: Sequence[Executor]
    transforms: Sequence[Transform]
    log: ClaimLog
    seconds: collections.defaultdict[str, float] = field(
        default_factory=lambda: collections.defaultdict(float)
    )

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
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
        foreign = owner is not None and not _is_ours(owner)
        try:
            with self.timed(name):
                trace = apply(history[-1])
        except Exception as error:
            if foreign:
                raise InvalidTrace(f"in {name}: {type(error).__name__}: {error}") from error
            raise
        if trace is history[-1]:
            return trace
        if foreign:
            _check_signature(name, history[-1], trace)
            verify(trace.replace(name=name))
        return self.keep(history, name, trace)

    def lower(self, history: list[Trace]) -> Trace:
        """From primitives to the trace that runs."""
        for transform in self.transforms:
            self.run(history, transform.name, transform.transform_after_autodiff, transform)
        trace = history[-1]
        history.append(drop_gradient_marks(trace.replace(bound_symbols=to_primitives(trace.bound_symbols))))
        del history[-2]
        for executor in self.executors:
            self.run(history, f"{executor.name} executor", lambda t: executor.claim(t, self.log), executor)  # noqa: B023
        return self.run(history, "free after last use", free_after_last_use)


def _check_signature(name: str, before: Trace, after: object) -> None:
    if not isinstance(after, Trace):
        raise InvalidTrace(f"{name} must return a Trace, not {after!r:.60}")
    for old, new in ((before.args, after.args), (before.outputs, after.outputs)):
        if [proxy.name for proxy in old] != [proxy.name for proxy in new]:
            raise InvalidTrace(f"{name} changes the trace's arguments or results; use trace.rewrite")
