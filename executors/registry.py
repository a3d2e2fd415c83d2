"""Finds executors by name, and picks the default ones for a device."""

import importlib.metadata
import importlib.util
import pkgutil
from collections.abc import Collection, Sequence

from tracecomp.executors.base import Executor

ENTRY_POINT_GROUP = "tracecomp.executors"
# Loaded on first use, since importing a GPU back end takes seconds.
_BUILT_IN = {
    "cpu": "tracecomp.executors.cpu:cpu_executor",
    "triton": "tracecomp.executors.triton:triton_executor",
    "nvfuser": "tracecomp.executors.nvfuser:nvfuser_executor",
    "torch": "tracecomp.executors.torch_executor:torch_executor",
}
# In order of priority, each with the module that it needs.
_CUDA_DEFAULTS = {"nvfuser": "nvfuser_direct", "triton": "triton"}


def executor_named(name: str) -> Executor:
    if name in _BUILT_IN:
        return pkgutil.resolve_name(_BUILT_IN[name])
    installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        choices = ", ".join(map(repr, (*_BUILT_IN, *sorted(installed.names))))
        raise ValueError(f"there is no executor named {name!r}; choose from {choices}, or pass an Executor")
    executor = installed[name].load()
    if not isinstance(executor, Executor):
        raise TypeError(f"the entry point {installed[name].value} must name an Executor, not {executor!r}")
    return executor


def _default_names(device_types: Collection[str]) -> list[str]:
    on_cuda = _CUDA_DEFAULTS.items() if "cuda" in device_types else ()
    installed = [name for name, module in on_cuda if importlib.util.find_spec(module)]
    return installed + ["cpu"] * ("cpu" in device_types)


def resolve_executors(
    wanted: Sequence[Executor | str] | None, device_types: Collection[str]
) -> list[Executor]:
    """In order of priority. The torch executor takes all that is left, so it ends the list."""
    if wanted is None:
        wanted = _default_names(device_types)
    if not isinstance(wanted, (list, tuple)) or not all(isinstance(e, (Executor, str)) for e in wanted):
        raise TypeError(f"executors must be a list of names or Executor instances, not {wanted!r}")
    executors = [executor_named(e) if isinstance(e, str) else e for e in (*wanted, "torch")]
    return executors[: executors.index(executors[-1]) + 1]
