"""`print`, logging and warnings: the rehearsal keeps them back, and the epilogue gives them on every call."""

import builtins
import functools
import logging
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tracecomp import torch_internals
from tracecomp.ir.sizes import Symbolic, is_symbolic
from tracecomp.tracer.errors import Raised, Untraceable
from tracecomp.tracer.knowledge.origins import Origin, origin_of_namespace
from tracecomp.tracer.knowledge.table import Call, Replaced, know, present
from tracecomp.tracer.watching import kinds, objects, texts
from tracecomp.tracer.watching.epilogue import Replay
from tracecomp.tracer.watching.substitutes import refuse
from tracecomp.tracer.watching.watcher import Watcher

_CALLER = 2  # the depth of the frame that has called a substitute
_LOGGER_QUESTIONS = ("isEnabledFor", "getEffectiveLevel")
_LOGGER_EDITS = ("setLevel", "addHandler", "removeHandler")
_FORMATTERS: dict[type, tuple[str, ...]] = {
    Symbolic: ("__format__", "__repr__", "__str__"),
    Tensor: ("__format__", "__repr__"),
    torch.nn.Parameter: ("__repr__",),
}


def listen(watcher: Watcher) -> None:
    """C code and `logging` call these methods, so the snapshot would not come to them."""
    watcher.snapshot.substitute_methods(logging.Logger, ("handle", *_LOGGER_QUESTIONS, *_LOGGER_EDITS))
    for cls, names in _FORMATTERS.items():
        watcher.snapshot.substitute_methods(cls, names)


def _is_given_now(watcher: Watcher, *parts: Any) -> bool:
    """What runs as a module is imported, or as a cache is filled, will not run again."""
    if watcher.muted is None and not watcher.open_caches:
        watcher.check_runs_once("writes a message")
        return False
    if any(map(watcher.texts.is_in, parts)):
        watcher.give_up(Untraceable("it writes a changing value into a message that is given only once"))
    return True


# Values in messages


def _format(watcher: Watcher, method: Any, value: Any, *spec: str) -> str:
    frame, name = sys._getframe(_CALLER), method.__name__
    with watcher.paused():
        asker = None if frame.f_code is texts.spell.__code__ else frame
        is_repeated = watcher.muted is None and not watcher.open_caches and watcher.names_seen is None
        if is_repeated and (asker is None or name == "__format__" or texts.makes_text(asker)):
            function = {"__format__": format, "__repr__": repr, "__str__": str}[name]
            if text := watcher.texts.placeholder(asker, Replay(function, (_as_now(watcher, value), *spec))):
                return text
        if type(value) is Tensor and name == "__format__" and not value.ndim:
            return format(value.item(), *spec)
        return method(value, *spec)


def _as_now(watcher: Watcher, value: Any) -> Any:
    """What the epilogue can show in place of `value`, which may yet change. MISSING if there is none."""
    kind = type(value)
    if kind is str:
        return watcher.texts.filled(value)
    if is_symbolic(value) or (kind is not tuple and objects.is_atom(value)):
        return value
    if kind is Tensor or kind is torch.nn.Parameter:
        with torch_internals.function_modes_disabled():
            is_old = watcher.snapshot.node_of(value) is not None
            history = value.grad_fn and (value if is_old else type(value.grad_fn).__name__)
        return Replay(_lookalike, (value.detach().clone(), kind, value.requires_grad, history))
    if kind not in (tuple, list, dict, torch.Size):
        return objects.MISSING
    items = tuple(_as_now(watcher, item) for item in (value.items() if kind is dict else value))
    return objects.MISSING if any(item is objects.MISSING for item in items) else Replay(kind, (items,))


def _lookalike(values: Tensor, kind: type, requires_grad: bool, history: Any) -> Tensor:
    """A tensor's text names its `grad_fn`. `history` is that name, or else an argument that has it."""
    if isinstance(history, Tensor):
        history = type(history.grad_fn).__name__
    if not requires_grad and kind is Tensor:
        return values
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.nn.Parameter(values.clone(), requires_grad)
        if history is not None:
            leaf = _Identity.apply(leaf)
            type(leaf.grad_fn).__name__ = history
    return leaf if history is not None or kind is not Tensor else leaf.detach().requires_grad_()


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()


