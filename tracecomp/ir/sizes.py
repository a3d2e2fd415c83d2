"""Symbolic sizes and numbers.

They do arithmetic as Python numbers do, so code written for plain sizes works on them unchanged. Whatever
would make them concrete is answered from the *hint*, their value in the call being compiled, and leaves a
guard behind: a comparison records its outcome, and `int(size)` pins the value. Nothing is baked in silently.
"""

from __future__ import annotations

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tracecomp.ir import polynomials as poly
from tracecomp.ir.builder import ACTIVE_BUILDER
from tracecomp.ir.polynomials import Polynomial

LEAST_SIZE = 2  # Sizes 0 and 1 mean other things to broadcasting and strides, so they stay static.
_TYPICAL_SIZE = 101
FUNCTIONS = {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "inf": math.inf, "nan": math.nan}


@dataclass
class Atom:
    """A variable, or an expression that is no polynomial, such as a division that leaves a remainder."""

    text: str
    variables: frozenset[int]  # positions in `Sizes.variables`
    minimum: int | None


class Variable(NamedTuple):
    name: str
    origin: str  # where its value comes from, for people
    from_data: bool  # known only once the operator that decides it has run


class Guard(NamedTuple):
    variables: frozenset[int]
    where: str
    pins: bool


class Sizes:
    """The variables of one compilation, and what has been assumed about them."""

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.guards: dict[str, Guard] = {}  # by their condition, as Python
        self.call_guards = self.guards  # those of the call itself, whatever `assuming` does
        self.where: Callable[[], str] = str  # the line that is being compiled
        self.recording = False  # while the user's code runs
        self.current: Any = threading.local()  # `.values` has the variables' values in the running call
        self.version = 0  # counts the changes to `solved`
        self.solved: dict[int, Polynomial] = {}  # variables that turned out to equal something simpler
        self.equal_by_form = False
        self.names: dict[Any, str] | None = None
        self._typical: dict[str, Any] = {}
        self._settled = False
        self._values: list[Symbolic] = []
        self._hints: dict[str, Any] = {}
        self._hint_cache: dict[str, Any] = {}
        self._evaluators: dict[str, Callable[[Sequence[Any]], Any]] = {}
        self._atoms: list[Atom] = []
        self._atom_numbers: dict[str, int] = {}
        self._interned: dict[Polynomial, SymbolicInt] = {}
        self._bounds: dict[Polynomial, int | None] = {}
        self._lock = threading.RLock()

    def variable(self, hint: Any, origin: str, minimum: int | None = None, from_data: bool = False) -> Any:
        place = len(self.variables)
        name = f"{'f' if type(hint) is float else 's'}{place}"
        self.variables.append(Variable(name, origin, from_data))
        self._hints[name] = hint
        only = frozenset({place})
        self._values.append(
            SymbolicFloat(self, name, only) if type(hint) is float else self.opaque(name, only, minimum)
        )
        return self._values[-1]

    def opaque(self, text: str, variables: frozenset[int], minimum: int | None) -> Any:
        if text not in self._atom_numbers:
            self._atom_numbers[text] = len(self._atoms)
            self._atoms.append(Atom(text, variables, minimum))
        return self.integer(poly.atom(self._atom_numbers[text]))

    def integer(self, polynomial: Polynomial) -> Any:
        known = poly.as_constant(polynomial)
        if known is not None:
            return known
        if polynomial not in self._interned:
            self._interned[polynomial] = SymbolicInt(self, polynomial)
        return self._interned[polynomial]

    def hint_of(self, text: str) -> Any:
        if text not in self._hint_cache:
            self._hint_cache[text] = eval(text, {**FUNCTIONS, **self._hints})  # Only our own text gets here.
        return self._hint_cache[text]

    def text_of(self, polynomial: Polynomial) -> str:
        text = ""
        for monomial, coefficient in polynomial:
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            product = "*".join([*factors, *(self._atoms[number].text for number in monomial)])
            sign = "-" if coefficient < 0 else "+"
            text += f" {sign} {product}" if text else f"{sign}{product}".removeprefix("+")
        return text or "0"

    def variables_of(self, polynomial: Polynomial) -> frozenset[int]:
        return frozenset[int]().union(
            *[self._atoms[number].variables for number in poly.atoms_in(polynomial)]
        )

    def lower_bound(self, polynomial: Polynomial) -> int | None:
        if polynomial not in self._bounds:
            minima = {number: self._atoms[number].minimum for number in poly.atoms_in(polynomial)}
            self._bounds[polynomial] = poly.lower_bound(polynomial, minima)
        return self._bounds[polynomial]

    def assume(self, condition: str, variables: frozenset[int], pins: bool = False) -> None:
        if condition not in self.guards:
            self.guards[condition] = Guard(variables, self.where(), pins)

    def solve(self, difference: Polynomial) -> None:
        """`difference` is zero. If that defines its newest variable, the definition replaces it."""
        newest = max(self.variables_of(difference))
        number = self._atom_numbers.get(self.variables[newest].name)
        coefficient = dict(difference).get((number or 0,), 0)
        if self._settled or number is None or not coefficient:
            return
        rest = poly.add(difference, poly.atom(number), -coefficient)
        value, remainder = poly.divide(rest, poly.constant(-coefficient))
        if not remainder and newest not in self.variables_of(value):
            self.solved = {n: poly.substitute(p, {number: value}) for n, p in self.solved.items()}
            self.solved[number] = value
            self.version += 1

    def pin_all(self) -> None:
        for value in self._values:
            value.pin()

    def settle(self) -> None:
        """The guards so far are the call's. Later ones belong to whoever collects them with `assuming`."""
        self._settled, self.where = True, str

    @contextlib.contextmanager
    def assuming(self, values: Sequence[Any] | None = None) -> Iterator[dict[str, Guard]]:
        """Inside, `values` are the hints, and new guards go to the dict that is yielded."""
        with self._lock:
            before = self.guards, self._hints, self._hint_cache, self._settled
            if values is not None:
                self._hints, self._hint_cache = dict(zip(self._hints, values)), {}
            self.guards, self._settled = {}, True
            try:
                yield self.guards
            finally:
                self.guards, self._hints, self._hint_cache, self._settled = before

    @contextlib.contextmanager
    def by_form(self) -> Iterator[None]:
        """Inside, sizes are equal only if their expressions are. For code to which "no" is always safe."""
        self.equal_by_form = True
        try:
            yield
        finally:
            self.equal_by_form = False

    def typical_value(self, text: str) -> Any:
        if text not in self._typical:
            values = {variable.name: _TYPICAL_SIZE + 2 * at for at, variable in enumerate(self.variables)}
            self._typical[text] = eval(text, {**FUNCTIONS, **values})
        return self._typical[text]

    def unpacking(self, values: str) -> str:
        return f"{''.join(f'{variable.name}, ' for variable in self.variables)}= {values}"

    def function(self, expression: str) -> Callable[[Sequence[Any]], Any]:
        """Evaluates `expression` for given values of the variables."""
        namespace: dict[str, Any] = dict(FUNCTIONS)
        exec(f"def evaluate(values):\n    {self.unpacking('values')}\n    return {expression}", namespace)
        return namespace.pop("evaluate")

    def value_now(self, expression: str) -> Any:
        if expression not in self._evaluators:
            self._evaluators[expression] = self.function(expression)
        return self._evaluators[expression](self.current.values)

    def call_with(self, values: Sequence[Any], fn: Callable[..., Any], *args: Any) -> Any:
        outer = getattr(self.current, "values", None)
        self.current.values = values
        try:
            return fn(*args)
        finally:
            self.current.values = outer


