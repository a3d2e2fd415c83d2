"""What the tracer knows about functions, types and modules. Whatever is not here is not trusted."""

from tracecomp.tracer.knowledge import of_python, of_torch
from tracecomp.tracer.knowledge.facts import (
    Call,
    Code,
    Instances,
    InstancesReplaced,
    Prepared,
    Reads,
    Replaced,
    Switches,
)
from tracecomp.tracer.knowledge.origins import Origin
from tracecomp.tracer.knowledge.table import know, known, once_loaded

__all__ = ["Call", "Code", "Instances", "InstancesReplaced", "Origin", "Reads", "Replaced", "Switches"]
__all__ += ["Prepared", "know", "known", "of_python", "of_torch", "once_loaded"]
