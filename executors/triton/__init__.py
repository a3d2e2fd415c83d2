"""The Triton executor: GPU kernels printed from the loop IR. Triton is imported when the first one is built."""

from tracecomp.executors.triton.executor import TritonExecutor, triton_executor

__all__ = ["TritonExecutor", "triton_executor"]
