"""The variables of a compilation as Python text: their names, their guards, and their values in a call."""

import contextlib
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

_TYPICAL_SIZE = 101
_LONGEST_TEXT = 60  # A longer expression gets a name, or each step of a loop could double its text.
_VARIABLE_NAME = re.compile(r"\b[sf](\d+)\b")
FUNCTIONS = {"math": math, "inf": math.inf, "nan": math.nan}


class Variable(NamedTuple):
    name: str
    origin: str  # where its value comes from, for people
    from_data: bool  # known only once the operator that decides it has run
    sources: frozenset[int] = frozenset()  # if it names an expression: the variables in that, its `origin`


class Guard(NamedTuple):
    variables: frozenset[int]
    where: str
    pins: bool


class VariableTable:
    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.guards: dict[str, Guard] = {}  # by their condition, as Python
        self.call_guards = self.guards  # those of the call itself, whatever `assuming` does
        self.where: Callable[[], str] = str  # the line that is being compiled
        self.recording = False  # while the user's code runs
        self.current: Any = threading.local()  # `.values` has the variables' values in the running call
        self._typical: dict[str, Any] = {}
        self._settled = False
        self._hints: dict[str, Any] = {}
        self._hint_cache: dict[str, Any] = {}
        self._evaluators: dict[str, Callable[[Sequence[Any]], Any]] = {}
        self._named: dict[str, str] = {}
        self._lock = threading.RLock()

    def _add(self, hint: Any, origin: str, from_data: bool, sources: frozenset[int] = frozenset()) -> str:
        name = f"{'f' if type(hint) is float else 's'}{len(self.variables)}"
        self.variables.append(Variable(name, origin, from_data, sources))
        self._hints[name] = hint
        return name

    def shared(self, text: str, variables: frozenset[int], can_fail: bool = False) -> str:
        """`text`, or a name for it. What has a name is worked out on each call, even if nothing uses it."""
        if not (self.recording and variables and (can_fail or len(text) > _LONGEST_TEXT)):
            return text
        if text not in self._named:
            from_data = any(self.variables[place].from_data for place in variables)
            self._named[text] = self._add(self.hint_of(text), text, from_data, variables)
        return self._named[text]

    def hint_of(self, text: str) -> Any:
        if text not in self._hint_cache:
            self._hint_cache[text] = eval(text, dict(FUNCTIONS), self._hints)  # Only our own text gets here.
        return self._hint_cache[text]

    def assume(self, condition: str, variables: frozenset[int], pins: bool = False) -> None:
        if condition not in self.guards:
            self.guards[condition] = Guard(variables, self.where(), pins)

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

    def typical_value(self, text: str) -> Any:
        if text not in self._typical:
            values = {variable.name: _TYPICAL_SIZE + 2 * at for at, variable in enumerate(self.variables)}
            self._typical[text] = eval(text, {**FUNCTIONS, **values})
        return self._typical[text]

    def unpacking(self, values: str, reader: str | None = None) -> str:
        """A statement that names the `values`: all of them, or at least those in the text `reader`."""
        count = len(self.variables)
        used = sorted({place for place in map(int, _VARIABLE_NAME.findall(reader or "")) if place < count})
        if reader is None or 4 * len(used) >= count:
            return f"{''.join(f'{variable.name}, ' for variable in self.variables)}= {values}"
        return "; ".join(f"{self.variables[place].name} = {values}[{place}]" for place in used) or "pass"

    def function(self, expression: str) -> Callable[[Sequence[Any]], Any]:
        """Evaluates `expression` for given values of the variables."""
        namespace: dict[str, Any] = dict(FUNCTIONS)
        source = f"def evaluate(values):\n    {self.unpacking('values', expression)}\n    return {expression}"
        exec(compile(source, "<tracecomp sizes>", "exec"), namespace)
        namespace["evaluate"].source = source  # for export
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

    def __init__(self, sizes: VariableTable, build: Callable[[], Any]) -> None:
        self.sizes, self._build = sizes, build
        self._known: list[tuple[Callable[[Sequence[Any]], bool], Any]] = []

    def add(self, values: Sequence[Any] | None = None) -> Any:
        with self.sizes.assuming(values) as guards:
            result = self._build()
        self._known = [(self.sizes.function(" and ".join(guards) or "True"), result), *self._known[:63]]
        return result

    def __iter__(self) -> Iterator[tuple[Callable[[Sequence[Any]], bool], Any]]:
        """Each result so far, after the test of whether it serves given values."""
        return iter(self._known)

    def get(self) -> Any:
        values = self.sizes.current.values
        for fits, result in self._known:
            if fits(values):
                return result
        return self.add(values)
