"""One line that tells what a long compilation is doing, where a person is watching."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.25

_thread = threading.local()


def _watched_stream() -> TextIO | None:
    if type(sys.stdout).__module__.startswith(("ipykernel", "google.colab")):
        return sys.stdout  # A notebook shows stderr as an error.
    with contextlib.suppress(AttributeError, ValueError):  # It may be None, or closed.
        return sys.stderr if sys.stderr.isatty() else None
    return None


@contextlib.contextmanager
def showing(activity: str) -> Iterator[None]:
    """Activities nest. The line appears once the outermost has taken a while, and is erased at its end."""
    activities = vars(_thread).setdefault("activities", [])
    stream, done = None if activities else _watched_stream(), threading.Event()
    painter = stream and threading.Thread(target=_paint, args=(stream, activities, done), daemon=True)
    activities.append(activity)
    try:
        if painter:
            painter.start()
        yield
    finally:
        done.set()
        if painter and painter.is_alive():
            painter.join()
        activities.pop()


def _paint(stream: TextIO, activities: list[str], done: threading.Event) -> None:
    start, width, pause = time.monotonic(), 0, DELAY_SECONDS
    with contextlib.suppress(OSError, ValueError):  # The terminal may go away.
        while not done.wait(pause):
            text = f"tracecomp [{time.monotonic() - start:.0f} s] {': '.join(activities)}"
            text = "".join(filter(str.isprintable, text))[: shutil.get_terminal_size().columns - 1]
            width, pause = max(width, len(text)), _REFRESH_SECONDS
            print(f"\r{text:{width}}", end="", file=stream, flush=True)
        if width:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)
