"""Runs each operator for real, and emits what it did."""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import Effect, Proxy, layout, map_proxies, proxies_in
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ir.sizes import hint, map_symbolic, numbers_in, pin, varies
from tracecomp.ops import boundary, lang, prims
from tracecomp.ops.aten import AtenSymbol, ShapeRuleMismatch, aten, symbol_for
from tracecomp.ops.dtypes import STORED, is_differentiable
from tracecomp.ops.functional import argument_at, decompose_write, on_copies, really_written
from tracecomp.ops.normalization import decompose_batch_norm
from tracecomp.tracer.dynamic import like_observed, pin_sizes
from tracecomp.tracer.errors import Raised, Untraceable
from tracecomp.tracer.knowledge import of_operators as facts
from tracecomp.tracer.recording.argument_guards import guard_arguments
from tracecomp.tracer.recording.data_sizes import emit_measured, shape_depends_on_data
from tracecomp.tracer.recording.memory import Piece, Ref
from tracecomp.tracer.recording.tensors import TensorTable, are_plain, check_supported

_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)  # cuDNN adds scratch memory
CURRENT_GPU = torch.device("cuda")
BORROWED = "a tensor that shares memory with a numpy array"


def _dependent_rows(op: Any, args: Any) -> list[Any]:
    """If `op` writes to a list and one entry's write could reach another: its arguments, entry by entry."""
    if op.namespace != "aten" or 0 not in torch_internals.written_arguments(op) or type(args[0]) is not list:
        return []
    rows = [[arg[at : at + 1] if type(arg) is list else arg for arg in args] for at in range(len(args[0]))]
    memory = torch_internals.storage_id
    users = collections.Counter(key for row in rows for key in set(map(memory, tensors_in(row))))
    return rows if any(users[memory(target)] > 1 for target in args[0]) else []


def run_operator(op: Any, args: Any, kwargs: Any) -> Any:
    try:
        return op(*args, **kwargs)
    except Exception as error:
        raise Raised(f"{op} raised {type(error).__name__}", "Check its arguments beforehand") from None


