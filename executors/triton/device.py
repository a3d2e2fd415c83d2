"""What the executor needs of whatever runs its launches: a GPU, or Triton's interpreter."""

from collections.abc import Callable
from typing import NamedTuple

from tracecomp.executors.triton.generator import Launch


class Runner(NamedTuple):
    run: Callable[..., None]  # takes a tensor or a number for each of the launch's buffers
    built: bool = False


class Device:
    name: str  # Tuning results are shared between devices of one name.

    def start(self, launch: Launch) -> Callable[[], Runner]:
        """Begins to build `launch`. The function returned waits for the result."""
        raise NotImplementedError

    def can_time(self) -> bool:
        return True

    def seconds(self, run: Callable[[], object]) -> float:
        raise NotImplementedError
