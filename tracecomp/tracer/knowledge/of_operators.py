"""What the recorder knows about torch's functions and operators, beyond their schemas and tags.

These columns are sets and dicts of the objects themselves, since each operator is looked up in several.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import tensors_in
from tracecomp.ops.functional import Place, argument_at

aten = torch.ops.aten


def spellings(*names: str) -> list[Any]:
    """The methods, property getters and functions of `torch` that this version has under those names."""
    found = [getattr(owner, name, None) for name in names for owner in (Tensor, torch)]
    routines = (each for each in found if each is not None and not isinstance(each, (type, type(torch))))
    return list(dict.fromkeys(each if callable(each) else each.__get__ for each in routines))


def packets(*names: str) -> set[Any]:
    return {getattr(aten, name) for name in names}


# Functions that read a tensor with no operator

# They take Python sequences, and read the numbers out of any tensor inside one.
CONSTRUCTORS, NEW_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}, {Tensor.new_tensor, Tensor.new}
NUMBER_READERS = set(spellings("tolist", "__float__", "__int__", "__index__", "__complex__"))
# They take only the shape or the dtype of a tensor.
READ_ONLY_METADATA = {
    *spellings("view_as", "reshape_as", "expand_as", "type_as", "resize_as", "resize_as_", "to", "type"),
    *(torch.broadcast_tensors, *NEW_FROM_DATA),
}

# Functions and operators that depend on a setting

CHOOSE_ATTENTION = {
    *(F.scaled_dot_product_attention, F.multi_head_attention_forward),
    *(aten.scaled_dot_product_attention, aten.scaled_dot_product_attention.default),
    *spellings("_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
}
# Their kernels, or those kernels' precision, are chosen by cuDNN's flags each time that they run.
OBEY_CUDNN_FLAGS = packets(
    *("convolution", "_convolution", "convolution_backward", "mm", "bmm", "addmm", "baddbmm"),
    *("cudnn_convolution", "cudnn_convolution_transpose", "cudnn_batch_norm", "_cudnn_rnn"),
    *("_cudnn_ctc_loss", "cudnn_grid_sampler", "cudnn_affine_grid_generator"),
    *("_scaled_dot_product_cudnn_attention", "_native_multi_head_attention"),
)

# Views

CUTS = dict.fromkeys(spellings("detach", "detach_"), "detach") | dict.fromkeys(spellings("data"), "data")
DETACH_IN_PLACE = set(spellings("detach_"))
LAYOUT_CHANGES = packets("t_", "transpose_", "squeeze_", "unsqueeze_", "detach_")
UNSAFE_SPLITS = {aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}
UNDECLARED_VIEWS = {aten._unsafe_view.default, *UNSAFE_SPLITS}

# Writes that no schema declares

BATCH_NORMS = packets("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")  # to running statistics
WRITE_INSIDE = packets("batch_norm", "instance_norm", "_batch_norm_impl_index")  # They call one of those.
# Autograd neither counts these operators' writes as new versions, nor gives what they write a history.
UNTRACKED_WRITERS = BATCH_NORMS | packets(
    "batch_norm_update_stats", "_native_batch_norm_legit", "_batch_norm_with_update", "rrelu_with_noise"
)
# Composites that change their operands, or copies of them, with no operator. They are recorded as they are.
POINTER_WRITERS = {
    spelling: packet.default
    for name in (f"_sobol_engine_{part}" for part in ("draw", "ff_", "scramble_", "initialize_state_"))
    for packet in packets(name)
    for spelling in (getattr(torch, name), packet, packet.default)
}
# A trace has zeros for what these make, and a composite may fill it through its pointer.
_BLANKS = "empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros"
BLANKS, BLANK_FACTORIES = packets(*_BLANKS.split()), set(spellings(*_BLANKS.split()))

# Symbolic sizes and numbers

# The numbers among their results follow from shapes alone, so they need no guard on data.
RETURN_LENGTHS = packets("_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention")
# Autograd calls these for its own ends. They take no sizes, so it does not matter that it has seen hints.
TAKE_NO_SIZES = {aten.detach.default, aten.detach_.default, aten.clone.default}
# In parts, these would take a trace for each length of the sequence.
RECURRENT = packets("lstm", "gru", "rnn_tanh", "rnn_relu")
UPSAMPLERS = packets(
    *(f"{name}{dims}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for dims in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
)
SHAPED_AS_OPERANDS = packets("rand_like", "randn_like", "randint_like", "bernoulli")
PLACE_OF_SHAPE = {
    **dict.fromkeys((aten.rand.default, aten.rand.generator, aten.randn.default, aten.randn.generator), 0),
    **{aten.randint.default: 1, aten.randint.low: 2},
}
_ARITHMETIC = ("add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv", "clamp_min", "clamp_max", "pow")
# Their rules hold for any number that fits the dtype. Every other rule gets its numbers pinned.
TAKE_ANY_NUMBER = packets(
    *(*_ARITHMETIC, *(f"_foreach_{name}" for name in (*_ARITHMETIC, "maximum", "minimum"))),
    *("rsub", "remainder", "fmod", "floor_divide", "clamp", "eq", "ne", "lt", "le", "gt", "ge", "leaky_relu"),
    *("arange", "full", "full_like", "new_full", "fill", "fill_", "scalar_tensor", "masked_fill"),
    *("copy", "copy_", "constant_pad_nd", "scatter", "index_add", "addmm", "baddbmm", "native_batch_norm"),
    *("bernoulli_", "native_dropout", "_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"),
    "_amp_update_scale_",
)


# Writes, declared or not


def written_places(op: Any, args: Any) -> tuple[Place, ...]:
    if op.overloadpacket in BATCH_NORMS and args[5] and args[3] is not None:
        return (3, 4)
    if op.overloadpacket is aten.batch_norm_update_stats and args[1] is not None:
        return (1, 2)
    return torch_internals.written_arguments(op)


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    return tensors_in([argument_at(args, kwargs, place) for place in written_places(op, args)])
