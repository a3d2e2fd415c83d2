"""Finding, identifying and running the system's C compiler."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tracecomp.executors import cache

HEADER_FOLDER = Path(__file__).parent
_TIMEOUT_SECONDS = 600

# Results depend on these.
SEMANTICS = ("-std=gnu11", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno")
# Kernels arrive vectorised, so -O2 adds build time and little else. GCC needs the other two to clear the
# upper halves of registers on return, and to keep vectors in registers around a rare call.
OPTIMIZATION = ("-O1", "-fexpensive-optimizations", "-fcaller-saves")
_DIAGNOSTICS = ("-Wno-psabi", "-Werror=implicit-function-declaration")
# The few libc and libm functions that a kernel calls are already in the process.
_OUTPUT = ("-pipe", "-fPIC", "-shared", "-nostdlib", "-fno-stack-protector")
_IF_ACCEPTED = (
    # Without these, GCC 12 and later copy a vector of 64-bit lanes in pieces that the next load waits for.
    *("-mmove-max=512", "-mstore-max=512"),
    # This work takes a tenth of GCC's time, and makes no kernel faster.
    *("-ftrack-macro-expansion=0", "-fno-ipa-modref", "-fno-tree-bit-ccp", "-fno-tree-reassoc"),
)
_PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")

_running: set[subprocess.Popen[str]] = set()


class BuildError(Exception):
    """A kernel could not be built or loaded. The message says why."""


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    fingerprint: str  # of everything but the source that decides what the compiler makes

    def compile(self, source: str, output: Path) -> None:
        """Build a shared library. Temporary files go beside it."""
        source_path = output.with_suffix(".c")
        source_path.write_text(source, encoding="utf-8")
        arguments = [
            *_accepted_flags(self.command),
            f"-I{HEADER_FOLDER}",
            str(source_path),
            "-o",
            str(output),
        ]
        done = _run([*self.command, *arguments], {**os.environ, "TMPDIR": str(output.parent)})
        if done.returncode or not output.exists():
            lines = done.stdout.replace(f"{output.parent}{os.sep}", "").splitlines()
            summary = "\n".join(([line for line in lines if "error" in line] or lines)[:5])
            raise BuildError(f"the C compiler {self.command[0]} failed (status {done.returncode}): {summary}")


def current() -> Toolchain:
    """The toolchain that the environment asks for. No process is started to identify it."""
    return _toolchain(*(os.environ.get(name, "") for name in ("CC", "TRACECOMP_CFLAGS", "PATH")))


def processor_has(*words: str) -> bool:
    """Whether the system's description of the processor has all of these, such as a vendor and a feature."""
    return set(words) <= set(_processor().split())


def kill_compilers() -> None:
    for process in list(_running):
        _kill(process)


def _run(command: list[str], environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=environment,
        start_new_session=True,  # Ctrl-C must not make a good kernel look broken.
    ) as process:
        _running.add(process)
        try:
            messages, _ = process.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            _kill(process)
            raise BuildError(f"{command[0]} did not finish in {_TIMEOUT_SECONDS} s") from None
        finally:
            _running.discard(process)
    return subprocess.CompletedProcess(command, process.returncode, messages)


def _kill(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@functools.cache
def _toolchain(cc: str, extra_flags: str, search_path: str) -> Toolchain:
    try:
        words, extra = shlex.split(cc), shlex.split(extra_flags)
    except ValueError as error:
        raise BuildError(f"cannot parse CC={cc!r} or TRACECOMP_CFLAGS={extra_flags!r}: {error}") from None
    locate = functools.partial(shutil.which, path=search_path or os.defpath)
    program = next(filter(None, map(locate, words[:1] or ("cc", "gcc", "clang"))), None)
    if program is None:
        sought = f"CC names {words[0]!r}" if words else "looked for cc, gcc and clang"
        raise BuildError(f"no C compiler was found ({sought}); install GCC or Clang, or set CC")
    flags = (*SEMANTICS, *OPTIMIZATION, *_DIAGNOSTICS, *_OUTPUT, *_target_flags(words + extra), *extra)
    # In CC="ccache gcc" both words are programs.
    programs = [_describe_file(path) for path in (program, *map(locate, words[1:])) if path]
    headers = [path.read_text(encoding="utf-8") for path in sorted(HEADER_FOLDER.glob("*.h"))]
    fingerprint = cache.key(*programs, *words[1:], *flags, *_IF_ACCEPTED, *headers, _processor())
    return Toolchain((program, *words[1:], *flags), fingerprint)


@functools.cache
def _accepted_flags(command: tuple[str, ...]) -> tuple[str, ...]:
    # With -### the driver checks its options and runs nothing. Old versions of Clang exit with 0 regardless.
    done = _run([*command, *_IF_ACCEPTED, "-###", "-xc", os.devnull], os.environ)
    return () if done.returncode or "error:" in done.stdout else _IF_ACCEPTED


def _target_flags(user_flags: list[str]) -> list[str]:
    x86 = platform.machine() == "x86_64"
    flags = ["-mprefer-vector-width=512"] if x86 else []
    if platform.machine() == "aarch64":  # They would call libgcc, which is not linked.
        flags.append("-mno-outline-atomics")
    # Elsewhere the headers use only the baseline instructions.
    if x86 and not any(flag.startswith("-march=") for flag in user_flags):
        flags.append("-march=native")
    return flags


def _describe_file(path: str) -> str:
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


@functools.cache
def _processor() -> str:
    description = [platform.system(), platform.machine(), *platform.libc_ver()]
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():
                break
            if line.partition(":")[0].strip() in _PROCESSOR_FIELDS:
                description.append(line)
    return " ".join(description)
