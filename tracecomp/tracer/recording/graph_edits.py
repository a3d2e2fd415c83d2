"""Calls that change a tensor object and not its values: hooks, `.grad`, `.data`, and `backward`.

Each is made on the rehearsal's tensors, and repeated by the epilogue on the real ones. That makes the tensor
an output of the trace, so an autograd node ends at it and its hooks get the whole gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.proxy import Proxy, tensors_in
from tracecomp.ops import prims
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.recording.tensors import TensorTable, with_dummy_history
from tracecomp.tracer.watching.epilogue import Replay
from tracecomp.tracer.watching.snapshot import guard_line

HOOKS = ("register_hook", "retain_grad")


class _Hooked(NamedTuple):
    """A tensor as it was when it got a hook."""

    tensor: Tensor
    value: Proxy
    version: int


def _call_with_node(install: Callable[[Any], None], tensor: Tensor) -> None:
    install(tensor.grad_fn)


def leaves_of(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors into whose `.grad` a backward from `tensors` would accumulate."""
    with torch_internals.function_modes_disabled():
        pending: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen = set(pending)
    for node in pending:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return [node.variable for node in pending if hasattr(node, "variable")]


class GraphEdits:
    """The tensors that it is given are stand-ins."""

    def __init__(self, tensors: TensorTable) -> None:
        self.tensors = tensors
        self._replays: list[Replay] = []
        self._hooked: dict[int, _Hooked] = {}  # by the position of the replay
        self._grads: dict[int, Tensor | None] = {}  # by the id of their owner, which a replay keeps alive

    def finish(self) -> list[Replay]:
        for place, hooked in self._hooked.items():
            if self.tensors.ref(hooked.tensor).buffer.version != hooked.version:
                self._replays[place] = self._on_old_value(self._replays[place], hooked)
        return [r for r in self._replays if r.result is None or torch_internals.is_registered(r.result)]

    def _on_old_value(self, replay: Replay, hooked: _Hooked) -> Replay:
        """After a write, a hook stays with the value that it was put on."""
        tensor = hooked.tensor
        owns_memory = not torch_internals.is_view(tensor) and id(tensor) not in self.tensors.inputs
        if replay.fn is not Tensor.register_hook or not owns_memory or tensor.is_leaf:
            raise Untraceable("it writes to a tensor after putting a hook on it", "Write to a clone")
        self.tensors.add(old := with_dummy_history(tensor), hooked.value).buffer.is_overwritten = True
        return replay._replace(args=(old, *replay.args[1:]))

    def release(self) -> None:
        for holder in (self._replays, self._hooked, self._grads):
            holder.clear()

    def add_hook(self, register: Callable[..., Any], tensor: Tensor, *hook: Any) -> Any:
        handle = register(tensor, *hook)
        self._repeat_on(tensor, Replay(register, (tensor, *hook), handle))
        return handle

    def add_node_hooks(self, install: Callable[[Any], None], tensor: Tensor) -> None:
        """`install` puts a module's backward hooks on the autograd node that made `tensor`."""
        self._repeat_on(tensor, Replay(_call_with_node, (install, tensor)))

    def _repeat_on(self, tensor: Tensor, replay: Replay) -> None:
        value = self.tensors.operand(tensor, grad_enabled=True)
        self._hooked[len(self._replays)] = _Hooked(tensor, value, self.tensors.ref(tensor).buffer.version)
        self._replays.append(replay)

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        if id(tensor) in self._grads:
            return self._grads[id(tensor)]
        node = self.tensors.snapshot.node_of(self.tensors.original(tensor))
        if node is None:
            return None
        self.tensors.snapshot.add_grad(node)
        return node.value.grad

    def store_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        tensor.grad = grad  # For torch's checks.
        self._grads[id(tensor)] = None if grad is None else self.tensors.original(grad)
        self._replays.append(Replay(setattr, (tensor, "grad", grad), only_if_seen=True))

    def store_data(self, tensor: Tensor, data: Tensor) -> None:
        """From now on `tensor` has the memory of `data`, and still its own place in the graph."""
        old, new = self.tensors.ref(tensor), self.tensors.ref(data)
        if old.buffer is new.buffer and tensor.is_set_to(data) and tensor.dtype is data.dtype:
            return  # As after `tensor.data += 1`.
        history, value = self.tensors.operand(tensor, self.tensors.tracks_grad), new.read()
        hooked = any(tensor is other.tensor for other in self._hooked.values())
        if old.is_saved() or hooked or history.type_text() != value.type_text():
            reason = (
                "it replaces the .data of a tensor that is saved or hooked, or with another shape or dtype"
            )
            raise Untraceable(reason, "Assign outside the function")
        with torch_internals.dispatch_modes_disabled():
            tensor.data = data
        value = prims.stop_gradient(value)
        if history.requires_grad:
            value = prims.with_history(value, history)
            value.requires_grad = True
        self.tensors.add(tensor, value).buffer.frozen = new.buffer.frozen = "memory assigned to .data"
        if found := self.tensors.inputs.get(id(tensor)):
            found.gets_new_data = True
            self._replays.append(Replay(setattr, (tensor, "data", data)))

    def leaves_to_accumulate(self, root: Tensor, inputs: Any) -> list[Tensor]:
        """For a `backward` inside the call, which can be repeated if it only fills their `.grad`."""
        leaves = leaves_of([root]) if inputs is None else tensors_in(inputs)
        if not leaves or not all(leaf.is_leaf and self.tensors.find(leaf) for leaf in leaves):
            raise Untraceable("its backward() goes into a graph made outside it")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise Untraceable("its backward() may have to run the hooks of distributed training")
        for found in filter(None, (self.tensors.inputs.get(id(leaf)) for leaf in leaves)):
            node, has_hooks = found.node, torch_internals.has_accumulation_hooks
            if has_hooks(node.value):
                raise Untraceable(f"its backward() would run the hooks on {node.path}")
            failure = f"{self.tensors.snapshot.source.constant(has_hooks)}({node.expression})"
            node.later_guards.append(guard_line(failure, f"the hooks on {node.path}"))
        return leaves


def accumulate_gradients(root: Tensor, leaves: list[Tensor], gradient: Any, retain_graph: Any) -> None:
    """`root.backward(gradient)`, in calls that can be recorded."""
    found = torch.autograd.grad(root, leaves, gradient, retain_graph, allow_unused=True)
    with torch.no_grad():
        for leaf, grad in zip(leaves, found):
            if grad is not None and leaf.grad is not None:
                leaf.grad.add_(grad)
            elif grad is not None:
                leaf.grad = torch.empty_like(leaf).copy_(grad)
