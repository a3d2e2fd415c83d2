"""Prints a kernel of the loop IR as Triton modules, one for each launch."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tracecomp.executors.fusion.loop_ir import Buffer, Kernel, Role
from tracecomp.executors.triton.expressions import argument_type
from tracecomp.executors.triton.phases import PhaseWriter
from tracecomp.executors.triton.rewrites import finish_reductions, forward_stores, recompute_temporaries
from tracecomp.executors.triton.tiling import Tiling, Tuning, launch_warps
from tracecomp.ir.sizes import Sizes, evaluator, naming, typical

ALIGNMENT = 16  # bytes: what a 128-bit load needs
_MAX_PHASES_PER_LAUNCH = 8
_FEW_PROGRAMS = 128  # So small a phase runs as well with another's number of warps.
_ANNOTATIONS = {"fp64": ": tl.float64", "i64": ": tl.int64"}
_HEADER = """import triton
import triton.language as tl
from triton.language.extra import libdevice

from tracecomp.executors.triton import functions as fn
"""


@dataclass(frozen=True, eq=False)
class Launch:
    """`source` defines the kernel `name`. It takes `buffers`, as pointers or by value, and then `sizes`."""

    name: str
    helpers: str  # the functions that `body` calls
    body: Sequence[str]  # reads the variable `program`
    buffers: Sequence[Buffer]
    sizes: Mapping[str, int]
    signature: dict[str, str]
    divisible: Sequence[bool]  # whether each size is a multiple of ALIGNMENT
    programs: int
    warps: int
    has_checks: bool
    phases: Sequence[PhaseWriter]  # none in a batch

    @functools.cached_property
    def numbers(self) -> Callable[[], Sequence[int]]:
        """Gives the number of programs and then the sizes, in the running call."""
        return evaluator((self.programs, *self.sizes.values()))

    @functools.cached_property
    def source(self) -> str:
        parameters = [name + _ANNOTATIONS.get(kind, "") for name, kind in self.signature.items()]
        kernel = function(self.name, parameters, ["program = tl.program_id(0)", *self.body])
        return _HEADER + self.helpers + kernel

    @property
    def listing(self) -> str:
        return f"# {self.programs} programs of {self.warps} warps\n{self.source}"


def generate(kernel: Kernel, name: str, sizes: Sizes | None, tuning: Tuning) -> list[Launch]:
    with naming(sizes) as names:
        groups = _group(_writers(kernel, tuning))
        launches = [(f"fused_{name}" + f"_{n}" * (len(groups) > 1), group) for n, group in enumerate(groups)]
        return [_launch(*each, names) for each in launches]


def _writers(kernel: Kernel, tuning: Tuning) -> list[PhaseWriter]:
    pending = [phase for phase in map(forward_stores, kernel.phases) if phase.sweeps]
    pending = recompute_temporaries(pending, {kernel.inputs[place].memory for place in kernel.written})
    errors = [f"{error.__name__}: {message}" for error, message in kernel.errors]
    writers: list[PhaseWriter] = []
    while pending:
        phase = pending.pop(0)
        writers.append(PhaseWriter(phase, Tiling(phase, tuning), errors, len(writers)))
        pending = finish_reductions(writers[-1].partials, pending)
    return writers


def _must_follow(later: PhaseWriter, earlier: PhaseWriter) -> bool:
    overwritten = {memory for memory in later.writes if memory.role is Role.INPUT}
    return bool(later.reads & earlier.writes or overwritten & (earlier.reads | earlier.writes))


def _group(writers: Sequence[PhaseWriter]) -> list[list[PhaseWriter]]:
    """Phases that do not depend on each other share a launch, each with its own range of programs."""
    levels: dict[PhaseWriter, int] = {}
    for writer in writers:
        levels[writer] = max((n + 1 for other, n in levels.items() if _must_follow(writer, other)), default=0)
    by_level: dict[int, list[list[PhaseWriter]]] = defaultdict(list)
    for writer in sorted(writers, key=lambda writer: -typical(writer.tiling.programs) * writer.tiling.tile):
        groups = by_level[levels[writer]]
        if (group := next((group for group in groups if _fits(writer, group)), None)) is None:
            groups.append(group := [])
        group.append(writer)
    return [group for level in sorted(by_level) for group in by_level[level]]


def _fits(writer: PhaseWriter, group: Sequence[PhaseWriter]) -> bool:
    ours, largest = writer.tiling, group[0].tiling
    can_adapt = typical((ours if ours.warps < largest.warps else largest).programs) <= _FEW_PROGRAMS
    return len(group) < _MAX_PHASES_PER_LAUNCH and (ours.warps == largest.warps or can_adapt)


def function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n    ".join([f"\n\n@triton.jit\ndef {name}({', '.join(parameters)}):", *body]) + "\n"


def _sizes_in(lines: Sequence[str], names: Mapping[int, str]) -> dict[str, int]:
    words = set(re.findall(r"\w+", " ".join(lines)))
    return {name: size for size, name in names.items() if name in words}


def _launch(name: str, writers: Sequence[PhaseWriter], names: Mapping[int, str]) -> Launch:
    """`names` fills with the symbolic sizes as they are printed."""
    buffers = sorted({buffer for writer in writers for buffer in writer.buffers}, key=lambda each: each.name)
    sizes = {size: value for writer in writers for size, value in writer.sizes.items()}
    starts = list(itertools.accumulate((writer.tiling.programs for writer in writers), initial=0))
    helpers, body = "", list(writers[0].lines if len(writers) == 1 else ())
    for writer, start, end in zip(writers, starts, starts[1:]) if len(writers) > 1 else ():
        parameters = [*(buffer.name for buffer in writer.buffers), *writer.sizes]
        parameters += _sizes_in(writer.lines, names)
        helpers += function(f"phase{writer.number}", ["program", *parameters], writer.lines)
        arguments = ", ".join([f"program - {start}" if start else "program", *parameters])
        body += [f"{'elif' if start else 'if'} program < {end}:", f"    phase{writer.number}({arguments})"]
    sizes |= _sizes_in(body, names)
    warps = launch_warps([writer.tiling for writer in writers])
    has_checks = any(writer.has_checks for writer in writers)
    signature = {buffer.name: argument_type(buffer) for buffer in buffers}
    signature |= {name: "i32" if -(2**31) <= size < 2**31 else "i64" for name, size in sizes.items()}
    divisible = [size % ALIGNMENT == 0 for size in sizes.values()]
    return Launch(
        name, helpers, body, buffers, sizes, signature, divisible, starts[-1], warps, has_checks, writers
    )
