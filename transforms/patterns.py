"""Finds and replaces several connected calls at once."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tracecomp.ir import BoundSymbol, Proxy, Trace, Uses, proxies_in

_COMMUTATIVE = ("add", "mul", "maximum", "minimum")

Arguments = dict[Any, Any]  # by position or by name


def _method(name: str) -> Callable[..., "_Term"]:
    return lambda *args, **kwargs: _Term(name, getattr(torch.Tensor, name, None), args, kwargs)


def _reflected(name: str) -> Callable[..., "_Term"]:
    return lambda self, other: _Term(name, None, (other, self), {})


class _Term:
    """Stands for a value while a pattern runs: the result of a call or, with no `args`, anything."""

    def __init__(self, name: str, fn: Any = None, args: Sequence[Any] = (), kwargs: Any = None) -> None:
        self._name, self._fn, self._args, self._kwargs = name, fn, args, kwargs or {}

    @classmethod
    def __torch_function__(cls, fn: Any, _types: Any, args: Any = (), kwargs: Any = None) -> "_Term":
        return _Term(fn.__name__.partition(".")[0], fn, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., "_Term"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_method(name), self)

    def __bool__(self) -> bool:
        raise TypeError("a pattern cannot branch on its arguments; test them in the replacement")

    __add__, __sub__, __mul__, __truediv__ = map(_method, ("add", "sub", "mul", "div"))
    __neg__, __pow__, __matmul__ = map(_method, ("neg", "pow", "matmul"))
    __lt__, __le__, __gt__, __ge__ = map(_method, ("lt", "le", "gt", "ge"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_reflected, ("add", "sub", "mul", "div"))


@functools.cache
def _signature(fn: Any) -> inspect.Signature | None:
    is_python = inspect.isfunction(inspect.unwrap(fn))
    described = fn if is_python else torch.overrides.get_testing_overrides().get(fn)
    return None if described is None else inspect.signature(described)


def _by_position(args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    return {**dict(enumerate(args)), **kwargs}


def _by_name(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Arguments, Arguments] | None:
    """The arguments given, and the defaults. So `x.softmax(-1)` matches `F.softmax(x, dim=-1)`."""
    if (signature := _signature(fn)) is None:
        return None
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return None
    first, *rest = signature.parameters.values()
    defaults = {p.name: p.default for p in rest if p.default is not p.empty}
    return {0 if name == first.name else name: value for name, value in given.items()}, defaults


def _alignments(term: _Term, bsym: BoundSymbol) -> Iterator[tuple[Arguments, Arguments]]:
    """Ways in which the arguments of a term could correspond to those of a bound symbol."""
    name, args = bsym.sym.name, bsym.args
    if name in ("rsub", "rdiv"):
        name, args = name[1:], args[::-1]
    if name != term._name:
        return
    wanted = _by_position(term._args, term._kwargs)
    yield wanted, _by_position(args, bsym.kwargs)
    if name in _COMMUTATIVE and not bsym.kwargs:
        yield wanted, _by_position(args[::-1], {})
    if name == bsym.sym.name and bsym.sym.meta is None and term._fn is not None:
        ours, theirs = _by_name(term._fn, term._args, term._kwargs), _by_name(bsym.sym.fn, args, bsym.kwargs)
        if ours and theirs:
            defaults = ours[1] | theirs[1]
            yield defaults | ours[0], defaults | theirs[0]


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, (tuple, list)) and isinstance(right, (tuple, list)):
        return len(left) == len(right) and all(map(_same, left, right))
    opaque = (Proxy, torch.Tensor)
    return left is right or (not isinstance(left, opaque) and not isinstance(right, opaque) and left == right)


def _solve(
    pairs: list[tuple[Any, Any]], bound: dict[_Term, Any], producers: dict[Proxy, BoundSymbol]
) -> Iterator[dict[_Term, Any]]:
    """Each way of giving values to terms under which every (part of the pattern, value) pair fits."""
    if not pairs:
        yield bound
        return
    (wanted, value), *rest = pairs
    if isinstance(wanted, (tuple, list)):
        if isinstance(value, (tuple, list)) and len(value) == len(wanted):
            yield from _solve([*zip(wanted, value), *rest], bound, producers)
    elif not isinstance(wanted, _Term) or wanted in bound:
        if _same(bound[wanted] if isinstance(wanted, _Term) else wanted, value):
            yield from _solve(rest, bound, producers)
    elif not wanted._args:
        yield from _solve(rest, bound | {wanted: value}, producers)
    elif isinstance(value, Proxy) and value in producers:
        for ours, theirs in _alignments(wanted, producers[value]):
            if ours.keys() == theirs.keys():
                operands = [(ours[key], theirs[key]) for key in ours]
                yield from _solve(operands + rest, bound | {wanted: value}, producers)


def replace_pattern(trace: Trace, pattern: Callable[..., Any], replacement: Callable[..., Any]) -> Trace:
    """Replaces each group of calls that `pattern` spells out by what `replacement` computes.

    Both take the same parameters, which match any tensor or constant. `replacement` gets what they matched,
    and may return None to keep the group. A group stays if anything else uses one of its inner values.
    """
    variables = [_Term(name) for name in inspect.signature(pattern).parameters]
    root = pattern(*variables)
    if not isinstance(root, _Term) or not root._args:
        raise TypeError("a pattern must return the result of one call on its arguments")
    producers = {bsym.output: bsym for bsym in trace.bound_symbols if isinstance(bsym.output, Proxy)}
    uses, steps = Uses(trace.bound_symbols, trace.outputs), [*trace.bound_symbols, None]
    replaced: set[BoundSymbol] = set()
    dropped: set[BoundSymbol] = set()

    def replace(last: BoundSymbol) -> Any:
        for bound in _solve([(root, last.output)], {}, producers):
            if unused := [variable._name for variable in variables if variable not in bound]:
                raise TypeError(f"the pattern does not use its parameter {unused[0]}")
            group = {producers[value] for term, value in bound.items() if term._args}
            inner, values = group - {last}, [bound[variable] for variable in variables]
            readers = {steps[place] for bsym in inner for place in uses.read_at[bsym.output]}
            closed = readers <= group and all(bsym.scope is last.scope for bsym in inner)
            separate = replaced.isdisjoint(group) and inner.isdisjoint(map(producers.get, proxies_in(values)))
            if closed and separate and (output := replacement(*values)) is not None:
                replaced.update(group)
                dropped.update(inner)
                return output
        return None

    result = trace.rewrite(replace)
    kept = [bsym for bsym in result.bound_symbols if bsym not in dropped]
    return result.replace(bound_symbols=kept) if dropped else result