class Specializations:
    """Results of `build` for the running call's sizes. Each serves all sizes that meet its guards."""

    def __init__(self, sizes: Sizes, build: Callable[[], Any]) -> None:
        self.sizes, self._build = sizes, build
        self._known: list[tuple[Callable[[Sequence[Any]], bool], Any]] = []

    def add(self, values: Sequence[Any] | None = None) -> Any:
        with self.sizes.assuming(values) as guards:
            result = self._build()
        self._known = [(self.sizes.function(" and ".join(guards) or "True"), result), *self._known[:63]]
        return result

    def get(self) -> Any:
        values = self.sizes.current.values
        for fits, result in self._known:
            if fits(values):
                return result
        return self.add(values)


class Symbolic:
    """Torch's argument parser lets these pass as its own symbolic numbers; the recorder removes them."""

    sizes: Sizes
    __array_ufunc__ = None

    @property
    def text(self) -> str:
        raise NotImplementedError

    @property
    def variables(self) -> frozenset[int]:
        raise NotImplementedError

    @property
    def hint(self) -> Any:
        return self.sizes.hint_of(self.text)

    def pin(self) -> Any:
        raise NotImplementedError

    def _seen_by_user(self) -> bool:
        return self.sizes.recording and ACTIVE_BUILDER.get() is None

    def __repr__(self) -> str:
        if (names := self.sizes.names) is not None and self.variables:
            return names.setdefault(self, f"n{len(names)}")
        return repr(self.pin()) if self._seen_by_user() else self.text

    def __str__(self) -> str:
        return repr(self)

    def __format__(self, spec: str) -> str:
        return format(self.pin(), spec) if spec else repr(self)

    def __hash__(self) -> int:
        # A lookup that misses compares nothing, so in the user's code only pinning can guard it.
        return hash(self.pin()) if self._seen_by_user() or not self.variables else hash(self.text)

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __complex__(self) -> complex:
        return complex(self.pin())

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return _arithmetic("*", self, -1)

    def __abs__(self) -> Any:
        return self if _compare(">=", self, 0) else -self

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.pin(), digits)

    def __divmod__(self, other: Any) -> Any:
        return _arithmetic("//", self, other), _arithmetic("%", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _arithmetic("//", other, self), _arithmetic("%", other, self)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return type(self.hint), (self.pin(),)

    def __copy__(self, _memo: Any = None) -> Any:
        return self

    __deepcopy__ = __copy__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pin() if hasattr(self.__class__, name) else 0, name)


