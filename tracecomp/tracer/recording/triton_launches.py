"""A user's Triton kernel reads and writes memory with no operator, so its launches are caught by frame."""

import ast
import builtins
import contextlib
import functools
import inspect
import sys
import textwrap
import traceback
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ops.aten import aten
from tracecomp.tracer.errors import Untraceable
from tracecomp.tracer.knowledge.table import Code, Instances, know, once_loaded
from tracecomp.tracer.recording.recorder import Recorder
from tracecomp.tracer.watching.watcher import OnReturn

_READS = ("load",)
_WRITES = ("store", "scatter", "atomic_", "inline_asm")


@once_loaded("triton")
def _triton(module: Any) -> None:
    know(Code.PLUMBING, module)
    know(Instances.FIXED, module)


def intercept(recorder: Recorder) -> None:
    module = sys.modules.get("triton.runtime.jit")
    for kind in module.KernelInterface.__subclasses__() if module else ():
        recorder.watcher.intercept(functools.partial(_on_launch, recorder), kind.run)


def _on_launch(recorder: Recorder, frame: FrameType) -> OnReturn:
    """Inside an autograd.Function, which every call runs again, it counts as operators that touch as much."""
    function = _function_in(frame.f_locals["self"])
    if recorder.observer is None or function is None:
        remedy = "Launch it in an autograd.Function, or in an operator from register_operator"
        callers = (each for each, _ in traceback.walk_stack(frame))
        caller = next(each for each in callers if each.f_globals.get("__package__") != "triton.runtime")
        raise Untraceable("it launches a Triton kernel", remedy, recorder.watcher.user_line(caller))
    given = dict(zip(function.__code__.co_varnames, frame.f_locals["args"])) | frame.f_locals["kwargs"]
    unseen = contextlib.ExitStack()
    unseen.enter_context(torch_internals.function_modes_disabled())
    unseen.enter_context(torch_internals.dispatch_modes_disabled())
    with unseen, recorder.emitting(contextlib.nullcontext):
        for name, value in given.items():
            for part in value if isinstance(value, tuple) else [value]:
                tensor = part if isinstance(part, Tensor) else getattr(part, "base", None)  # of a descriptor
                if isinstance(tensor, Tensor):
                    effect = aten.zero_ if name in _written_parameters(function) else aten.alias
                    recorder.observer(effect.default, (tensor,), {})
        recorder.watcher.muted, during_launch = frame, unseen.pop_all()
    return lambda _result: during_launch.close()


def _function_in(kernel: Any) -> FunctionType | None:
    """Behind `triton.jit`, `autotune` and `heuristics`."""
    while kernel is not None and type(kernel) is not FunctionType:
        kernel = getattr(kernel, "fn", None)
    return kernel


@functools.lru_cache(256)
def _written_parameters(function: FunctionType) -> set[str]:
    """The names from which an address may reach a store. It errs towards too many."""
    nodes: list[Any] = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    written = {name for node in nodes if isinstance(node, ast.Call) for name in _written_by(node, function)}
    flows = [
        (_addresses_in(*getattr(node, "targets", None) or [node.target]), _addresses_in(source))
        for node in nodes
        if (hasattr(node, "target") or hasattr(node, "targets"))
        and (source := getattr(node, "value", None) or getattr(node, "iter", None))
    ]
    while more := set().union(*(source for targets, source in flows if targets & written)) - written:
        written |= more
    return written


def _written_by(call: ast.Call, caller: FunctionType) -> set[str]:
    first, *attributes = ast.unparse(call.func).split(".")
    callee = caller.__globals__.get(first)
    for attribute in attributes:
        callee = getattr(callee, attribute, None)
    arguments: dict[Any, ast.expr] = dict(enumerate(call.args))
    arguments |= {keyword.arg: keyword.value for keyword in call.keywords}
    name, helper = getattr(callee, "__name__", [first, *attributes][-1]), _function_in(callee)
    if helper is not None and not helper.__module__.startswith("triton."):
        parameters, written = helper.__code__.co_varnames, _written_parameters(helper)
        is_plain = not any(isinstance(node, ast.Starred) for node in call.args)
        named = {parameters[k] if type(k) is int and is_plain else k: node for k, node in arguments.items()}
        targets = [node for name, node in named.items() if not is_plain or name in written]
    elif callee is None and not attributes and not hasattr(builtins, first):
        targets = list(arguments.values())  # a function that the kernel is given
    else:
        targets = [call.func, *arguments.values()] if name.startswith(_WRITES) else []
    return _addresses_in(*targets)


def _addresses_in(*nodes: ast.AST) -> set[str]:
    """The names in these expressions, but for those that only say where to load from."""
    kept = [n for n in nodes if not (isinstance(n, ast.Call) and getattr(n.func, "attr", "") in _READS)]
    own = {node.id for node in kept if isinstance(node, ast.Name)}
    return own.union(*(_addresses_in(*ast.iter_child_nodes(node)) for node in kept))
