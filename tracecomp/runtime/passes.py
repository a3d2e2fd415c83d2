"""Runs the rows of the pipeline for one compilation: times them, keeps their traces, and checks users'."""

import collections
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracecomp.collector import collector_paused
from tracecomp.executors.base import ClaimLog, Executor, logger
from tracecomp.executors.foreign import blaming, is_foreign, is_users_mistake
from tracecomp.ir import InvalidTrace, Trace, verify
from tracecomp.ir.sizes import Sizes
from tracecomp.runtime import progress, shortfalls
from tracecomp.runtime.graphs.replaying import Graphed
from tracecomp.runtime.observe import observable
from tracecomp.runtime.options import Options
from tracecomp.transforms.cleanup import drop_gradient_marks


class Pass(NamedTuple):
    """One row of the pipeline. `apply(trace, context)` gives the next trace, or else the same one."""

    name: str  # "" amends the last trace, and so does not show in `last_traces`
    apply: Callable[..., Trace]
    # "transforms" or "executors": it runs for each, which is its third argument and fills `{}` in `name`.
    each: str = ""


class Pipeline(NamedTuple):
    """With the context that each table's rows get."""

    whole_call: Sequence[Pass]  # Passes
    each_node: Sequence[Pass]  # Node
    each_plain_part: Sequence[Pass]  # Program
    lowering: Sequence[Pass]  # Passes
    linking: Sequence[Pass]  # Passes


@dataclass
class Passes:
    pipeline: Pipeline
    options: Options
    executors: Sequence[Executor]
    log: ClaimLog
    sizes: Sizes | None = None  # if any are symbolic
    has_inner_gradients: bool = False
    seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """What is timed inside counts under its own name alone."""
        start = time.perf_counter() - sum(self.seconds.values())
        try:
            with progress.showing(name), collector_paused():
                yield
        finally:
            elapsed = time.perf_counter() - sum(self.seconds.values()) - start
            self.seconds[name] += elapsed
            logger.debug("%s took %.3f s", name, elapsed)

    def keep(self, history: list[Trace], name: str, trace: Trace) -> Trace:
        history.append(trace := trace.replace(name=name))
        if os.environ.get("TRACECOMP_VERIFY"):
            verify(trace)
        return trace

    def run(self, table: Sequence[Pass], history: list[Trace], context: object = None) -> Trace:
        """Takes the last trace of `history` through `table`, and appends each new one."""
        owners: Any = {"": [None], "transforms": self.options.transforms, "executors": self.executors}
        for row in table:
            for owner in owners[row.each]:
                self._apply(row, history, context or self, owner)
        return history[-1]

    def _apply(self, row: Pass, history: list[Trace], context: object, owner: Any) -> None:
        name, before = row.name.format(owner.name) if row.each else row.name, history[-1]
        foreign = bool(row.each) and is_foreign(owner)
        with self.timed(name or "bookkeeping"), blaming(name) if foreign else contextlib.nullcontext():
            trace = row.apply(before, context, owner) if row.each else row.apply(before, context)
        if foreign:
            _check_signature(name, before, trace)
            self.log.compare(owner, before, trace)
        if trace is not before:
            if foreign:
                verify(trace.replace(name=name))
            self.keep(history, name or history.pop().name, trace)

    def anticipate(self, trace: Trace) -> None:
        """Starts the builds that `lower` will ask for. Only the first executor's regions are known."""
        if not self.options.transforms and self.sizes is None:
            with self.timed(f"{self.executors[0].name} executor"):
                self.executors[0].anticipate(drop_gradient_marks(trace), self.log)

    def lower(self, history: list[Trace], shown: int | None = None) -> Callable[..., Any]:
        """From primitives to the function that runs. Results after the first `shown` are only saved."""
        run = self.callable(trace := self.run(self.pipeline.lowering, history))
        return Graphed(trace, run, shown, self.sizes, self.log) if self.options.cuda_graphs else run

    def give_up_backward(self, error: Exception) -> None:
        """The forward has run, so all that is left is to let torch run the backward's steps."""
        if is_users_mistake(error):
            raise error
        logger.debug("compiling a backward failed", exc_info=True)
        reason = f"compiling it raised {type(error).__name__}: {error}. Please report this."
        if self.options.fallback == "error":
            raise shortfalls.CompileError(f"a backward cannot be compiled: {reason}") from error
        shortfalls.warn(f"a backward runs eagerly: {reason}", shortfalls.FallbackWarning)

    def callable(self, trace: Trace) -> Callable[..., Any]:
        with self.timed("print"):
            return observable(trace, self.log.observers)


def _check_signature(name: str, before: Trace, after: object) -> None:
    if not isinstance(after, Trace):
        raise InvalidTrace(f"{name} must return a Trace, not {after!r:.60}")
    for old, new in ((before.args, after.args), (before.outputs, after.outputs)):
        if [proxy.name for proxy in old] != [proxy.name for proxy in new]:
            raise InvalidTrace(f"{name} changes the trace's arguments or results; use trace.rewrite")
