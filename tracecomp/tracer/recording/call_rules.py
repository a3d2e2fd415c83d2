"""What the recorder knows about particular torch functions, by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir import InvalidTrace, Proxy, Symbol, proxies_in
from tracecomp.ir.sizes import hints

# They read nothing that the prologue does not guard.
METADATA = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "stride", "__len__", "dim_order"),
    *("dtype", "device", "layout", "element_size", "itemsize", "nbytes", "get_device", "requires_grad"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_leaf"),
    *("is_cpu", "is_cuda", "is_xpu", "is_mps", "is_xla", "is_meta", "is_mkldnn", "is_nested", "is_quantized"),
    *("is_sparse", "is_sparse_csr", "has_names", "names", "result_type", "is_same_size", "storage_offset"),
    *("__hash__", "__dir__", "is_inference"),
}

_READS_MEMORY = "reads a tensor's memory directly"
REFUSED = {
    **dict.fromkeys(("numpy", "__array__", "data_ptr", "untyped_storage", "storage"), _READS_MEMORY),
    **dict.fromkeys(("__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "__dlpack__"), _READS_MEMORY),
    **dict.fromkeys(("apply_", "map_", "map2_", "set_", "share_memory_", "is_set_to"), _READS_MEMORY),
    "register_post_accumulate_grad_hook": "changes how gradients accumulate",
    **dict.fromkeys(
        ("grad_fn", "_version", "_base", "_is_view", "retains_grad"), "inspects autograd's state"
    ),
}

# They take Python sequences, and read the numbers out of any tensor inside one without an operator.
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
NUMBER_READERS = {"tolist", "__float__", "__int__", "__index__", "__complex__"}
# They go through other torch functions that users expect to see, and to be able to replace.
TRANSPARENT = {"multi_head_attention_forward"}


def reads_only_metadata_of_others(name: str) -> bool:
    return (
        name.endswith(("_as", "_like"))
        or name.startswith("new")
        or name in ("to", "type", "broadcast_tensors")
    )


def obeys_cudnn_flags(op: Any, operands: list[Tensor]) -> bool:
    """Whether its kernel, or that kernel's precision, is chosen by those flags each time that it runs."""
    affected = any(part in op.__name__ for part in ("conv", "cudnn", "mm", "attention"))
    return affected and any(tensor.is_cuda for tensor in operands)


def name_of(fn: Any) -> str:
    name = getattr(fn, "__name__", "")
    return fn.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name


def _truth(tensor: Tensor) -> bool:
    return bool(tensor if tensor.dtype is torch.bool else tensor != 0)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1 or tensor.dtype is not torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    if not ((tensor >= 0) & (tensor < num_classes)).all():
        raise RuntimeError("a class is out of range")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long().contiguous()


# The same results from a weaker guard: torch's own would pin a tensor's exact value, or its range.
EQUIVALENTS: dict[Any, Callable[..., Any]] = {Tensor.__bool__: _truth, torch.nn.functional.one_hot: _one_hot}


def check_custom_result(sym: Symbol, output: Any, results: list[Tensor]) -> list[Proxy]:
    proxies = proxies_in(output)
    promised, got = ([(hints(x.shape), x.dtype) for x in side] for side in (proxies, results))
    if promised != got:
        raise InvalidTrace(f"the shape rule of {sym} promises {promised}, but its function returns {got}")
    return proxies


def has_ancestor_among(tensor: Tensor, candidates: list[Tensor]) -> bool:
    """Whether the autograd history of `tensor` leads to one of `candidates`."""
    if tensor.grad_fn is None:
        return False
    goals = {torch.autograd.graph.get_gradient_edge(t).node for t in candidates if t.requires_grad}
    pending = [tensor.grad_fn]
    seen: set[Any] = set()
    for node in pending:
        following = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= following
        pending += following
    return not goals.isdisjoint(seen)
