"""Calls that change a tensor object and not its values: hooks, `.grad` and `.data`.

Each is made on the rehearsal's tensors, and repeated by the epilogue on the real ones. That makes the tensor
an output of the trace, so an autograd node ends at it and its hooks get the whole gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import Builder, Proxy
from tracecomp.ops import prims
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.recording.tensors import TensorTable, with_dummy_history
from tracecomp.tracer.watching.epilogue import Replay


class _Hooked(NamedTuple):
    """A tensor as it was when it got a hook."""

    tensor: Tensor
    value: Proxy
    version: int


def _call_with_node(install: Callable[[Any], None], tensor: Tensor) -> None:
    install(tensor.grad_fn)


def nodes_behind(tensors: Sequence[Tensor]) -> list[Any]:
    """The nodes of autograd's graph that a backward from `tensors` can reach, their own first."""
    with torch_internals.function_modes_disabled():
        found = dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None)
    pending: list[Any] = list(found)
    for node in pending:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in found:
                found[parent] = None
                pending.append(parent)
    return pending


def leaves_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors into whose `.grad` a backward from `tensors` would accumulate, apart from themselves."""
    return [node.variable for node in nodes_behind(tensors) if hasattr(node, "variable")]


class GraphEdits:
    """The tensors that it is given are stand-ins."""

    def __init__(self, tensors: TensorTable, builder: Builder) -> None:
        self.tensors, self.builder = tensors, builder
        self.run: Any = None  # the inner backward whose engine is running
        self.freed: set[Any] = set()  # the nodes whose saved tensors an inner backward has released
        self.nodes_with_hooks: list[Any] = []  # of modules
        self.obstacle = ""  # something that has run, and that no inner backward can go through
        self.has_reentrant_checkpoint = False
        self.differentiated = 0  # the steps before this one have been through an inner backward
        self._replays: list[Replay] = []
        self._hooked: dict[int, _Hooked] = {}  # by the position of the replay
        self.grads: dict[int, Replay] = {}  # the last store to each `.grad`, by the id of its owner

    def current_run(self) -> Any:
        if self.run is None:
            raise Untraceable("a hook is run by a backward that cannot be seen")
        return self.run

    def is_used_up(self, tensor: Tensor) -> bool:
        """Whether a backward from `tensor` would raise, since an inner one has freed its graph."""
        return bool(self.freed) and not self.freed.isdisjoint(nodes_behind([tensor]))

    def finish(self) -> list[Replay]:
        for place, hooked in self._hooked.items():
            replay = self._replays[place]
            if self.is_used_up(hooked.tensor):  # The hook has run, and cannot run again.
                args = () if replay.fn is _call_with_node else replay.args
                self._replays[place] = replay._replace(args=args, only_if_seen=True)
            elif self.tensors.ref(hooked.tensor).buffer.version != hooked.version:
                self._replays[place] = self._on_old_value(replay, hooked)
        replays = [replay for replay in (*self._replays, *self.grads.values()) if replay.args]
        return [r for r in replays if r.result is None or torch_internals.is_registered(r.result)]

    def without_dead_history(self, results: list[Tensor]) -> tuple[list[Tensor], list[bool]]:
        """Detaches the results that are used up, and tells which. Their memory then keeps no graph alive."""
        used_up = [self.is_used_up(tensor) and id(tensor) not in self.tensors.inputs for tensor in results]
        refs = [self.tensors.ref(tensor) for tensor in results]
        results = [tensor.detach() if dead else tensor for tensor, dead in zip(results, used_up)]
        live = {ref.buffer for tensor, ref in zip(results, refs) if tensor.requires_grad}
        for tensor, ref, dead in zip(results, refs, used_up):
            memory = ref.buffer
            if dead:
                self.tensors.refs[tensor] = ref
            is_dead = memory.value.requires_grad and memory.input is None and memory not in live
            if self.differentiated and is_dead:
                memory.value, memory.version = prims.stop_gradient(memory.value), memory.version + 1
        return results, used_up

    def check_checkpoints_see_no_write(self, also_finished: bool = False) -> None:
        """Eager mode would repeat the write, or see it, when it runs the block again in backward."""
        targets = {found.proxy for found in self.tensors.all_inputs() if found.write_modes}
        start = 0 if also_finished else self.differentiated
        for bsym in self.builder.bound_symbols[start:] if targets else ():
            if bsym.scope and bsym.scope.name == "checkpoint" and not targets.isdisjoint(bsym.inputs):
                raise Untraceable("it writes to a tensor that a checkpointed block uses", source=bsym.source)

    def retaining_grad(self) -> list[Tensor]:
        tensors = [hooked.tensor for hooked in self._hooked.values() if hooked.tensor.retains_grad]
        return list({id(tensor): tensor for tensor in tensors}.values())

    def _on_old_value(self, replay: Replay, hooked: _Hooked) -> Replay:
        """After a write, a hook stays with the value that it was put on."""
        tensor = hooked.tensor
        owns_memory = not torch_internals.is_view(tensor) and id(tensor) not in self.tensors.inputs
        if replay.fn is not Tensor.register_hook or not owns_memory or tensor.is_leaf:
            raise Untraceable("it writes to a tensor after putting a hook on it", "Write to a clone")
        self.tensors.add(old := with_dummy_history(tensor), hooked.value).buffer.is_overwritten = True
        return replay._replace(args=(old, *replay.args[1:]))

    def add_node_hooks(self, install: Callable[[Any], None], tensor: Tensor) -> None:
        """`install` puts a module's backward hooks on the autograd node that made `tensor`."""
        self.nodes_with_hooks.append(tensor.grad_fn)
        self.repeat_hook(tensor, Replay(_call_with_node, (install, tensor)))

    def repeat_hook(self, tensor: Tensor, replay: Replay) -> None:
        value = self.tensors.operand(tensor, grad_enabled=True)
        self._hooked[len(self._replays)] = _Hooked(tensor, value, self.tensors.ref(tensor).buffer.version)
        self._replays.append(replay)

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        if id(tensor) in self.grads:
            grad = self.grads[id(tensor)].args[-1]
            return None if grad is None else self.tensors.original(grad)
        node = self.tensors.snapshot.node_of(self.tensors.original(tensor))
        if node is None:
            return None
        self.tensors.snapshot.add_grad(node)
        return node.value.grad

    def store_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        tensor.grad = grad  # For torch's checks.
        self.grads[id(tensor)] = Replay(setattr, (tensor, "grad", grad), only_if_seen=True)

    def store_data(self, tensor: Tensor, data: Tensor) -> None:
        """From now on `tensor` has the memory of `data`, and still its own place in the graph."""
        old, new = self.tensors.ref(tensor), self.tensors.ref(data)
        if old.buffer is new.buffer and tensor.is_set_to(data) and tensor.dtype is data.dtype:
            return  # As after `tensor.data += 1`.
        history, value = self.tensors.operand(tensor, self.tensors.tracks_grad), new.read()
        hooked = any(tensor is other.tensor for other in self._hooked.values())
        if old.is_saved() or hooked or history.type_text() != value.type_text():
            what = "a tensor that is saved or hooked, or with another shape or dtype"
            raise Untraceable(f"it replaces the .data of {what}", "Assign outside the function")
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
