"""Prints a kernel of the loop IR as a C file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tracecomp.executors.cpu.expressions import UNPACK_SIZES, Code, element_type
from tracecomp.executors.cpu.packing import pack_strided_loads
from tracecomp.executors.cpu.phases import PhaseWriter
from tracecomp.executors.fusion.loop_ir import Buffer, Kernel
from tracecomp.ir.sizes import is_symbolic

_STACK_BYTES = 64 * 1024  # for all of a kernel's temporaries


class Generated(NamedTuple):
    """`source` defines `int kernel(inputs..., outputs..., allocated..., numbers..., sizes...)`.

    That returns 0, or -1 if memory ran out, or 1 more than the number of the first error.
    """

    source: str
    allocated: Sequence[Buffer]  # the temporaries that the caller provides
    sizes: Sequence[int]


def generate(kernel: Kernel, symbolic: Mapping[int, str]) -> Generated:
    """`symbolic` fills, as they are printed, with the symbolic sizes and their names in C."""
    kernel = pack_strided_loads(kernel)
    phases = [PhaseWriter(phase, number) for number, phase in enumerate(kernel.phases)]
    on_stack: list[Buffer] = []
    budget = _STACK_BYTES
    for buffer in sorted(
        (b for b in kernel.temporaries if not is_symbolic(b.size)), key=lambda buffer: buffer.size
    ):
        budget -= buffer.size * buffer.dtype.itemsize
        if budget >= 0:
            on_stack.append(buffer)
    allocated = [buffer for buffer in kernel.temporaries if buffer not in on_stack]
    sizes = {phase.size_name: phase.sized.size for phase in phases if phase.sized}
    passed = [*kernel.inputs, *kernel.outputs, *allocated, *kernel.numbers]

    def pointers(buffers: Sequence[Buffer]) -> list[str]:
        return [f"{element_type(buffer.dtype)} *{buffer.name}" for buffer in buffers]

    code = Code()
    if _is_mostly_64_bit(kernel):
        code.add("#define TC_WIDE")
    code.add('#include "vector.h"', "")
    functions, calls = Code(), Code()
    for phase in phases:
        phase.define(functions)
        phase.call(calls)
    sizes |= {name: size for size, name in symbolic.items()}
    counts = [f"i64 {name}" for name in sizes]
    with code.block("struct arguments", "};"):
        code.add(*[f"{field};" for field in (*pointers([*passed, *on_stack]), *counts, "void *scratch")])
        if kernel.errors:
            code.add(f"char failed[{len(kernel.errors)}];")
    code.add("")
    unpack = f"i64 {', '.join(f'{name} = args->{name}' for name in symbolic.values())};"
    code.add(
        *[
            line.replace(UNPACK_SIZES, unpack)
            for line in functions.lines
            if symbolic or UNPACK_SIZES not in line
        ]
    )
    with code.block(f"int kernel({', '.join(pointers(passed) + counts) or 'void'})"):
        code.add(*[f"_Alignas(64) {element_type(b.dtype)} {b.name}[{b.size}];" for b in on_stack])
        fields = [buffer.name for buffer in (*passed, *on_stack)] + list(sizes)
        code.add(f"struct arguments args = {{{', '.join(fields) or 0}}};")
        code.add(*calls.lines)
        code.add(*[f"if (args.failed[{error}]) return {error + 1};" for error in range(len(kernel.errors))])
        code.add("return 0;")
    return Generated("\n".join(code.lines) + "\n", allocated, list(sizes.values()))


def _is_mostly_64_bit(kernel: Kernel) -> bool:
    values = [value for phase in kernel.phases for sweep in phase.sweeps for value in sweep.values]
    floats = [value.dtype.itemsize == 8 for value in values if value.dtype.is_floating_point]
    wide = floats or [value.dtype.itemsize == 8 for value in values]
    return 2 * sum(wide) > len(wide)
