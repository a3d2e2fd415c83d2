"""The nvFuser executor: CUDA kernels, scheduled and built by NVIDIA's fusion compiler."""

from tracecomp.executors.nvfuser.executor import NvFuserExecutor, nvfuser_executor

__all__ = ["NvFuserExecutor", "nvfuser_executor"]