class SymbolicInt(Symbolic, torch.SymInt):
    __class__ = int  # type: ignore[assignment]  # `isinstance(size, int)` holds, as it does in eager mode.

    def __init__(self, sizes: Sizes, polynomial: Polynomial) -> None:
        self.sizes, self._polynomial, self._version, self._text = sizes, polynomial, -1, ""

    @property
    def polynomial(self) -> Polynomial:
        if self._version != self.sizes.version:
            self._version, self._text = self.sizes.version, ""
            if not self.sizes.solved.keys().isdisjoint(poly.atoms_in(self._polynomial)):
                self._polynomial = poly.substitute(self._polynomial, self.sizes.solved)
        return self._polynomial

    @property
    def text(self) -> str:
        polynomial = self.polynomial
        self._text = self._text or self.sizes.text_of(polynomial)
        return self._text

    @property
    def variables(self) -> frozenset[int]:
        return self.sizes.variables_of(self.polynomial)

    def pin(self) -> int:
        value = self.hint
        if variables := self.variables:
            self.sizes.assume(f"{self.text} == {value}", variables, pins=True)
            self.sizes.solve(poly.add(self.polynomial, poly.constant(value), -1))
        return value

    __index__ = pin
    __floor__ = __ceil__ = __trunc__ = Symbolic.__pos__


class SymbolicFloat(Symbolic, torch.SymFloat):
    __class__ = float  # type: ignore[assignment]

    def __init__(self, sizes: Sizes, text: str, variables: frozenset[int]) -> None:
        self.sizes, self._text, self._variables = sizes, text, variables

    @property
    def text(self) -> str:
        return self._text

    @property
    def variables(self) -> frozenset[int]:
        return self._variables

    def pin(self) -> float:
        self.sizes.assume(f"repr({self.text}) == {repr(self.hint)!r}", self.variables, pins=True)
        return self.hint

    def _to_integer(self, function: str) -> Any:
        return self.sizes.opaque(f"{function}({self.text})", self.variables, None)

    def __floor__(self) -> Any:
        return self._to_integer("floor")

    def __ceil__(self) -> Any:
        return self._to_integer("ceil")

    def __trunc__(self) -> Any:
        return self._to_integer("trunc")

    def is_integer(self) -> bool:
        return _arithmetic("%", self, 1) == 0