class OperatorRecorder:
    def __init__(self, tensors: TensorTable) -> None:
        self.tensors, self.variables = tensors, tensors.snapshot.variables
        self.generators: dict[torch.Generator, Tensor] = {}  # with their states from before the call
        self.where = ""  # the user's line
        self.cut = "detach"  # what a `detach` means. In most torch functions it is autograd's own.
        self.operands: dict[int, Proxy] = {}  # of the user's call, by tensor id
        self.consumed: set[int] = set()
        # While a torch function runs that is no factory itself: by storage, the CPU tensors that it has
        # allocated, and that no operator has touched since.
        self.blanks: dict[int, Tensor] | None = None
        self.reads_pointers = False  # whether that function has filled a tensor with no operator
        self.exact: tuple[Any, Any, Any] | None = None  # the next operator, with its symbolic arguments
        self._is_exact = False

    def begin_call(self, fn: Any, operands: dict[int, Proxy]) -> None:
        self.operands, self.cut, self.reads_pointers = operands, facts.CUTS.get(fn, ""), False
        self.blanks = None if fn in facts.BLANK_FACTORIES else {}
        self.consumed.clear()

    def end_call(self) -> None:
        """Between calls, a `detach` comes from something that modes are not shown, such as `Variable`."""
        self.operands, self.cut, self.blanks = {}, "detach", None

    def record(self, op: Any, args: Any, kwargs: Any, grad_enabled: bool) -> Any:
        """A symbolic size reaches an operator by way of `exact`, or else it is pinned."""
        self._is_exact = self.exact is not None and _is_same_call(self.exact, op, args, kwargs)
        if self.exact is not None and self._is_exact:
            (_, args, kwargs), self.exact = self.exact, None
        elif self.variables.sizes.variables and op not in facts.TAKE_NO_SIZES:
            refs = filter(None, map(self.tensors.find, tensors_in((args, kwargs))))
            pin_sizes([ref.read() for ref in refs])
        if self.blanks:
            self.keep_filled_blanks(tensors_in((args, kwargs)))
        if kwargs.get("device") == CURRENT_GPU:  # The trace runs outside any `torch.cuda.device` block.
            kwargs = {**kwargs, "device": torch.device("cuda", torch.cuda.current_device())}
        result = self._record(op, args, kwargs, grad_enabled)
        is_blank = op.overloadpacket in facts.BLANKS and torch_internals.returns_new_tensors(op)
        if self.blanks is not None and is_blank and result.is_cpu:
            with torch_internals.dispatch_modes_disabled():
                _bytes_of(result).zero_()
            self.blanks[torch_internals.storage_id(result)] = result
        return result

    def record_whole(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """A composite that has just run unrecorded, as one opaque step."""
        given, grad_enabled, self._is_exact = tensors_in((args, kwargs)), torch.is_grad_enabled(), True
        self.consumed.update(map(id, given))
        operands, options = self._operands((args, kwargs), grad_enabled)
        output = self._emit(op, operands, options, result, plain=False)
        self._adopt(result, output, given, (operands, options))

    def keep_filled_blanks(self, among: list[Tensor] | None = None) -> None:
        """What C++ has written through a pointer follows from its arguments, so it is kept as a constant."""
        blanks = self.blanks or {}
        for key in list(blanks if among is None else map(torch_internals.storage_id, among)):
            if (tensor := blanks.pop(key, None)) is not None and tensor.numel():
                with torch_internals.dispatch_modes_disabled():
                    if _bytes_of(tensor).max():
                        self.tensors.add(tensor, _constant_for(tensor))
                        self.reads_pointers = True

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        return run_operator(op, *(map_symbolic(hint, (args, kwargs)) if self._is_exact else (args, kwargs)))

    def _record(self, op: Any, args: Any, kwargs: Any, grad_enabled: bool) -> Any:
        given = tensors_in((args, kwargs))
        self.consumed.update(map(id, given))
        self.note_generators((*args, *kwargs.values()))
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        if torch.Tag.inplace_view in op.tags:
            return self._change_layout(op, args, kwargs)
        if op.is_view or op in facts.UNDECLARED_VIEWS:
            return self._view(op, args, kwargs, grad_enabled)
        if rows := _dependent_rows(op, args):
            for row in rows:
                self._record(op, row, kwargs, grad_enabled)
            return None
        operands, options = self._guarded(op, *self._operands((args, kwargs), grad_enabled))
        if facts.written_places(op, args):
            return self._write(op, args, kwargs, operands, options, grad_enabled)
        result, plain = self._run(op, args, kwargs), are_plain(given)
        if op is aten._local_scalar_dense.default:
            self.guard_value(operands[0], args[0])
        elif op.overloadpacket not in facts.RETURN_LENGTHS and _has_numbers(result):  # as `equal` has
            if tensors_in(result):
                raise Untraceable(f"{op} returns both tensors and numbers")
            boundary.guard_result.emit((op, repr(result), self.where, *operands), options, None)
        else:
            self._adopt(result, self._emit(op, operands, options, result, plain), given, (operands, options))
            if op is aten.clone.default and not plain:  # Torch resolves a lazy conjugate or negation so.
                self.tensors.ref(result).hides_history = True
        return result

    def _guarded(self, op: Any, operands: Any, options: Any) -> tuple[Any, Any]:
        return guard_arguments(op, operands, options) if self._is_exact else (operands, options)

    def _by_rule(self, sym: AtenSymbol, operands: Any, options: Any, result: Any) -> Any:
        """Proxies for what an opaque operator returned, or None if no rule gives their symbolic shapes."""
        op, inputs = sym.overload, proxies_in((operands, options))
        if not (self._is_exact and varies((operands, options, [proxy.shape for proxy in inputs]))):
            pin_sizes(inputs if self.variables.sizes.variables else ())
            is_known = sym.meta or op.namespace == "aten"
            return map_leaves(Tensor, Proxy.describing, result) if is_known else None
        if sym.meta is not None:
            return _as_expected(sym.meta(*operands, **options), result)
        if op in facts.PLACE_OF_SHAPE:
            shape = operands[facts.PLACE_OF_SHAPE[op]]
        elif torch.Tag.pointwise in op.tags or op.overloadpacket in facts.SHAPED_AS_OPERANDS:
            shape = lang.broadcast_shapes(*[proxy.shape for proxy in inputs])
        else:
            return None
        return _as_expected(map_leaves(Tensor, lambda t: Proxy(shape, t.dtype, t.device), result), result)

    def note_generators(self, values: Any) -> None:
        for value in values:
            if isinstance(value, torch.Generator) and value not in self.generators:
                self.generators[value] = value.get_state()

    def guard_value(self, proxy: Proxy, tensor: Tensor) -> None:
        with torch_internals.dispatch_modes_disabled():
            prims.guard(proxy, repr(tensor.tolist()), self.where)

    def _operands(self, tree: Any, grad_enabled: bool) -> Any:
        def operand(tensor: Tensor) -> Proxy:
            known = self.operands.get(id(tensor))
            return self.tensors.operand(tensor, grad_enabled) if known is None else known

        return map_leaves(Tensor, operand, tree)

    def _emit(self, op: Any, operands: Any, options: Any, result: Any, plain: bool) -> Any:
        sym, results = symbol_for(op), tensors_in(result)
        for tensor in results:
            check_supported(tensor, f"the result of {sym}")
        if plain and op is aten.cudnn_batch_norm.default and operands[5]:
            output = decompose_batch_norm(operands, result, (None, None))[0]
            if output is not None:
                return output
        if plain and all(tensor.dtype in STORED for tensor in results):
            try:
                output = sym.decompose(operands, options, result)
            except ShapeRuleMismatch as error:
                reason = f"tracecomp has a wrong shape rule: {error}"
                raise Untraceable(reason, "Please report this") from None
            if output is not NotImplemented:
                return output
        effects = Effect.NONE if sym.meta else Effect.RAISES
        by_data = shape_depends_on_data(op, operands, options)
        output = None if by_data or not results else self._by_rule(sym, operands, options, result)
        if output is not None or not results:
            return sym.emit(operands, options, output if results else result, effects=effects)
        return emit_measured(self.variables, sym, operands, options, result, self.where, self._is_exact)

    def _adopt(self, result: Any, output: Any, given: list[Tensor], operands: Any) -> None:
        """Enters the new tensors that an operator returned."""
        carries = any(proxy.requires_grad for proxy in proxies_in(operands))
        used = {torch_internals.storage_id(tensor) for tensor in given}
        for tensor, proxy in zip(tensors_in(result), proxies_in(output), strict=True):
            if is_among(tensor, given):
                continue  # An in-place operator returns what it wrote to.
            if torch_internals.storage_id(tensor) in used:
                raise Untraceable("an operator returns shared memory without declaring it")
            used.add(torch_internals.storage_id(tensor))
            proxy.requires_grad = carries and is_differentiable(proxy.dtype)
            self.tensors.add(tensor, proxy)

    def _constant(self, tensor: Tensor) -> Tensor:
        if self.tensors.find(tensor) is not None:
            return tensor
        check_supported(tensor, "a constant")
        proxy = _constant_for(tensor)
        ref = self.tensors.add(tensor, proxy)
        if not tensor.untyped_storage().resizable():
            if not layout.same_layout(proxy.shape, proxy.strides, tensor.stride()):
                raise Untraceable("it wraps a strided numpy array in a tensor", "Pass a tensor in")
            ref.buffer.frozen = BORROWED
        return tensor

    def _view(self, op: Any, args: Any, kwargs: Any, grad_enabled: bool) -> Any:
        base, *rest = args
        if tensors_in((rest, kwargs)):
            raise Untraceable(f"{op} takes a view at positions held in a tensor")
        result, parent = self._run(op, args, kwargs), self.tensors.ref(base)
        if op is aten.detach.default:  # Autograd also detaches for its own ends, and then restores history.
            self.tensors.add_view(result, parent, prims.stop_gradient if self.cut else None, self.cut)
            self.tensors.read(result)
            return result
        source = self._operands(base, grad_enabled)
        cut = "detach" if source is not parent.read() else ""
        (source, *rest), kwargs = self._guarded(op, (source, *rest), kwargs)
        if op is aten.as_strided.default:
            pin_sizes((source, rest, kwargs, parent.buffer.value))
            pin(self.tensors.offset_in_buffer(base))
            self._strided_view(result, parent, cut, explicit_offset=len(args) > 3 and args[3] is not None)
            return result
        plain = are_plain([base])
        output = self._emit(op, (source, *rest), kwargs, result, plain)
        split = object()

        def take(place: int, whole: Proxy) -> Proxy:
            sym, operands = symbol_for(op), (prims.stop_gradient(whole) if cut else whole, *rest)
            views = sym.decompose(operands, kwargs) if plain else NotImplemented
            if views is NotImplemented:
                views = sym.emit(operands, kwargs, map_proxies(Proxy.twin, output))
            return proxies_in(views)[place]

        for place, (tensor, proxy) in enumerate(zip(tensors_in(result), proxies_in(output), strict=True)):
            ref = self.tensors.add_view(tensor, parent, functools.partial(take, place), cut)
            ref.proxy, ref.version = proxy, parent.buffer.version
            # Forward mode adds a tensor to its zeros by a copy of an expansion, made below autograd.
            ref.hides_history = op is aten.expand.default and torch_internals.forward_ad_active()
            if op in facts.UNSAFE_SPLITS and parent.piece is None:
                ref.piece = Piece(split, place)
            proxy.requires_grad = source.requires_grad and is_differentiable(proxy.dtype)
        return result

    def _strided_view(self, result: Tensor, parent: Ref, cut: str, explicit_offset: bool) -> None:
        """It can reach outside its operand, so it is taken from the whole buffer."""
        chain, buffer = parent.chain(), parent.buffer
        whole, shape, strides = buffer.value, tuple(result.shape), result.stride()
        offset = int(result.storage_offset()) - buffer.offset
        inside = offset >= 0 and offset + layout.extent(shape, strides) <= whole.numel()
        same_view = (shape, strides, offset) == (whole.shape, whole.strides, 0)
        is_within = same_view or (inside and layout.is_dense(whole.shape, whole.strides))
        if whole.dtype is not result.dtype or not is_within:
            raise Untraceable("as_strided reaches memory outside the tensor that the function was given")
        if buffer.input is not None and explicit_offset:
            buffer.input.offset_matters = True
        cut = next((ref.cut for ref in chain if ref.cut), cut)

        def take(base: Proxy) -> Proxy:
            return boundary.take_strided(prims.stop_gradient(base) if cut else base, shape, strides, offset)

        self.tensors.add_view(result, chain[-1], take, cut).read()

    def _change_layout(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        """`t_()` and its like: from now on the same tensor object is a view of what it was."""
        tensor, packet, name = args[0], op.overloadpacket, torch_internals.operator_name(op)[1]
        found = self.tensors.inputs.get(id(tensor))
        if found is not None or packet is aten.resize_:
            pin_sizes((args, kwargs, self.tensors.read(tensor)))
            args, kwargs = map_symbolic(hint, (args, kwargs))
        if packet is aten.resize_ and tuple(args[1]) == tensor.shape and not kwargs:
            return tensor
        if packet is aten.resize_ and tensor.numel() == 0 and found is None:  # It has no contents yet.
            self._run(op, args, kwargs)
            sym, sizes = symbol_for(aten.empty_strided.default), (tuple(tensor.shape), tensor.stride())
            options = {"dtype": tensor.dtype, "device": tensor.device}
            self.tensors.add(tensor, sym.emit(sizes, options, Proxy.describing(tensor)))
            self.operands.clear()
            return tensor
        if found is not None and (packet not in facts.LAYOUT_CHANGES or tensor.requires_grad):
            raise Untraceable(f"it calls {name} on {found.node.path}", "Use the out-of-place form")
        if packet not in (*facts.LAYOUT_CHANGES, aten.as_strided_):
            raise Untraceable(f"it calls {name}, which changes a tensor's memory", "Make a new tensor")
        view = self._view(torch_internals.out_of_place_overload(op), args, kwargs, True)
        self.tensors.refs[tensor] = self.tensors.ref(view)
        self.operands.clear()
        if found is not None:
            found.layout_changes.append((op, args[1:], kwargs))
        return self._run(op, args, kwargs)

    def _write(self, op: Any, args: Any, kwargs: Any, operands: Any, options: Any, grad_enabled: bool) -> Any:
        places = really_written(op, facts.written_places(op, args), kwargs)
        plain = are_plain(tensors_in((args, kwargs)))
        written = [argument_at(args, kwargs, place) for place in places]
        targets, declared = tensors_in(written), op.overloadpacket not in facts.UNTRACKED_WRITERS
        shapes = [target.shape for target in targets]
        for target in targets:
            self.tensors.prepare_write(target, check_saved=declared)
        result = self._run(op, args, kwargs)
        fresh = [t for t in tensors_in(result) if not is_among(t, targets)]
        output, values, is_resized = None, None, shapes != [target.shape for target in targets]
        if plain and op in _BATCH_NORMS:
            output, values = decompose_batch_norm(operands, result, targets)
        elif plain and not (fresh or is_resized):
            values = decompose_write(op, operands, options, places)
        if values is None:
            output = map_leaves(Tensor, lambda t: Proxy.describing(t) if is_among(t, fresh) else None, result)
            if fresh or is_resized or isinstance(places[0], str):  # An out= may be resized.
                pin_sizes((operands, options))
                copies = map_leaves(Tensor, Proxy.describing, tuple(written))
            else:
                before = tuple(argument_at(operands, options, place) for place in places)
                copies = map_proxies(Proxy.twin, before)
            on_copies(op, places).emit(operands, options, (output, copies))
            values = proxies_in(copies)
            if torch.Tag.dynamic_output_shape in op.tags:
                raise Untraceable(f"{op} resizes its out= argument by its data", "Use its return value")
        self._adopt(fresh, output, targets, (operands, options))
        carries = any(proxy.requires_grad for proxy in proxies_in((operands, options)))
        for target, value, shape in zip(targets, values, shapes):
            value = prims.stop_gradient(value) if carries and not declared else value
            value.requires_grad = carries and declared and is_differentiable(value.dtype)
            self._store(target, value, shape, grad_enabled)
        self.operands.clear()
        return result

    def _store(self, target: Tensor, value: Proxy, old_shape: Any, grad_enabled: bool) -> None:
        ref = self.tensors.ref(target)
        if ref.read().requires_grad and not (target.requires_grad or value.requires_grad):
            grad_enabled = False  # It was detached inside a torch function, such as `embedding`.
        if target.shape == old_shape:
            ref.write(value, grad_enabled)
        elif ref.buffer.input is None and 0 in old_shape:
            self.tensors.add(target, value)
        else:
            raise Untraceable("an out= argument has to be resized", "Give it the shape of the result")


def is_among(tensor: Tensor, others: Iterable[Any]) -> bool:
    return id(tensor) in map(id, others)


def _has_numbers(result: Any) -> bool:
    return any(isinstance(x, (int, float, complex)) for x in (result if type(result) is tuple else (result,)))


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())


def _is_same_call(exact: tuple[Any, Any, Any], op: Any, args: Any, kwargs: Any) -> bool:
    """On the way down, a lazy conjugate or negation is resolved, and a custom operator may do anything."""
    if op is not exact[0]:
        return False
    same_tensors = [*map(id, tensors_in(exact[1:]))] == [*map(id, tensors_in((args, kwargs)))]
    numbers = zip(numbers_in(exact[1]), numbers_in(args))
    return same_tensors and (op.namespace == "aten" or all(hint(a) == b for a, b in numbers))


def _as_expected(expected: Any, result: Any) -> Any:
    """The results that a rule expects, in the layouts that were seen. None if the rule is wrong."""
    promised, tensors = proxies_in(expected), tensors_in(result)
    proxies = [like_observed(*pair) for pair in zip(promised, tensors)]
    if len(promised) != len(tensors) or any(proxy is None for proxy in proxies):
        return None
    return map_leaves(Tensor, lambda _: proxies.pop(0), result)


def _constant_for(tensor: Tensor) -> Proxy:
    if tensor.numel() == 1 and tensor.dtype in STORED:
        return prims.full(tuple(tensor.shape), tensor.item(), tensor.dtype, tensor.device)
    copy = tensor.detach().clone()
    return boundary.constant.emit((copy,), {}, Proxy.describing(copy))
