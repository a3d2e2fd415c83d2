"""The steps of a trace by the module that made them. Layers that repeat are shown once."""

import collections
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from tracecomp.ir import BoundSymbol, Trace
from tracecomp.ir.printer import Printer
from tracecomp.report.markup import Table, div, fold, grouped, span
from tracecomp.transforms.cleanup import DELETE

_LEAST_FOLDED = 4  # Fewer steps than this read better in line.
_PROXY_NAME = re.compile(r"\bt\d+\b")

Path = tuple[str, ...]


def _parts(path: str) -> Path:
    return tuple(path.split(".")) if path else ()


def _numbers(names: Sequence[str]) -> str:
    """Such as `[0-11]`, or `[0,2,4]`."""
    if len(names) == 1:
        return names[0]
    numbers = sorted(map(int, names))
    is_range = numbers == list(range(numbers[0], numbers[-1] + 1))
    return f"[{numbers[0]}-{numbers[-1]}]" if is_range else f"[{','.join(map(str, numbers))}]"


@dataclass
class Block:
    """Neighbouring steps from inside one module."""

    path: Path
    places: range
    items: "list[range | Block]"  # A range has the places of steps that are in no module inside it.
    copies: list[str] = field(default_factory=list)  # the numbers of the layers after it that do the same

    @property
    def title(self) -> str:
        if not self.copies:
            return ".".join(self.path)
        layers = ".".join([*self.path[:-1], _numbers([self.path[-1], *self.copies])])
        return f"{layers} \N{MULTIPLICATION SIGN} {len(self.copies) + 1}, shown as {'.'.join(self.path)}"


def _form(bsyms: Iterable[BoundSymbol], printer: Printer) -> str:
    """Equal for steps that differ only in the names of their values."""
    names: dict[str, str] = {}
    text = "\n".join(printer.statement(bsym) for bsym in bsyms if bsym.sym is not DELETE)
    return _PROXY_NAME.sub(lambda name: names.setdefault(name[0], f"v{len(names)}"), text)


def _outline(bsyms: Sequence[BoundSymbol], in_one_piece: int) -> list[range | Block]:
    paths: list[Path] = []
    for bsym in bsyms:
        paths.append(paths[-1] if bsym.sym is DELETE and paths else _parts(bsym.module_path))
    printer = Printer()

    def repeats(first: Block, second: Block) -> bool:
        numbered = first.path[-1].isdecimal() and second.path[-1].isdecimal()
        is_sibling = first.path[:-1] == second.path[:-1] and first.path != second.path
        if not (numbered and is_sibling) or second.path[-1] in first.copies:
            return False
        return len({_form((bsyms[at] for at in block.places), printer) for block in (first, second)}) == 1

    def within(places: range, depth: int) -> list[range | Block]:
        items: list[range | Block] = []
        for child, group in itertools.groupby(places, lambda at: paths[at][depth : depth + 1]):
            members, last = list(group), items[-1] if items else None
            run = range(members[0], members[-1] + 1)
            shared = itertools.takewhile(lambda each: len(set(each)) == 1, zip(*paths[run.start : run.stop]))
            path = tuple(names[0] for names in shared)
            if child and len(run) >= _LEAST_FOLDED:
                if isinstance(last, Block) and repeats(last, Block(path, run, [])):
                    last.copies.append(path[-1])
                else:
                    items.append(Block(path, run, within(run, len(path)) if run[in_one_piece:] else [run]))
            elif isinstance(last, range):
                items[-1] = range(last.start, run.stop)
            else:
                items.append(run)
        return items

    return within(range(len(bsyms)), 0)


def by_module(
    bsyms: Sequence[BoundSymbol],
    show: Callable[[range], str],
    describe: Callable[[Block], tuple[str, bool]],
    in_one_piece: int = 0,
) -> str:
    """A fold for each module. `describe` gives its note, and whether it starts open.

    `show` gives the HTML of some steps. A module of up to `in_one_piece` steps has no folds inside it.
    """

    def html(item: range | Block) -> str:
        if isinstance(item, range):
            return show(item)
        (note, is_open), body = describe(item), div("inner", "".join(map(html, item.items)))
        return fold(f"{span('name', item.title)}  {span('note', note)}", body, "module", is_open)

    return "".join(map(html, _outline(bsyms, in_one_piece)))


Totals = dict[str, dict[str, float]]  # by module, and then by kind of cost


def totals(costs: Iterable[tuple[str, str, float]]) -> Totals:
    """Takes (module, kind, cost). Totals include the modules inside, so "" has the whole call's."""
    sums: Totals = {}
    for path, kind, cost in costs:
        for outer in _with_ancestors(_parts(path)):
            total = sums.setdefault(".".join(outer), {})
            total[kind] = total.get(kind, 0) + cost
    return sums


def _with_ancestors(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path) + 1)]


def _alike_modules(recorded: Trace) -> dict[str, list[Path]]:
    """Rows for a table, in the order of the call: numbered layers that make the same calls share one."""
    calls: dict[Path, list[Hashable]] = collections.defaultdict(list)
    for bsym in (leaf for step in recorded.bound_symbols for leaf in step.leaves()):
        path, made = _parts(bsym.module_path), tuple(proxy.type_text() for proxy in bsym.outputs)
        for outer in _with_ancestors(path):
            calls[outer].append((path[len(outer) :], bsym.sym.name, made))
    kinds = {path: (path[:-1], tuple(made)) for path, made in calls.items() if path and path[-1].isdecimal()}
    siblings = grouped(kinds, kinds.get)
    names = {path: _numbers([each[-1] for each in siblings[kind]]) for path, kind in kinds.items()}
    return grouped(calls, lambda path: ".".join(names.get(p, p[-1]) for p in _with_ancestors(path)[1:]))


def module_table(recorded: Trace, modules: Totals, text: Callable[[float], str]) -> list[Table]:
    """No table if the call has no modules."""
    columns = list(modules.get("", ()))
    rows: list[tuple[str, int, list[float]]] = []
    for label, paths in _alike_modules(recorded).items():
        costs = [sum(modules.get(".".join(path), {}).get(kind, 0) for path in paths) for kind in columns]
        if len(rows) > 1 and rows[-1][2] == costs and label.startswith(f"{rows[-1][0]}."):
            rows.pop()  # It only holds this one.
        rows += [(label, len(paths), costs)] if any(costs) else []
    cells = [(label or "the whole call", count, *map(text, costs)) for label, count, costs in rows]
    note = "each row includes the modules inside it"
    return [Table("Modules", ("module", "count", *columns), cells, note)] if len(rows) > 1 else []
