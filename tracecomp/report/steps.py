"""What the views need to know about the traces that ran."""

import collections
import math
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

import torch

from tracecomp.executors.base import Claim
from tracecomp.ir import BoundSymbol, Kind, Proxy, SourceLine, Trace, layout
from tracecomp.ir.sizes import hints
from tracecomp.runtime.api import last_backward_traces, last_traces
from tracecomp.transforms.flatten import to_primitives


def final_traces(fn: Any) -> dict[str, Trace]:
    """The forward, and the backward if there is one."""
    forward, backward = last_traces(fn)[-1], last_backward_traces(fn)
    # If torch runs all of a call, then its last trace still has the user's calls in it.
    forward = forward.replace(bound_symbols=to_primitives(forward.bound_symbols))
    return {"forward": forward, **({"backward": backward[-1]} if backward else {})}


def operations(bsym: BoundSymbol) -> list[str]:
    """What a fused kernel computes, in order."""
    return [step.sym.name for step in bsym.subsymbols if step.sym.kind not in (Kind.VIEW, Kind.FACTORY)]


def footprint(proxy: Proxy) -> int:
    """Its bytes in memory. Symbolic sizes count as in the call that was compiled."""
    return bytes_spanned(hints(proxy.shape), hints(proxy.strides), proxy.dtype)


def bytes_spanned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """An expanded element counts once."""
    return min(math.prod(shape), layout.extent(shape, strides)) * dtype.itemsize


def main_source(bsym: BoundSymbol) -> SourceLine | None:
    """For a fused kernel, the line that most of its operations come from."""
    fused = bsym.subsymbols if bsym.sym.is_fusion else ()
    lines = collections.Counter(step.source for step in fused if step.sym.kind is not Kind.VIEW)
    return max(lines, key=lines.__getitem__, default=bsym.source)


def place(source: SourceLine | None) -> str:
    return f"{PurePath(source.file).name}:{source.line}" if source else ""


def places(bsyms: Iterable[BoundSymbol | Claim], most: int = 4) -> str:
    """Such as `model.py:10, 12; loss.py:3`."""
    files: dict[str, set[int]] = {}
    for source in (bsym.source for bsym in bsyms if bsym.source):
        files.setdefault(PurePath(source.file).name, set()).add(source.line)
    lines = {file: [str(line) for line in sorted(found)] for file, found in files.items()}
    return "; ".join(f"{file}:{', '.join(n[:most] + ['...'] * (len(n) > most))}" for file, n in lines.items())
