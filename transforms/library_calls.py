"""Trades library calls for others that make fewer passes over memory. These passes run after autodiff."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, Kind, Proxy, Shape, Symbol, Trace, map_proxies
from tracecomp.ir.sizes import hint, hints
from tracecomp.ops import indexing, lang, linalg, prims
from tracecomp.ops.attention import cpu_attention_backward
from tracecomp.ops.convolution import convolution, convolution_backward, per_dimension
from tracecomp.ops.dtypes import HALVES
from tracecomp.transforms.cleanup import drop_gradient_marks
from tracecomp.transforms.flatten import to_primitives

_LEAST_BYTES = 1 << 18  # Smaller results stay in the cache, where another pass costs little.
_WIDE = (torch.float32, torch.float64)  # In half precision the order of additions shows.
_MATRIX_PRODUCTS = (linalg.mm, linalg.bmm, linalg.addmm, linalg.baddbmm)
_PRODUCTS = (*_MATRIX_PRODUCTS, convolution, convolution_backward, cpu_attention_backward)
_LEAST_WIDENED_ROWS = 8  # With fewer, copying the other operand takes longer than the product.
_LEAST_WIDENED_BYTES = 1 << 12


def _is_worthwhile(result: Proxy) -> bool:
    return result.dtype in _WIDE and result.device.type == "cpu" and result.nbytes >= _LEAST_BYTES


def rewritten(trace: Trace, replace: Callable[[BoundSymbol], Any]) -> Trace:
    result = trace.rewrite(replace)
    if result is trace:
        return trace
    return drop_gradient_marks(result.replace(bound_symbols=to_primitives(result.bound_symbols)))


def scatter_embedding_gradients(trace: Trace) -> Trace:
    """An embedding's gradient touches few rows: they are added to the weight's other gradient or to zeros."""
    lookups = {
        bsym.output: bsym
        for bsym in trace.bound_symbols
        if bsym.sym is indexing.embedding_backward and _is_worthwhile(bsym.output) and not bsym.args[4]
    }
    if not lookups:
        return trace
    uses = collections.Counter(proxy for bsym in trace.bound_symbols for proxy in bsym.inputs)
    uses.update(trace.outputs)

    def added_to(total: Proxy, lookup: BoundSymbol) -> Proxy:
        g, index, _, padding, _ = lookup.args
        index = lang.reshape(index, (index.numel(),))
        rows = lang.reshape(g, (index.numel(), g.shape[-1]))
        if padding >= 0:
            rows = lang.where(lang.unsqueeze(index, 1) == padding, 0, rows)
        return indexing.index_add(total, 0, lang.convert(index, torch.int64), rows)

    def replace(bsym: BoundSymbol) -> Proxy | None:
        if bsym.sym is indexing.embedding_backward and bsym.output in lookups:
            return added_to(lang.full_like(bsym.output, 0), bsym)
        if bsym.sym is prims.add and len(bsym.inputs) == 2:
            for total, term in (bsym.inputs, bsym.inputs[::-1]):
                if term in lookups and uses[term] == 1:
                    return added_to(total, lookups[term])
        return None

    return rewritten(trace, replace)


def defer_biases(trace: Trace) -> Trace:
    """`addmm` copies its bias over the whole result. A kernel that reads the result adds it for free."""
    in_memory = set(trace.outputs)
    for bsym in reversed(trace.bound_symbols):
        if bsym.sym.kind is Kind.CALL or (bsym.sym.kind is Kind.VIEW and bsym.output in in_memory):
            in_memory.update(bsym.inputs)

    def replace(bsym: BoundSymbol) -> Proxy | None:
        if bsym.sym is not linalg.addmm or bsym.kwargs or bsym.output in in_memory:
            return None
        bias, a, b = bsym.args
        return linalg.mm(a, b) + bias if _is_worthwhile(bsym.output) else None

    return rewritten(trace, replace)


def _run_patches(a: torch.Tensor, kernel: Shape, stride: Shape, padding: Shape) -> torch.Tensor:
    padded = torch.constant_pad_nd(a, (padding[1], padding[1], padding[0], padding[0]))
    windows = padded.unfold(2, kernel[0], stride[0]).unfold(3, kernel[1], stride[1])
    return windows.permute(1, 4, 5, 0, 2, 3).contiguous().view(a.shape[1] * kernel[0] * kernel[1], -1)


# A column for each position of a convolution's result, with the elements of the image that it reads.
_PATCHES = Symbol("patches", _run_patches, module="kernels", exact_strides=True)


def multiply_out_weight_gradients(trace: Trace) -> Trace:
    """Where a convolution's weight outweighs its images, oneDNN spends its time reordering the gradient.

    A matrix product with the image's patches writes it once, in the weight's own layout.
    """

    def replace(bsym: BoundSymbol) -> Any:
        if bsym.sym is not convolution_backward or bsym.output[1] is None or bsym.output[2] is not None:
            return None
        g, a, weight, _, stride, padding, dilation, transposed, _, groups, _ = bsym.args
        plain = a.ndim == 4 and not transposed and groups == 1 and per_dimension(dilation, 2) == [1, 1]
        if not plain or not _is_worthwhile(weight) or not 0 < hint(g.numel()) <= hint(g.shape[1]) ** 2:
            return None
        rows = lang.reshape(lang.transpose(g, 0, 1), (g.shape[1], g.numel() // g.shape[1]))
        geometry = (weight.shape[2:], per_dimension(stride, 2), per_dimension(padding, 2))
        patches = _PATCHES.emit((a, *geometry), {}, a.like((weight.numel() // g.shape[1], rows.shape[1])))
        for_weight = lang.reshape(linalg.mm(rows, lang.transpose(patches)), weight.shape)
        return convolution_backward(*bsym.args[:-1], [True, False, False])[0], for_weight, None

    return rewritten(trace, replace)


def widen_emulated_halves(trace: Trace) -> Trace:
    """With no instructions for a half-precision type, torch's products in it are many times slower.

    They too add up in float32 and round once.
    """

    def replace(bsym: BoundSymbol) -> Any:
        if bsym.sym not in _PRODUCTS or (result := bsym.outputs[0]).device.type != "cpu":
            return None
        if result.dtype not in HALVES or torch_internals.has_cpu_kernels_for(result.dtype):
            return None
        is_thin = bsym.sym in _MATRIX_PRODUCTS and min(hints(result.shape[-2:])) < _LEAST_WIDENED_ROWS
        if is_thin or max(proxy.nbytes for proxy in bsym.inputs) < _LEAST_WIDENED_BYTES:
            return None
        args, kwargs = map_proxies(lang.widen, (bsym.args, bsym.kwargs))
        wide = bsym.sym(*args, **kwargs)
        return map_proxies(lambda proxy: lang.convert(proxy, result.dtype), wide)

    return rewritten(trace, replace)


def rewrite_library_calls(trace: Trace) -> Trace:
    return defer_biases(scatter_embedding_gradients(multiply_out_weight_gradients(trace)))
