"""Symbols for a `backward()` or an `autograd.grad` inside a jitted function."""

import functools
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tracecomp.ir import BoundSymbol, Effect, Kind, Proxy, Symbol, map_proxies, proxies_in
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ops import prims

# Whether the backward that the grad transform is writing will itself be differentiated.
CREATES_GRAPH: ContextVar[bool] = ContextVar("tracecomp_creates_graph", default=False)
_taped_symbol = functools.partial(Symbol, module="taped", auxiliary_outputs=1)  # That output holds the tape.


@Symbol.running(lambda _outputs, inputs, *_: tuple(p.like() for p in inputs), "autograd")
def grad(outputs: Any, inputs: Any, cotangents: Any, hooked: Any, create_graph: bool, run: int) -> Any:
    """Where hooks run, one backward is several such steps with the same `run`.

    `hooked` pairs values with the gradients that hooks have given them.
    """
    handles = [value.register_hook(lambda _, given=given: given) for value, given in hooked]
    found = torch.autograd.grad(outputs, inputs, cotangents, True, create_graph, materialize_grads=True)
    for handle in handles:
        handle.remove()
    return found


_alias = functools.partial(Symbol, meta=Proxy.twin, module="autograd", aliases=True, exact_strides=True)
# edge(value, side, run) marks where an expanded backward takes a "cotangent", or gives a "gradient".
edge = _alias("edge", lambda value, *_: value, kind=Kind.VIEW, vjp=lambda cotangent, *_: cotangent)
# A value that a backward computes others from again. No kernel takes this step, so none of those moves ahead.
kept = _alias("kept", prims.alias.fn)


class _DeadEnd(torch.autograd.Function):
    """Gives a tensor a history that keeps nothing alive."""

    @staticmethod
    def forward(ctx: Any, _leaf: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed.pop()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise RuntimeError(
            "Trying to backward through the graph a second time: a backward inside the jitted function "
            "has freed it. Specify retain_graph=True there."
        )


def with_new_history(tensor: Tensor) -> Tensor:
    with torch.enable_grad():
        return _DeadEnd.apply(torch.empty(0, device="cpu", requires_grad=True), [tensor.detach()])


# A result whose graph an inner backward has freed. It still requires grad.
used_up = _alias("used_up", with_new_history)


class _Tape(NamedTuple):
    """Torch's graph for one operator with no rule. In a trace it travels on an empty tensor's storage."""

    outputs: list[GradientEdge | None]
    inputs: list[GradientEdge | None]

    def as_tensor(self) -> Tensor:
        carrier = torch.empty(0, dtype=torch.float32, device="cpu")
        vars(carrier.untyped_storage())["tape"] = self
        return carrier


def _edges(tensors: Sequence[Tensor | None]) -> list[GradientEdge | None]:
    return [get_gradient_edge(t) if t is not None and t.requires_grad else None for t in tensors]


def _new_carrier() -> Proxy:
    return Proxy((0,), torch.float32, torch.device("cpu"))


def taped(bsym: BoundSymbol, requiring_grad: Collection[Proxy]) -> BoundSymbol:
    """`bsym`, which has no gradient rule, run under torch's autograd. Its rule is to ask torch."""
    sym, keys, wanted = bsym.sym, list(bsym.kwargs), [proxy in requiring_grad for proxy in bsym.inputs]

    def run(*args: Any) -> Any:
        flags, count = iter(wanted), len(args) - len(keys)
        args = map_leaves(Tensor, lambda t: with_new_history(t) if next(flags) else t.detach(), args)
        inputs = _edges(tensors_in(args))
        with torch.enable_grad():
            result = sym.fn(*args[:count], **dict(zip(keys, args[count:])))
        tape = _Tape(_edges(_at_proxies(bsym.output, result)), inputs)
        return map_leaves(Tensor, Tensor.detach, result), tape.as_tensor()

    def vjp(cotangent: Any, output: Any, *args: Any) -> Any:
        primals = [proxy if flag else None for proxy, flag in zip(proxies_in(args), wanted)]
        found = iter(_pull(sym, output[1], primals, _at_proxies(bsym.output, cotangent)))
        return map_proxies(lambda _: next(found), args)

    variant = _taped_symbol(sym.name, run, vjp=vjp, effects=sym.effects, aliases=sym.aliases)
    args, output = (*bsym.args, *bsym.kwargs.values()), (bsym.output, _new_carrier())
    return bsym.replace(sym=variant, args=args, kwargs={}, output=output, subsymbols=())


def _at_proxies(structure: Any, tree: Any) -> list[Any]:
    """The items of `tree` that stand where `structure` has proxies."""
    if isinstance(structure, (tuple, list)):
        return [item for part in map(_at_proxies, structure, tree) for item in part]
    return [tree] if isinstance(structure, Proxy) else []


def _run_pull(
    pattern: list[bool], carrier: Tensor, _primals: Any, cotangents: Any, layouts: Any, create_graph: bool
) -> Any:
    """Each gradient is a copy: torch's may be a cotangent itself, or have no plain memory."""
    tape: _Tape = vars(carrier.untyped_storage())["tape"]
    if create_graph:
        cotangents = map_leaves(Tensor, with_new_history, cotangents)
    pairs = [pair for pair in zip(tape.outputs, cotangents) if pair[0] is not None and pair[1] is not None]
    wrt = [source for source, layout in zip(tape.inputs, layouts) if layout]
    with torch.set_grad_enabled(create_graph):  # A backward may write to its cotangents.
        ends, seeds = [end for end, _ in pairs], [seed.clone() for _, seed in pairs]
    found = torch.autograd.grad(ends, wrt, seeds, True, create_graph, allow_unused=True)  # type: ignore[arg-type]
    missing = [gradient is None for gradient in found]
    pattern += missing[len(pattern) :]  # The first run is that of the call which was recorded.
    if missing != pattern:
        raise prims.GuardFailed("a backward no longer gives None for the same inputs")
    results = []
    for gradient, (shape, strides, dtype, device) in zip(found, filter(None, layouts)):
        result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        results.append(result.zero_() if gradient is None else result.copy_(gradient.detach().to_dense()))
    return results, _Tape(_edges(found), tape.inputs + _edges(cotangents)).as_tensor()


def _pull(sym: Symbol, carrier: Proxy, primals: list[Any], cotangents: list[Any]) -> list[Proxy | None]:
    """Emits torch's backward of a tape. It gives a gradient for each of `primals` that is not None."""
    create_graph, results = CREATES_GRAPH.get(), map_proxies(Proxy.like, primals)
    layouts = map_proxies(lambda p: (p.shape, p.strides, p.dtype, p.device), results)

    def vjp(cotangent: Any, output: Any, *_: Any) -> Any:
        if not create_graph:
            raise NotImplementedError(f"a second derivative of {sym}, which an inner backward has also used")
        found = _pull(sym, output[1], primals + cotangents, list(cotangent))
        return None, found[: len(primals)], found[len(primals) :]

    run, effects = functools.partial(_run_pull, []), Effect.RAISES | (sym.effects & Effect.RANDOM)
    backward = _taped_symbol(f"{sym.name}_backward", run, vjp=vjp, effects=effects, exact_strides=True)
    operands = carrier, primals if create_graph else [], cotangents, layouts, create_graph
    backward.emit(operands, {}, (proxies_in(results), _new_carrier()))
    return results
