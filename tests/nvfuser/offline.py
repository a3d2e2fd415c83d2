"""The nvFuser executor on a machine with no GPU. It needs mock_device.cpp preloaded.

Values come from nvFuser's own expression evaluator, on CPU data. Each definition also goes through the real
segmenter, scheduler, NVRTC and output allocation, whose strides and aliasing the values are then given.
"""

import ctypes
import functools
import os

import nvfuser_direct
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from tracecomp.executors.nvfuser.executor import NvFuserExecutor, fill
from tracecomp.ops import prims

ARCHITECTURES = [int(each) for each in os.environ.get("NVFUSER_TEST_ARCHITECTURES", "80 90").split()]
mock = ctypes.CDLL(None)

# The evaluator lacks these operators, which nvFuser names as torch does. In the definition that is evaluated,
# each becomes a product with a marker, at which torch's operator runs. The definition that is built has them.
_UNARY = (
    *("sqrt", "floor", "trunc", "round", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "logical_not"),
)
_BINARY = (
    *("fmod", "maximum", "minimum", "atan2"),
    *("bitwise_left_shift", "bitwise_right_shift", "logical_and", "logical_or"),
)
_MARKERS = {name: 16_054_321 + place for place, name in enumerate((*_UNARY, *_BINARY, "prod"))}
_MARKED = {marker: name for name, marker in _MARKERS.items()}


class _EvaluableOperators:
    def __getattr__(self, name):
        if name in _MARKERS or name in ("bitwise_and", "bitwise_or", "bitwise_not"):
            return functools.partial(_marked, name)
        return getattr(nvfuser_direct.ops, name)


def _marked(name, *operands):
    ops, like = nvfuser_direct.ops, next(operand for operand in operands if operand.is_tensor())
    if like.dtype() == nvfuser_direct.DataType.Bool:
        name = name.replace("bitwise", "logical")  # As nvFuser itself does.
    if name not in _MARKERS:
        return getattr(ops, name)(*operands)
    first = operands[0] if operands[0].is_tensor() else ops.full([1] * like.ndim, operands[0], like.dtype())
    product = ops.mul(first, _MARKERS[name])
    if name == "prod":
        return ops.sum(product, *operands[1:])
    return ops.cast(ops.add(product, operands[1]) if name in _BINARY else product, like.dtype())


class _Disguised(torch.Tensor):
    """CPU data on the meta device, since nvFuser refuses CPU tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device="meta", **layout
        )
        self.cpu_values = values
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError(f"{operator} ran outside the evaluator")


def _revealed(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.cpu_values if isinstance(value, _Disguised) else value


class _OnCpu(TorchDispatchMode):
    """Runs the evaluator's operators on the CPU, and keeps what nvFuser's validator was about to compare."""

    def __init__(self):
        super().__init__()
        self.results = []
        self.waiting = []  # the first operand and name of each marked operator that takes more

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map(_revealed, (args, kwargs or {}))
        if operator in (torch.ops.aten.allclose.default, torch.ops.aten.equal.default):
            self.results.append(args[0])
            return True
        result = self._run(operator, args, kwargs)
        return tree_map(lambda x: _Disguised(x) if isinstance(x, torch.Tensor) else x, result)

    def _run(self, operator, args, kwargs):
        if operator.overloadpacket is torch.ops.aten.mul and not isinstance(args[1], torch.Tensor):
            name = _MARKED.get(args[1], "")
            if name in _UNARY:
                return getattr(torch, name)(args[0])
            if name:
                self.waiting.append((args[0].clone(), name))
                return self.waiting[-1][0]
        for first, name in self.waiting:
            if first is args[0] and operator.overloadpacket is torch.ops.aten.add:
                return getattr(torch, name)(first, torch.as_tensor(args[1], dtype=first.dtype))
            if first is args[0] and operator.overloadpacket is torch.ops.aten.sum:
                return prims.prod.fn(first, args[1]).squeeze(args[1])
        return operator(*args, **kwargs)


def evaluate(definition, inputs, like):
    outputs = [_Disguised(torch.zeros(tensor.shape, dtype=tensor.dtype)) for tensor in like]
    inputs = tree_map_only(torch.Tensor, lambda tensor: _Disguised(tensor.detach()), inputs)
    with _OnCpu() as mode:
        nvfuser_direct.validate_with_auto_inferred_outputs(definition.fusion, outputs, inputs)
    return mode.results


class _OnMeta(TorchDispatchMode):
    """Covers the tensors that nvFuser asks torch's dispatcher for, such as zeroed semaphores."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def build(definition, inputs, architecture, first):
    """Builds and pretends to launch the kernels. Returns the meta outputs and the number of launches."""
    mock.mock_set_architecture(architecture)
    before = mock.mock_launches()
    mock.mock_meta_is_cuda(True)
    try:
        inputs = tree_map_only(torch.Tensor, _on_meta, inputs)
        with _OnMeta():
            outputs = definition.execute(inputs, device=0)
    finally:
        mock.mock_meta_is_cuda(False)
    launches = mock.mock_launches() - before
    reused = not first and mock.mock_loaded_architecture() == -1  # A later size may load no new kernel.
    assert not launches or reused or mock.mock_loaded_architecture() == architecture
    storages = [tensor.untyped_storage() for tensor in (*inputs, *outputs) if torch.is_tensor(tensor)]
    assert len(set(map(id, storages))) == len(storages), "an output is not new memory"
    return outputs, launches


class OfflineExecutor(NvFuserExecutor):
    device_type = "cpu"

    def __init__(self, architectures=ARCHITECTURES):
        super().__init__("nvfuser")
        self.architectures = architectures
        self.launches = {}  # by source

    def prepare(self, source, device):
        definition, by_shapes = nvfuser_direct.FusionDefinition(), {}
        real = {each: fill(nvfuser_direct.FusionDefinition(), source) for each in self.architectures}
        definition.ops = _EvaluableOperators()
        fill(definition, source)

        def execute(inputs):
            allocated = by_shapes.setdefault(tuple(getattr(each, "shape", each) for each in inputs), [])
            if not allocated:
                builds = [build(real[each], inputs, each, len(by_shapes) == 1) for each in self.architectures]
                allocated[:], self.launches[source] = builds[-1]
            results = []
            for values, like in zip(evaluate(definition, inputs, allocated), allocated, strict=True):
                assert (values.shape, values.dtype) == (like.shape, like.dtype)
                results.append(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).copy_(values))
            return results

        return execute

    def compile(self, region):
        """Unchecked, so that a result which nvFuser allocates with other strides fails a test."""
        return super().compile(region)._replace(exact_strides=True)
