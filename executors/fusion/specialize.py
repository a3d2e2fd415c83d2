"""Compiles a region whose sizes are symbolic: once for each range of sizes that its code holds for."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tracecomp.executors.fusion.loop_ir import Kernel
from tracecomp.executors.fusion.region import Region
from tracecomp.ir import BoundSymbol, Proxy, Trace, map_proxies
from tracecomp.ir.builder import Builder
from tracecomp.ir.printer import define
from tracecomp.ir.sizes import FUNCTIONS, Sizes, is_symbolic, map_symbolic, numbers_in, pin
from tracecomp.ops import prims


def sizes_of(region: Region) -> Sizes | None:
    """The variables that the region is written in, if it uses any."""
    proxies = [*region.inputs, *(proxy for bsym in region.bound_symbols for proxy in bsym.outputs)]
    numbers = numbers_in([[(p.shape, p.strides) for p in proxies], [b.args for b in region.bound_symbols]])
    return next((number.sizes for number in numbers if is_symbolic(number)), None)


def number_lines(kernel: Kernel) -> list[str]:
    """Python that gives each NUMBER buffer's name its value."""
    return [
        f"{b.name} = {'float' if b.dtype.is_floating_point else 'int'}({source.name}{'.item()' * is_tensor})"
        for b, (source, is_tensor) in kernel.numbers.items()
    ]


def define_launcher(
    parameters: Sequence[str], lines: Sequence[str], namespace: Mapping[str, Any], sizes: Sizes | None
) -> Callable[..., Any]:
    """A function with the body `lines`, in which symbolic sizes have the running call's values."""
    head = [f"def launch({', '.join(parameters)}):"]
    head += [sizes.unpacking("sizes.values", "\n".join(lines))] if sizes else []
    known = {**FUNCTIONS, "sizes": sizes.current} if sizes else {}
    return define("launch", "\n    ".join([*head, *lines]), {**namespace, **known})


def with_numbers_as_inputs(trace: Trace) -> tuple[Trace, dict[Proxy, Any]]:
    """Each `prims.number` reads a proxy in place of its number, so that numbers do not tell regions apart."""
    numbers: dict[Proxy, Any] = {}
    bsyms = list(trace.bound_symbols)
    with trace.builder():
        for place, bsym in enumerate(bsyms):
            if bsym.sym is prims.number:
                numbers[stand_in := Proxy((), bsym.output.dtype, torch.device("cpu"))] = bsym.args[0]
                bsyms[place] = bsym.replace(args=(stand_in, *bsym.args[1:]))
    return trace.replace(bound_symbols=bsyms), numbers


def with_numbers(step: BoundSymbol | Region, numbers: Mapping[Proxy, Any]) -> BoundSymbol | Region:
    """Undoes `with_numbers_as_inputs` for a step that no region took. A region only notes its numbers."""
    if isinstance(step, BoundSymbol):
        return step.substitute(numbers)
    own = {proxy: numbers[proxy] for proxy in step.inputs if proxy in numbers}
    return dataclasses.replace(step, inputs=sorted(step.inputs, key=own.__contains__), numbers=own)


def with_sizes_replaced(region: Region) -> Region:
    """The same region in other proxies, with each symbolic size pinned to its present value."""
    twins: dict[Proxy, Proxy] = {}

    def twin(proxy: Proxy) -> Proxy:
        if proxy not in twins:
            shape, strides = map_symbolic(pin, (proxy.shape, proxy.strides))
            twins[proxy] = Proxy(shape, proxy.dtype, proxy.device, strides)
            twins[proxy].name = proxy.name
        return twins[proxy]

    with Builder():
        bsyms = [
            bsym.replace(
                args=map_proxies(twin, map_symbolic(pin, bsym.args)),
                output=map_proxies(twin, bsym.output),
            )
            for bsym in region.bound_symbols
        ]
        storages = {twin(proxy): twin(storage) for proxy, storage in region.storages.items()}
        return Region(list(map(twin, region.inputs)), bsyms, list(map(twin, region.outputs)), storages)
