"""A model that tracecomp has exported for inference. `load()` gives its function.

model.py has the checks on the inputs, and the traces. support.py has the code that they call, and kernels/
the generated kernels. All of it needs only torch and safetensors.
"""

import collections
import ctypes
import functools
import importlib.util
import json
import linecache
import marshal
import platform
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import safetensors.torch
import torch

FORMAT = 1


class LoadError(RuntimeError):
    """The folder is damaged, or cannot run on this machine."""


class InputError(ValueError):
    """The model was not exported for such inputs."""

    def __init__(self, message: str, passed: int = 0) -> None:
        super().__init__(message)
        self.passed = passed  # how many kinds of check came before: on the structure, and then on sizes


class Record(dict[str, Any]):
    """Stands for a result's own class, such as a dataclass. Fields are also attributes, and have places."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, (int, slice)):
            raise KeyError(key)
        return tuple(self.values())[key]


def load(folder: str | Path | None = None) -> Callable[..., Any]:
    """The exported function, with weights of its own. `folder` is the one that holds this file by default."""
    folder = Path(__file__).parent if folder is None else Path(folder)
    manifest = _read_manifest(folder)
    _check_machine(manifest)
    for name, expected in manifest["files"].items():
        if (found := fingerprint(folder / name)) != expected:
            raise LoadError(f"{folder / name} is damaged: expected {expected}, found {found}")
    texts = [(folder / name).read_text("utf-8") for name in ("support.py", "model.py")]
    calls = _calls(folder.resolve(), *texts)
    stored = safetensors.torch.load_file(folder / "weights.safetensors")
    weights = {}
    with torch.inference_mode(False):
        for name, (device, strides) in manifest["weights"].items():
            weights[name] = _copy(stored.pop(name), strides, device)  # The file's memory is not aligned.

    @torch.no_grad()
    def model(*args: Any, **kwargs: Any) -> Any:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):  # The casts are in the trace.
                with torch.autocast(device_type, enabled=False):
                    return model(*args, **kwargs)
        mismatches = []
        for call in calls:
            try:
                return call(weights, args, kwargs)
            except InputError as error:
                mismatches.append((error.passed, str(error)))
        raise InputError(max(mismatches, key=lambda mismatch: mismatch[0])[1])

    return model


def fingerprint(path: Path) -> str:
    if not path.is_file():
        return "no file"
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            checksum = zlib.crc32(block, checksum)
    return f"{path.stat().st_size} bytes with CRC {checksum:08x}"


def bytecode_file(name: str) -> str:
    """Compiling the Python of a large model takes longer than all the rest of `load`."""
    return f"bytecode/{name}.{importlib.util.MAGIC_NUMBER.hex()}"


def compiled(name: str, text: str) -> CodeType:
    return compile(text, f"<exported {name} {zlib.crc32(text.encode()):08x}>", "exec")


def processor_flags() -> set[str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    return {flag for line in lines if line.startswith("flags") for flag in line.partition(":")[2].split()}


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / "manifest.json"
    try:
        manifest = json.loads(path.read_text("utf-8"))
        version, expected = manifest["format"], manifest.pop("checksum")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LoadError(f"{path} is damaged: expected a manifest, found {error!r}") from None
    if version != FORMAT:
        raise LoadError(f"{path}: expected format {FORMAT}, found {version!r}")
    if (found := zlib.crc32(json.dumps(manifest).encode())) != expected:
        raise LoadError(f"{path} is damaged: expected the checksum {expected}, found {found}")
    return manifest


def _check_machine(manifest: dict[str, Any]) -> None:
    found = f"{platform.system()} {platform.machine()}"
    if manifest["platform"] not in (None, found):
        raise LoadError(f"the kernels cannot run here: expected {manifest['platform']}, found {found}")
    if missing := sorted(set(manifest["instructions"]) - processor_flags()):
        raise LoadError(
            f"the kernels cannot run here: expected a processor with {', '.join(manifest['instructions'])}, "
            f"found one without {', '.join(missing)}. Export again with a lower -march in TRACECOMP_CFLAGS."
        )
    if (needed := manifest["gpus"]) and needed > (present := torch.cuda.device_count()):
        raise LoadError(f"the model cannot run here: expected {needed} GPUs, found {present}")


@functools.cache  # A loaded binary lives on, and may point at these objects.
def _calls(folder: Path, support: str, model: str) -> Sequence[Callable[..., Any]]:
    """Runs the texts that were checked. An import could give those of an earlier folder of this name."""

    def run(name: str, text: str, names: dict[str, Any]) -> dict[str, Any]:
        stored, namespace = folder / bytecode_file(name), {**HELPERS, **names, "__name__": __name__}
        code = marshal.loads(stored.read_bytes()) if stored.exists() else compiled(name, text)
        linecache.cache[code.co_filename] = len(text), None, text.splitlines(True), code.co_filename
        exec(code, namespace)
        return namespace

    def triton_kernel(file: str, name: str) -> Any:
        path = folder / "kernels" / file
        spec: Any = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return getattr(module, name)

    def c_library(file: str) -> ctypes.CDLL:
        try:
            return ctypes.CDLL(str(folder / "kernels" / file))
        except OSError as error:
            raise LoadError(f"a kernel cannot be loaded here: {error}") from None

    bound = run("support.py", support, {"c_library": c_library, "triton_kernel": triton_kernel})["NAMES"]
    return run("model.py", model, bound)["CALLS"]


def _copy(tensor: torch.Tensor, strides: Sequence[int], device: Any) -> torch.Tensor:
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[distinct] = tensor[distinct]
    return result


# What the generated code calls


def expect(what: str, found: Any, expected: Any) -> None:
    if repr(found) != repr(expected):  # As text, NaN equals itself, and 1 is neither 1.0 nor True.
        raise InputError(f"{what}: expected {expected!r:.200}, found {found!r:.200}")


def expect_values(tensor: torch.Tensor, expected: str, where: str) -> None:
    if (found := repr(tensor.tolist())) != expected:
        raise InputError(f"the value read at {where}: expected {expected:.200}, found {found:.200}", 2)


def expect_type(what: str, found: Any, expected: type) -> None:
    if not isinstance(found, expected):
        raise InputError(f"{what}: expected a {expected.__name__}, found a {type(found).__name__}")


def expect_tensor(what: str, found: Any, dtype: torch.dtype, device: str, ndim: int) -> None:
    if type(found) is not torch.nn.Parameter:
        expect(f"the type of {what}", type(found), torch.Tensor)
    wanted = dtype, ndim, device, torch.strided
    if (seen := (found.dtype, found.ndim, str(found.device), found.layout)) != wanted:
        for name, *values in zip(("dtype", "ndim", "device", "layout"), seen, wanted):
            expect(f"{what}.{name}", *values)


def expect_separate(tensors: Sequence[torch.Tensor]) -> None:
    """For a model that writes to one of them."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
    expect("the number of separate blocks of memory in the inputs", len(set(storages)), len(storages))


def unmet(condition: str, values: dict[str, Any]) -> InputError:
    found = ", ".join(f"{name} = {value}" for name, value in values.items())
    return InputError(f"the sizes: expected {condition}, found {found}", 1)


def with_strides(what: str, tensor: torch.Tensor, strides: Sequence[int], may_copy: bool) -> torch.Tensor:
    """Kernels read memory directly."""
    same = tensor.stride() == strides or all(
        size < 2 or ours == theirs for size, ours, theirs in zip(tensor.shape, tensor.stride(), strides)
    )
    if same and not (tensor.is_neg() or tensor.is_conj()):
        return tensor
    if not may_copy:
        raise InputError(f"{what}: expected plain memory with strides {strides}, found {tensor.stride()}")
    return _copy(tensor, strides, tensor.device)


@functools.cache
def named_tuple(*fields: str) -> Any:
    return collections.namedtuple("Result", fields, rename=True)


HELPERS = {
    helper.__name__: helper
    for helper in (
        *(expect, expect_values, expect_type, expect_tensor, expect_separate, unmet),
        *(with_strides, named_tuple, InputError, Record, Mapping),
    )
}
