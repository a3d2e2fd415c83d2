"""The kernel builder and its disk cache."""

import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from tracecomp.executors import cache
from tracecomp.executors.cpu import build, merging, toolchain

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

THREADED = """
#include "vector.h"
extern unsigned long pthread_self(void);
static void task(void *ids, int index, int count) { ((u64 *)ids)[index] = pthread_self(); }
int kernel(u64 *ids, int count) { parallel(task, ids, count); return max_threads(); }
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACECOMP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "_loaded", {})
    return tmp_path / "cache" / "cpu"


def returning(value):
    """A source whose every kind of file-scope name clashes with those of its siblings."""
    return f"""/* kernel {value} */
#include "vector.h"
#define BASE {value}
enum {{ ZERO, ONE = ZERO + 1 }};
struct pair {{ int a, b; }};
typedef struct {{ struct pair pair; }} box;
static const int table[] = {{BASE, 0}}, scale = ONE;
INLINE int task(box x) {{ return x.pair.a * scale; }}
int kernel(void) {{ return task((box){{{{table[ZERO], 0}}}}); }}
"""


def build_one(source):
    (result,) = build.build([source])
    return result


def in_child(function):
    """A fork is quicker than importing torch again. The exit status says whether `function` held."""
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(0 if function() else 1)
    finally:
        os._exit(2)


def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fake_compiler(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o700)
    return str(path)


def test_sources_share_compiler_runs_and_equal_ones_build_once(folder, monkeypatch):
    monkeypatch.setattr(build, "_cores", lambda: 2)
    values = [*range(8), 3]
    results = build.build([returning(value) for value in values])
    assert [result.handle.kernel() for result in results] == values
    assert [result.built for result in results] == [True] * 8 + [False]
    assert len(list(folder.glob("*.so"))) == 2
    assert folder.stat().st_mode & 0o077 == folder.parent.stat().st_mode & 0o077 == 0

    build._loaded.clear()
    monkeypatch.delattr(subprocess, "Popen")
    again = build.submit(returning(5)).result()
    assert (again.handle.kernel(), again.built) == (5, False)


def test_sources_of_different_widths_are_not_merged(monkeypatch):
    monkeypatch.setattr(build, "_cores", lambda: 1)
    source = '#include "vector.h"\nint kernel(void) { return LANES; }'
    narrow, wide = build.build([source, f"#define TC_WIDE\n{source}"])
    assert narrow.handle.kernel() == 2 * wide.handle.kernel()
    assert merging.prelude(returning(1)) == merging.prelude(returning(2))


def test_a_bad_source_fails_alone(monkeypatch):
    monkeypatch.setattr(build, "_cores", lambda: 1)
    good, bad = build.build([returning(1), returning("undeclared_name")])
    assert good.handle.kernel() == 1
    assert isinstance(bad, build.BuildError) and "undeclared_name" in str(bad)
    unlinked = build_one("int absent(void); int kernel(void) { return absent(); }")
    assert isinstance(unlinked, build.BuildError) and "absent" in str(unlinked)


def test_a_missing_or_broken_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "no C compiler was found (CC names 'no-such-compiler')" in str(build_one(returning(1)))
    monkeypatch.setenv("CC", fake_compiler(tmp_path / "broken", "echo out of order; exit 3"))
    assert "status 3): out of order" in str(build_one(returning(1)))
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install GCC or Clang" in str(build_one(returning(1)))


def test_the_key_covers_flags_compiler_headers_and_processor(tmp_path, monkeypatch):
    def fingerprint(cc="cc", flags=""):
        return toolchain._toolchain.__wrapped__(cc, flags, os.environ["PATH"]).fingerprint

    seen = [fingerprint(), fingerprint(flags="-O2")]
    assert fingerprint() == seen[0]
    seen += [fingerprint(fake_compiler(tmp_path / "cc", script)) for script in ("old", "upgraded")]
    monkeypatch.setattr(toolchain, "_processor", lambda: "another")
    seen.append(fingerprint())
    monkeypatch.setattr(toolchain, "HEADER_FOLDER", tmp_path)
    seen.append(fingerprint())
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("pattern", ["*.so", "*.link"])
@pytest.mark.parametrize("damage", ["truncated", "foreign"])
def test_a_damaged_file_is_rebuilt(folder, pattern, damage):
    build_one(returning(1))
    (path,) = folder.glob(pattern)
    if damage == "truncated":
        os.truncate(path, path.stat().st_size // 2)
    else:
        build_one(returning(2))
        (other,) = set(folder.glob(pattern)) - {path}
        shutil.copy(other, path)
    for built in (True, False):
        build._loaded.clear()
        result = build_one(returning(1))
        assert (result.handle.kernel(), result.built) == (1, built)


def test_eight_processes_build_the_same_kernels(folder):
    def check():
        return [result.handle.kernel() for result in build.build([returning(1), returning(2)])] == [1, 2]

    assert [status(pid) for pid in [in_child(check) for _ in range(8)]] == [0] * 8
    assert not list(folder.glob("*.partial"))
    assert not build_one(returning(2)).built


def test_a_kill_in_mid_write_leaves_no_entry(folder):
    name = f"{cache.key('a')}.bin"

    def die_while_storing():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        cache.store("cpu", name, b"data")

    assert status(in_child(die_while_storing)) == -signal.SIGKILL
    assert cache.read("cpu", name) is None
    (partial,) = folder.iterdir()
    os.utime(partial, (0, 0))
    cache.store("cpu", name, b"data")
    assert cache.read("cpu", name) == b"data"
    assert not partial.exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_is_worked_around(folder, monkeypatch, code):
    replace = os.replace

    def refuse_in_cache(source, target):
        if target.parent == folder:
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse_in_cache)
    with pytest.warns(RuntimeWarning, match=os.strerror(code)) as warned:
        assert build_one(returning(1)).handle.kernel() == 1
    assert len(warned) == 1
    assert not list(folder.iterdir())
    assert not build_one(returning(1)).built


@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_a_folder_that_others_can_write_to_is_refused(folder, mode):
    build_one(returning(1))
    folder.parent.chmod(mode)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        result = build_one(returning(1))
    assert (result.handle.kernel(), result.built) == (1, True)


def test_a_file_in_place_of_the_folder_is_worked_around(folder):
    folder.parent.write_text("")
    with pytest.warns(RuntimeWarning, match="cannot use the kernel cache"):
        assert build_one(returning(1)).handle.kernel() == 1


def test_the_least_recently_used_entries_are_evicted(folder, monkeypatch):
    monkeypatch.setenv("TRACECOMP_CACHE_LIMIT_MB", "1")
    (cache.folder("cpu") / "notes.txt").write_bytes(bytes(2**21))
    names = [f"{cache.key(str(i))}.bin" for i in range(4)]
    for age, name in enumerate(names[:3]):
        os.utime(cache.store("cpu", name, bytes(300_000)), (age, age))
    assert cache.find("cpu", names[0])
    cache.store("cpu", names[3], bytes(300_000))
    assert {path.name for path in folder.iterdir()} == {"notes.txt", names[0], names[2], names[3]}


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("TRACECOMP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder("triton") == tmp_path / "tracecomp" / "triton"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_threads_follow_torch_and_a_forked_child_does_not_hang(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CC", compiler)
    kernel = build_one(THREADED).handle.kernel

    def threads_used():
        ids = (ctypes.c_uint64 * 5)()
        reported = kernel(ids, len(ids))
        return all(ids) and reported == len(set(ids)) and reported

    before = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert threads_used() == count
        from_new_thread = []
        thread = threading.Thread(target=lambda: from_new_thread.append(threads_used()))
        thread.start()
        thread.join()
        assert from_new_thread == [3]
        pending = build.submit(returning(7))
        assert status(in_child(lambda: threads_used() == 1 and pending.result().handle.kernel() == 7)) == 0
    finally:
        torch.set_num_threads(before)


def test_ctrl_c_ends_the_compiler_and_leaves_no_files(tmp_path, folder):
    started, temporary = tmp_path / "pid", tmp_path / "tmp"
    temporary.mkdir()
    script = 'case "$*" in *-###*) exit;; esac; '
    script += f"echo $$ > {started}.new; mv {started}.new {started}; exec sleep 100"
    environment = {**os.environ, "CC": fake_compiler(tmp_path / "slow", script), "TMPDIR": str(temporary)}
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from tracecomp.executors.cpu import build; build.build(['int x;'])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], env=environment, stderr=subprocess.PIPE
    ) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    with pytest.raises(ProcessLookupError):
        os.kill(int(started.read_text()), 0)
    assert not list(temporary.iterdir()) and not list(folder.iterdir())
