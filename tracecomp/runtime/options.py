"""The options of `jit`, checked when they are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tracecomp.executors.base import Executor
from tracecomp.executors.registry import resolve_executors
from tracecomp.transforms.base import Transform

_CHOICES: dict[str, tuple[Any, ...]] = {
    "fallback": ("warn", "error"),
    "dynamic": (None, True, False),
    "rng": ("eager", "fused"),
    "cuda_graphs": (False, True),
}


@dataclass(frozen=True)
class Options:
    executors: Sequence[Executor | str] | None = None
    transforms: Sequence[Transform] = ()
    fallback: str = "warn"
    memory_budget: int | None = None
    dynamic: bool | None = None
    rng: str = "eager"
    verify: int = 0
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        budget = self.memory_budget
        if budget is not None and (type(budget) not in (int, float) or not budget >= 0):
            raise ValueError(f"memory_budget must be None or a number of bytes, not {budget!r}")
        if not isinstance(self.verify, int) or self.verify < 0:
            raise ValueError(f"verify must be a number of calls, not {self.verify!r}")
        is_list = isinstance(self.transforms, (list, tuple))
        if not is_list or not all(isinstance(transform, Transform) for transform in self.transforms):
            raise TypeError(f"transforms must be a list of Transform instances, not {self.transforms!r}")
        if self.executors is not None:
            resolve_executors(self.executors, ())

    def lost_under(self, outer: "Options") -> list[str]:
        """Those that change what runs, were given here, and do not hold in the trace of `outer`."""
        lost = {
            "executors": any(e not in (*(outer.executors or ()), "torch") for e in self.executors or ()),
            "transforms": any(transform not in outer.transforms for transform in self.transforms),
            "memory_budget": self.memory_budget is not None and outer.memory_budget is None,
            "rng": self.rng not in ("eager", outer.rng),
            "cuda_graphs": self.cuda_graphs and not outer.cuda_graphs,
        }
        return [name for name, is_lost in lost.items() if is_lost]
