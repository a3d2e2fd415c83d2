"""The nvFuser executor: it builds each region's definition, and writes the function that runs it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp.executors.base import logger
from tracecomp.executors.fusion import Fused, FusionExecutor, FusionFailed, Region
from tracecomp.executors.fusion.specialize import sizes_of
from tracecomp.executors.nvfuser import support
from tracecomp.executors.nvfuser.boundary import Boundary, Execute
from tracecomp.executors.nvfuser.translate import FUNCTION, translate
from tracecomp.ir import BoundSymbol, Proxy, layout
from tracecomp.ir.printer import define
from tracecomp.ir.sizes import Sizes, hints, naming

try:
    import nvfuser_direct
except ImportError as error:
    raise ImportError(
        f"the nvfuser executor needs nvFuser, which could not be imported ({error}). "
        "Install it on Python 3.12 with: pip install 'tracecomp[nvfuser]'"
    ) from error

_CACHED_DEFINITIONS = 4096


def fill(definition: Any, source: str) -> Any:
    """Runs `source`, the text of a translated region, on an empty FusionDefinition, and returns that."""
    function, failure = define(FUNCTION, source, {"DataType": nvfuser_direct.DataType}), None
    with definition:
        try:
            function(definition)
        except Exception as error:  # Leaving the block by an exception would print it.
            failure = error
    if failure is not None:
        raise failure
    return definition


class NvFuserExecutor(FusionExecutor):
    max_region_size = 200  # The segmenter's time grows faster than a region does.
    device_type = "cuda"
    takes_symbolic_sizes = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._prepared = functools.lru_cache(_CACHED_DEFINITIONS)(self.prepare)

    def declines(self, bsym: BoundSymbol) -> str | None:
        return support.why_not(bsym, self.device_type)

    def prepare(self, source: str, device: torch.device) -> Execute:
        """A function from the definition's inputs to its outputs, which builds kernels on its first call."""
        return functools.partial(fill(nvfuser_direct.FusionDefinition(), source).execute, device=device.index)

    def compile(self, region: Region) -> Fused:
        sizes, device = sizes_of(region) or Sizes(), region.outputs[0].device
        misses = self._prepared.cache_info().misses
        with sizes.by_form(), naming(sizes) as names:
            boundary = Boundary(region)
            source = translate(boundary.inner, names)
        try:
            with sizes.by_form():
                run = boundary.around(self._prepared(source, device), list(names))
            # nvFuser builds on the first call, and a failure must show while torch can still take over.
            values = [sizes.hint_of(variable.name) for variable in sizes.variables]
            sizes.call_with(values, run, *_zeros(region.inputs, device))
        except Exception as error:
            logger.debug("%s\n%s", error, source)
            first_line = next(filter(None, map(str.strip, str(error).splitlines())), type(error).__name__)
            raise FusionFailed(f"nvFuser failed: {first_line}") from error
        return Fused(run, source, built=self._prepared.cache_info().misses > misses)


def _zeros(proxies: Sequence[Proxy], device: torch.device) -> list[Tensor]:
    """Tensors that fit `proxies`, all on the memory that the largest needs."""
    layouts = [(hints(proxy.shape), hints(proxy.strides)) for proxy in proxies]
    sizes = [layout.extent(*each) * proxy.dtype.itemsize for each, proxy in zip(layouts, proxies)]
    memory = torch.zeros(max(sizes, default=0) // 8 + 1, dtype=torch.int64, device=device)
    return [memory.view(proxy.dtype).as_strided(*each) for each, proxy in zip(layouts, proxies)]


nvfuser_executor = NvFuserExecutor("nvfuser")
