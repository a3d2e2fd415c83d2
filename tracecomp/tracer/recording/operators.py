"""Runs each operator for real, and emits what it did."""

import collections
import functools
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import Effect, Proxy, layout, map_proxies, proxies_in
from tracecomp.ir.proxy import map_leaves, tensors_in
from tracecomp.ir.sizes import is_symbolic, map_symbolic, pin
from tracecomp.ops import boundary, prims
from tracecomp.ops.aten import ShapeRuleMismatch, aten, symbol_for
from tracecomp.ops.dtypes import STORED, is_differentiable
from tracecomp.ops.functional import Place, argument_at, decompose_write, on_copies, really_written
from tracecomp.ops.normalization import decompose_batch_norm
from tracecomp.tracer.dynamic import like_observed
from tracecomp.tracer.errors import Raised, Untraceable
from tracecomp.tracer.recording import data_sizes
from tracecomp.tracer.recording.memory import Piece, Ref
from tracecomp.tracer.recording.size_arguments import SizeArguments
from tracecomp.tracer.recording.tensors import TensorTable, check_supported

# Their schemas do not say that, in training, they update the running statistics.
_HIDDEN_WRITERS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
# Autograd neither counts these operators' writes as new versions, nor gives what they write a history.
_UNTRACKED_WRITERS = (
    *(*_HIDDEN_WRITERS, "batch_norm_update_stats"),
    *("_native_batch_norm_legit", "_batch_norm_with_update", "rrelu_with_noise"),
)
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)  # cuDNN adds scratch memory
# The numbers among their results follow from shapes alone, so they need no guard.
_RETURN_LENGTHS = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_LAYOUT_CHANGES = ("t_", "transpose_", "squeeze_", "unsqueeze_", "detach_")


def written_places(op: Any, args: Any) -> tuple[Place, ...]:
    name = torch_internals.operator_name(op)[1]
    if name in _HIDDEN_WRITERS and args[5] and args[3] is not None:
        return (3, 4)
    if name == "batch_norm_update_stats" and args[1] is not None:
        return (1, 2)
    return torch_internals.written_arguments(op)


def _dependent_rows(op: Any, args: Any) -> list[Any]:
    """If `op` writes to a list and one entry's write could reach another: its arguments, entry by entry."""
    if op.namespace != "aten" or 0 not in torch_internals.written_arguments(op) or type(args[0]) is not list:
        return []
    rows = [[arg[at : at + 1] if type(arg) is list else arg for arg in args] for at in range(len(args[0]))]
    users = collections.Counter(
        key for row in rows for key in set(map(torch_internals.storage_id, tensors_in(row)))
    )
    return rows if any(users[torch_internals.storage_id(target)] > 1 for target in args[0]) else []


def run_operator(op: Any, args: Any, kwargs: Any) -> Any:
    try:
        return op(*args, **kwargs)
    except Exception as error:
        raise Raised(f"{op} raised {type(error).__name__}", "Check its arguments beforehand") from None


