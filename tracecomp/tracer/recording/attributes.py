"""Handlers for calls that read or assign what a tensor object says of itself, and run no operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import map_leaves
from tracecomp.ir.sizes import hint, map_symbolic, pin
from tracecomp.ops.shadow import is_contiguous
from tracecomp.tracer.dynamic import pin_sizes
from tracecomp.tracer.errors import Unsupported, Untraceable
from tracecomp.tracer.knowledge.of_operators import spellings
from tracecomp.tracer.recording.handlers import TorchCall, handles

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder

# They read nothing that the prologue does not guard.
FIXED_METADATA = spellings(
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "element_size", "itemsize", "get_device"),
    *("requires_grad", "is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_leaf"),
    *("is_cpu", "is_cuda", "is_xpu", "is_mps", "is_xla", "is_meta", "is_mkldnn", "is_nested", "is_quantized"),
    *("is_sparse", "is_sparse_csr", "has_names", "names", "result_type"),
)
FROM_PROXY: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(spellings("shape"), lambda a: torch.Size(a.shape)),
    Tensor.size: lambda a, dim=None: torch.Size(a.shape) if dim is None else a.shape[dim],
    **dict.fromkeys(spellings("numel", "nelement"), lambda input: input.numel()),
    **dict.fromkeys(spellings("nbytes"), lambda a: a.numel() * a.dtype.itemsize),
    **dict.fromkeys(spellings("is_same_size"), lambda input, other: input.shape == other.shape),
    Tensor.stride: lambda a, dim=None: a.strides if dim is None else a.strides[dim],
    Tensor.is_contiguous: is_contiguous,
    Tensor.__len__: lambda a: pin(a.shape[0]),  # Python insists on a real int here.
}
_READERS_OF_MEMORY = (
    *spellings("numpy", "__array__", "data_ptr", "untyped_storage", "storage", "__dlpack__"),
    *spellings("apply_", "map_", "map2_", "set_", "share_memory_", "is_set_to"),
    *(Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__),
)
_REFUSED = {
    **dict.fromkeys(_READERS_OF_MEMORY, "reads a tensor's memory directly"),
    Tensor.register_post_accumulate_grad_hook: "changes how gradients accumulate",
    **dict.fromkeys(spellings("_version", "_base", "_is_view", "retains_grad"), "inspects autograd's state"),
}
_PROPERTIES: dict[str, Any] = dict(inspect.getmembers(Tensor, inspect.isdatadescriptor))
_SETTERS = [each.__set__ for name, each in _PROPERTIES.items() if name != "requires_grad"]


@handles(*FIXED_METADATA, Tensor.__hash__, Tensor.__dir__, also_unrecorded=True)
def _read_fixed_metadata(_recorder: Recorder, call: TorchCall) -> Any:
    return call.run_pinned()


@handles(*FROM_PROXY, Tensor.dim_order, also_unrecorded=True)
def _read_layout(recorder: Recorder, call: TorchCall) -> Any:
    result = call.run_pinned()
    if recorder.unrecorded or not recorder.sizes.variables:
        return result
    operands, options = map_leaves(Tensor, recorder.tensors.read, (call.args, call.kwargs))
    answer = FROM_PROXY[call.fn](*operands, **options) if call.fn in FROM_PROXY else None
    if map_symbolic(hint, answer) == result:  # A proxy may have any stride where its size is 1.
        return answer
    pin_sizes((operands, options))
    return result


@handles(Tensor.storage_offset)
def _read_offset(recorder: Recorder, call: TorchCall) -> Any:
    return recorder.tensors.storage_offset(call.args[0])


@handles(*spellings("is_inference"), also_unrecorded=True)
def _is_inference(recorder: Recorder, call: TorchCall) -> Any:
    if found := recorder.tensors.ref(call.tensors[0]).buffer.input:
        failure = f"{found.node.expression}.is_inference() != {found.node.value.is_inference()}"
        found.node.guard(failure, f"{found.node.path}.is_inference()")
    return call.run()


@handles(*_REFUSED)
def _refuse(_recorder: Recorder, call: TorchCall) -> None:
    raise Untraceable(f"it uses Tensor.{call.name}, which {_REFUSED[call.fn]}")


@handles(*spellings("grad_fn"), also_unrecorded=True)
def _read_grad_fn(recorder: Recorder, call: TorchCall) -> Any:
    if call.args[0].is_leaf or recorder.unrecorded:
        return call.run()
    raise Untraceable("it uses Tensor.grad_fn, which inspects autograd's state")


@handles(torch_internals.nested_tensor_from_mask, also_unrecorded=True)
def _refuse_nested_tensor(_recorder: Recorder, _call: TorchCall) -> None:
    raise Unsupported(
        "nn.TransformerEncoder's inference path makes a nested tensor, which zeroes padded positions",
        "Build the encoder with enable_nested_tensor=False",
    )


@handles(*_SETTERS, *(each.__delete__ for each in _PROPERTIES.values()), also_unrecorded=True)
def _assign(recorder: Recorder, call: TorchCall) -> None:
    attribute, tensor, value = call.fn.__self__, call.args[0], call.args[1] if call.args[1:] else None
    if attribute is _PROPERTIES["_backward_hooks"] and recorder.unrecorded:  # `mark_dirty` resets them.
        call.run()
    elif attribute is _PROPERTIES["grad"] and not recorder.unrecorded:
        recorder.edits.store_grad(tensor, value)
    elif attribute is _PROPERTIES["data"] and not recorder.unrecorded and isinstance(value, Tensor):
        recorder.edits.store_data(tensor, value)
    else:
        raise Untraceable(f"it assigns to a tensor's .{call.name}", "Assign outside the function")


@handles(Tensor.requires_grad_, _PROPERTIES["requires_grad"].__set__)
def _set_requires_grad(recorder: Recorder, call: TorchCall) -> Any:
    tensor, tensors = call.args[0], recorder.tensors
    before, used = tensor.requires_grad, tensors.read(tensor)
    result, found = call.run(), tensors.inputs.get(id(tensor))
    if before and not tensor.requires_grad:
        if found is not None:
            raise Untraceable(f"it turns off requires_grad of {found.node.path}")
        recorder.detach_in_place(tensor)
    elif tensor.requires_grad and not before:
        if found is not None and any(p is used for b in recorder.builder.bound_symbols for p in b.inputs):
            raise Untraceable(f"it makes {found.node.path} require grad after using it", "Do that first")
        tensors.operand(tensor, grad_enabled=True)
    return result
