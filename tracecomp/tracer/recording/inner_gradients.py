"""Calls of `backward` and `torch.autograd.grad` in the function, and of what autograd keeps on tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import tensors_in
from tracecomp.tracer.errors import NeedsAutograd, Untraceable
from tracecomp.tracer.knowledge.of_operators import spellings
from tracecomp.tracer.recording.backward_run import BackwardRun, as_recorded_hook
from tracecomp.tracer.recording.graph_edits import leaves_of, nodes_behind
from tracecomp.tracer.recording.handlers import TorchCall, handles
from tracecomp.tracer.recording.recorder import Recorder
from tracecomp.tracer.watching.epilogue import Replay


@handles(*spellings("grad"), also_unrecorded=True)
def _read_grad(recorder: Recorder, call: TorchCall) -> Tensor | None:
    return recorder.edits.read_grad(call.args[0])


@handles(Tensor.register_hook)
def _register_hook(recorder: Recorder, call: TorchCall) -> Any:
    tensor, hook = call.args[0], call.kwargs.get("hook", call.args[-1])
    handle = tensor.register_hook(as_recorded_hook(recorder, tensor, hook))
    recorder.edits.repeat_hook(tensor, Replay(call.fn, (tensor, hook), handle))
    return handle


@handles(Tensor.retain_grad)
def _retain_grad(recorder: Recorder, call: TorchCall) -> None:
    call.run()
    recorder.edits.repeat_hook(call.args[0], Replay(call.fn, (call.args[0],)))


@handles(Tensor.backward, torch.autograd.backward)
def _backward(recorder: Recorder, call: TorchCall) -> None:
    options, roots = call.kwargs, tensors_in(call.args[0])
    inputs = options["inputs"]
    _check_recordable(recorder, (call.args[0], inputs), is_partial=inputs is not None)
    inputs = [*(root for root in roots if root.is_leaf), *leaves_of(roots)] if inputs is None else inputs
    leaves = list({id(tensor): tensor for tensor in tensors_in(inputs)}.values())
    if not leaves or not all(leaf.is_leaf and leaf in recorder.tensors.refs for leaf in leaves):
        raise Untraceable("its backward() goes into a graph made outside it")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise Untraceable("its backward() may have to run the hooks of distributed training")
    run = BackwardRun(recorder, roots, options.get("gradient", options.get("grad_tensors")), options)
    later = {id(leaf): _install_hooks(recorder, run, leaf) for leaf in leaves}
    for leaf in leaves:
        if later[id(leaf)]:
            run.on_gradient(leaf, functools.partial(_accumulate_and_call, run, leaf, later[id(leaf)]))
    found = [None if later[id(leaf)] else g for leaf, g in zip(leaves, run.differentiate(leaves))]
    for leaf, gradient in zip(leaves, run.adopt(leaves, found, as_grad=True)):
        if gradient is not None:
            run.accumulate(leaf, gradient)


def _accumulate_and_call(run: BackwardRun, leaf: Tensor, hooks: Sequence[Any], gradient: Tensor) -> None:
    run.accumulate(leaf, gradient)
    with run.users_turn():
        for hook in hooks:
            if hook(run.tensors.original(leaf)) is not None:
                raise RuntimeError("Tensor post accumulate grad hooks should return None.")


@handles(torch.autograd.grad)
def _grad(recorder: Recorder, call: TorchCall) -> tuple[Tensor | None, ...]:
    (roots, inputs), options = call.args, call.kwargs
    _check_recordable(recorder, call.args, is_partial=True)
    if options["is_grads_batched"]:
        raise Untraceable("it calls torch.autograd.grad with is_grads_batched", "Use torch.func.vmap")
    _check_stays_inside(recorder, inputs)
    run = BackwardRun(recorder, roots, options["grad_outputs"], options)
    for tensor in {id(tensor): tensor for tensor in inputs}.values():
        _install_hooks(recorder, run, tensor)
    found = run.adopt(inputs, run.differentiate(inputs, options["allow_unused"]))
    with recorder.function_mode:
        zeros = functools.partial(torch.zeros_like, requires_grad=run.create_graph)
        missing = zeros if options["materialize_grads"] else lambda _: None
        return tuple(missing(tensor) if g is None else g for tensor, g in zip(inputs, found))


def _check_recordable(recorder: Recorder, given: Any, is_partial: bool) -> None:
    if not recorder.keeps_saved:
        raise NeedsAutograd("it computes gradients")
    groups = (group for group in given if type(group) in (tuple, list))
    if not all(isinstance(item, Tensor) for group in groups for item in group):
        raise Untraceable("it differentiates a GradientEdge", "Pass tensors")
    if torch.is_anomaly_enabled():
        raise Untraceable("it computes gradients in anomaly mode")
    recorder.watcher.settings_read[torch.is_anomaly_enabled] = None
    if recorder.edits.obstacle:
        raise Untraceable(f"it computes gradients after {recorder.edits.obstacle}")
    if is_partial and recorder.edits.has_reentrant_checkpoint:
        reason = "it asks for some gradients after a reentrant checkpoint"
        raise Untraceable(reason, "Set use_reentrant=False")


def _check_stays_inside(recorder: Recorder, wanted: Sequence[Tensor]) -> None:
    tensors = recorder.tensors
    with torch_internals.function_modes_disabled():
        earlier = [tensors.original(t) for t in wanted if id(t) in tensors.inputs]
        goals = {torch.autograd.graph.get_gradient_edge(t).node for t in earlier if t.requires_grad}
        for found in tensors.all_inputs():
            if goals and not goals.isdisjoint(nodes_behind([found.node.value])[1:]):
                raise Untraceable(f"torch.autograd.grad would go through the history of {found.node.path}")


def _install_hooks(recorder: Recorder, run: BackwardRun, tensor: Tensor) -> Sequence[Any]:
    """Puts the hooks of the caller's tensor on its stand-in. Returns those that follow accumulation."""
    found, snapshot = recorder.tensors.inputs.get(id(tensor)), recorder.snapshot
    if found is None:
        return ()
    node, hooks_of = found.node, torch_internals.gradient_hooks
    fetch, path = snapshot.source.call(hooks_of, node.expression), f"the hooks on {node.path}"
    if (hooks := hooks_of(node.value)) is None:
        node.guard(fetch, path)
        return ()
    snapshot.add_root(hooks, path, parameter=fetch)
    before, after, retains_grad = hooks
    if retains_grad or hooks_of(tensor) is not None or recorder.edits.has_reentrant_checkpoint:
        raise Untraceable(f"it cannot tell when {path} would run")
    run.handles += [tensor.register_hook(as_recorded_hook(recorder, tensor, hook)) for hook in before]
    return after
