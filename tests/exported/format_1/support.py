"""The code that model.py calls."""

BINARIES = {}

import _thread as thread
import math
import torch
import types


def tanh(*operands):
    like = next((operand for operand in operands if isinstance(operand, Tensor)))
    return fn(*[x if isinstance(x, Tensor) else like.new_full((), x) for x in operands])


def same_layout(shape, left, right):
    return 0 in shape or all((a is b or n == 1 or a == b for n, a, b in zip(shape, left, right)))


def run_copy(a, strides):
    """A new tensor with the values of `a` and the given strides."""
    result = torch.empty_strided(a.shape, strides, dtype=a.dtype, device=a.device)
    if 0 not in strides:
        return result.copy_(a)
    distinct = tuple((slice(None) if stride else slice(1) for stride in strides))
    result[distinct] = a[distinct]
    return result


def restride(tensor, strides):
    """`tensor` with the given strides, copied only if it has others."""
    if tensor.stride() == strides or same_layout(tensor.shape, tensor.stride(), strides):
        return tensor
    return run_copy(tensor, strides)


sizes_ = thread._local()
Tensor = torch.Tensor
fn = torch.tanh
torch_2 = types.SimpleNamespace(get_default_dtype=torch.get_default_dtype, float32=torch.float32)
prims = types.SimpleNamespace(permute=torch.Tensor.permute, tanh=tanh)
aten = types.SimpleNamespace(addmm=torch.addmm)

NAMES = {
    'torch': torch_2,
    'prims': prims,
    'aten': aten,
    'restride': restride,
    'math': math,
    'inf': float('inf'),
    'nan': float('nan'),
    'sizes': sizes_,
}
