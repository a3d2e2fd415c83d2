"""Symbol, an operator with its rules, and BoundSymbol, one use of it in a trace."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch

from tracecomp.ir.builder import ACTIVE_BUILDER, Scope, SourceLine, current_builder
from tracecomp.ir.proxy import Proxy, proxies_in, substitute, tensors_in


class Kind(enum.Enum):
    """How a symbol maps to loops, which is all that the partitioner needs to know about it."""

    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    VIEW = enum.auto()
    INDEXING = enum.auto()  # cat and gather: new memory, read at computed positions
    FACTORY = enum.auto()
    CHECK = enum.auto()
    STORE = enum.auto()
    CALL = enum.auto()  # no loop of ours: a composite, a library kernel or a fusion


class Effect(enum.Flag):
    """A bound symbol with an effect is never dropped, merged or recomputed."""

    NONE = 0
    RAISES = enum.auto()  # may raise on data; a failed guard is one way
    RANDOM = enum.auto()  # draws from a generator; these keep their order
    GUARDS = enum.auto()  # what it raises means that the trace does not fit; comes with RAISES
    WRITES = enum.auto()  # changes what the caller can see; these come after all that raises
    COMMUNICATES = enum.auto()  # other processes take part; comes with WRITES, but keeps its place
    PYTHON = enum.auto()  # runs Python that has effects of its own, so exactly once in each call


@dataclass(eq=False, repr=False)
class Symbol:
    """An operator. Called on proxies it appends to the current trace; called on tensors it runs `fn`."""

    name: str
    fn: Any = None
    meta: Callable[..., Any] | None = None
    module: str = ""  # printed in front of the name
    kind: Kind = Kind.CALL
    effects: Effect = Effect.NONE
    aliases: bool = False  # the outputs share memory with the first argument
    exact_strides: bool = False  # `fn` always returns the strides that the proxies declare
    decomposition: Callable[..., Any] | None = None

    # backward(*residuals, *cotangents) gives a gradient for each positional argument.
    # augmented_forward(*args) gives (outputs, residuals). The short form, for most operators, is
    # vjp(cotangent, output, *args), whose residuals are whichever of those it reads.
    augmented_forward: Callable[..., Any] | None = None
    backward: Callable[..., Any] | None = None
    vjp: Callable[..., Any] | None = None
    auxiliary_outputs: int = 0  # trailing outputs, such as a norm's statistics, that `vjp` does not cover

    executor: Any = None
    reference: Callable[..., Any] | None = None  # for a claimed symbol: torch code that should give the same
    is_fusion: bool = False
    source: str = ""  # a fusion's generated code
    statement: Callable[[BoundSymbol], str] | None = None  # prints it, if not as a call
    callee: Any = None  # the Trace that `fn` runs, if it runs one

    @staticmethod
    def running(meta: Any = None, module: str = "", **traits: Any) -> Callable[[Callable[..., Any]], Symbol]:
        """Decorates a function of tensors, which becomes the `fn` of a symbol with its name."""
        return lambda fn: Symbol(fn.__name__, fn, meta, module, **traits)

    @property
    def has_gradient_rule(self) -> bool:
        return self.vjp is not None or self.backward is not None

    def __repr__(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        builder = ACTIVE_BUILDER.get()
        if builder is None:
            tensors = tensors_in((args, kwargs))
            if torch.overrides.has_torch_function(tensors):  # Lets the recorder see the call.
                return torch.overrides.handle_torch_function(self, tensors, *args, **kwargs)
            return self.fn(*args, **kwargs)
        if self.decomposition is None:
            assert self.meta is not None, f"{self} has no shape rule"
            return self.emit(args, kwargs, self.meta(*args, **kwargs))
        with builder.nested() as subsymbols:
            output = self.decomposition(*args, **kwargs)
        return self.emit(args, kwargs, output, subsymbols) if subsymbols else output

    def emit(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        output: Any,
        subsymbols: Sequence[BoundSymbol] = (),
        effects: Effect = Effect.NONE,
    ) -> Any:
        """Appends a use of this symbol whose output is already known, and returns that output."""
        builder = current_builder()
        origin = builder.source, builder.scope, None, builder.module_path
        builder.bound_symbols.append(BoundSymbol(self, args, kwargs, output, subsymbols, effects, *origin))
        return output


@dataclass(eq=False, repr=False, slots=True)
class BoundSymbol:
    """`output = sym(*args, **kwargs)`. `subsymbols` do the same work in smaller steps.

    `output` may nest, and may hold literals. `inputs` and `outputs` list the proxies alone.
    The printer gives it its `repr`.
    """

    sym: Symbol
    args: Any  # given as any sequence, and kept as a tuple
    kwargs: dict[str, Any]
    output: Any
    subsymbols: Sequence[BoundSymbol] = ()
    effects: Effect = Effect.NONE
    source: SourceLine | None = None
    scope: Scope | None = None
    all_output: Any = None  # `output` as it was, if DCE has put None in it
    module_path: str = ""
    inputs: list[Proxy] = field(init=False)
    outputs: list[Proxy] = field(init=False)

    def __post_init__(self) -> None:
        self.args, self.subsymbols = tuple(self.args), tuple(self.subsymbols)
        self.inputs = proxies_in((self.args, self.kwargs) if self.kwargs else self.args)
        self.outputs = proxies_in(self.output)
        for more in (self.sym.effects, *map(_effects_of, self.subsymbols)):
            if more is not self.effects:  # An operation on flags is slow.
                self.effects |= more

    def replace(self, **changes: Any) -> BoundSymbol:
        values: Any = map(changes.get, self.__match_args__, _fields_of(self))
        return BoundSymbol(*values)

    def substitute(self, replacements: Mapping[Proxy, Proxy]) -> BoundSymbol:
        """The same operation, reading other proxies."""
        if replacements.keys().isdisjoint(self.inputs):
            return self
        return self.replace(
            args=substitute(self.args, replacements),
            kwargs=substitute(self.kwargs, replacements),
            subsymbols=[step.substitute(replacements) for step in self.subsymbols],
        )

    def with_all_outputs(self) -> BoundSymbol:
        """As it was before DCE put None in its output."""
        return self if self.all_output is None else self.replace(output=self.all_output, all_output=None)

    def emit(self) -> Any:
        """Appends this to the trace that is being built, and returns its output."""
        current_builder().bound_symbols.append(self)
        return self.output

    def within(self, scope: Scope) -> BoundSymbol:
        """The same operation inside `scope`. What already has a scope keeps it."""
        return self.replace(scope=self.scope or scope, subsymbols=[s.within(scope) for s in self.subsymbols])

    def leaves(self) -> Iterator[BoundSymbol]:
        if not self.subsymbols:
            yield self
        for step in self.subsymbols:
            yield from step.leaves()


_effects_of, _fields_of = attrgetter("effects"), attrgetter(*BoundSymbol.__match_args__)
