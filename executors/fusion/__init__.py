"""What the fusing executors share: the partitioner, and the loop IR with its lowering."""

from tracecomp.executors.fusion.executor import Fused, FusionExecutor, FusionFailed, LoopExecutor
from tracecomp.executors.fusion.region import Region

__all__ = ["Fused", "FusionExecutor", "FusionFailed", "LoopExecutor", "Region"]
