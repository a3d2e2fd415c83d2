"""Draws from Python's and numpy's generators. Each is a step of the trace, and is read as by `item`."""

import dataclasses
import functools
import random
import types
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir import Effect, Proxy, Symbol
from tracecomp.ir.sizes import hint, is_symbolic, map_symbolic, pin
from tracecomp.ops.prims import GuardFailed
from tracecomp.tracer.errors import Raised, Untraceable
from tracecomp.tracer.knowledge.origins import is_importable
from tracecomp.tracer.knowledge.table import InstancesReplaced, Replaced, know, known, once_loaded, present
from tracecomp.tracer.watching import kinds, objects
from tracecomp.tracer.watching.substitutes import Substitute, cannot_repeat, original_of, refuse
from tracecomp.tracer.watching.watcher import Watcher

_EFFECTS = Effect.RANDOM | Effect.RAISES | Effect.GUARDS | Effect.PYTHON


@dataclasses.dataclass(frozen=True)
class Rewindable:
    """Such a generator, with the methods by which a restart winds back one of torch's."""

    generator: Any
    device = torch.device("cpu")

    def get_state(self) -> Any:
        if isinstance(self.generator, random.Random):
            return self.generator.getstate()
        bits = getattr(self.generator, "bit_generator", None)
        return self.generator.get_state(legacy=False) if bits is None else bits.state

    def set_state(self, state: Any) -> None:
        if isinstance(self.generator, random.Random):
            self.generator.setstate(state)
        elif hasattr(self.generator, "bit_generator"):
            self.generator.bit_generator.state = state
        else:
            self.generator.set_state(state)


def _is_constant(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_constant, value))
    return is_symbolic(value) or objects.is_atom(value) or (type(value) is type and is_importable(value))


def _draw(watcher: Watcher, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if watcher.muted is not None:
        return method(*args, **kwargs)
    recorder, generator = watcher.recorder, getattr(method, "__self__", None)
    watcher.check_runs_once("draws a random number")
    with recorder.emitting():
        name = kinds.name_of(method)
        if known(InstancesReplaced, type(generator)) is None or not _is_constant([*args, *kwargs.values()]):
            raise cannot_repeat(method)
        if watcher.open_caches:
            raise Raised(f"it calls {name} as it fills a cache", "Fill the cache beforehand")
        if (rewindable := Rewindable(generator)) not in recorder.operators.generators:
            recorder.operators.generators[rewindable] = rewindable.get_state()
        plain_args, values = map_symbolic(hint, (args, list(kwargs.values())))
        value = method(*plain_args, **dict(zip(kwargs, values)))
        number = value.item() if objects.is_numpy(value, "number") else value
        if type(number) not in (int, float) or not abs(number) < 2**53:
            reason = f"it draws a {type(value).__name__} with {name}, where only a number can be replayed"
            raise Untraceable(reason, "Draw it with torch")
        dtype = torch.int64 if type(number) is int else torch.float64
        with torch_internals.dispatch_modes_disabled():
            tensor = torch.tensor(number, dtype=dtype, device="cpu")
        run = functools.partial(_draw_again, method, type(value), dtype)
        sym = Symbol(method.__name__, run, module="draw", effects=_EFFECTS)
        recorder.tensors.add(tensor, sym.emit(args, kwargs, Proxy.describing(tensor)))
    read = tensor.item()
    return read if type(value) is type(number) else type(value)(pin(read))


def _draw_again(method: Any, kind: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    value = method(*args, **kwargs)
    if type(value) is not kind:
        raise GuardFailed(f"{method.__name__} no longer gives a {kind.__name__}")
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


def _pick(watcher: Watcher, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It takes the program's objects, so it runs as a part of the program, and draws positions."""
    if type(method) is not types.MethodType:
        return method(*args, **kwargs)
    return method.__func__(Substitute(original_of(method.__self__), None), *args, **kwargs)


_DRAWS = ("random", "getrandbits", "_randbelow", "randrange", "randint", "uniform", "gauss", "triangular")
_VARIATES = [name for name in vars(random.Random) if name.endswith("variate")]
know(InstancesReplaced(), random.Random)
know(Replaced(_draw), *present(random.Random, *_DRAWS, *_VARIATES))
know(Replaced(_pick), *present(random.Random, "choice", "choices", "sample", "shuffle"))
know(Replaced(refuse), *present(random.Random, "seed", "getstate", "setstate", "randbytes"))


@once_loaded("numpy.random")
def _numpy(module: Any) -> None:
    others = ("seed", "get_state", "set_state", "spawn", "shuffle", "permuted")
    for cls in (module.RandomState, module.Generator):
        methods = {name: member for name, member in vars(cls).items() if callable(member) and name[0] != "_"}
        know(InstancesReplaced(), cls)
        know(Replaced(_draw), *(member for name, member in methods.items() if name not in others))
