"""Keeps images channels-last from one CPU convolution to the next, so that oneDNN need not reorder them.

It runs before the grad transform, whose rules then follow the new layout. Results keep their strides.
"""

import torch

from tracecomp.ir import BoundSymbol, Kind, Proxy, Shape, Trace, current_builder, layout, substitute
from tracecomp.ir.sizes import hints
from tracecomp.ops import lang, prims
from tracecomp.ops.convolution import convolution, is_channels_last
from tracecomp.transforms.dce import live_part
from tracecomp.transforms.flatten import flatten
from tracecomp.transforms.grad import is_unit

_LEAST_BYTES = 1 << 18
# Torch copies the weight to channels-last on each call, which only a much larger image repays.
_LEAST_IMAGE_TO_WEIGHT = 2
_ANY_LAYOUT = (Kind.POINTWISE, Kind.REDUCTION, Kind.INDEXING, Kind.FACTORY, Kind.CHECK)
_RESTRIDABLE_VIEWS = (prims.alias, prims.expand, prims.narrow)


def _last_strides(shape: Shape) -> Shape:
    return layout.strides_in_order(shape, (0, 2, 3, 1))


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

    def can_follow(self, bsym: BoundSymbol) -> bool:
        """Whether `bsym` works on its moved operands as they are, and gives only dense results."""
        reached = {proxy for proxy in bsym.inputs if proxy in self.moved}
        if not reached or bsym.sym.executor is not None or bsym.sym.aliases:
            return False
        if not all(layout.is_dense(proxy.shape, proxy.strides) for proxy in bsym.outputs):
            return False
        for step in bsym.leaves():
            if not reached.isdisjoint(step.inputs):
                if step.sym.kind not in _ANY_LAYOUT and step.sym not in _RESTRIDABLE_VIEWS:
                    return False
                reached.update(step.outputs if _moves(step) else ())
        return True

    def follow(self, bsym: BoundSymbol) -> BoundSymbol:
        if not any(proxy in self.moved for proxy in bsym.inputs):
            return bsym
        steps = [self.follow(step) for step in bsym.subsymbols]
        args, kwargs = substitute((bsym.args, bsym.kwargs), self.moved)
        if not steps and _moves(bsym):
            old = bsym.output
            if bsym.sym.kind is Kind.VIEW:
                self.moved[old] = bsym.sym.meta(*args)  # type: ignore[misc]
            else:
                self.moved[old] = old.like(strides=_last_strides(old.shape))
                args = (args[0], self.moved[old].strides) if bsym.sym is prims.copy else args
        output, all_output = substitute((bsym.output, bsym.all_output), self.moved)
        return bsym.replace(args=args, kwargs=kwargs, output=output, all_output=all_output, subsymbols=steps)


def _moves(step: BoundSymbol) -> bool:
    """Whether a primitive's result takes on its operand's layout. Statistics by channel have only one."""
    return bool(step.outputs) and (step.sym.kind is Kind.VIEW or hints(step.output.shape[2:]) != (1, 1))


def use_channels_last(trace: Trace) -> Trace:
    if not any(_gains(leaf) for bsym in trace.bound_symbols for leaf in bsym.leaves()):
        return trace
    if not torch.backends.mkldnn.is_available() or not torch.backends.mkldnn.enabled:
        return trace
    relayout = _Relayout()
    with trace.builder() as builder:
        for bsym in flatten(trace.bound_symbols, is_unit):
            builder.follow(bsym)
            if _gains(bsym):
                relayout.convolve(bsym)
            elif bsym.sym in _RESTRIDABLE_VIEWS:
                relayout.views[bsym.output] = bsym
                builder.bound_symbols.append(relayout.follow(bsym))
            elif relayout.can_follow(bsym):
                builder.bound_symbols.append(relayout.follow(bsym))
            else:
                for proxy in bsym.inputs:
                    relayout.restore(proxy)
                builder.bound_symbols.append(bsym)
        for proxy in trace.outputs:
            relayout.restore(proxy)
    return trace.replace(bound_symbols=live_part(builder.bound_symbols, trace.outputs))
