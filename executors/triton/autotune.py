"""Times a few launch shapes on a region's first call, and remembers the fastest on disk."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from tracecomp.executors import cache
from tracecomp.executors.fusion import Fused, FusionFailed
from tracecomp.executors.triton.device import Device
from tracecomp.executors.triton.generator import Launch
from tracecomp.executors.triton.tiling import Tuning
from tracecomp.ops import prims

CANDIDATES = (Tuning(), Tuning(0.5, 1), Tuning(2, 1), Tuning(0.5, 2), Tuning(1, 2), Tuning(0.5, 4))
_BY_TEXT = {repr(tuning).encode(): tuning for tuning in CANDIDATES}


def _identity(launches: Sequence[Launch]) -> Hashable:
    splits = [repr([writer.splits.values() for writer in launch.phases]) for launch in launches]
    return tuple((launch.source, launch.warps, text) for launch, text in zip(launches, splits))


def autotuned(
    plan: Callable[[Tuning], Sequence[Launch]],
    start: Callable[[Sequence[Launch]], Callable[[], Fused]],
    device: Device,
    written: Sequence[int],
) -> Callable[[], Fused]:
    """As `start(plan(tuning))`, with the best tuning. The region overwrites the inputs in `written`."""
    entry = cache.key(device.name, repr(_identity(plan(CANDIDATES[0])))) + ".tuning"
    if known := _BY_TEXT.get(cache.read("triton", entry) or b""):
        return start(plan(known))
    waits: dict[Hashable, tuple[Tuning, Callable[[], Fused]]] = {}
    for tuning in CANDIDATES:
        launches = plan(tuning)
        if _identity(launches) not in waits:
            waits[_identity(launches)] = tuning, start(launches)

    def finish() -> Fused:
        (default, wait), *others = waits.values()
        built = {default: wait()}
        for tuning, wait in others:
            with contextlib.suppress(FusionFailed):  # A larger tile may not fit the device.
                built[tuning] = wait()

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            nonlocal built
            if len(built) > 1 and device.can_time():
                # Timing runs a region many times, so it writes to copies.
                spare = [prims.run_copy(x, x.stride()) if n in written else x for n, x in enumerate(inputs)]
                best = min(built, key=lambda each: device.seconds(functools.partial(built[each].fn, *spare)))
                cache.store("triton", entry, repr(best).encode())
                built = {best: built[best]}
            return next(iter(built.values())).fn(*inputs)

        return built[default]._replace(fn=run)

    return finish
