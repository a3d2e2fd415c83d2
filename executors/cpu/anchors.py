"""Anchored regions: a product or convolution of methods.py, with the steps around it that its kernel does.

Those are views, widening and zero padding before it, and an epilogue after it. The kernels are written by
hand and serve every shape, so only the epilogue is built for the region.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracecomp.executors.cpu import buffers, build, methods
from tracecomp.executors.cpu.epilogues import Epilogue, Graph, find_chain, write_epilogue
from tracecomp.executors.fusion import Fused, FusionFailed, Region
from tracecomp.executors.fusion.specialize import define_launcher, sizes_of
from tracecomp.executors.torch_executor import through_torch
from tracecomp.ir import BoundSymbol, Kind, Proxy, Shape, Size, Symbol, Trace, layout
from tracecomp.ir.sizes import hint
from tracecomp.ops import prims
from tracecomp.ops.convolution import per_dimension
from tracecomp.transforms.dce import live_part

_RANK = 4
_FILES = {"matrix_product": "matrix_product.h", "convolve": "matrix_product.h"}
_FILES |= {name + end: f"{name}.h" for name in ("depthwise", "winograd") for end in ("", "_weight_gradient")}
_FILES |= {"relayout": "moves.h", "scatter_rows": "moves.h"}


class _View(NamedTuple):
    """`struct tensor` of products.h."""

    memory: Proxy
    shape: Shape
    strides: Shape
    offset: Size = 0

    def permuted(self, *dims: int) -> "_View":
        return self._replace(
            shape=tuple(self.shape[d] for d in dims), strides=tuple(self.strides[d] for d in dims)
        )

    def as_batch(self) -> "_View":
        missing = 3 - len(self.shape)
        return self._replace(shape=(1,) * missing + self.shape, strides=(0,) * missing + self.strides)

    def flipped(self) -> "_View":
        last = sum((size - 1) * stride for size, stride in zip(self.shape[2:], self.strides[2:]))
        return self._replace(strides=(*self.strides[:2], *(-step for step in self.strides[2:])), offset=last)


class _Call(NamedTuple):
    """`struct anchor` of products.h, and the function that takes it."""

    function: str
    tensors: Sequence[_View | None]  # the result, `a` and `b`
    window: Sequence[Size] = (0,) * 8  # stride, padding, dilation and spread
    matrix: Shape | None = None  # the result as its epilogue sees it, if it can have one
    vectors: Sequence[tuple[Proxy | None, Size]] = ()  # its own `operands`, each with a stride


@dataclass(frozen=True, eq=False)
class AnchoredRegion(Region):
    call: _Call = field(kw_only=True)
    epilogue: Epilogue | None = field(kw_only=True)
    by_torch: Callable[..., Any] = field(kw_only=True)

    @property
    def name(self) -> str:
        anchor = next(bsym for bsym in self.bound_symbols if bsym.sym in _PLANS)
        after = [b for b in self.bound_symbols if b.sym.kind is Kind.POINTWISE]
        rest = f"_{Region((), after, ()).name}" if after else ""
        return f"{anchor.sym.module}_{anchor.sym.name}{rest}"


class _Planner:
    """Describes one anchor to its kernel. `copied` gets the earlier steps that it looks through."""

    def __init__(self, graph: Graph, place: int) -> None:
        self.graph, self.place, self.bsym = graph, place, graph.steps[place]
        self.copied: list[BoundSymbol] = []
        result = self.bsym.outputs[0]
        self.out = _View(result, result.shape, result.strides)

    def view(self, proxy: Proxy) -> _View:
        return _View(self.graph.base(proxy, self.place, self.copied), proxy.shape, proxy.strides)

    def matrices(self, proxy: Proxy) -> _View:
        view = self.view(proxy).as_batch()
        maker = self.graph.maker(view.memory, self.place)
        if maker and methods.widens(maker) and any(type(s) is int and s == 1 for s in proxy.strides[-2:]):
            self.copied.append(maker)
            return view._replace(memory=self.graph.base(maker.args[0], self.place, self.copied))
        return view

    def product(self) -> _Call:
        out, a, b = self.out.as_batch(), *map(self.matrices, self.bsym.args)
        (batch, rows, columns), tensors = out.shape, [out, a, b]
        if hint(rows) <= min(methods.FEW_ROWS, hint(columns)) and hint(b.strides[1]) == 1 != hint(
            b.strides[2]
        ):
            # It is the few rows that are packed. Each row of the weight is then read once, as it lies.
            tensors = [view.permuted(0, 2, 1) for view in (out, b, a)]
        return _Call("matrix_product", tensors, matrix=(batch * rows, columns))

    def _zeros(self, proxy: Proxy) -> BoundSymbol | None:
        maker = self.graph.maker(proxy, self.place)
        return maker if maker and maker.sym is prims.full and maker.args[1] == 0 else None

    def unpadded(self, image: Proxy, padding: list[Size]) -> _View:
        """Looks through zeros that were put around the image, and adds those before it to `padding`."""
        inner, steps, before = image, list[BoundSymbol](), [0, 0]
        while (step := self.graph.maker(inner, self.place)) and step.sym in (prims.cat, prims.copy):
            parts, dim = step.args if step.sym is prims.cat else (step.inputs, 2)
            places = [at for at, part in enumerate(parts) if not self._zeros(part)]
            if len(places) != 1 or dim < 2:
                break
            inner = parts[places[0]]
            steps += [step, *filter(None, map(self._zeros, parts))]
            before[dim - 2] += sum(part.shape[dim] for part in parts[: places[0]])
            if layout.same_shape(inner.strides[1:2], (1,)):
                self.copied += steps
                image, padding[:] = inner, [old + new for old, new in zip(padding, before)]
                steps, before = [], [0, 0]
        return self.view(image)

    def convolution(self) -> _Call:
        args, method = self.bsym.args, self.bsym.sym.module
        is_forward = self.bsym.sym in methods.FORWARD.values()
        stride, padding, dilation = (per_dimension(each, 2) for each in args[3 if is_forward else 4 :][:3])
        function, ones = "convolve" if method == "blocked" else method, [1, 1]
        if is_forward:
            image, weight = self.unpadded(args[0], padding), self.view(args[1])
            window = [*stride, *padding, *dilation, *ones]
        elif args[-1][1]:
            tensors = [self.out, self.unpadded(args[1], padding), self.view(args[0])]
            return _Call(f"{function}_weight_gradient", tensors, [*stride, *padding, *dilation, *ones])
        else:  # The image's gradient: the cotangent, spread out by the stride, meets the flipped filters.
            self.copied += filter(None, [self._zeros(args[1])])
            image, weight = self.view(args[0]), self.view(args[2]).flipped()
            weight = weight if method == "depthwise" else weight.permuted(1, 0, 2, 3)
            padding = [
                apart * (taps - 1) - pad for apart, taps, pad in zip(dilation, weight.shape[2:], padding)
            ]
            window = [*ones, *padding, *dilation, *stride]
        batch, channels, height, width = self.out.shape
        matrix = None if method == "winograd" else (batch * height * width, channels)
        return _Call(function, [self.out, image, weight], window, matrix)

    def relayout(self) -> _Call:
        return _Call("relayout", [self.out, self.view(self.bsym.args[0]), None])

    def _column(self, proxy: Proxy) -> tuple[Proxy, Size]:
        return self.view(proxy).memory, proxy.strides[0]

    def scatter(self) -> _Call:
        """The rows that are added may be gathered and scaled on the way, so that they are never in memory."""
        start, _, targets, rows = self.bsym.args
        sources: tuple[Proxy | None, Size] = (None, 0)
        factors = sources
        if (step := self.graph.maker(rows, self.place)) and step.sym is prims.mul and len(step.inputs) == 2:
            for left, right in (step.inputs, step.inputs[::-1]):
                if layout.same_shape((left.strides[1], right.strides[1]), (1, 0)):
                    self.copied.append(step)
                    rows, factors = left, self._column(right)
        if (step := self.graph.maker(rows, self.place)) and step.sym is prims.gather and step.args[1] == 0:
            table, _, index = step.args
            if layout.same_shape((table.strides[1], index.strides[1]), (1, 0)):
                self.copied.append(step)
                rows, sources = table, self._column(index)
        self.copied += filter(None, [zeros := self._zeros(start)])
        tensors = [
            self.out,
            self.view(rows)._replace(shape=(*rows.shape, *targets.shape)),
            None if zeros else self.view(start),
        ]
        return _Call("scatter_rows", tensors, vectors=[self._column(targets), sources, factors])


_PLANS = dict.fromkeys((methods.MM, methods.BMM, methods.SUMMED_BMM), _Planner.product)
_PLANS |= dict.fromkeys((*methods.FORWARD.values(), *methods.BACKWARD.values()), _Planner.convolution)
_PLANS |= {methods.RELAYOUT: _Planner.relayout, methods.INDEX_ADD: _Planner.scatter}


def with_anchored_regions(trace: Trace) -> tuple[Trace, dict[Symbol, AnchoredRegion]]:
    """Puts an opaque step in the place of each anchored region, and gives the region of each symbol."""
    if not any(bsym.sym in _PLANS for bsym in trace.bound_symbols):
        return trace, {}
    graph, regions = Graph(trace), {}
    places = {bsym: place for place, bsym in enumerate(graph.steps)}
    replaced: dict[BoundSymbol, BoundSymbol | None] = {}
    planners = [_Planner(graph, place) for place, bsym in enumerate(graph.steps) if bsym.sym in _PLANS]
    calls = [_PLANS[planner.bsym.sym](planner) for planner in planners]
    graph.in_memory.update(view.memory for call in calls for view in call.tensors[1:] if view)
    taken = {step for planner in planners for step in planner.copied}
    for planner, call in zip(planners, calls):
        place, bsym = planner.place, planner.bsym
        chain, epilogue = [], None
        if (
            call.matrix
            and hint(call.matrix[0]) > 1
            and (chain := find_chain(graph, place, call.matrix, taken))
        ):
            epilogue = write_epilogue(graph, place, call.matrix, chain)
        last = (chain or [bsym])[-1]
        steps = sorted(
            {bsym, *chain, *planner.copied, *(epilogue.copied if epilogue else ())}, key=places.__getitem__
        )
        made = {proxy for step in steps for proxy in step.outputs}
        inputs = list(dict.fromkeys(proxy for step in steps for proxy in step.inputs if proxy not in made))
        by_torch = through_torch(inputs, steps, tuple(last.outputs), trace)
        sym = Symbol("anchored")
        regions[sym] = AnchoredRegion(
            inputs, steps, last.outputs, call=call, epilogue=epilogue, by_torch=by_torch
        )
        taken.update(chain)
        replaced |= dict.fromkeys((bsym, *chain))
        replaced[last] = bsym.replace(sym=sym, args=inputs, output=tuple(last.outputs), all_output=None)
    bsyms = [step for bsym in graph.steps if (step := replaced.get(bsym, bsym))]
    return trace.replace(bound_symbols=live_part(bsyms, trace.outputs)), regions


def _padded(sizes: Shape) -> Shape:
    return (*sizes, *[0] * (_RANK - len(sizes)))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def start_anchored(region: AnchoredRegion) -> Callable[[], Fused]:
    call, epilogue, (result,) = region.call, region.epilogue, region.outputs
    builds = [
        build.submit_file(_FILES[call.function]),
        *([build.submit(epilogue.source)] if epilogue else []),
    ]
    names = {proxy: f"in{place}" for place, proxy in enumerate(region.inputs)}
    addresses = {proxy: f"{name}.data_ptr()" for proxy, name in names.items()}
    fields: list[Any] = []
    for view in call.tensors:
        start = f"{addresses.get(view.memory, 'out.data_ptr()')} + {4 * view.offset}" if view else 0
        fields += [start, *_padded(view.shape if view else ()), *_padded(view.strides if view else ())]
    fields += [methods.ELEMENT_TYPES.index(view.memory.dtype) if view else 0 for view in call.tensors[1:]]
    fields += [*call.window, "epilogue()" if epilogue else 0]
    for operand, stride in epilogue.operands if epilogue else call.vectors:
        fields += [0 if operand is None else addresses[operand], stride]
    allocate, given = buffers.allocator_call(result.shape, result.strides, result.dtype)
    lines = [f"out = allocate({given})", f"if kernel(pack('{len(fields)}q', {', '.join(map(str, fields))})):"]
    lines += [f"    return by_torch({', '.join(names.values())})", "return (out,)"]

    def finish() -> Fused:
        libraries = []
        for future in builds:
            if isinstance(library := future.result(), build.BuildError):
                raise FusionFailed(str(library))
            libraries.append(library)
        namespace: dict[str, Any] = {"allocate": allocate, "pack": struct.pack, "by_torch": region.by_torch}
        namespace["kernel"] = libraries[0].handle[call.function]
        source = f"/* Runs {call.function}() of {_FILES[call.function]}. */\n"
        if epilogue:
            function = libraries[1].handle["epilogue"]
            namespace["epilogue"] = functools.cache(functools.partial(_address, function))
            source += epilogue.source
        launch = define_launcher(list(names.values()), lines, namespace, sizes_of(region))
        return Fused(launch, source, any(library.built for library in libraries), exact_strides=True)

    return finish
