"""Runs the generated kernels on CPU tensors with Triton's interpreter, for tests and for debugging.

The kernels' text is what a GPU gets. The interpreter's gaps are filled here, for the length of one launch:
it cannot call libdevice or a compiled helper, it misrounds to bfloat16, and it skips assertions.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tracecomp.executors.triton import build
from tracecomp.executors.triton.device import Device, Runner
from tracecomp.executors.triton.executor import TritonExecutor
from tracecomp.executors.triton.generator import Launch
from tracecomp.ir import Kind
from tracecomp.ops import prims

_PATCHING = threading.Lock()  # The interpreter changes `triton.language` for the whole process.


class DeviceAssertionFailed(RuntimeError):
    """What a GPU reports as a device-side assert."""


class Interpreter(Device):
    name = "interpreter"

    def __init__(self) -> None:
        self.launches: list[Launch] = []  # all that were started

    def start(self, launch: Launch) -> Callable[[], Runner]:
        self.launches.append(launch)
        return lambda: Runner(functools.partial(interpret, launch))

    def seconds(self, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


class InterpretingExecutor(TritonExecutor):
    """The Triton executor, on CPU tensors."""

    device_type = "cpu"

    def __init__(self, autotune: bool = False) -> None:
        super().__init__(autotune=autotune)
        self.interpreter = Interpreter()

    def device(self, device: torch.device) -> Device:
        return self.interpreter


def interpret(launch: Launch, *arguments: Any) -> None:
    module = build.load(launch.source)
    vars(module)["core"] = tl.core  # The interpreter patches the language modules that a kernel can see.
    kernel = interpreter.InterpretedFunction(getattr(module, launch.name).fn)
    failures: list[str] = []
    programs, *sizes = launch.numbers()
    with _PATCHING, _gaps_filled(failures), np.errstate(all="ignore"):
        kernel[(programs,)](*[_Pointer(x) if isinstance(x, torch.Tensor) else x for x in arguments], *sizes)
    if failures:
        raise DeviceAssertionFailed(failures[0])


class _Pointer:
    """A tensor's address. Given the tensor itself, the interpreter would copy its whole storage back."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.data_ptr = tensor.dtype, tensor.data_ptr


@contextlib.contextmanager
def _gaps_filled(failures: list[str]) -> Iterator[None]:
    def check(_builder: Any, condition: Any, message: str) -> None:
        if not condition.data.all():
            failures.append(message)

    builder, grid = interpreter.interpreter_builder, interpreter.GridExecutor
    options = interpreter.InterpreterOptions(debug=True, sanitize_overflow=False)
    with (
        mock.patch.object(JITFunction, "__call__", lambda f, *args, **more: _rewritten(f.fn)(*args, **more)),
        mock.patch.multiple(libdevice, **_libdevice()),
        mock.patch.multiple(type(builder), cast_impl=_cast, create_assert=check, create_splat=_splat),
        mock.patch.object(type(builder), "get_all_ones_value", _all_ones),
        mock.patch.object(builder, "options", options),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
        mock.patch.multiple(grid, _init_args_hst=lambda _, *given: given, _restore_args_dev=lambda *_: None),
    ):
        yield


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _tensor(data: Any, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(data, dtype.scalar), dtype)


@functools.cache
def _libdevice() -> dict[str, Any]:
    def through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            like = functools.reduce(lambda a, b: tl.broadcast(a, b)[0], operands)
            result = function(*[torch.from_numpy(operand.handle.data.copy()) for operand in operands])
            return _tensor(result.numpy().astype(like.handle.data.dtype), like.type)

        return call

    pointwise = [name for name, sym in prims.PRIMITIVES.items() if sym.kind is Kind.POINTWISE]
    names = [name for name in pointwise if hasattr(libdevice, name) and name != "round"]  # C's is another.
    functions = {name: getattr(torch, name) for name in names} | {"rint": torch.round}
    return {name: through_torch(function) for name, function in functions.items()}


_CAST = interpreter.InterpreterBuilder.cast_impl


def _cast(builder: Any, source: Any, target: Any) -> Any:
    """The interpreter holds a bfloat16 as its bits."""
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        data = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16).numpy()
    elif (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        data = (source.data.astype(np.uint32) << 16).view(np.float32)
    else:
        return _CAST(builder, source, target)
    return interpreter.TensorHandle(data, target.scalar)


def _splat(_builder: Any, target: Any, scalar: Any) -> Any:
    """The interpreter's own takes the result of a comparison for a number of its operands' type."""
    return interpreter.TensorHandle(np.full(target.shape, scalar.data.reshape(())), target.scalar)


def _all_ones(builder: Any, dtype: Any) -> Any:
    """Triton 3.6 puts -1 in an unsigned array, which numpy 2 refuses."""
    return interpreter.TensorHandle(~builder.get_null_value(dtype).data, dtype.scalar)


_PATCH_TENSOR = interpreter._patch_lang_tensor


def _patch_tensor(tensor: Any, scope: Any) -> None:
    """Triton 3.6 calls `int` on an array of one element, which numpy 2.4 refuses."""
    _PATCH_TENSOR(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _reduce_by_halves(reduction: Any, operands: Any) -> Any:
    """Combines whole halves, as a GPU's tree does. The interpreter's own way takes one element at a time."""
    (total,) = operands
    while total.handle.data.shape[reduction.axis] > 1:
        halves = np.split(total.handle.data, 2, reduction.axis)
        dtype = tl.block_type(total.dtype, list(halves[0].shape))
        total = reduction.combine_fn(*[_tensor(half, dtype) for half in halves])
    assert reduction.keep_dims
    return total
