"""The on-disk kernel cache: a private folder of checksummed files that many processes can share."""

import atexit
import contextlib
import functools
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
import warnings
from pathlib import Path

DEFAULT_LIMIT_MB = 1024
_CHECKSUM_BYTES = 32
_ABANDONED_AFTER_SECONDS = 3600
# The user may point the cache at a folder that holds other files. Only names like these are ever deleted.
_ENTRY_NAME = re.compile(r"[0-9a-f]{40}\.\w+(?P<partial>\.\w+\.partial)?")

_private_folders: dict[int, Path] = {}  # by process id: a forked child must not rely on its parent's
_written_since_eviction: dict[Path, int] = {}


def key(*parts: str) -> str:
    """A file name stem that stands for these strings."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def folder(section: str) -> Path:
    """The folder for one executor's files. It exists, and nobody else can write to it."""
    root = _configured_root()
    try:
        return _made_private(root, section)
    except OSError as error:
        _report(root, error)
        return _private_folder(section)


def _private_folder(section: str) -> Path:
    """Stands in for that section of the configured folder, for as long as this process lasts."""
    section = f"{section}-{key(str(_configured_root()))[:8]}"
    if (root := _private_folders.get(os.getpid())) is None:
        made = Path(tempfile.mkdtemp(prefix="tracecomp-"))
        if (root := _private_folders.setdefault(os.getpid(), made)) != made:  # Another thread was faster.
            made.rmdir()
    return _made_private(root, section)  # A cleaner of temporary files may have removed it.


def find(section: str, name: str) -> Path | None:
    """The file that `store` wrote under this name, if it is there and intact."""
    return _look_up(section, name)[0]


def read(section: str, name: str) -> bytes | None:
    """The data that `store` was given under this name, if it is there and intact."""
    return _look_up(section, name)[1]


def store(section: str, name: str, data: bytes) -> Path:
    """Write `data`, followed by a checksum, atomically. `name` is a `key` and a suffix."""
    data += _checksum(name, data)
    path = folder(section) / name
    try:
        _write_atomically(path, data)
    except OSError as error:
        _report(path.parent.parent, error)
        path = _private_folder(section) / name
        _write_atomically(path, data)
    _keep_within_limit(path, len(data))
    return path


def _look_up(section: str, name: str) -> tuple[Path, bytes] | tuple[None, None]:
    paths = [folder(section) / name]
    if os.getpid() in _private_folders:
        paths.append(_private_folder(section) / name)
    for path in paths:
        with contextlib.suppress(OSError):
            contents = path.read_bytes()
            if contents[-_CHECKSUM_BYTES:] == _checksum(name, data := contents[:-_CHECKSUM_BYTES]):
                with contextlib.suppress(OSError):
                    os.utime(path)  # Eviction goes by modification time.
                return path, data
    return None, None


def _configured_root() -> Path:
    if chosen := os.environ.get("TRACECOMP_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.abspath(base), "tracecomp")


def _limit_bytes() -> int:
    text = os.environ.get("TRACECOMP_CACHE_LIMIT_MB") or str(DEFAULT_LIMIT_MB)
    try:
        return int(float(text) * 2**20)
    except (ValueError, OverflowError):
        _warn_once(f"TRACECOMP_CACHE_LIMIT_MB={text!r} is not a number; tracecomp uses {DEFAULT_LIMIT_MB}.")
        return DEFAULT_LIMIT_MB * 2**20


def _made_private(root: Path, section: str) -> Path:
    """Cached files are run as code, so whoever can write to the folder could act as this user."""
    for path in (root, root / section):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"other users can write to {path} (chmod 700 makes it private)")
    return root / section


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _write_atomically(path: Path, data: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def _keep_within_limit(newest: Path, size: int) -> None:
    """Evict on a process's first write, and again whenever it has written a sixteenth of the limit."""
    limit, directory = _limit_bytes(), newest.parent
    written = _written_since_eviction.get(directory, limit) + size
    _written_since_eviction[directory] = written if written < limit // 16 else 0
    if written >= limit // 16:
        with contextlib.suppress(OSError):
            _evict(directory, limit - limit // 16, newest)


def _evict(directory: Path, budget: int, keep: Path) -> None:
    """Delete the least recently used entries, and what killed writers left behind."""
    entries = []
    for path in directory.iterdir():
        if not (match := _ENTRY_NAME.fullmatch(path.name)):
            continue
        with contextlib.suppress(FileNotFoundError):  # Another process is evicting too.
            status = path.stat()
            if not match["partial"]:
                entries.append((status.st_mtime, status.st_size, path))
            elif status.st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        budget -= size
        if budget < 0 and path != keep:
            path.unlink(missing_ok=True)


def _report(root: Path, error: OSError) -> None:
    _warn_once(
        f"tracecomp cannot use the kernel cache {root}: {error.strerror or error}. New kernels are kept "
        "only until this process ends. Set TRACECOMP_CACHE_DIR to a private, writable folder."
    )


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@atexit.register
def _remove_private_folder() -> None:
    if path := _private_folders.pop(os.getpid(), None):
        shutil.rmtree(path, ignore_errors=True)
