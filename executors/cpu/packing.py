"""Copies what every row would gather with a stride into a temporary, once, in the order that it is read."""

from __future__ import annotations

import dataclasses

from tracecomp.executors.fusion.loop_ir import (
    Buffer,
    Index,
    Kernel,
    Phase,
    Role,
    Store,
    Sweep,
    Value,
    Values,
    volume,
    weight,
)
from tracecomp.ir.sizes import typical

_MIN_READS = 16  # of each element, for the copy to pay


def pack_strided_loads(kernel: Kernel) -> Kernel:
    """The values of `kernel` are changed in place."""
    temporaries, phases = list(kernel.temporaries), []
    for phase in kernel.phases:
        packed: dict[tuple[Buffer | None, Index], Store] = {}
        for sweep in phase.sweeps:
            for value in [value for value in sweep.values if _is_worth_packing(value, phase, sweep)]:
                if (value.buffer, value.index) not in packed:
                    axes = [axis for axis in (*phase.rows, *sweep.axes) if axis in value.axes]
                    buffer = Buffer(Role.TEMPORARY, value.dtype, volume(axes), f"tmp{len(temporaries)}")
                    load = Values().at(value.buffer, value.index)
                    store = packed[value.buffer, value.index] = Store(buffer, Index.dense(axes), load)
                    temporaries.append(buffer)
                    phases.append(Phase(axes[:-1], [Sweep(axes[-1:], [load], [store])]))
                store = packed[value.buffer, value.index]
                value.buffer, value.index = store.buffer, store.index
        phases.append(phase)
    return dataclasses.replace(kernel, temporaries=temporaries, phases=phases)


def _is_worth_packing(value: Value, phase: Phase, sweep: Sweep) -> bool:
    if (
        value.buffer is None
        or value.operands
        or not sweep.axes
        or typical(value.index.stride(sweep.axes[-1])) <= 1
    ):
        return False
    if weight(phase.rows) * weight(sweep.axes) < _MIN_READS * weight(value.axes):
        return False
    return not any(store.buffer is value.buffer for each in phase.sweeps for store in each.stores)
