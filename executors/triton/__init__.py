"""The Triton executor: GPU kernels printed from the loop IR. The first build imports Triton."""

from tracecomp.executors.triton.executor import TritonExecutor, triton_executor

__all__ = ["TritonExecutor", "triton_executor"]
