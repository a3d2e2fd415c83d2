"""Inputs next to an example that need a trace of their own, and that a server is sure to meet."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tracecomp.exporting.calls import Call
from tracecomp.ir import Effect, Proxy
from tracecomp.ir.proxy import map_leaves
from tracecomp.ir.sizes import is_symbolic

_MOST_OTHER_SIZES = 7

Example = tuple[Any, Any]  # args and kwargs


def with_other_masks(call: Call) -> Iterator[Example]:
    """Where Python looks at a mask, it usually asks whether all of it is set."""
    needed: set[Proxy] = set()
    for bsym in reversed(call.trace.bound_symbols):
        if Effect.GUARDS in bsym.effects or needed.intersection(bsym.outputs):
            needed.update(bsym.inputs)
    for path, proxy in call.arguments.items():
        mask = call.inputs[path]
        is_mask = not (mask.is_floating_point() or mask.is_complex()) and ((mask == 0) | (mask == 1)).all()
        if proxy in needed and is_mask and mask.numel():
            other = torch.ones_like(mask)
            other[(-1,) * mask.ndim] = not mask.all()
            yield map_leaves(Tensor, lambda t: other if t is mask else t, call.example)  # noqa: B023


def with_other_sizes(call: Call) -> Iterator[Example]:
    """A symbolic size is never 1, and a guard may leave out another value, such as a table's full length."""
    shapes = {id(call.inputs[path]): proxy.shape for path, proxy in call.arguments.items()}
    names = dict.fromkeys(repr(size) for shape in shapes.values() for size in shape if is_symbolic(size))
    guards = "\n".join(call.sizes.call_guards) if call.sizes else ""
    gaps = [[None, 1, *map(int, re.findall(rf"(?m)^{re.escape(name)} != (\d+)$", guards))] for name in names]
    choices = sorted(itertools.product(*gaps[:4]), key=lambda sizes: -sizes.count(None))

    def resized(tensor: Tensor, sizes: dict[str, int | None]) -> Tensor:
        for dim, size in enumerate(shapes.get(id(tensor), ())):
            if (new := sizes.get(repr(size))) is not None:
                tensor = tensor.index_select(dim, torch.arange(new, device=tensor.device) % tensor.shape[dim])
        return tensor

    for choice in choices[1 : 1 + _MOST_OTHER_SIZES]:
        yield map_leaves(Tensor, lambda t: resized(t, dict(zip(names, choice))), call.example)  # noqa: B023
