"""Symbolic sizes and numbers.

They do arithmetic as Python numbers do, so code written for plain sizes works on them unchanged. Whatever
would make them concrete is answered from the *hint*, their value in the call being compiled, and leaves a
guard behind: a comparison records its outcome, and `int(size)` pins the value. Nothing is baked in silently.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tracecomp.ir import polynomials as poly
from tracecomp.ir.builder import ACTIVE_BUILDER
from tracecomp.ir.polynomials import Polynomial
from tracecomp.ir.torch_numbers import NumberNode, from_torch
from tracecomp.ir.variables import FUNCTIONS, Specializations, VariableTable  # noqa: F401

LEAST_SIZE = 2  # Sizes 0 and 1 mean other things to broadcasting and strides, so they stay static.


class Atom(NamedTuple):
    """A variable, or an expression that is no polynomial, such as a division that leaves a remainder."""

    text: str
    variables: frozenset[int]  # positions in `Sizes.variables`
    minimum: int | None


class Sizes(VariableTable):
    """The variables of one compilation, and the symbolic numbers that are made of them."""

    def __init__(self) -> None:
        super().__init__()
        self.version = 0  # counts the changes to `solved`
        self.solved: dict[int, Polynomial] = {}  # variables that turned out to equal something simpler
        self.equal_by_form = False
        self.names: dict[Any, str] | None = None
        self._atoms: list[Atom] = []
        self._atom_numbers: dict[str, int] = {}
        self._interned: dict[Polynomial, SymbolicInt] = {}
        self._bounds: dict[Polynomial, int | None] = {}

    def variable(self, hint: Any, origin: str, minimum: int | None = None, from_data: bool = False) -> Any:
        self._add(hint, origin, from_data)
        return self._symbol(len(self.variables) - 1, minimum)

    def _symbol(self, place: int, minimum: int | None = None) -> Any:
        name, variables = self.variables[place].name, self.variables[place].sources or frozenset({place})
        is_float = type(self._hints[name]) is float
        return SymbolicFloat(self, name, variables) if is_float else self.opaque(name, variables, minimum)

    def opaque(self, text: str, variables: frozenset[int], minimum: int | None) -> Any:
        text = self.shared(text, variables)
        if text not in self._atom_numbers:
            self._atom_numbers[text] = len(self._atoms)
            self._atoms.append(Atom(text, variables, minimum))
        return self.integer(poly.atom(self._atom_numbers[text]))

    def integer(self, polynomial: Polynomial) -> Any:
        if not polynomial or not polynomial[0][0]:  # Even its highest term has no atoms.
            return polynomial[0][1] if polynomial else 0
        if polynomial not in self._interned:
            self._interned[polynomial] = SymbolicInt(self, polynomial)
        return self._interned[polynomial]

    def text_of(self, polynomial: Polynomial) -> str:
        text = ""
        for monomial, coefficient in polynomial:
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            product = "*".join([*factors, *(self._atoms[number].text for number in monomial)])
            sign = "-" if coefficient < 0 else "+"
            text += f" {sign} {product}" if text else f"{sign}{product}".removeprefix("+")
        return text or "0"

    def variables_of(self, polynomial: Polynomial) -> frozenset[int]:
        return frozenset(at for number in poly.atoms_in(polynomial) for at in self._atoms[number].variables)

    def lower_bound(self, polynomial: Polynomial) -> int | None:
        if polynomial not in self._bounds:
            minima = {number: self._atoms[number].minimum for number in poly.atoms_in(polynomial)}
            self._bounds[polynomial] = poly.lower_bound(polynomial, minima)
        return self._bounds[polynomial]

    def solve(self, difference: Polynomial) -> None:
        """`difference` is zero. If that defines its variable that is known last, that one is replaced."""
        newest = max(self.variables_of(difference), key=lambda at: (self.variables[at].from_data, at))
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

    @property
    def symbols(self) -> list[Any]:
        """Each variable, as a symbolic number."""
        return [self._symbol(place) for place in range(len(self.variables))]

    def pin_all(self) -> None:
        for variable, symbol in zip(self.variables, self.symbols):
            if not variable.sources:
                symbol.pin()

    @contextlib.contextmanager
    def by_form(self) -> Iterator[None]:
        """Inside, sizes are equal only if their expressions are. For code to which "no" is always safe."""
        self.equal_by_form = True
        try:
            yield
        finally:
            self.equal_by_form = False


class Symbolic:
    """Torch's argument parser lets these pass as its own symbolic numbers."""

    sizes: Sizes
    text: str
    variables: frozenset[int]
    pin: Callable[..., Any]

    @property
    def hint(self) -> Any:
        return self.sizes.hint_of(self.text)

    @property
    def node(self) -> NumberNode:
        return NumberNode(self)

    def _seen_by_user(self) -> bool:
        return self.sizes.recording and ACTIVE_BUILDER.get() is None

    def __repr__(self) -> str:
        if (names := self.sizes.names) is not None and self.variables:
            return names.setdefault(self, f"n{len(names)}")
        return repr(self.pin()) if self._seen_by_user() else self.text

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(self.pin(), spec) if spec else repr(self)

    def __hash__(self) -> int:
        # A lookup that misses compares nothing, so in the user's code only pinning can guard it.
        return hash(self.pin()) if self._seen_by_user() or not self.variables else hash(self.text)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return _apply("*", self, -1)

    def __abs__(self) -> Any:
        return self if _apply(">=", self, 0) else -self

    def __round__(self, digits: int | None = None) -> Any:
        return computed("round", round, self, *(() if digits is None else (digits,)))

    def __divmod__(self, other: Any) -> Any:
        return _apply("//", self, other), _apply("%", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _apply("//", other, self), _apply("%", other, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(pin, inputs), **options)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return type(self.hint), (self.pin(),)

    def __copy__(self, _memo: Any = None) -> Any:
        return self

    __deepcopy__ = __pos__ = __copy__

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
    def text(self) -> str:  # type: ignore[override]
        polynomial = self.polynomial
        self._text = self._text or self.sizes.text_of(polynomial)
        return self._text

    @property
    def variables(self) -> frozenset[int]:  # type: ignore[override]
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
        self.sizes, self.text, self.variables = sizes, sizes.shared(text, variables), variables

    def pin(self) -> float:
        self.sizes.assume(f"repr({self.text}) == {repr(self.hint)!r}", self.variables, pins=True)
        return self.hint

    def is_integer(self) -> bool:
        return _apply("%", self, 1) == 0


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


def simplest(value: Any) -> Any:
    """A plain number for one that has no variables left, or that an earlier compilation left behind."""
    return value if value.variables and value.sizes.recording else value.hint


def numbers_in(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (int, float)):
        yield tree
    elif isinstance(tree, (tuple, list, dict, slice)):
        parts = (tree.start, tree.stop, tree.step) if isinstance(tree, slice) else tree
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from numbers_in(part)


def varies(tree: Any) -> bool:
    """Whether it holds a number that has variables left."""
    return any(is_symbolic(number) and number.variables for number in numbers_in(tree))


def map_symbolic(fn: Callable[[Any], Any], tree: Any) -> Any:
    if is_symbolic(tree):
        return fn(tree)
    if not any(map(is_symbolic, numbers_in(tree))):
        return tree
    if isinstance(tree, slice):
        return slice(*map_symbolic(fn, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, dict):
        return {key: map_symbolic(fn, part) for key, part in tree.items()}
    kind: Any = torch.Size if type(tree) is torch.Size else list if isinstance(tree, list) else tuple
    return kind([map_symbolic(fn, part) for part in tree])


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


def computed(name: str, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, for a function of numbers that gives a number, and that `name` spells in Python."""
    found = [arg.sizes for arg in args if is_symbolic(arg)]
    plain = all(is_symbolic(arg) or type(arg) in (int, float) for arg in args)
    if not (plain and found and all(each is found[0] for each in found) and _variables(*args)):
        return fn(*map(pin, args))
    sizes, variables = found[0], _variables(*args)
    try:
        value = fn(*hints(args))
    except (ValueError, ArithmeticError):  # The program may catch it.
        return fn(*map(pin, args))
    text = sizes.shared(f"{name}({', '.join(map(_operand_text, args))})", variables, can_fail=True)
    is_float = type(value) is float
    return SymbolicFloat(sizes, text, variables) if is_float else sizes.opaque(text, variables, None)


def _operand_text(value: Any) -> str:
    text = value.text if is_symbolic(value) else repr(value)
    return text if text.replace(".", "").isalnum() else f"({text})"


def _spelled(sign: str, left: Any, right: Any) -> str:
    return f"{_operand_text(left)} {sign} {_operand_text(right)}"


def _variables(*values: Any) -> frozenset[int]:
    return frozenset[int]().union(*[value.variables for value in values if is_symbolic(value)])


def _polynomial(value: Any) -> Polynomial:
    return value.polynomial if type(value) is SymbolicInt else poly.constant(int(value))


def _apply(sign: str, left: Any, right: Any) -> Any:
    """`left sign right`, where one of them is symbolic."""
    if not all(is_symbolic(x) or type(x) in (int, float, bool) for x in (left, right)):
        return _with_other_type(sign, left, right)
    found = [x.sizes for x in (left, right) if is_symbolic(x)]
    sizes = next((each for each in found if each.recording), found[0])
    # A number from an earlier compilation, which some cache has kept, counts as its value then.
    left, right = (x.hint if is_symbolic(x) and x.sizes is not sizes else x for x in (left, right))
    return (_compare if sign in _OPPOSITES else _arithmetic)(sizes, sign, left, right)


def _with_other_type(sign: str, left: Any, right: Any) -> Any:
    other = right if is_symbolic(left) else left
    if from_torch(other) is not other:
        return _OPERATORS[sign](from_torch(left), from_torch(right))
    if isinstance(other, torch.Tensor) or hasattr(type(other), "__torch_function__"):
        return NotImplemented
    return _OPERATORS[sign](pin(left), pin(right)) if hasattr(other, "__add__") else NotImplemented


def _arithmetic(sizes: Sizes, sign: str, left: Any, right: Any) -> Any:
    gives_a_float = sign == "/" or (sign == "**" and isinstance(left, int) and right < 0)
    if isinstance(left, int) and isinstance(right, int) and not gives_a_float:
        return _integer_arithmetic(sizes, sign, left, right)
    if sign in ("/", "//", "%"):
        bool(right)  # With other values Python would raise.
    variables = _variables(left, right)
    try:
        is_real = type(_OPERATORS[sign](hint(left), hint(right))) is float
    except ArithmeticError:  # The program may catch it.
        is_real = False
    if not (variables and is_real) or (sign == "**" and not (isinstance(right, int) or left >= 0)):
        return _OPERATORS[sign](pin(left), pin(right))
    text = sizes.shared(_spelled(sign, left, right), variables, can_fail=sign == "**")
    return SymbolicFloat(sizes, text, variables)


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
    atom = sizes.opaque(f"({_spelled(sign, rest, right)})", _variables(rest, right), minimum)
    return sizes.integer(quotient) + atom if sign == "//" else atom


def _compare(sizes: Sizes, sign: str, left: Any, right: Any) -> Any:
    outcome, variables = _OPERATORS[sign](hint(left), hint(right)), _variables(left, right)
    if not variables or (left is right and isinstance(left, int)):  # A float may be NaN.
        return outcome
    if not (isinstance(left, int) and isinstance(right, int)):
        condition = _spelled(sign, left, right)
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
        sides = (sizes.text_of(_polynomial(side)) for side in (left, right))
        sizes.assume(f" {holds} ".join(sides), variables, pins)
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


for _name, _sign in (_ARITHMETIC | _BITWISE | _COMPARISONS).items():
    setattr(Symbolic, f"__{_name}__", lambda self, other, *, sign=_sign: _apply(sign, self, other))
for _name, _sign in (_ARITHMETIC | _BITWISE).items():
    setattr(Symbolic, f"__r{_name}__", lambda self, other, *, sign=_sign: _apply(sign, other, self))
for _kind in (int, float, complex):
    setattr(Symbolic, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self.pin()))
for _name, _fn in {"abs": math.fabs, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}.items():
    setattr(SymbolicFloat, f"__{_name}__", lambda self, fn=_fn: computed(f"math.{fn.__name__}", fn, self))
