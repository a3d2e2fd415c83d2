"""Prints one compiled call as a function: the checks on its inputs, its trace, and its result."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tracecomp.executors.foreign import is_foreign
from tracecomp.executors.torch_executor import through_torch
from tracecomp.exporting import loader
from tracecomp.exporting.copying import ExportError
from tracecomp.ir import BoundSymbol, Effect, Proxy, Symbol, Trace, layout
from tracecomp.ir.printer import Printer
from tracecomp.ir.proxy import map_leaves
from tracecomp.ir.sizes import Sizes, is_symbolic
from tracecomp.ops import prims
from tracecomp.runtime.pipeline import Entry
from tracecomp.tracer.recording.tensors import writes_overlap
from tracecomp.transforms.cleanup import DELETE, free_after_last_use
from tracecomp.transforms.ownership import Bases
from tracecomp.transforms.quantize import quantized

ATOMS = (type(None), bool, int, float, str, torch.dtype, torch.device)
# Kernels are built ahead for these values of each size. Others mostly share their code, or go to torch.
_PROBES = (2, 3, 4, 7, 8, 16, 21, 32, 64, 100, 128, 256, 512, 1024, 4096)
_MOST_OTHER_SIZES = 7
_EXPECT_VALUES = Symbol("expect_values", loader.expect_values, effects=Effect.GUARDS)


def inputs_of(args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments, and all that is in them, by the Python that reaches each."""
    return dict([*_walk(args, "args"), *_walk(kwargs, "kwargs")])


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, (tuple, list, Mapping)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if type(key) not in (int, str):
                raise ExportError(f"{path} has the key {key!r}; keys must be strings or integers")
            yield from _walk(item, f"{path}[{key!r}]")
    elif type(value) not in (Tensor, torch.nn.Parameter, *ATOMS):
        raise ExportError(
            f"{path} is a {type(value).__name__}. An exported call takes tensors, numbers, strings, and "
            "lists, tuples and dicts of them; let the function close over anything else"
        )


