"""Two H100s on a machine with no GPU. Import this before a CUDA build of torch: `pytest -p simulator`.

`driver.cpp` replaces libcudart, libcuda and cuBLAS, with host memory. `kernels.cpp` runs each of torch's CUDA
kernels with its launches doing nothing, and then computes the values on the CPU. Triton really compiles and
launches, and `triton_kernels.py` interprets what reaches the driver. docs/gpu.md says what is not modelled.
"""

import ctypes
import os
import sys
import warnings

from simulator import build

if "torch" in sys.modules:
    raise ImportError("the simulator must be imported before torch, which would load the real CUDA runtime")

_driver_path, _kernels_path = build.libraries()
os.environ["TRITON_LIBCUDA_PATH"] = str(_driver_path.parent)
os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # Those kernels are Python's, and would bypass kernels.cpp.
driver = ctypes.CDLL(str(_driver_path), ctypes.RTLD_GLOBAL)

import torch  # noqa: E402

from simulator import triton_kernels, values  # noqa: E402

kernels = ctypes.CDLL(str(_kernels_path))
kernels.sim_seed.restype = ctypes.c_uint64

syncs = driver.sim_syncs  # how often the host has waited for a device
torch_launches = driver.sim_torch_launches  # how many kernels torch and cuBLAS have launched
triton_launches = triton_kernels.launches

# They launch nothing, so torch's own kernels serve as they are.
_UNTOUCHED = {
    *("empty", "empty_strided", "set_", "resize_", "is_set_to", "_local_scalar_dense", "record_stream"),
    *("is_pinned", "_fused_sdp_choice", "_efficientzerotensor"),
}
# They have one kernel for all devices, which would go on to CUDA's libraries.
_SHARED_BY_DEVICES = "copy_", "convolution", "convolution_backward"
_library = torch.library.Library("simulator", "DEF")


def _overload(name):
    packet, _, variant = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def _simulate(op):
    """The values come from the same operator on the CPU, or from a twin that `values.py` implements."""
    schema = op._schema
    computed_by = schema.name, schema.overload_name
    if function := values.VALUES.get(op):
        name = op.__name__.replace(".", "_")
        _library.define(name + str(schema)[str(schema).index("(") :])
        _library.impl(name, function, "CompositeExplicitAutograd")
        computed_by = f"simulator::{name}", ""
    names = (schema.name, schema.overload_name, *computed_by)
    kernels.sim_override(*map(str.encode, names), values.has_dry_run(op))


def _install():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    ops = {_overload(name) for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")}
    for op in ops | set(map(_overload, _SHARED_BY_DEVICES)):
        if not (op.is_view or op._opname in _UNTOUCHED):
            _simulate(op)
    values.seed = kernels.sim_seed
    triton_kernels.install(driver)


with warnings.catch_warnings(action="ignore"):  # Torch warns that its kernels are overridden.
    _install()
