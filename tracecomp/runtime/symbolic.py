"""Runs a program whose sizes are symbolic. Its code reads their values from `Sizes.current`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.executors.torch_executor import restride
from tracecomp.ir import Scope, layout
from tracecomp.ir.sizes import Sizes, Specializations
from tracecomp.runtime.bridge import Bridge, CompileAgain, as_saved
from tracecomp.runtime.node import Backward, Node


def run_scope(sizes: Sizes, scope: Scope, block: Callable[..., Any], *inputs: Tensor) -> Any:
    """A checkpoint runs its block again when other sizes are current."""
    return scope.run(functools.partial(sizes.call_with, sizes.current.values, block), *inputs)


class SymbolicBridge(Bridge):
    """A backward is compiled after the call's guards are closed, so each has guards of its own."""

    def __init__(self, node: Node, compile_again: CompileAgain, sizes: Sizes) -> None:
        super().__init__(node, compile_again)
        self.sizes = sizes
        self._layouts = [layout.dense_strides(proxy.shape, proxy.strides) for proxy in node.outputs]
        self._saved_layouts = sizes.function(repr([(proxy.shape, proxy.strides) for proxy in node.saved]))
        self._cotangent_layouts = sizes.function(repr(self._layouts))
        self._backwards: dict[Any, Specializations] = {}

    def backward_of_this_call(self) -> Callable[..., Any]:
        return functools.partial(self.sizes.call_with, self.sizes.current.values, self.run_backward)

    def run_backward(self, values: list[Any], cotangents: list[Any]) -> Sequence[Tensor | None]:
        now = self.sizes.current.values
        layouts = self._saved_layouts(now)
        values[:] = [as_saved(t, proxy, *each) for t, proxy, each in zip(values, self.node.saved, layouts)]
        plain = all(torch_internals.has_plain_memory(t) for t in cotangents if t is not None)
        contiguous = tuple([None if t is None else plain and t.is_contiguous() for t in cotangents])
        for place, is_contiguous in enumerate(contiguous):
            if is_contiguous is False and plain:
                cotangents[place] = restride(cotangents[place], self._cotangent_layouts(now)[place])
        values += [t.to_dense() if t.is_sparse else t for t in cotangents if t is not None]
        cotangents.clear()
        unusual = not plain or torch.is_grad_enabled()
        key = contiguous, plain, tuple(t.requires_grad for t in values) if unusual else None
        if key not in self._backwards:
            self._backwards[key] = Specializations(self.sizes, functools.partial(self._build, *key))
        self.node.last_backward, run = self._backwards[key].get()
        return run(*values) if unusual else run(values)

    def _build(
        self, contiguous: Sequence[bool | None], plain: bool, requires_grad: Sequence[bool] | None
    ) -> tuple[Backward, Callable[..., Any]]:
        node = self.node
        pattern = tuple(
            None if flag is None else layout.contiguous_strides(proxy.shape) if flag else strides
            for flag, proxy, strides in zip(contiguous, node.outputs, self._layouts)
        )
        backward = node.new_backward(pattern)
        if requires_grad is None:
            return backward, node.lowered(backward)
        return backward, self.compile_unusual(backward, requires_grad, plain)