def is_symbolic(value: Any) -> bool:
    return type(value) is SymbolicInt or type(value) is SymbolicFloat


def hint(value: Any) -> Any:
    """The value in the call being compiled, with no guard: only for choices that are right either way."""
    return value.hint if is_symbolic(value) else value


def hints(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([value if type(value) is int else hint(value) for value in values])


def typical(value: Any) -> Any:
    """As `hint`, but the same for every call, so that choices made by it give one kernel for all sizes."""
    return value.sizes.typical_value(value.text) if is_symbolic(value) else value


def pin(value: Any) -> Any:
    return value.pin() if is_symbolic(value) else value


def numbers_in(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (int, float)):
        yield tree
    elif isinstance(tree, (tuple, list, dict, slice)):
        parts = (tree.start, tree.stop, tree.step) if isinstance(tree, slice) else tree
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from numbers_in(part)


def map_symbolic(fn: Callable[[Any], Any], tree: Any) -> Any:
    if is_symbolic(tree):
        return fn(tree)
    if not any(map(is_symbolic, numbers_in(tree))):
        return tree
    if isinstance(tree, slice):
        return slice(*map_symbolic(fn, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, dict):
        return {key: map_symbolic(fn, part) for key, part in tree.items()}
    return (list if isinstance(tree, list) else tuple)(map_symbolic(fn, part) for part in tree)


def in_running_call(tree: Any) -> Any:
    """`tree` with the values that its symbolic numbers have while compiled code runs."""
    return map_symbolic(lambda number: number.sizes.value_now(number.text), tree)


def evaluator(numbers: Sequence[Any]) -> Callable[[], Sequence[Any]]:
    """`in_running_call` for one tuple, with the least overhead on each call."""
    sizes = next((number.sizes for number in numbers if is_symbolic(number)), None)
    if sizes is None:
        return lambda: numbers
    evaluate = sizes.function("".join(f"{_operand_text(number)}, " for number in numbers))
    return lambda: evaluate(sizes.current.values)


@contextlib.contextmanager
def naming(sizes: Sizes | None) -> Iterator[dict[Any, str]]:
    """Inside, each symbolic number prints as a short name, for languages other than Python."""
    sizes = sizes or Sizes()
    sizes.names = {}
    try:
        yield sizes.names
    finally:
        sizes.names = None


def lesser(left: Any, right: Any) -> Any:
    """`min` of two positive integers, one of them symbolic, with no guard."""
    text = f"min({_operand_text(left)}, {_operand_text(right)})"
    return (left if is_symbolic(left) else right).sizes.opaque(text, _variables(left, right), 1)


def _operand_text(value: Any) -> str:
    text = value.text if is_symbolic(value) else repr(value)
    return text if text.replace(".", "").isalnum() else f"({text})"


def _operands(left: Any, right: Any) -> tuple[Sizes, Any, Any] | None:
    """A number from an earlier compilation, which some cache has kept, counts as its value then."""
    if not all(is_symbolic(x) or type(x) in (int, float, bool) for x in (left, right)):
        return None
    found = [x.sizes for x in (left, right) if is_symbolic(x)]
    sizes = next((each for each in found if each.recording), found[0])
    left, right = (x.hint if is_symbolic(x) and x.sizes is not sizes else x for x in (left, right))
    return sizes, left, right


def _variables(*values: Any) -> frozenset[int]:
    return frozenset[int]().union(*[value.variables for value in values if is_symbolic(value)])


def _polynomial(value: Any) -> Polynomial:
    return value.polynomial if type(value) is SymbolicInt else poly.constant(int(value))


def _with_other_type(sign: str, left: Any, right: Any) -> Any:
    other = right if is_symbolic(left) else left
    if isinstance(other, torch.Tensor) or hasattr(type(other), "__torch_function__"):
        return NotImplemented
    return _OPERATORS[sign](pin(left), pin(right)) if hasattr(other, "__add__") else NotImplemented


def _arithmetic(sign: str, left: Any, right: Any) -> Any:
    operands = _operands(left, right)
    if operands is None:
        return _with_other_type(sign, left, right)
    sizes, left, right = operands
    if isinstance(left, int) and isinstance(right, int) and sign != "/":
        return _integer_arithmetic(sizes, sign, left, right)
    value, variables = _OPERATORS[sign](hint(left), hint(right)), _variables(left, right)
    if sign in ("/", "//", "%"):
        bool(right)  # With other values Python would raise.
    if not variables or (sign == "**" and not (left > 0 or type(right) is int)):
        return _OPERATORS[sign](pin(left), pin(right))
    assert type(value) is float
    return SymbolicFloat(sizes, f"{_operand_text(left)} {sign} {_operand_text(right)}", variables)


def _integer_arithmetic(sizes: Sizes, sign: str, left: Any, right: Any) -> Any:
    a, b = _polynomial(left), _polynomial(right)
    if sign in ("+", "-"):
        return sizes.integer(poly.add(a, b, 1 if sign == "+" else -1))
    if sign == "*":
        return sizes.integer(poly.multiply(a, b))
    if sign == "**" and type(right) is int and 0 <= right <= 8:
        return math.prod([left] * right)
    if sign not in ("//", "%") or not right:
        return _OPERATORS[sign](pin(left), pin(right))
    quotient, remainder = poly.divide(a, b)
    least, gap = sizes.lower_bound(remainder), sizes.lower_bound(poly.add(b, remainder, -1))
    if not remainder or (least is not None and least >= 0 and gap is not None and gap > 0):
        return sizes.integer(quotient if sign == "//" else remainder)
    rest, least_divisor = sizes.integer(remainder), sizes.lower_bound(b)
    if not _variables(rest, right):
        whole, part = divmod(hint(rest), hint(right))
        return sizes.integer(quotient) + whole if sign == "//" else part
    positive = least_divisor is not None and least_divisor > 0
    minimum = 0 if positive and (sign == "%" or (least is not None and least >= 0)) else None
    atom = sizes.opaque(
        f"({_operand_text(rest)} {sign} {_operand_text(right)})", _variables(rest, right), minimum
    )
    return sizes.integer(quotient) + atom if sign == "//" else atom


def _compare(sign: str, left: Any, right: Any) -> Any:
    operands = _operands(left, right)
    if operands is None:
        return _with_other_type(sign, left, right)
    sizes, left, right = operands
    outcome, variables = _OPERATORS[sign](hint(left), hint(right)), _variables(left, right)
    if not variables or (left is right and isinstance(left, int)):  # A float may be NaN.
        return outcome
    if not (isinstance(left, int) and isinstance(right, int)):
        condition = f"{_operand_text(left)} {sign} {_operand_text(right)}"
        sizes.assume(condition if outcome else f"not ({condition})", variables)
        return outcome
    holds = sign if outcome else _OPPOSITES[sign]
    difference = poly.add(_polynomial(left), _polynomial(right), -1)
    if sizes.equal_by_form and sign in ("==", "!="):
        return (not difference) == (sign == "==")
    toward = difference if hint(left) > hint(right) or holds == ">=" else poly.add((), difference, -1)
    least = sizes.lower_bound(toward)
    proven = not difference if holds == "==" else least is not None and least >= (holds not in (">=", "<="))
    if not proven:
        pins = holds == "==" and not (_variables(left) and _variables(right))
        sizes.assume(
            f"{sizes.text_of(_polynomial(left))} {holds} {sizes.text_of(_polynomial(right))}", variables, pins
        )
        if holds == "==":
            sizes.solve(difference)
    return outcome


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_OPERATORS = {
    sign: getattr(operator, f"__{name}__") for name, sign in (_ARITHMETIC | _BITWISE | _COMPARISONS).items()
}


def _method(apply: Callable[[str, Any, Any], Any], sign: str, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: apply(sign, other, self)
    return lambda self, other: apply(sign, self, other)


for _name, _sign in (_ARITHMETIC | _BITWISE).items():
    setattr(Symbolic, f"__{_name}__", _method(_arithmetic, _sign))
    setattr(Symbolic, f"__r{_name}__", _method(_arithmetic, _sign, reflected=True))
for _name, _sign in _COMPARISONS.items():
    setattr(Symbolic, f"__{_name}__", _method(_compare, _sign))
