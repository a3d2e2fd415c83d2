"""Torch's private modules and C functions, in the groups for which the tracer's table has rows."""

import re
import types
from typing import Any

import torch

_C: Any = torch._C


def _present(*names: str, owner: Any = _C) -> list[Any]:
    return [getattr(owner, name) for name in names if hasattr(owner, name)]


# Modules, by the names under which they are loaded. Importing some of them would import Dynamo.

PLUMBING = (
    *("torch._tensor", "torch._tensor_str", "torch._utils", "torch._utils_internal", "torch._VF"),
    *("torch._jit_internal", "torch._functorch", "torch._higher_order_ops", "torch._vmap_internals"),
    *("torch._prims_common", "torch._subclasses", "torch._guards", "torch._logging", "torch._dispatch"),
    *("torch._linalg_utils", "torch._lowrank", "torch._lobpcg", "torch._native", "torch.utils._contextlib"),
)
TRUSTED = ("torch._dynamo", "torch._compile", "torch._ops", "torch._library")
DYNAMO = "torch._dynamo"
OPERATOR_OBJECTS = ("torch._ops", "torch._library")

_FUNC: Any = torch._functorch
FUNC_TRANSFORMS = _present("apis", "vmap", "eager_transforms", "predispatch", "utils", owner=_FUNC)
FUNC_WRAPPERS = (_FUNC.vmap._flat_vmap, _FUNC.eager_transforms._wrap_tensor_for_grad)
FUNC_SETUP = [_FUNC.vmap.lazy_load_decompositions]
FUNC_SETUP += _present("_maybe_load_decompositions", owner=torch.autograd.forward_ad)
EXPORT_HELPERS = "torch._export.utils"  # Each transform asks them whether it is being exported.

# Classes and functions

OPERATOR_HOLDERS = (_C._VariableFunctionsClass, _C.TensorBase, _C._nn, _C._linalg, _C._special, _C._fft)
OPERATOR_HOLDERS += (_C._sparse, _C._nested)  # type: ignore[assignment]
SCOPED_GUARDS = _present("DisableTorchFunction", "DisableTorchFunctionSubclass", "_DisableAutocast")
SCRIPT_OBJECTS = (_C.ScriptModule, _C.ScriptObject)
HELPERS = [
    *_present("_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic"),
    *_present("_push_on_torch_function_stack", "_pop_torch_function_stack", "_disabled_torch_function_impl"),
    *_present("_skip_one_hop_torch_function", "_infer_size", "_group_tensors_by_device_and_dtype"),
    *_present("autocast_increment_nesting", "autocast_decrement_nesting", "clear_autocast_cache"),
    *_present("_push_saved_tensors_default_hooks", "_pop_saved_tensors_default_hooks", owner=_C._autograd),
    *_present("_top_saved_tensors_default_hooks", owner=_C._autograd),
    *_present("unwrap_if_dead", owner=_C._functorch),
    *_present("_is_alias_of", "_cuda_isInBadFork", "_accelerator_getStream"),
]
PROFILER_MARKS = _present("_nvtx", "_itt")
USAGE_LOGS = _present("_log_api_usage_once", "_log_api_usage_metadata")
MODULE_CALL_OVERRIDE = "_compiled_call_impl"

# Settings

_GETTER = re.compile(r"_?(cuda_|mps_|xpu_|accelerator_)?(is|get|has|are|len)(_|[A-Z])|.*_available$")


def getters() -> list[Any]:
    """Torch's C functions that ask and change nothing, by its own convention for their names."""
    modules = [_C, *(member for member in vars(_C).values() if type(member) is types.ModuleType)]
    members = ((name, member) for module in modules for name, member in vars(module).items())
    return [fn for name, fn in members if type(fn) is types.BuiltinFunctionType and _GETTER.match(name)]


PRECISION_GETTERS = _present("_get_fp32_precision_getter")
_PRECISIONS = [("generic", "all")]
_PRECISIONS += [(backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]


def float32_precisions() -> tuple[str, ...]:
    return tuple(_C._get_fp32_precision_getter(*which) for which in _PRECISIONS)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


AUTOCAST_SETTERS = _present(
    *("set_autocast_enabled", "set_autocast_dtype", "set_autocast_cpu_enabled", "set_autocast_cpu_dtype"),
    "set_autocast_gpu_dtype",
)
DEVICE_EXCHANGERS = _present(
    *("_cuda_exchangeDevice", "_cuda_maybeExchangeDevice", "_cuda_setDevice"),
    *("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"),
)
STREAM_SETTERS = _present("_cuda_setStream", "_accelerator_setStream")
# Each getter with its setter.
GRAD_SWITCHES = [
    (torch.is_grad_enabled, _C._set_grad_enabled),
    (_C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled),
]
ATTENTION_SWITCHES = [
    (getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}"))
    for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    if hasattr(_C, f"_set_sdp_use_{name}")
]
ATTENTION_SWITCHES += [
    (_C._get_sdp_priority_order, _C._set_sdp_priority_order),
    (_C._get_math_sdp_allow_fp16_bf16_reduction, _C._set_math_sdp_allow_fp16_bf16_reduction),
]


def attention_settings() -> list[Any]:
    """All that decides which kernel `scaled_dot_product_attention` runs."""
    return [get() for get, _ in ATTENTION_SWITCHES]
