"""Where a bound symbol comes from. Whatever a pass makes of it keeps these."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, eq=False)
class Scope:
    """Marks bound symbols whose saved tensors are treated together, such as a checkpointed block."""

    name: str
    run: Callable[..., Any]  # run(block, *inputs) returns block(*inputs)


class Origin(Protocol):
    source: SourceLine | None
    scope: Scope | None
    module_path: str  # of the innermost `nn.Module` that was running
