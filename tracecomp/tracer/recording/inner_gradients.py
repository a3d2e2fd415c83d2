"""Calls of `backward` and `torch.autograd.grad` in the function, and of what autograd keeps on tensors.

Torch's engine gives a backward's values, and the trace gets a `grad` step. The engine's operators are not
recorded. Hooks are, like the rest of the program: each gets its gradient from a step of its own, and later
steps are told what it made of that.
"""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import Effect, Proxy, layout
from tracecomp.ir.builder import no_builder
from tracecomp.ir.proxy import tensors_in
from tracecomp.ir.sizes import hints, map_symbolic, pin
from tracecomp.ops import differentiation, prims
from tracecomp.tracer.dynamic import like_observed
from tracecomp.tracer.errors import NeedsAutograd, Raised, Untraceable
from tracecomp.tracer.knowledge.of_operators import spellings
from tracecomp.tracer.recording.graph_edits import leaves_of, nodes_behind
from tracecomp.tracer.recording.handlers import TorchCall, handles
from tracecomp.tracer.recording.recorder import Observer, Recorder
from tracecomp.tracer.recording.tensors import is_dense_tensor
from tracecomp.tracer.watching.epilogue import Replay


class BackwardRun:
    def __init__(self, recorder: Recorder, roots: Sequence[Tensor], given: Any, options: Any) -> None:
        self.recorder, self.tensors, self.roots = recorder, recorder.tensors, roots
        self.create_graph = bool(options["create_graph"])
        self.retain_graph = self.create_graph if options["retain_graph"] is None else options["retain_graph"]
        self.handles: list[Any] = []  # of hooks that are there for this run alone
        self.turn = contextlib.ExitStack()  # holds `users_turn` from one callback of a node to the next
        given = [None] * len(roots) if given is None else [given] if isinstance(given, Tensor) else given
        self.seeds = [self._seed(*pair) for pair in zip(roots, given, strict=True)]
        self._outputs = self.tensors.operands(list(roots), grad_enabled=True)
        self._cotangents = self.tensors.operands(self.seeds, self.create_graph)
        if any(output.shape != seed.shape for output, seed in zip(self._outputs, self._cotangents)):
            raise Raised("a cotangent's shape is not that of its output", "Check its arguments")
        self._in_node: tuple[Sequence[Proxy], Sequence[Any]] = (), ()
        self._hooked: list[tuple[Proxy, Proxy]] = []
        self._number, self._effects = len(recorder.builder.bound_symbols), Effect.NONE

    def _seed(self, root: Tensor, given: Tensor | None) -> Tensor:
        if given is None and (self.tensors.read(root).numel() != 1 or not root.is_floating_point()):
            raise Raised("it differentiates a tensor that is no real scalar", "Pass its cotangent")
        with self.recorder:
            return self.tensors.stand_in(torch.ones_like(root) if given is None else given)

    # Running the engine

    def differentiate(self, inputs: Sequence[Tensor], allow_unused: bool = True) -> list[Tensor | None]:
        recorder, edits = self.recorder, self.recorder.edits
        edits.check_checkpoints_see_no_write()
        edits.differentiated = len(recorder.builder.bound_symbols)
        for tensor in edits.retaining_grad():
            self.accumulate_on_arrival(tensor)
        self.handles += [node.register_hook(self._leave_node) for node in edits.nodes_with_hooks]
        with torch_internals.dispatch_modes_disabled():
            goals = {torch.autograd.graph.get_gradient_edge(tensor).node for tensor in inputs}
        edits.freed.update(() if self.retain_graph else _saving_on_the_way(self.roots, goals))
        outer, edits.run, recorder.observer = edits.run, self, self._note_draw
        try:
            with torch.autograd.set_multithreading_enabled(False), no_builder(), self.turn:
                options = self.retain_graph, self.create_graph, True, allow_unused
                return list(torch.autograd.grad(self.roots, inputs, self.seeds, *options))
        except Exception as error:
            raise Raised(f"its backward raised {type(error).__name__}: {error}", "Check it") from None
        finally:
            edits.run, recorder.observer = outer, None
            while self.handles:
                self.handles.pop().remove()

    def _note_draw(self, op: Any, _args: Any, _kwargs: Any) -> None:
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._effects |= Effect.RANDOM

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """For our own code in a callback of the engine."""
        builder, origin = self.recorder.builder, self.recorder.builder.source
        with builder, self.recorder.observed_by(None):
            yield
        builder.source = origin

    @contextlib.contextmanager
    def users_turn(self, observer: Observer | None = None) -> Iterator[None]:
        """Inside, the program is watched again. With an `observer`, its operators are not recorded."""
        recorder = self.recorder

        def observe(*call: Any) -> None:
            self._note_draw(*call)
            observer(*call)  # type: ignore[misc]

        if observer is not None:  # Which of its gradients are None has to be checked on every call.
            self._effects |= Effect.RAISES
        torch_internals.push_function_mode(recorder)
        try:
            with no_builder(), recorder.observed_by(observer and observe):
                sys.setprofile(recorder.watcher.on_event)
                yield
        finally:
            sys.setprofile(None)
        torch_internals.pop_function_mode()  # After an error the engine restores the modes itself.

    # Gradients, as the trace sees them

    def adopt(self, owners: Sequence[Any], found: list[Any], as_grad: bool = False) -> list[Tensor | None]:
        """Emits the step that gives the gradients `found`, and replaces each in that list by a tracked copy.

        An owner is a tensor or a proxy. With `as_grad`, a copy has the layout that autograd gives a `.grad`.
        """
        if not all(is_dense_tensor(g) or torch_internals.is_zero_tensor(g) for g in tensors_in(found)):
            raise Untraceable("a gradient is sparse", "Use dense gradients")
        inputs = self.tensors.operands(list(owners), grad_enabled=True)
        results = tuple(_describe(value, gradient, as_grad) for value, gradient in zip(inputs, found))
        if inputs:
            hooked = list(self._hooked)
            arguments = self._outputs, inputs, self._cotangents, hooked, self.create_graph, self._number
            differentiation.grad.emit(arguments, {}, results, effects=self._effects)
        storages = [None if g is None else torch_internals.storage_id(g) for g in (*found, *self.seeds)]
        holders = collections.Counter(storages)
        for place, result in enumerate(results):
            if result is None:
                continue
            with torch_internals.dispatch_modes_disabled(), torch.set_grad_enabled(self.create_graph):
                copy = found[place] = prims.run_copy(found[place], hints(result.strides))
            result.requires_grad = copy.requires_grad
            ref = self.tensors.add(copy, result if copy.requires_grad else prims.stop_gradient(result))
            if not as_grad and (self.recorder.edits.run or holders[storages[place]] > 1):
                ref.buffer.frozen = "a gradient that torch may have shared with another"
        return found

    def accumulate(self, tensor: Tensor, gradient: Tensor) -> None:
        with self.recorder, torch.set_grad_enabled(self.create_graph):
            if (total := tensor.grad) is None:
                tensor.grad = gradient
            elif self.create_graph or not tensor.is_leaf:
                tensor.grad = total + gradient
            else:
                total.add_(gradient)

    # Hooks

    def accumulate_on_arrival(self, tensor: Tensor, later: Sequence[Any] = ()) -> None:
        """Fills `tensor.grad` after all the hooks that it has now, and then calls those in `later`."""

        def on_gradient(gradient: Tensor | None) -> None:
            with self._recording():
                for copy in tensors_in(self.adopt([tensor], [gradient], as_grad=True)):
                    self.accumulate(tensor, copy)
                    for hook in later:
                        with self.users_turn():
                            if hook(self.tensors.original(tensor)) is not None:
                                raise RuntimeError("Tensor post accumulate grad hooks should return None.")

        self.handles.append(tensor.register_hook(on_gradient))

    def call_hook(self, hook: Callable[[Any], Any], value: Proxy, gradient: Tensor | None) -> Any:
        with self._recording():
            (given,) = self.adopt([value], [gradient])
            with self.users_turn():
                result = hook(given)
            return self._replace(value, given, result)

    def _replace(self, value: Proxy, given: Tensor | None, result: Any) -> Tensor | None:
        if result is None or result is given:
            return None
        gradient = self.tensors.operand(result, self.create_graph)
        if gradient.shape != value.shape or gradient.dtype is not value.dtype:
            raise Raised("a hook changes the shape or dtype of a gradient", "Check it")
        self._hooked.append((value, gradient))
        return self.tensors.stand_in(result)

    def enter_node(self, values: Sequence[Proxy], gradients: Sequence[Any]) -> tuple[Any, ...]:
        """Before the identity on whose node a module has its hooks. `values` are its results."""
        self.turn.enter_context(self._recording())
        given = tuple(self.adopt(values, list(gradients)))
        self._in_node = values, given
        self.turn.enter_context(self.users_turn())
        return given

    def _leave_node(self, results: Sequence[Any], _given: Any) -> None:
        self.turn.close()
        (values, given), self._in_node = self._in_node, ((), ())
        with self._recording():
            for value, before, after in zip(values, given, results):
                if before is not None and after is None and value.requires_grad:
                    raise Untraceable("a module's backward hook drops a gradient", "Return zeros")
                self._replace(value, before, None if before is None else after)


