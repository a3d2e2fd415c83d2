"""Writes an exported folder."""

import contextlib
import hashlib
import json
import marshal
import os
import platform
import re
import shutil
import subprocess
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from tracecomp.exporting import loader
from tracecomp.exporting.copying import ExportError

# The extensions of x86 that a compiler uses unasked, and its names for those that Linux calls otherwise.
_USED_BY_COMPILERS = re.compile(r"avx|amx|s?sse|fma|f16c|bmi|abm|popcnt|movbe|gfni|pni|xop|tbm|apx")
_MACROS = {"bmi1": "bmi", "abm": "lzcnt", "pni": "sse3"}


class Contents(NamedTuple):
    model: str
    support: str
    weights: dict[str, torch.Tensor]
    c_sources: dict[str, str]  # each text, with the stem of its file
    triton_sources: dict[str, str]
    gpus: int


def write_folder(folder: Path, contents: Contents) -> Path:
    """Builds it beside its place, and then swaps it in. Files that were added to an earlier one are kept."""

    def ours(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if name == "__pycache__" or Path(parent, name) in earlier]

    target = folder.resolve()
    earlier = _earlier_files(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        _write(new, contents)
        try:
            if target.exists():
                shutil.copytree(target, new, symlinks=True, ignore=ours, dirs_exist_ok=True)
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
    return folder


def _earlier_files(folder: Path) -> set[Path]:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        names = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["files"]
        if "model.py" in names:
            return {folder / name for name in (*names, "manifest.json", "__init__.py")}
    raise ExportError(f"{folder} exists, and is not an earlier export; save to a new or empty folder")


def _write(folder: Path, contents: Contents) -> None:
    kernels = folder / "kernels"
    kernels.mkdir(parents=True)
    binaries, instructions = _build(kernels, contents.c_sources) if contents.c_sources else ({}, [])
    texts = {f"kernels/{stem}.py": text for text, stem in contents.triton_sources.items()}
    head = f'"""The code that model.py calls."""\n\nBINARIES = {binaries!r}\n\n'
    texts |= {"support.py": head + contents.support, "model.py": contents.model}
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "bytecode").mkdir()
    for name in ("support.py", "model.py"):
        (folder / loader.bytecode_file(name)).write_bytes(marshal.dumps(loader.compiled(name, texts[name])))
    own_memory = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        for name, tensor in contents.weights.items()
    }
    safetensors.torch.save_file(own_memory, folder / "weights.safetensors")
    shutil.copymode(folder / "model.py", folder / "weights.safetensors")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest: dict[str, Any] = {
        "format": loader.FORMAT,
        "torch": str(torch.__version__),
        "platform": f"{platform.system()} {platform.machine()}" if binaries else None,
        "instructions": instructions,
        "gpus": contents.gpus,
        "files": {path.relative_to(folder).as_posix(): loader.fingerprint(path) for path in files},
        "weights": {name: [str(tensor.device), tensor.stride()] for name, tensor in contents.weights.items()},
    }
    manifest["checksum"] = zlib.crc32(json.dumps(manifest).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    shutil.copyfile(loader.__file__, folder / "__init__.py")


def _build(folder: Path, sources: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """The binary of each source, and the instructions that they may use."""
    from tracecomp.executors.cpu import toolchain

    def build(text: str, stem: str) -> str:
        tools.compile(text, binary := folder / f"{stem}.so")
        # A process never loads a second library from one path.
        name = f"{stem}.{hashlib.sha256(binary.read_bytes()).hexdigest()[:8]}.so"
        return binary.rename(folder / name).name

    try:
        tools = toolchain.current()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            binaries = dict(zip(sources.values(), pool.map(build, sources, sources.values())))
    except toolchain.BuildError as error:
        raise ExportError(f"the kernels cannot be built: {error}") from None
    for header in toolchain.HEADER_FOLDER.glob("*.h"):
        shutil.copyfile(header, folder / header.name)
    listing = subprocess.check_output([*tools.command, "-dM", "-E", "-xc", os.devnull], text=True)
    macros = {name.replace("_", "").lower() for name in re.findall(r"#define __(\w+)__ 1", listing)}
    flags = filter(_USED_BY_COMPILERS.match, sorted(loader.processor_flags()))
    return binaries, [flag for flag in flags if _MACROS.get(flag, flag.replace("_", "")) in macros]
