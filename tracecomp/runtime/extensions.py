"""What the executors and transforms that a user has passed ask of the tracer, and whether they applied."""

import contextlib
from typing import Any

from tracecomp.executors.base import Executor, Refusal
from tracecomp.executors.foreign import is_foreign
from tracecomp.executors.registry import resolve_executors
from tracecomp.runtime import shortfalls
from tracecomp.runtime.options import Options
from tracecomp.runtime.pipeline import Entry


def _passed(options: Options) -> list[Any]:
    """Without the torch executor, which closes every list."""
    return [*options.transforms, *resolve_executors(options.executors or (), ())[:-1]]


def _never_asked(options: Options) -> list[Executor]:
    asked = resolve_executors(options.executors or (), ())
    return [each for each in options.executors or () if isinstance(each, Executor) and each not in asked]


def wanted_whole(options: Options) -> list[Any]:
    """The module classes and functions whose calls have to stay in one piece."""
    return [target for extension in _passed(options) for target in extension.whole_calls]


def warn_of_unmatched(name: str, entry: Entry, is_whole_call: bool) -> None:
    """Once for each extension that has changed nothing so far. None has to apply to each part of a call."""
    passes, program = entry.program.passes, entry.program
    log, extensions = passes.log, _passed(passes.options)
    for call, reason in entry.recording.not_whole:
        for extension in extensions:
            if call.sym.target in extension.whole_calls:  # type: ignore[attr-defined]
                log.refuse(extension, call, f"the call cannot be taken whole: {reason}")
    if not is_whole_call:
        return
    ours = [extension for extension in extensions if not is_foreign(extension)]
    devices = {proxy.device.type for bsym in entry.history[0].bound_symbols for proxy in bsym.outputs}
    if not devices or any(getattr(executor, "device_type", "cuda") in devices for executor in ours):
        log.applied.update(map(id, ours))  # A list may name ours for several devices.
    if any(is_foreign(extension) and id(extension) not in log.applied for extension in extensions):
        with passes.sizes.assuming() if passes.sizes else contextlib.nullcontext():
            for node in program.nodes:  # It may be meant for the backward.
                node.lowered(node.backwards[node.usual_pattern])
    for extension in (*extensions, *(late := _never_asked(passes.options))):
        if id(extension) not in log.applied:
            log.applied.add(id(extension))
            kind = "executor" if isinstance(extension, Executor) else "transform"
            cause = _cause(extension, [r for r in log.refusals if r.executor == extension.name])
            cause = '. It is listed after "torch", which takes all.' if extension in late else cause
            shortfalls.warn(f"the {extension.name} {kind} matched nothing in {name}{cause}", UserWarning)


def _cause(extension: Any, refusals: list[Refusal]) -> str:
    if refusals:
        first = refusals[0]
        where = f" ({first.source})" if first.source else ""
        return f". It declined {first.symbol}{where}: {first.reason}. See explain()."
    targets = ", ".join(getattr(t, "__name__", None) or repr(t) for t in extension.targets)
    return f". The trace has no call of {targets}; see last_traces()." if targets else "."
