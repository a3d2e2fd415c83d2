"""Calls of `backward` and `torch.autograd.grad` in the function, and of what autograd keeps on tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import tensors_in
from tracecomp.tracer.errors import NeedsAutograd, Untraceable
from tracecomp.tracer.recording.graph_edits import HOOKS, accumulate_gradients
from tracecomp.tracer.recording.handlers import TorchCall, handles, spellings
from tracecomp.tracer.watching.snapshot import guard_line

if TYPE_CHECKING:
    from tracecomp.tracer.recording.recorder import Recorder


@handles(*spellings("grad"), also_unrecorded=True)
def _read_grad(recorder: Recorder, call: TorchCall) -> Tensor | None:
    return recorder.edits.read_grad(call.args[0])


@handles(*spellings(*HOOKS))
def _add_hook(recorder: Recorder, call: TorchCall) -> Any:
    recorder.opaque_to_inner_grad = call.name
    return recorder.edits.add_hook(call.fn, *call.args, *call.kwargs.values())


@handles(Tensor.backward)
def _backward(recorder: Recorder, call: TorchCall) -> None:
    (root,), options = call.args, call.kwargs
    if options["create_graph"]:
        raise Untraceable("it calls backward(create_graph=True)", "Use torch.autograd.grad")
    leaves = recorder.edits.leaves_to_accumulate(root, options["inputs"])
    with recorder.function_mode:
        accumulate_gradients(root, leaves, options["gradient"], options["retain_graph"])


@handles(torch.autograd.grad)
def _inner_grad(recorder: Recorder, call: TorchCall) -> Any:
    """Torch's engine runs, and its operators are recorded like any others."""
    _check_inner_grad(recorder, call.args, call.kwargs)
    recorder.sizes.pin_all()  # Torch's backward formulas have kept sizes as integers.
    return recorder.record_call(call, is_one_step=False)


def _check_inner_grad(recorder: Recorder, args: Any, kwargs: Any) -> None:
    tensors = recorder.tensors
    if not recorder.keeps_saved:
        raise NeedsAutograd("it calls torch.autograd.grad")
    if recorder.opaque_to_inner_grad:
        raise Untraceable(f"it calls torch.autograd.grad after {recorder.opaque_to_inner_grad}")
    with torch_internals.function_modes_disabled():
        wanted = tensors_in(args[1] if len(args) > 1 else kwargs["inputs"])
        for found in tensors.all_inputs():
            tensor, asked = found.node.value, any(found.stand_in is other for other in wanted)
            earlier = [tensors.original(t) for t in wanted if id(t) in tensors.inputs]
            if _has_ancestor_among(tensor, earlier):
                raise Untraceable(f"torch.autograd.grad would go through the history of {found.node.path}")
            if asked:
                failure = f"{found.node.expression}._backward_hooks"
                found.node.later_guards.append(guard_line(failure, f"the hooks on {found.node.path}"))
                if torch_internals.has_backward_hooks(tensor):
                    raise Untraceable(f"torch.autograd.grad would run the hooks on {found.node.path}")


def _has_ancestor_among(tensor: Tensor, candidates: list[Tensor]) -> bool:
    """Whether the autograd history of `tensor` leads to one of `candidates`."""
    if tensor.grad_fn is None:
        return False
    goals = {torch.autograd.graph.get_gradient_edge(t).node for t in candidates if t.requires_grad}
    pending = [tensor.grad_fn]
    seen: set[Any] = set()
    for node in pending:
        following = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= following
        pending += following
    return not goals.isdisjoint(seen)
