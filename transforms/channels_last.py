"""Keeps images channels-last from one CPU convolution to the next, so that oneDNN need not reorder them.

It works on primitives, where there is no backward. Results keep their strides.
"""

from collections.abc import Callable

import torch

from tracecomp.ir import BoundSymbol, Kind, Proxy, Shape, Trace, current_builder, layout, substitute
from tracecomp.ops import lang, prims
from tracecomp.ops.convolution import convolution, is_channels_last
from tracecomp.transforms.dce import live_part

_LEAST_BYTES = 1 << 18
# Torch copies the weight to channels-last on each call, which only a much larger image repays.
_LEAST_IMAGE_TO_WEIGHT = 2
_ANY_LAYOUT = (Kind.POINTWISE, Kind.INDEXING)
_RESTRIDABLE_VIEWS = (prims.alias, prims.expand, prims.narrow)


def _last_strides(shape: Shape) -> Shape:
    return layout.strides_in_order(shape, (0, 2, 3, 1))


def channels_last(image: Proxy) -> Proxy:
    """A new proxy like `image`, in that layout."""
    return image.like(strides=_last_strides(image.shape))


def _gains(bsym: BoundSymbol) -> bool:
    if bsym.sym is not convolution or not isinstance(image := bsym.output, Proxy):
        return False
    if image.ndim != 4 or image.device.type != "cpu" or image.dtype not in (torch.float32, torch.bfloat16):
        return False
    a, weight = bsym.args[:2]
    large = image.nbytes >= max(_LEAST_BYTES, _LEAST_IMAGE_TO_WEIGHT * weight.nbytes)
    return large and a.shape[1] > 1 and image.shape[1] > 1 and not is_channels_last(image)


class _Relayout:
    def __init__(self) -> None:
        self.moved: dict[Proxy, Proxy] = {}  # each value that now has another layout, and its new proxy
        self.restored: set[Proxy] = set()
        self.views: dict[Proxy, BoundSymbol] = {}  # as they were written

    def restore(self, proxy: Proxy) -> None:
        """Defines `proxy` again, with the strides that it had. A view is still a view of the same value."""
        views = []
        while proxy in self.moved and proxy not in self.restored:
            self.restored.add(proxy)
            if proxy in self.views:
                views.append(self.views[proxy])
                proxy = self.views[proxy].args[0]
            else:
                prims.copy.emit((self.moved[proxy], proxy.strides), {}, proxy)
        current_builder().bound_symbols += reversed(views)

    def convolve(self, bsym: BoundSymbol) -> None:
        a, *others = bsym.args
        for proxy in bsym.inputs[1:]:
            self.restore(proxy)
        image = lang.with_strides(self.moved.get(a, a), _last_strides(a.shape))
        self.moved[bsym.output] = convolution(image, *others)

    def follow(self, bsym: BoundSymbol) -> bool:
        """Emits `bsym` on its moved operands, if it has some and can work on any layout."""
        if not any(proxy in self.moved for proxy in bsym.inputs):
            return False
        if bsym.sym is prims.copy and not layout.is_dense(bsym.output.shape, bsym.output.strides):
            return False
        args, old = substitute(bsym.args, self.moved), bsym.output
        if bsym.sym in _RESTRIDABLE_VIEWS:
            self.views[old], self.moved[old] = bsym, bsym.sym(*args)
        elif bsym.sym.kind is Kind.REDUCTION:
            bsym.sym.emit(args, {}, old)
        elif bsym.sym is prims.copy:
            self.moved[old] = prims.copy(args[0], _last_strides(old.shape))
        elif bsym.sym.kind in _ANY_LAYOUT:
            self.moved[old] = bsym.sym.emit(args, {}, channels_last(old))
        else:
            return False
        return True


def use_channels_last(trace: Trace, also: Callable[[BoundSymbol], bool]) -> Trace:
    """`also` picks more convolutions, whose kernel does not copy the weight."""
    chosen = {b for b in trace.bound_symbols if _gains(b) or (also(b) and not is_channels_last(b.output))}
    if not chosen or not torch.backends.mkldnn.is_available():
        return trace
    relayout = _Relayout()
    with trace.builder() as builder:
        for bsym in trace.bound_symbols:
            builder.follow(bsym)
            if bsym in chosen:
                relayout.convolve(bsym)
            elif not relayout.follow(bsym):
                for proxy in bsym.inputs:
                    relayout.restore(proxy)
                builder.bound_symbols.append(bsym)
        for proxy in trace.outputs:
            relayout.restore(proxy)
    return trace.replace(bound_symbols=live_part(builder.bound_symbols, trace.outputs))