def _spelt(watcher: Watcher, value: Any, args: Any = ()) -> Any:
    """Its `__str__` runs as a part of the program. One that is written in C may read any attribute."""
    with watcher.paused():
        watcher.snapshot.open_whole((value, *args), None)
    return watcher.texts.filled(texts.spell(value, args))


# print


def _print(watcher: Watcher, original: Any, /, *values: Any, **options: Any) -> None:
    if _is_given_now(watcher, *values):
        return original(*values, **options)
    with watcher.paused():
        watcher.texts.note_message(sys._getframe(_CALLER))
        if options.get("file") is None and sys.stdout is not watcher.stdout:
            options["file"] = sys.stdout
        file = options.get("file")
        if file is not None and not (kinds.is_output(file) and watcher.snapshot.node_of(file)):
            raise Untraceable(f"it prints to a {type(file).__name__} that the call may read, or has made")
        original(**{**options, "end": "", "flush": False})  # for its checks
        named = tuple((name, v if v is file else _as_now(watcher, v)) for name, v in options.items())
    parts = tuple(_spelt(watcher, value) for value in values)
    watcher.add_message(_print_again, parts, named)


def _print_again(parts: tuple[str, ...], options: Any) -> None:
    builtins.print(*parts, **dict(options))


def _assert(watcher: Watcher, _original: Any, /, condition: Any, message: Any) -> None:
    """The message of an assertion that holds is never shown, so what it spells out may change."""
    if not condition:
        watcher.give_up(Raised("one of its assertions fails", "Check the inputs"))
    with watcher.paused():
        watcher.texts.note_message(sys._getframe(_CALLER))


# logging


def _is_from_logging(watcher: Watcher) -> bool:
    return watcher.muted is None or watcher.muted.f_globals is vars(logging)


def _ask_logger(watcher: Watcher, question: Any, *args: Any) -> Any:
    with watcher.paused():
        answer, ask = question(*args), functools.partial(question, *args)
        if _is_from_logging(watcher) and not watcher.open_caches:
            if watcher.muted is not None and watcher.muted.f_back is not None:
                watcher.texts.note_message(watcher.muted.f_back)
            watcher.snapshot.guard_call(ask, answer, f"the level of the logger {args[0].name!r}")
    return answer


def _log(watcher: Watcher, handle: Any, logger: logging.Logger, record: logging.LogRecord) -> None:
    muted, watcher.muted = watcher.muted, None if _is_from_logging(watcher) else watcher.muted
    try:
        if not _is_given_now(watcher, record.msg, record.args):
            again = functools.partial(_log_again, logger)
            return watcher.add_message(again, *_parts_of(watcher, logger, record))
    finally:
        watcher.muted = muted
    handle(logger, record)


def _parts_of(watcher: Watcher, logger: logging.Logger, record: logging.LogRecord) -> tuple[Any, ...]:
    with watcher.paused():
        message = _as_now(watcher, (record.msg, record.args))
        usual = vars(logger.makeRecord("", 0, "", 0, "", (), None))
        extra = _as_now(watcher, {key: value for key, value in vars(record).items() if key not in usual})
        if record.exc_info or record.stack_info or extra is objects.MISSING:
            raise Untraceable("it logs a traceback, or has objects among its `extra` values")
    if message is objects.MISSING:
        message = _spelt(watcher, record.msg, record.args), ()
    return (record.name, record.levelno, record.pathname, record.lineno), message, record.funcName, extra


def _log_again(logger: Any, place: Any, message: Any, function: str, extra: dict[str, Any]) -> None:
    text, args = message
    args = (args,) if type(args) is dict else args
    logger.handle(logger.makeRecord(*place, text, args, None, function, extra))


# warnings


