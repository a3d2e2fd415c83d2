"""State that holds for the length of a block, or of a call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def assigned(owner: Any, name: str, value: Any) -> Iterator[Any]:
    """A thread-local that was not set yet is left as None."""
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield value
    finally:
        setattr(owner, name, before)


def within(context: Callable[[], Any], run: Callable[..., Any], *args: Any) -> Any:
    with context():
        return run(*args)
