"""Compiles a region whose sizes are symbolic: once for each range of sizes that its code holds for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracecomp.executors.fusion.region import Region
from tracecomp.ir import Proxy, map_proxies
from tracecomp.ir.builder import Builder
from tracecomp.ir.printer import define
from tracecomp.ir.sizes import FUNCTIONS, Sizes, is_symbolic, map_symbolic, numbers_in, pin


def sizes_of(region: Region) -> Sizes | None:
    """The variables that the region is written in, if it uses any."""
    proxies = [*region.inputs, *(proxy for bsym in region.bound_symbols for proxy in bsym.outputs)]
    numbers = numbers_in([[(p.shape, p.strides) for p in proxies], [b.args for b in region.bound_symbols]])
    return next((number.sizes for number in numbers if is_symbolic(number)), None)


def define_launcher(
    parameters: Sequence[str], lines: Sequence[str], namespace: Mapping[str, Any], sizes: Sizes | None
) -> Callable[..., Any]:
    """A function with the body `lines`, in which symbolic sizes have the running call's values."""
    head = [f"def launch({', '.join(parameters)}):"]
    head += [sizes.unpacking("sizes.values", "\n".join(lines))] if sizes else []
    known = {**FUNCTIONS, "sizes": sizes.current} if sizes else {}
    return define("launch", "\n    ".join([*head, *lines]), {**namespace, **known})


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