def _warn(
    watcher: Watcher, warn: Any, message: Any, category: Any = None, stacklevel: int = 1, **more: Any
) -> None:
    frame = sys._getframe(_CALLER)
    if _is_given_now(watcher, message):
        return warn(message, category, max(1, stacklevel) + 2, **more)
    category = type(message) if isinstance(message, Warning) else category or UserWarning
    text = texts.spell(message)
    with watcher.paused():
        watcher.texts.note_message(frame)
        if not issubclass(category, Warning) or any(more.values()):
            raise Untraceable("it calls warnings.warn with more than a message, a category and a stack level")
        known_text = None if watcher.texts.is_in(text) else text
        if warnings.filters is not watcher.warning_filters:
            return _check_ignored(watcher, known_text, category)
        raises = functools.partial(_may_raise, known_text, category)
        if raises():
            raise Raised(f"a filter turns its {category.__name__} into an error", "Change the filter")
        watcher.snapshot.guard_call(raises, False, "the filters for warnings")
        callers = list(_programs_frames(frame, watcher.base))
        level = max(1, stacklevel) - 1
        place = _place_of(callers[level]) if level < len(callers) else level - len(callers)
        made = Replay(category, (watcher.texts.filled(text),))
        if isinstance(message, Warning) and (args := _as_now(watcher, message.args)) is not objects.MISSING:
            made = Replay(category, args.args[0])
        watcher.add_message(functools.partial(_warn_again, place), made)


def _programs_frames(frame: FrameType | None, stop: FrameType | None = None) -> Iterator[FrameType]:
    while frame is not None and frame is not stop:
        if origin_of_namespace(frame.f_globals) is not Origin.OURS:
            yield frame
        frame = frame.f_back


def _place_of(frame: FrameType) -> tuple[str, int, dict[str, Any]]:
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals


def _warn_again(place: Any, warning: Warning) -> None:
    """`place` is a line of the function's, or else the number of its caller."""
    if type(place) is int:
        callers = list(_programs_frames(sys._getframe(2)))
        place = _place_of(callers[min(place, len(callers) - 1)])
    file, line, namespace = place
    module, registry = namespace.get("__name__", "<string>"), namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(warning, type(warning), file, line, module, registry)


def _filters_for(text: str | None, category: type) -> Iterator[Any]:
    """Those that may apply, up to the first that surely does."""
    for entry in warnings.filters:
        _, pattern, kind, module, line = entry
        if issubclass(category, kind) and (pattern is None or text is None or pattern.match(text)):
            yield entry
            if (pattern is None or text is not None) and module is None and not line:
                return


def _may_raise(text: str | None, category: type) -> bool:
    return any(entry[0] == "error" for entry in _filters_for(text, category))


def _check_ignored(watcher: Watcher, text: str | None, category: type) -> None:
    """The epilogue runs outside the call's `catch_warnings`."""
    outer, entries = set(map(id, watcher.warning_filters)), list(_filters_for(text, category))
    if not entries or any(entry[0] != "ignore" or id(entry) in outer for entry in entries):
        raise Untraceable("it warns inside a catch_warnings block that does not ignore the warning")


def _change_filters(watcher: Watcher, change: Any, /, *args: Any, **kwargs: Any) -> None:
    if warnings.filters is watcher.warning_filters and watcher.muted is None:
        watcher.give_up(Untraceable("it changes the filters for warnings", "Use warnings.catch_warnings"))
    with watcher.paused():
        change(*args, **kwargs)


know(Replaced(_format), *(vars(cls)[name] for cls, names in _FORMATTERS.items() for name in names))
know(Replaced(_print), print)
know(Replaced(_assert), torch_internals.assert_with_message)
know(Replaced(_log), logging.Logger.handle)
know(Replaced(_ask_logger), *present(logging.Logger, *_LOGGER_QUESTIONS))
know(Replaced(refuse), *present(logging.Logger, *_LOGGER_EDITS), logging.disable, logging.basicConfig)
know(Replaced(_warn), warnings.warn)
know(Replaced(_change_filters), warnings.simplefilter, warnings.filterwarnings, warnings.resetwarnings)
know(Call.SEEN, *present(warnings, "_filters_mutated"))
