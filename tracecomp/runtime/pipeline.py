"""The way from a recording to something that can be called."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tracecomp.executors.base import ClaimLog
from tracecomp.executors.registry import resolve_executors
from tracecomp.ir import Effect, Trace
from tracecomp.runtime import budget
from tracecomp.runtime.call_mode import CallMode
from tracecomp.runtime.options import Options
from tracecomp.runtime.passes import Passes
from tracecomp.runtime.program import Program
from tracecomp.runtime.symbolic import with_sizes
from tracecomp.tracer import Recording, Untraceable
from tracecomp.transforms import stages
from tracecomp.transforms.dce import dce
from tracecomp.transforms.fused_rng import fuse_random_draws
from tracecomp.transforms.segments import Dataflow


@dataclass
class Entry:
    """One compiled variant of a function."""

    prologue: Callable[..., Any]
    run: Callable[..., Any]
    epilogue: Callable[..., Any]
    rewinds: list[torch.Generator] | None  # to put back on a restart; None if it draws nothing
    recording: Recording
    history: list[Trace]  # up to the grad transform; the program's parts have the rest
    program: Program
    communicates: bool  # it has collectives, after the first of which it cannot be restarted


def compile_recording(recording: Recording, mode: CallMode, options: Options, log: ClaimLog) -> Entry:
    trace = recording.trace
    history: list[Trace] = []
    sizes = recording.sizes if recording.sizes.variables else None
    devices = {proxy.device.type for bsym in trace.bound_symbols for proxy in (*bsym.inputs, *bsym.outputs)}
    passes = Passes(resolve_executors(options.executors, devices), options.transforms, log, sizes)
    passes.keep(history, "record", trace)

    passes.run(history, "dce", dce)
    for transform in options.transforms:
        passes.run(history, transform.name, transform.transform_trace, transform)
    for executor in passes.executors:
        passes.run(
            history, f"{executor.name} executor", functools.partial(executor.claim_calls, log=log), executor
        )
    if options.rng == "fused":
        passes.run(history, "fuse random draws", fuse_random_draws)
    flow = Dataflow.of(history[-1], [arg for arg in trace.args if arg.requires_grad], recording.views)
    if not recording.differentiable <= flow.reaches.keys() and not options.transforms:
        reason = "a result requires grad in eager mode, but depends on nothing that does"
        raise Untraceable(reason, "Detach it", prologue=recording.prologue)
    cuts = stages.cuts_for_offloading(flow) if mode.saved_tensor_hooks else set()
    cuts |= stages.cuts_for_overlap(flow) if mode.distributed else set()
    # Each node: grad, simplify, rematerialize. `link` then lets executors claim it, frees, prints and runs.
    no_grad = not flow.reaches and not (mode.grad and any(arg.requires_grad for arg in trace.args))
    plan = functools.partial(Program, flow, unsaved=recording.unsaved, passes=passes, no_grad=no_grad)
    program, recomputed = plan(cuts), None
    if options.memory_budget is not None:
        program, recomputed = budget.fit(program, options.memory_budget, recording.parameters, plan)
    if mode.saved_tensor_hooks and program.guards_after_saving:
        reason = "it reads a tensor's value after saving others, which saved-tensor hooks would see twice"
        raise Untraceable(reason, "Read the value first", prologue=recording.prologue)
    run = mode.adapt(program.link(recomputed), differentiable=bool(flow.reaches))
    if sizes is not None:
        recording.prologue, run = with_sizes(sizes, recording.prologue, run)

    draws = any(Effect.RANDOM in bsym.effects for bsym in flow.trace.bound_symbols)
    with passes.timed("print"):
        prologue, epilogue = recording.prologue.python_callable(), recording.epilogue.python_callable()
    communicates = any(Effect.COMMUNICATES in bsym.effects for bsym in flow.trace.bound_symbols)
    rewinds = recording.generators if draws else None
    return Entry(prologue, run, epilogue, rewinds, recording, history, program, communicates)
