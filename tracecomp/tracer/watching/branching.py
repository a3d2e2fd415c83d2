"""`torch.cond`, which in eager mode calls Dynamo. A rehearsal takes one branch, and guards the predicate."""

import types
from typing import Any

import torch
from torch import Tensor

from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.knowledge.table import Replaced, know
from tracecomp.tracer.watching.kinds import is_library
from tracecomp.tracer.watching.watcher import Watcher


def _has_only_its_operands(branch: Any) -> bool:
    if type(branch) is not types.FunctionType or branch.__closure__ or branch.__defaults__:
        return False
    code, namespace = branch.__code__, branch.__globals__
    reached = [namespace[name] for name in code.co_names if name in namespace]
    is_flat = not any(type(constant) is types.CodeType for constant in code.co_consts)
    return is_flat and all(type(value) is types.ModuleType and is_library(vars(value)) for value in reached)


def _cond(watcher: Watcher, _cond: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """Torch gives zeros, and not None, as the gradient of what only the other branch uses."""
    taken, other = (true_fn, false_fn) if pred else (false_fn, true_fn)
    if not (isinstance(pred, Tensor) and torch.is_grad_enabled()):
        return taken(*operands)
    with watcher.paused():
        if not _has_only_its_operands(other):
            reason = "a branch of its torch.cond may use tensors that are not among the operands"
            raise Untraceable(reason, "Pass them as operands, or write an `if`")
    result = taken(*operands)
    for operand in tensors_in(operands):
        if operand.requires_grad:
            zero = operand.unsqueeze(0)[:0].sum()
            result = map_leaves(Tensor, lambda t: t + zero.to(t) if t.is_floating_point() else t, result)  # noqa: B023
    return result


know(Replaced(_cond), torch.cond)
