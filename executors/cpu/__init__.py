"""The CPU executor: C kernels, built by the system's compiler."""

from tracecomp.executors.cpu.executor import CpuExecutor, cpu_executor

__all__ = ["CpuExecutor", "cpu_executor"]
