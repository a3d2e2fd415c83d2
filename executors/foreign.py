"""Stands between a trace and the functions of users' executors, whose mistakes would corrupt memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir import BoundSymbol, InvalidTrace, Proxy, layout, map_proxies, proxies_in
from tracecomp.ir.proxy import tensors_in
from tracecomp.ir.sizes import in_running_call
from tracecomp.ops import prims

_NOTE = "tracecomp: this was raised by "


def is_foreign(owner: object) -> bool:
    """Whether an executor or a transform runs code that tracecomp did not write."""
    return not type(owner).__module__.startswith("tracecomp.") or getattr(owner, "runs_user_code", False)


def is_users_mistake(error: Exception) -> bool:
    """Running the call eagerly instead would hide it."""
    notes = getattr(error, "__notes__", ())
    return isinstance(error, InvalidTrace) or any(note.startswith(_NOTE) for note in notes)


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """For users' code that builds a trace."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, InvalidTrace) else f"{type(error).__name__}: "
        raise InvalidTrace(f"in {culprit}: {kind}{error}") from error


def checked(bsym: BoundSymbol) -> Callable[..., Any]:
    """The function of `bsym`, made to return what the proxies declare, in memory of its own."""
    fn, structure = bsym.sym.fn, bsym.all_output or bsym.output
    culprit = f"{bsym.sym.name}, of the {bsym.sym.executor.name} executor"
    declared, may_alias = proxies_in(structure), bsym.sym.aliases

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            result = fn(*args, **kwargs)
        except Exception as error:
            error.add_note(_NOTE + culprit)  # Its type stays, since bad data may have caused it.
            raise
        tensors = tensors_in(result)
        if len(tensors) != len(declared):
            found = f"{len(tensors)} tensors" if tensors else f"a {type(result).__name__}"
            raise InvalidTrace(f"{culprit}, must return {len(declared)} tensors, but returned {found}")
        taken = set() if may_alias else set(map(torch_internals.storage_id, tensors_in((args, kwargs))))
        results = {p: _conform(tensor, p, taken, culprit) for tensor, p in zip(tensors, declared)}
        return map_proxies(results.__getitem__, structure)

    return run


def _conform(tensor: Tensor, proxy: Proxy, taken: set[int], culprit: str) -> Tensor:
    shape, strides = in_running_call((proxy.shape, proxy.strides))
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, proxy.dtype, proxy.device):
        found = f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
        raise InvalidTrace(f"{culprit}, must return {proxy.type_text()}, but returned {found}")
    storage = torch_internals.storage_id(tensor)
    plain = torch_internals.has_plain_memory(tensor) and not tensor.is_conj()
    if storage in taken or not plain or not layout.same_layout(shape, strides, tensor.stride()):
        return prims.run_copy(tensor, strides)
    taken.add(storage)
    # Autograd must not take an output for a view.
    return tensor if tensor.requires_grad and torch.is_grad_enabled() else tensor.detach()
