"""The off switch: while it is set, a jitted function simply calls the plain one."""

import contextlib
import os
from collections.abc import Iterator

# One item for each open block. Not kept by thread: CUDA recomputes a checkpoint on a thread of its own.
open_blocks: list[None] = []


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Inside this block, in every thread, jitted functions and modules run eagerly and do not warn."""
    open_blocks.append(None)
    try:
        yield
    finally:
        open_blocks.pop()


def is_off() -> bool:
    return bool(open_blocks) or os.environ.get("TRACECOMP_DISABLE", "0") not in ("", "0")
