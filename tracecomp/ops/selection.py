"""Who gets the gradient where `clamp` meets a bound, or `fmax` a tie. Torch 2.14 changed that."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tracecomp.ir import Proxy
from tracecomp.ops import lang
from tracecomp.ops.lang import where

TIES_ARE_SHARED = torch.__version__ >= (2, 14)  # type: ignore[operator]

Share = Callable[[], Proxy]  # deferred, since a bound may be absent or need no gradient


def _share(g: Proxy, tied: Proxy, lost: Proxy) -> Proxy:
    return where(lost, 0, where(tied, g / 2, g))


def fmax_shares(g: Proxy, a: Proxy, b: Proxy) -> tuple[Proxy, Proxy]:
    if TIES_ARE_SHARED:
        return _share(g, a == b, a < b), _share(g, a == b, b < a)
    first = (a >= b) | (b != b)
    return where(first, g, 0), where(first, 0, g)


def clamp_shares(g: Proxy, x: Proxy, low: Any, high: Any) -> tuple[Share, Share, Share]:
    """The gradients of `x`, `low` and `high`, before they are summed to their shapes."""
    if TIES_ARE_SHARED and (isinstance(low, Proxy) or isinstance(high, Proxy)):
        return _shared(g, x, low, high)
    tests = (lang.gt, lang.lt) if TIES_ARE_SHARED else (lang.ge, lang.le)
    inside = [test(x, bound) for test, bound in zip(tests, (low, high)) if bound is not None]
    return (
        lambda: where(functools.reduce(lang.bitwise_and, inside), g, 0),
        lambda: where(x < low if high is None else (x < low) & (low < high), g, 0),
        lambda: where(x > high if low is None else (x > high) | (high < low), g, 0),
    )


def _shared(g: Proxy, x: Proxy, low: Any, high: Any) -> tuple[Share, Share, Share]:
    if low is None or high is None:
        bound, loses = (low, lang.lt) if high is None else (high, lang.gt)
        of_bound = functools.partial(_share, g, x == bound, loses(bound, x))
        return functools.partial(_share, g, x == bound, loses(x, bound)), of_bound, of_bound
    at_low, at_high = ((x == bound) & (low < high) for bound in (low, high))
    return (
        lambda: _share(g, at_low | at_high, (x < low) | (x > high)),
        lambda: where(at_low, g / 2, where((x < low) & (low <= high), g, 0)),
        lambda: where(at_high, g / 2, where(((x > high) & (low <= high)) | (high < low), g, 0)),
    )
