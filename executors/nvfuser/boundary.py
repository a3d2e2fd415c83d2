"""Takes the reshapes and slices at a region's edges out of its definition.

As views they cost nothing, whereas inside a definition they slow nvFuser's schedulers and split its kernels.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor, dtype

from tracecomp.executors.fusion import Region
from tracecomp.ir import BoundSymbol, Builder, Kind, Proxy, Shape, layout
from tracecomp.ir.sizes import evaluator
from tracecomp.ops import prims
from tracecomp.transforms.dce import live_part

Execute = Callable[[Sequence[Tensor | int]], Sequence[Tensor]]


def distinct_shape(proxy: Proxy) -> Shape:
    """The shape in which nvFuser is given an input: without the repeats of an expanded dimension."""
    return tuple(size if stride else 1 for size, stride in zip(proxy.shape, proxy.strides))


def _hinders(bsym: BoundSymbol) -> bool:
    if bsym.sym is not prims.reshape:
        return bsym.sym is prims.narrow
    return [n for n in bsym.args[0].shape if n != 1] != [n for n in bsym.output.shape if n != 1]


def _keeps_order_in_memory(bsym: BoundSymbol) -> bool:
    if bsym.sym not in (prims.reshape, prims.permute, prims.alias, prims.convert):
        return False
    operand, result = bsym.args[0], bsym.output
    if bsym.sym is prims.convert and not layout.same_layout(result.shape, result.strides, operand.strides):
        return False
    return layout.is_dense(operand.shape, operand.strides)


class Boundary:
    """`inner` is the region without those views, and `around` puts them back."""

    def __init__(self, region: Region) -> None:
        self.region = region
        # For an input, or a view of one: its argument, and the offset in elements from that one's first.
        self.places = {proxy: (argument, 0) for argument, proxy in enumerate(region.inputs)}
        steps = []
        for bsym in region.bound_symbols:
            if bsym.sym.kind is Kind.VIEW and bsym.args[0] in self.places:
                argument, offset = self.places[bsym.args[0]]
                if bsym.sym is prims.narrow:
                    operand, dim, start = bsym.args[:3]
                    offset += start * operand.strides[dim]
                self.places[bsym.output] = argument, offset
            if bsym.output not in self.places or not _hinders(bsym):
                steps.append(bsym)
        self.producers = {bsym.output: bsym for bsym in steps}
        with Builder() as builder:
            outputs = [self._before_reshapes(proxy) for proxy in region.outputs]
        steps = live_part(steps + builder.bound_symbols, outputs)
        own = {bsym.output for bsym in steps}
        read = dict.fromkeys([*(proxy for bsym in steps for proxy in bsym.inputs), *outputs])
        inputs = [proxy for proxy in read if proxy not in own]
        self.inner = replace(region, inputs=inputs, bound_symbols=steps, outputs=outputs)

    def _before_reshapes(self, output: Proxy) -> Proxy:
        """A value with the memory of `output`. Casts that followed the reshapes are emitted again."""
        found = proxy = output
        casts: list[dtype] = []
        skipped_casts: list[dtype] = []
        while (bsym := self.producers.get(proxy)) and _keeps_order_in_memory(bsym):
            if bsym.sym is prims.convert:
                casts.insert(0, proxy.dtype)
            proxy = bsym.args[0]
            if _hinders(bsym):
                found, skipped_casts = proxy, list(casts)
        return functools.reduce(prims.convert, skipped_casts, found)

    def around(self, execute: Execute, sizes: Sequence[int]) -> Callable[..., Sequence[Tensor]]:
        """The function for the region, given the one for `inner`, which also takes `sizes`."""
        numbers = evaluator(sizes)
        readers = [self._reader(proxy) for proxy in self.inner.inputs]
        pairs = enumerate(zip(self.region.outputs, self.inner.outputs))
        reshaped = [(at, evaluator(p.shape), evaluator(p.strides)) for at, (p, own) in pairs if p is not own]

        def run(*tensors: Tensor) -> Sequence[Tensor]:
            results = list(execute([*[read(tensors) for read in readers], *numbers()]))
            for place, shape, strides in reshaped:
                results[place] = results[place].as_strided(shape(), strides())
            return results

        return run

    def _reader(self, proxy: Proxy) -> Callable[[Sequence[Tensor]], Tensor]:
        at, offset = self.places[proxy]
        if proxy is self.region.inputs[at] and distinct_shape(proxy) == proxy.shape:
            return lambda tensors: tensors[at]
        shape, strides, start = map(evaluator, (distinct_shape(proxy), proxy.strides, (offset,)))
        return lambda ts: ts[at].as_strided(shape(), strides(), ts[at].storage_offset() + start()[0])