class Weights:
    """The tensors that calls read besides their arguments, by name."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}

    def name(self, tensor: Tensor, label: str) -> str:
        if id(tensor) not in self._names:
            stem = label.removeprefix("self.").encode(errors="backslashreplace").decode()
            names = (f"{stem}.{count}" if count else stem for count in itertools.count())
            name = next(name for name in names if name not in self.tensors and name != "__metadata__")
            self._names[id(tensor)], self.tensors[name] = name, tensor
        return self._names[id(tensor)]

    def check_separate(self, written: Container[int]) -> None:
        """Each is stored by itself, so it would not see a write to another. `written` has their ids."""
        tensors = list(self.tensors.values())
        spans = [(layout.extent(t.shape, t.stride()) * t.itemsize, id(t) in written) for t in tensors]
        if writes_overlap(tensors, spans):
            raise ExportError("it writes to a tensor that shares memory with another that it uses")


class Call:
    def __init__(self, entry: Entry, args: Any, kwargs: Any) -> None:
        self.entry, self.sizes = entry, entry.linked.sizes
        self.example, self.inputs = (args, kwargs), inputs_of(args, kwargs)
        found = entry.prologue(args, kwargs)
        if type(found) is str:
            raise ExportError(f"its trace does not fit the very call that made it ({found})")
        if entry.program.nodes:
            raise ExportError("its results require grad, and an export is for inference")
        tensors, self.objects = found
        self.values = list(tensors[-1]) if self.sizes else []
        paths = {id(value): path for path, value in self.inputs.items() if type(value) not in ATOMS}
        pairs = list(zip(entry.linked.args, tensors))
        self.arguments = {paths[id(tensor)]: proxy for proxy, tensor in pairs if id(tensor) in paths}
        self.weights = {proxy: tensor for proxy, tensor in pairs if id(tensor) not in paths}
        self.labels = dict(entry.recording.trace.labels)
        self._paths, self._general = paths, dict[Symbol, Symbol]()
        with entry.linked.builder():
            steps = [step for bsym in _inlined(entry.linked) for step in self._portable(bsym)]
        trace = entry.linked.replace(args=[*self.arguments.values(), *self.weights], bound_symbols=steps)
        self.trace = free_after_last_use(trace)
        leaves = [leaf for bsym in steps for leaf in bsym.leaves()]
        targets = (proxy for leaf in leaves if Effect.WRITES in leaf.effects for proxy in leaf.inputs[:1])
        self.written = set(map(Bases(leaves), targets))

    def _portable(self, bsym: BoundSymbol) -> list[BoundSymbol]:
        sym = bsym.sym
        with blamed_on(bsym):
            if bsym.effects & (Effect.PYTHON | Effect.COMMUNICATES) or sym.module == "taped":
                raise ExportError("it runs your Python on each call, or needs autograd or other processes")
            if sym.executor is not None and is_foreign(sym.executor):
                raise ExportError(f"it runs code of the {sym.executor.name} executor")
        if hasattr(sym.fn, "variants"):
            if sym not in self._general:
                self._general[sym] = dataclasses.replace(sym, fn=self._for_all_sizes(bsym))
            return [bsym.replace(sym=self._general[sym])]
        if sym is quantized and (weight := bsym.args[0]) in self.weights:
            results = zip(bsym.all_output or bsym.output, sym.fn(self.weights[weight]), ("codes", "scales"))
            for proxy, tensor, name in results:
                self.weights[proxy], self.labels[proxy] = tensor, f"{self.labels[weight]}.{name}"
            return []
        if sym is prims.guard:
            return [bsym.replace(sym=_EXPECT_VALUES)]
        args, kwargs = map_leaves(Tensor, self._constant, (bsym.args, bsym.kwargs))
        return [bsym.replace(args=args, kwargs=kwargs)]

    def _constant(self, tensor: Tensor) -> Proxy:
        proxy = Proxy.describing(tensor)
        self.weights[proxy], self.labels[proxy] = tensor, "constant"
        return proxy

    def _for_all_sizes(self, bsym: BoundSymbol) -> Callable[..., Any]:
        """The function of a kernel whose sizes are symbolic. No compiler will be there for new ones."""
        variants, sizes = bsym.sym.fn.variants, self.sizes
        assert sizes is not None
        for values in self._probes:
            sizes.call_with(values, variants.get)
        known = tuple((holds, build().fn) for holds, build in variants)
        tensors = [arg for arg in bsym.args if isinstance(arg, Proxy)]  # The steps spell out the numbers.
        count = len(tensors)
        otherwise = through_torch(tensors, bsym.subsymbols, bsym.output, self.entry.linked)

        def run(*inputs: Tensor) -> Any:
            for holds, kernel in known:
                if holds(sizes.current.values):
                    return kernel(*inputs)
            return otherwise(*inputs[:count])

        return run

    @functools.cached_property
    def _probes(self) -> list[list[Any]]:
        """Every pair of values for each two sizes, with the other variables as they are in the example."""
        sizes, probes = self.sizes, []
        if sizes is None or any(variable.from_data for variable in sizes.variables):
            return []
        places = [n for n, v in enumerate(sizes.variables) if type(self.values[n]) is int and not v.sources]
        named = [(at, sizes.function(each.origin)) for at, each in enumerate(sizes.variables) if each.sources]
        fits = sizes.function(" and ".join(self._conditions(sizes)) or "True")
        for chosen in itertools.combinations(places, min(len(places), 2)):
            for picks in itertools.product(_PROBES, repeat=len(chosen)):
                changes = dict(zip(chosen, picks))
                values = [changes.get(at, now) for at, now in enumerate(self.values)]
                with contextlib.suppress(ArithmeticError, ValueError):
                    for at, evaluate in named:
                        values[at] = evaluate(values)
                    probes += [values] * fits(values)
        return probes

    def _conditions(self, sizes: Sizes) -> dict[str, Any]:
        known = {place for place, variable in enumerate(sizes.variables) if not variable.from_data}
        return {text: guard for text, guard in sizes.call_guards.items() if guard.variables <= known}

    def python(self, name: str, printer: Printer, weights: Weights) -> str:
        printer.sizes = self.sizes
        result, more = self._result(printer, weights)
        lines = self._checks(printer, more)
        read = {proxy for bsym in self.trace.bound_symbols for proxy in bsym.inputs} | {*self.trace.outputs}
        for proxy, tensor in self.weights.items():
            if proxy in read:
                key = weights.name(tensor, self.labels[proxy])
                lines.append(f"{proxy.name} = weights[{key!r}]  # {proxy.type_text()}")
        lines += printer.lines(self.trace.bound_symbols)
        if self.sizes is not None:  # The result may hold a number that data has decided.
            lines.append(self.sizes.unpacking("sizes.values"))
        lines.append(f"return {result}")
        return "\n    ".join([f"def {name}(weights, args, kwargs):", *lines])

    def _checks(self, printer: Printer, more: dict[str, Any]) -> list[str]:
        """Structure first, and conditions on sizes last, so that an error names the plainest mistake."""
        sizes, value = self.sizes, printer.value
        default = printer.bind("torch.get_default_dtype", torch.get_default_dtype)
        lines = [f"expect('the default dtype', {default}(), {value(torch.get_default_dtype())})"]
        origins = {variable.origin for variable in sizes.variables} if sizes else set()
        for path, item in self.inputs.items():
            lines += _structure_checks(path, item, path in origins, value)
        if sizes is not None:
            dims = (f"{path}.shape[{d}]" for path, p in self.arguments.items() for d in range(p.ndim))
            given = {*self.inputs, *dims}
            for each, now in zip(sizes.variables, self.values):
                is_computed = each.origin in given or (each.sources and not each.from_data)
                lines.append(f"{each.name} = {each.origin if is_computed else value(now)}")
            lines.append(f"sizes.values = [{', '.join(each.name for each in sizes.variables)}]")
        for path, proxy in self.arguments.items():
            lines.append(f"expect({f'{path}.shape'!r}, tuple({path}.shape), {value(proxy.shape)})")
        for condition, guard in ({**self._conditions(sizes), **more} if sizes else {}).items():
            variables = [sizes.variables[place] for place in sorted(guard.variables)] if sizes else []
            found = ", ".join(f"{f'{each.name} = {each.origin}'!r}: {each.name}" for each in variables)
            lines += [f"if not ({condition}):", f"    raise unmet({condition!r}, {{{found}}})"]
        if self.written & {*self.arguments.values()}:
            lines.append(f"expect_separate([{', '.join(self.arguments)}])")
        for path, proxy in self.arguments.items():
            may_copy = proxy not in self.written
            lines.append(f"{proxy.name} = with_strides({path!r}, {path}, {value(proxy.strides)}, {may_copy})")
        return lines

    def _result(self, printer: Printer, weights: Weights) -> tuple[str, dict[str, Any]]:
        """The epilogue builds it out of proxies and symbolic numbers. Also gives the guards that adds."""

        def text(value: Any) -> str:
            if id(value) in self._paths:
                return self._paths[id(value)]
            if isinstance(value, Tensor):
                return f"weights[{weights.name(value, 'result')!r}]"
            if type(value) in (Proxy, *ATOMS) or is_symbolic(value):
                return printer.value(value)
            if isinstance(value, (tuple, list)):
                items = "".join(f"{text(item)}, " for item in value)
                if fields := getattr(value, "__match_args__", ()):
                    return f"named_tuple{tuple(map(str, fields))!r}({items})"
                return f"[{items}]" if isinstance(value, list) else f"({items})"
            if not isinstance(value, Mapping) and not dataclasses.is_dataclass(value):
                raise ExportError(f"it returns a {type(value).__name__}, which torch alone cannot build")
            members = value if isinstance(value, Mapping) else _fields(value)
            pairs = ", ".join(f"{text(key)}: {text(item)}" for key, item in members.items())
            return f"{{{pairs}}}" if type(value) is dict else f"Record({{{pairs}}})"

        objects = (*self.objects[:-1], self.sizes.symbols) if self.sizes else self.objects
        with (self.sizes or Sizes()).assuming() as guards:
            return text(self.entry.epilogue(self.trace.output, objects)), guards


def _fields(instance: Any) -> dict[str, Any]:
    names = getattr(instance, "__dict__", None) or [field.name for field in dataclasses.fields(instance)]
    return {name: getattr(instance, name) for name in names}


def _structure_checks(path: str, item: Any, varies: bool, value: Callable[[Any], str]) -> list[str]:
    def expect(found: str, expected: str, what: str = "") -> str:
        return f"expect({(what or found)!r}, {found}, {expected})"

    if isinstance(item, Tensor):
        return [f"expect_tensor({path!r}, {path}, {value(item.dtype)}, {value(item.device)}, {item.ndim})"]
    if path == "kwargs":
        return [expect("sorted(kwargs)", repr(sorted(item)), "the keywords")]
    if isinstance(item, (Mapping, tuple, list)):
        kind = next(kind.__name__ for kind in (Mapping, tuple, list) if isinstance(item, kind))
        form = (f"list({path})", repr(list(item))) if kind == "Mapping" else (f"len({path})", str(len(item)))
        return [f"expect_type({path!r}, {path}, {kind})"] * (path != "args") + [expect(*form)]
    if varies:
        return [expect(f"type({path})", type(item).__name__)]
    return [expect(f"str({path})" if type(item) is torch.device else path, value(item), path)]


def _inlined(trace: Trace) -> Iterator[BoundSymbol]:
    for bsym in trace.bound_symbols:
        if bsym.sym.callee is not None:
            yield from _inlined(bsym.sym.callee)
        elif bsym.sym is not DELETE:
            yield bsym


@contextlib.contextmanager
def blamed_on(bsym: BoundSymbol) -> Iterator[None]:
    try:
        yield
    except ExportError as error:
        where = f" at {bsym.source}" if bsym.source else ""
        raise ExportError(f"it calls {bsym.sym}{where}, and {error}") from None


# Inputs next to an example that need a trace of their own, and that a server is sure to meet


def with_other_masks(call: Call) -> Iterator[tuple[Any, Any]]:
    """Where Python looks at a mask, it usually asks whether all of it is set."""
    needed: set[Proxy] = set()
    for bsym in reversed(call.trace.bound_symbols):
        if Effect.GUARDS in bsym.effects or needed.intersection(bsym.outputs):
            needed.update(bsym.inputs)
    for path, proxy in call.arguments.items():
        mask = call.inputs[path]
        is_mask = not (mask.is_floating_point() or mask.is_complex()) and ((mask == 0) | (mask == 1)).all()
        if proxy in needed and is_mask and mask.numel():
            other = torch.ones_like(mask)
            other[(-1,) * mask.ndim] = not mask.all()
            yield map_leaves(Tensor, lambda t: other if t is mask else t, call.example)  # noqa: B023


def with_other_sizes(call: Call) -> Iterator[tuple[Any, Any]]:
    """A symbolic size is never 1, and a guard may leave out another value, such as a table's full length."""
    shapes = {id(call.inputs[path]): proxy.shape for path, proxy in call.arguments.items()}
    names = dict.fromkeys(repr(size) for shape in shapes.values() for size in shape if is_symbolic(size))
    guards = "\n".join(call.sizes.call_guards) if call.sizes else ""
    gaps = [[None, 1, *map(int, re.findall(rf"(?m)^{re.escape(name)} != (\d+)$", guards))] for name in names]
    choices = sorted(itertools.product(*gaps[:4]), key=lambda sizes: -sizes.count(None))

    def resized(tensor: Tensor, sizes: dict[str, int | None]) -> Tensor:
        for dim, size in enumerate(shapes.get(id(tensor), ())):
            if (new := sizes.get(repr(size))) is not None:
                tensor = tensor.index_select(dim, torch.arange(new, device=tensor.device) % tensor.shape[dim])
        return tensor

    for choice in choices[1 : 1 + _MOST_OTHER_SIZES]:
        yield map_leaves(Tensor, lambda t: resized(t, dict(zip(names, choice))), call.example)  # noqa: B023
