"""All that a call leaves behind, as a flat table, so that a rehearsal and a compiled call can be compared."""

import collections
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from tracecomp.ir.sizes import hint, is_symbolic
from tracecomp.tracer.watching import kinds, objects
from tracecomp.tracer.watching.found import Found
from tracecomp.tracer.watching.objects import MISSING, is_a
from tracecomp.tracer.watching.substitutes import original_of

Parts = list[tuple[str, Any]]


class Observation:
    """Holds the objects that a rehearsal could reach, and describes them as they are at that moment."""

    def __init__(self, reached: Iterable[Found]) -> None:
        self._old = {found: list(found.stores) for found in reached}  # The rehearsal will let go of those.

    def describe(
        self,
        result: Any,
        original: Callable[[Any], Any] = lambda tensor: tensor,
        stand_in: Callable[[Any], Any] = lambda tensor: tensor,
    ) -> dict[str, Any]:
        """By path: an atom, a copy of a tensor, or a text that says which object is there."""
        table: dict[str, Any] = {}
        pending = collections.deque([("the result", result)])
        for found, spaces in self._old.items():
            parts = [] if found.items is None else _items(found.value)
            for space in spaces:
                values = space.before | space.changes()
                parts += [(f".{getattr(key, '__name__', key)}", value) for key, value in values.items()]
            pending += [(found.path + step, part) for step, part in parts]
        named = {id(found.value): (found.path, found.value) for found in self._old}
        while pending:
            path, value = pending.popleft()
            value = original(value) if is_a(value, torch.Tensor) else value
            value = hint(value) if is_symbolic(value) else original_of(value)
            if not is_a(value, tuple) and (objects.is_atom(value) or value is MISSING):
                table[path] = value
            elif id(value) in named and not is_a(value, tuple):
                table[path] = f"<{named[id(value)][0]}>"
            else:
                if kinds.has_structure(value):
                    named[id(value)] = path, value
                is_tensor = is_a(value, torch.Tensor)
                table[path] = _copy(value) if is_tensor else f"<a new {type(value).__name__}>"
                pending += [(path + step, part) for step, part in _parts_of_new(value)]
        for found in self._old:
            is_tensor = type(found.value) in (torch.Tensor, torch.nn.Parameter)
            if is_tensor and found.value.layout is torch.strided:
                table[f"the data of {found.path}"] = _copy(stand_in(found.value)).detach()
        return table


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _items(container: Any) -> Parts:
    items = tuple(container) if is_a(container, tuple) else objects.items_of(container)
    if is_a(container, set):  # Their order follows from their history.
        return [("", sorted(map(repr, filter(objects.is_atom, items))))]
    if is_a(container, dict):
        keys = [repr(key) if objects.is_atom(key) else f"key {at}" for at, key in enumerate(items[::2])]
        return [("'s keys", ", ".join(keys)), *((f"[{key}]", item) for key, item in zip(keys, items[1::2]))]
    return [("'s length", len(items)), *((f"[{at}]", item) for at, item in enumerate(items))]


def _parts_of_new(value: Any) -> Parts:
    if is_a(value, (RemovableHandle, types.CellType)) or not kinds.has_structure(value):
        return []  # A handle has a serial number.
    parts = _items(value) if is_a(value, tuple) or objects.container_base(type(value)) else []
    fields = objects.DescriptorFields(value)
    slots = {name: fields.get(slot) for name, slot in objects.slots_of(type(value)).items()}
    members = slots | (objects.instance_dict(value) or {})
    return parts + [(f".{name}", part) for name, part in members.items()]
