"""The launches of a batch: each runs one launch of the template for many parts, of any lengths.

A program picks its part's pointers and sizes out of the kernel's arguments. The code that follows is built
once, so neither the number of parts nor their lengths add to the time that a build takes.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tracecomp.executors.fusion import Region
from tracecomp.executors.fusion.batching import flat_length, template
from tracecomp.executors.fusion.loop_ir import Buffer, Kernel, Limits, Role
from tracecomp.executors.fusion.lower import lower, name_buffers
from tracecomp.executors.fusion.nests import buffer_for
from tracecomp.executors.triton.generator import ALIGNMENT, Launch, function, generate
from tracecomp.executors.triton.tiling import Tuning
from tracecomp.ir.sizes import Sizes, Specializations, in_running_call

_ARGUMENT_BYTES = 4096 - 16  # CUDA's limit before 12.1, less the two pointers that Triton adds
_MAX_PARTS = 32  # Each one costs every thread a few instructions,
_TUNING = Tuning(per_thread=2)  # so each thread takes more elements.


class _Part(NamedTuple):
    """One part's arguments for a launch of the template."""

    buffers: Sequence[Buffer]
    programs: int
    sizes: Sequence[int]


def plan_batch(region: Region, limits: Limits) -> tuple[Kernel, list[Launch]]:
    """The kernel only lists buffers, and has no phases."""
    sizes = Sizes()
    length = sizes.variable(2, "the length of a part", minimum=2)
    shared = template(region.parts[0], length)

    def build() -> tuple[Kernel, tuple[Launch, ...]]:
        with sizes.by_form():
            kernel = lower(shared, dataclasses.replace(limits, max_serial=0))
            return kernel, tuple(generate(kernel, region.name, sizes, _TUNING))

    variants = Specializations(sizes, build)  # Only lengths that need 64-bit indices make a second.
    inputs = {proxy: buffer_for(proxy, Role.INPUT) for proxy in region.inputs}
    outputs = {proxy: buffer_for(proxy, Role.OUTPUT) for proxy in region.outputs}
    numbers: dict[Buffer, tuple[Buffer, bool]] = {}
    temporaries: list[Buffer] = []
    written: set[Buffer] = set()
    calls: dict[Launch, list[_Part]] = defaultdict(list)

    def add(part: Region) -> None:
        kernel, launches = variants.get()
        own = [*map(inputs.__getitem__, part.inputs), *map(outputs.__getitem__, part.outputs)]
        buffers = dict(zip((*kernel.inputs, *kernel.outputs), own))
        written.update(own[place] for place in kernel.written)
        for buffer, (source, is_tensor) in kernel.numbers.items():
            buffers[buffer] = dataclasses.replace(buffer)
            numbers[buffers[buffer]] = buffers[source], is_tensor
        for launch in launches:
            for buffer in (each for each in launch.buffers if each not in buffers):
                buffers[buffer] = dataclasses.replace(buffer, size=in_running_call(buffer.size))
                temporaries.append(buffers[buffer])
            programs, *values = launch.numbers()
            calls[launch].append(_Part([buffers[each] for each in launch.buffers], programs, values))

    for part in region.parts:
        sizes.call_with([max(flat_length(part) or 0, 2)], add, part)
    name_buffers(inputs.values(), outputs.values(), temporaries, numbers)
    places = [place for place, buffer in enumerate(inputs.values()) if buffer in written]
    kernel = Kernel(list(inputs.values()), list(outputs.values()), temporaries, (), places, numbers=numbers)
    return kernel, [joined for launch, parts in calls.items() for joined in _join(launch, parts, length)]


def _join(launch: Launch, parts: Sequence[_Part], length: int) -> list[Launch]:
    """The kernel has a power of two of slots, so that few builds serve all batches. Spare slots stay idle."""
    fitting = _ARGUMENT_BYTES // (8 * (len(launch.signature) + 1))
    slots = min(1 << (len(parts) - 1).bit_length(), _MAX_PARTS, 1 << max(fitting.bit_length() - 1, 0))
    names = list(launch.signature)
    groups = names[: len(launch.buffers)], [*names[len(launch.buffers) :], "start"]
    types: Mapping[str, str] = launch.signature | {"start": "i32"}
    signature = {f"{name}_{n}": types[name] for group in groups for n in range(slots) for name in group}

    def choose(slot: int) -> str:
        return f"{', '.join(types)} = {', '.join(f'{name}_{slot}' for name in types)}"

    body = [choose(0)]
    for slot in range(1, slots):
        body += [f"if program >= start_{slot}:", f"    {choose(slot)}"]
    call = f"one_part(program - start, {', '.join(names)})"
    bound = next((name for name, size in launch.sizes.items() if size is length), None)
    if bound is None:
        body.append(call)
    else:  # Triton makes wide loads only if it can tell that the mask's bound is a multiple.
        aligned = ", ".join(name + f" // {ALIGNMENT} * {ALIGNMENT}" * (name == bound) for name in names)
        body += [f"if {bound} % {ALIGNMENT} == 0:", f"    one_part(program - start, {aligned})"]
        body += ["else:", f"    {call}"]
    helpers = launch.helpers + function("one_part", ["program", *names], launch.body)

    def filled(some: Sequence[_Part]) -> Launch:
        some = [*some, *[some[0]._replace(programs=0)] * (slots - len(some))]
        *starts, programs = itertools.accumulate((part.programs for part in some), initial=0)
        values = [value for part, start in zip(some, starts) for value in (*part.sizes, start)]
        buffers = [buffer for part in some for buffer in part.buffers]
        sizes = dict(zip(list(signature)[len(buffers) :], values))
        changes: dict[str, Any] = {"helpers": helpers, "body": body, "signature": signature, "phases": ()}
        return dataclasses.replace(
            launch, buffers=buffers, sizes=sizes, programs=programs, divisible=[False] * len(sizes), **changes
        )

    return [filled(parts[first : first + slots]) for first in range(0, len(parts), slots)]