class OperatorRecorder:
    def __init__(self, tensors: TensorTable) -> None:
        self.tensors = tensors
        self.generators: dict[torch.Generator, Tensor] = {}  # with their states from before the call
        self.where = ""  # the user's line
        self.cut = ""  # set while the user's call is `detach` or `.data`
        self.operands: dict[int, Proxy] = {}  # of the user's call, by tensor id
        self.consumed: set[int] = set()
        self.symbolic: SizeArguments | None = None  # set while the user's call has symbolic sizes

    def record(self, op: Any, args: Any, kwargs: Any, grad_enabled: bool) -> Any:
        given = tensors_in((args, kwargs))
        self.consumed.update(map(id, given))
        self.note_generators((*args, *kwargs.values()))
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        if torch.Tag.inplace_view in op.tags:
            return self._change_layout(op, args, kwargs)
        if op.is_view or op is aten._unsafe_view.default or "unsafe_split" in op.__name__:
            return self._view(op, args, kwargs, grad_enabled)
        if rows := _dependent_rows(op, args):
            for row in rows:
                self.record(op, row, kwargs, grad_enabled)
            return None
        operands, options = map_leaves(Tensor, lambda t: self._operand(t, grad_enabled), (args, kwargs))
        operands, options = self._lift(op, operands, options)
        plain = not any(tensor.is_neg() or tensor.is_conj() for tensor in given)
        if places := written_places(op, args):
            places = really_written(op, places, kwargs)
            return self._write(op, places, args, kwargs, operands, options, grad_enabled, plain)
        result = run_operator(op, args, kwargs)
        if op is aten._local_scalar_dense.default:
            self.guard_value(operands[0], args[0])
        elif op not in _RETURN_LENGTHS and any(
            isinstance(x, (int, float, complex)) for x in (result if type(result) is tuple else (result,))
        ):
            self._guard_result(op, operands, options, result)
        else:
            self._adopt(result, self._emit(op, operands, options, result, plain), given, (operands, options))
            if op is aten.clone.default and not plain:  # Torch resolves a lazy conjugate or negation so.
                self.tensors.ref(result).hides_history = True
        return result

    def _lift(self, op: Any, operands: Any, options: Any) -> tuple[Any, Any]:
        return (operands, options) if self.symbolic is None else self.symbolic.lift(op, operands, options)

    def _pin_sizes(self) -> None:
        if self.symbolic is not None:
            self.symbolic.pin_all()

    def _describe(self, sym: Any, operands: Any, options: Any, result: Any) -> Any:
        """Proxies for what an opaque operator returned. Without a shape rule, its sizes have to be static."""
        if self.symbolic is not None and sym.meta is not None:
            expected, tensors = proxies_in(sym.meta(*operands, **options)), tensors_in(result)
            proxies = [like_observed(*pair) for pair in zip(expected, tensors)]
            if len(expected) == len(tensors) and all(proxy is not None for proxy in proxies):
                return map_leaves(Tensor, lambda _: proxies.pop(0), result)
        if tensors_in(result):
            self._pin_sizes()
        return map_leaves(Tensor, Proxy.describing, result)

    def _emit_sized_by_data(self, op: Any, operands: Any, options: Any, result: Any) -> Any:
        variables = self.tensors.snapshot.variables
        found = data_sizes.shape_with_count(op, operands, result)
        count = found and variables.size_from_data(result.shape[found[1]], self.where)
        if found and is_symbolic(count):
            shape = [count if dim == found[1] else size for dim, size in enumerate(found[0])]
            output = like_observed(operands[0].like(shape), result)
            if output is not None:
                return data_sizes.counting(op, count, found[1]).emit(operands, options, output)
        self._pin_sizes()
        output = map_leaves(Tensor, Proxy.describing, result)
        return boundary.data_dependent(op).emit((self.where, _shapes(result), *operands), options, output)

    def note_generators(self, values: Any) -> None:
        for value in values:
            if isinstance(value, torch.Generator) and value not in self.generators:
                self.generators[value] = value.get_state()

    def guard_value(self, proxy: Proxy, tensor: Tensor) -> None:
        with torch_internals.dispatch_modes_disabled():
            prims.guard(proxy, repr(tensor.tolist()), self.where)

    def _operand(self, tensor: Tensor, grad_enabled: bool) -> Proxy:
        known = self.operands.get(id(tensor))
        return self.tensors.operand(tensor, grad_enabled) if known is None else known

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
                raise Untraceable(
                    f"tracecomp has a wrong shape rule: {error}", "Please report this"
                ) from None
            if output is not NotImplemented:
                return output
        if _shape_depends_on_data(op, operands, options):
            return self._emit_sized_by_data(op, operands, options, result)
        output = self._describe(sym, operands, options, result)
        output = sym.emit(operands, options, output, effects=Effect.NONE if sym.meta else Effect.RAISES)
        if results and not sym.meta and torch_internals.operator_name(op)[0] != "aten":
            boundary.check_shapes.emit((op, self.where, _shapes(result), proxies_in(output)), {}, None)
        return output

    def _adopt(self, result: Any, output: Any, given: list[Tensor], operands: Any) -> None:
        """Enters the new tensors that an operator returned."""
        carries = any(proxy.requires_grad for proxy in proxies_in(operands))
        used = {torch_internals.storage_id(tensor) for tensor in given}
        for tensor, proxy in zip(tensors_in(result), proxies_in(output), strict=True):
            if any(tensor is other for other in given):
                continue  # An in-place operator returns what it wrote to.
            if torch_internals.storage_id(tensor) in used:
                raise Untraceable("an operator returns shared memory without declaring it")
            used.add(torch_internals.storage_id(tensor))
            proxy.requires_grad = carries and is_differentiable(proxy.dtype)
            self.tensors.add(tensor, proxy)

    def _guard_result(self, op: Any, operands: Any, options: Any, result: Any) -> None:
        """An operator that returns Python numbers, such as `equal`."""
        if tensors_in(result):
            raise Untraceable(f"{op} returns both tensors and numbers")
        boundary.guard_result.emit((op, repr(result), self.where, *operands), options, None)

    def _constant(self, tensor: Tensor) -> Tensor:
        if self.tensors.find(tensor) is not None:
            return tensor
        check_supported(tensor, "a constant")
        if tensor.numel() == 1 and tensor.dtype in STORED:
            proxy = prims.full(tuple(tensor.shape), tensor.item(), tensor.dtype, tensor.device)
        else:
            proxy = boundary.constant.emit((tensor.clone(),), {}, Proxy.describing(tensor.clone()))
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
        result, parent = run_operator(op, args, kwargs), self.tensors.ref(base)
        if op is aten.detach.default:  # Autograd also detaches for its own ends, and then restores history.
            self.tensors.add_view(result, parent, prims.stop_gradient if self.cut else None, self.cut)
            self.tensors.ref(result).read()
            return result
        source = self._operand(base, grad_enabled)
        cut = "detach" if source is not parent.read() else ""
        (source, *rest), kwargs = self._lift(op, (source, *rest), kwargs)
        if op is aten.as_strided.default:
            self._pin_sizes()
            map_symbolic(pin, (parent.buffer.value.shape, parent.buffer.value.strides))
            self._strided_view(result, parent, cut, explicit_offset=len(args) > 3 and args[3] is not None)
            return result
        plain = not (base.is_neg() or base.is_conj())
        output = self._emit(op, (source, *rest), kwargs, result, plain)
        likes, split = map_leaves(Tensor, _metadata, result), object()
        for place, (tensor, proxy) in enumerate(zip(tensors_in(result), proxies_in(output), strict=True)):
            take = functools.partial(self._take_again, op, rest, kwargs, likes, plain, place, bool(cut))
            ref = self.tensors.add_view(tensor, parent, take, cut)
            ref.proxy, ref.version = proxy, parent.buffer.version
            if "unsafe_split" in op.__name__ and parent.piece is None:
                ref.piece = Piece(split, place)
            proxy.requires_grad = source.requires_grad and is_differentiable(proxy.dtype)
        return result

    def _take_again(
        self, op: Any, rest: Any, kwargs: Any, likes: Any, plain: bool, place: int, cut: bool, parent: Proxy
    ) -> Proxy:
        sym, operands = symbol_for(op), (prims.stop_gradient(parent) if cut else parent, *rest)
        output = sym.decompose(operands, kwargs) if plain else NotImplemented
        if output is NotImplemented:
            output = sym.emit(operands, kwargs, map_leaves(functools.partial, lambda make: make(), likes))
        return proxies_in(output)[place]

    def _strided_view(self, result: Tensor, parent: Ref, cut: str, explicit_offset: bool) -> None:
        """It can reach outside its operand, so it is taken from the whole buffer."""
        chain, buffer = parent.chain(), parent.buffer
        whole, shape, strides = buffer.value, tuple(result.shape), result.stride()
        offset = int(result.storage_offset()) - buffer.offset
        inside = offset >= 0 and offset + layout.extent(shape, strides) <= whole.numel()
        same_view = (shape, strides, offset) == (whole.shape, whole.strides, 0)
        if whole.dtype is not result.dtype or not (
            same_view or (inside and layout.is_dense(whole.shape, whole.strides))
        ):
            raise Untraceable("as_strided reaches memory outside the tensor that the function was given")
        if buffer.input is not None and explicit_offset:
            buffer.input.offset_matters = True
        cut = next((ref.cut for ref in chain if ref.cut), cut)

        def take(base: Proxy) -> Proxy:
            return boundary.take_strided(prims.stop_gradient(base) if cut else base, shape, strides, offset)

        self.tensors.add_view(result, chain[-1], take, cut).read()

    def _change_layout(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        """`t_()` and its like: from now on the same tensor object is a view of what it was."""
        tensor, name = args[0], torch_internals.operator_name(op)[1]
        found = self.tensors.inputs.get(id(tensor))
        if name == "resize_" and tuple(args[1]) == tensor.shape and not kwargs:
            return tensor
        if name == "resize_" and tensor.numel() == 0 and found is None:
            return self._adopt_resized(run_operator(op, args, kwargs))
        if found is not None and (name not in _LAYOUT_CHANGES or tensor.requires_grad):
            raise Untraceable(f"it calls {name} on {found.node.path}", "Use the out-of-place form")
        if name not in (*_LAYOUT_CHANGES, "as_strided_"):
            raise Untraceable(f"it calls {name}, which changes a tensor's memory", "Make a new tensor")
        view = self._view(torch_internals.out_of_place_overload(op), args, kwargs, True)
        self.tensors.refs[tensor] = self.tensors.ref(view)
        self.operands.clear()
        if found is not None:
            self._pin_sizes()
            found.layout_changes.append((op, args[1:], kwargs))
        return run_operator(op, args, kwargs)

    def _adopt_resized(self, tensor: Tensor) -> Tensor:
        """An empty tensor that has grown has no contents yet."""
        sym = symbol_for(aten.empty_strided.default)
        options = {"dtype": tensor.dtype, "device": tensor.device}
        self.tensors.add(
            tensor, sym.emit((tuple(tensor.shape), tensor.stride()), options, Proxy.describing(tensor))
        )
        self.operands.clear()
        return tensor

    def _write(
        self,
        op: Any,
        places: tuple[Place, ...],
        args: Any,
        kwargs: Any,
        operands: Any,
        options: Any,
        grad_enabled: bool,
        plain: bool,
    ) -> Any:
        written = [argument_at(args, kwargs, place) for place in places]
        targets, declared = (
            tensors_in(written),
            torch_internals.operator_name(op)[1] not in _UNTRACKED_WRITERS,
        )
        shapes = _shapes(targets)
        for target in targets:
            self.tensors.prepare_write(target, check_saved=declared)
        result = run_operator(op, args, kwargs)
        fresh = [t for t in tensors_in(result) if not any(t is target for target in targets)]
        output, values = None, None
        if plain and op in _BATCH_NORMS:
            output, values = decompose_batch_norm(operands, result, targets)
        elif plain and not fresh and shapes == _shapes(targets):
            values = decompose_write(op, operands, options, places)
        if values is None:
            output = map_leaves(
                Tensor, lambda t: Proxy.describing(t) if any(t is f for f in fresh) else None, result
            )
            if fresh or shapes != _shapes(targets):
                self._pin_sizes()
                copies = map_leaves(Tensor, Proxy.describing, tuple(written))
            else:
                before = tuple(argument_at(operands, options, place) for place in places)
                copies = map_proxies(lambda proxy: proxy.like(strides=proxy.strides), before)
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


BORROWED = "a tensor that shares memory with a numpy array"


def _metadata(tensor: Tensor) -> functools.partial[Proxy]:
    return functools.partial(Proxy, tensor.shape, tensor.dtype, tensor.device, tensor.stride())


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors_in(tree)]


def _shape_depends_on_data(op: Any, operands: Any, options: Any) -> bool:
    if torch.Tag.dynamic_output_shape not in op.tags:
        return op is aten._pack_padded_sequence.default  # It lacks the tag.
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in proxies_in(operands[1]))
    return options.get("output_size") is None