def _as_recorded_hook(recorder: Recorder, tensor: Tensor, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    value, run_of = recorder.tensors.operand(tensor, grad_enabled=True), recorder.edits.current_run
    return lambda gradient: run_of().call_hook(hook, value, gradient)


def _describe(value: Proxy, gradient: Tensor | None, as_grad: bool) -> Proxy | None:
    if gradient is None:
        return None
    if as_grad:
        is_dense = layout.is_dense(value.shape, value.strides)
        return value.like(value.shape, strides=value.strides if is_dense else None)
    if (proxy := like_observed(value, gradient)) is None:
        map_symbolic(pin, value.shape)
    return Proxy.describing(gradient) if proxy is None else proxy


def _saving_on_the_way(roots: Sequence[Tensor], goals: set[Any]) -> list[Any]:
    """The nodes with saved tensors that a backward from `roots` runs to reach `goals`."""
    children = collections.defaultdict(list)
    for node in nodes_behind(roots):
        for parent, _ in node.next_functions:
            children[parent].append(node)
    pending, reached = list(goals), set()
    for node in pending:
        pending += [child for child in children[node] if child not in reached]
        reached.update(children[node])
    return [node for node in reached if torch_internals.saves_tensors(node)]


# Handlers


@handles(*spellings("grad"), also_unrecorded=True)
def _read_grad(recorder: Recorder, call: TorchCall) -> Tensor | None:
    return recorder.edits.read_grad(call.args[0])


@handles(Tensor.register_hook)
def _register_hook(recorder: Recorder, call: TorchCall) -> Any:
    tensor, hook = call.args[0], call.kwargs.get("hook", call.args[-1])
    handle = tensor.register_hook(_as_recorded_hook(recorder, tensor, hook))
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
    later = [_install_hooks(recorder, run, leaf) for leaf in leaves]
    for leaf, hooks in zip(leaves, later):
        if hooks:
            run.accumulate_on_arrival(leaf, hooks)
    found = [None if hooks else gradient for hooks, gradient in zip(later, run.differentiate(leaves))]
    for leaf, gradient in zip(leaves, run.adopt(leaves, found, as_grad=True)):
        if gradient is not None:
            run.accumulate(leaf, gradient)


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
    with recorder:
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
    run.handles += [tensor.register_hook(_as_recorded_hook(recorder, tensor, hook)) for hook in before]
    return after
