"""A profile hook that follows the rehearsal's Python: what it can read, and what it must not do."""

import dataclasses
import inspect
import logging
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NoReturn, Protocol

import torch
from torch.autograd.function import FunctionCtx

from tracecomp import torch_internals
from tracecomp.ir import SourceLine
from tracecomp.tracer.errors import Raised, Untraceable
from tracecomp.tracer.watching import kinds, purity
from tracecomp.tracer.watching.bytecode import CodeFacts, computes_attribute_names, facts_about
from tracecomp.tracer.watching.snapshot import Snapshot

# Their globals and attributes are taken as fixed, and what they do to tensors is seen by the recorder.
_PLUMBING = (
    *("tracecomp.", "torch.overrides", "torch.nn.functional", "torch.functional", "torch._", "torch.amp."),
    *(
        "torch.autograd",
        "torch.utils._contextlib",
        "torch.utils.checkpoint",
        "torch.compiler",
        "torch.jit",
        "torch.fx",
    ),
)
_TRUSTED = (
    "tracecomp.",
    "torch._dynamo",
    "torch._compile",
    "torch._ops",
    "torch._library",
    "torch.autograd.",
)
_MUTED = ("importlib", "_frozen_importlib", "logging", "tracecomp.ir.sizes")
_BY_NAME = (getattr, hasattr, setattr, delattr)
_NEW_MODULE = torch.nn.Module.__init__.__code__  # It names every table of a module, but reads none.
_LOG = logging.Logger.handle.__code__
_CUDNN_FLAGS = inspect.unwrap(torch.backends.cudnn.flags).__code__
_UNSEEN_APPLY = (
    "it calls an autograd.Function through a stored `apply`, which hides the arguments",
    "Write `TheFunction.apply(...)` in the call",
)

OnReturn = Callable[[Any], None]


class Interceptor(Protocol):
    def __call__(self, frame: FrameType) -> OnReturn | None:
        """Runs before the frame's first line, and may ask to be given its result."""


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


class Watcher:
    def __init__(self, snapshot: Snapshot, may_log: bool) -> None:
        self.snapshot = snapshot
        self.may_log, self.logged = may_log, False
        self.interceptors: dict[CodeType, Interceptor] = {}
        self.settings_read: dict[Any, None] = {}
        self.names_seen: set[str] | None = None  # collects while an autograd.Function is followed
        self.failure: Untraceable | None = None
        self.muted: FrameType | None = None  # nothing below this frame belongs to the program
        self.cudnn_blocks: set[int] = set()  # the open `with cudnn.flags(...)` blocks, by their frames' ids
        self._hidden_modes: list[Any] = []
        self._facts: dict[CodeType, CodeFacts] = {}
        self._computes_names: dict[CodeType, bool] = {}
        self._nested_code: set[CodeType] = set()
        self._returns: list[tuple[FrameType, OnReturn]] = []
        self._base: FrameType | None = None

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        profiler, tracer = sys.getprofile(), sys.gettrace()
        if profiler is not None and not callable(profiler):
            raise Raised("another profiler is running", "Make the first call outside it")
        self._base = sys._getframe()
        sys.setprofile(self.on_event)
        try:
            return fn(*args, **kwargs)
        finally:
            if self.failure is not None:
                sys.settrace(tracer)
            sys.setprofile(profiler)
            self._base = self.muted = None
            self._returns.clear()

    def user_line(self, frame: FrameType | None = None) -> SourceLine | None:
        """The innermost line of the program outside torch, or else its innermost line in a torch module."""
        frame, fallback = frame or sys._getframe(), None
        while frame is not None and frame is not self._base:
            module = _module_of(frame)
            package = module.partition(".")[0]
            if package not in ("torch", "tracecomp") and package not in sys.stdlib_module_names:
                return SourceLine(frame.f_code.co_filename, frame.f_lineno)
            if fallback is None and module.startswith("torch.nn.modules"):
                fallback = SourceLine(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return fallback

    def give_up(self, failure: Untraceable, frame: FrameType | None = None) -> NoReturn:
        """The failure is remembered, in case user code swallows it."""
        failure.source = failure.source or self.user_line(frame)
        self.failure = self.failure or failure
        raise failure

    def on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        try:
            if event == "call":
                self._on_call(frame)
            elif event == "c_call":
                if self.muted is None:
                    self._on_c_call(frame, arg)
            elif self._hidden_modes and event in ("c_return", "c_exception"):
                while self._hidden_modes:
                    torch_internals.push_function_mode(self._hidden_modes.pop())
            elif event == "return":
                if frame is self.muted:
                    self.muted = None
                if self._returns and self._returns[-1][0] is frame:
                    self._returns.pop()[1](arg)
        except Untraceable as failure:
            self._stay_armed(frame)
            self.give_up(failure, frame)

    def _stay_armed(self, frame: FrameType | None) -> None:
        """Python removes a hook that raises. A trace hook puts it back, for the `finally` blocks."""

        def rearm(frame: FrameType, event: str, arg: Any) -> None:
            if self._base is not None:
                sys.setprofile(self.on_event)

        sys.settrace(rearm)
        while frame is not None and frame is not self._base:
            frame.f_trace, frame = rearm, frame.f_back

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is _LOG:
            if not self.may_log:
                raise Untraceable("it writes to a log on every call")
            self.logged = True
        if self.muted is not None:
            return
        if code is _CUDNN_FLAGS:  # A generator: entered to set the flags, and again to put them back.
            self.cudnn_blocks ^= {id(frame)}
            self.muted = frame
            return
        facts = self._facts.get(code)
        if facts is None:
            if _module_of(frame) in _MUTED or _module_of(frame).partition(".")[0] in _MUTED:
                self.muted = frame
                return
            facts = self._facts[code] = self._first_entry(frame)
        if facts.reflects:
            through = None if facts.follows_paths else facts.attributes
            self.snapshot.open_whole(
                _values_in(frame) if facts.follows_paths else frame.f_locals.values(), through
            )
        if self.names_seen is not None:
            self.names_seen.update(facts.attributes, code.co_freevars)
        elif _is_in_a_function(frame):
            raise Untraceable(*_UNSEEN_APPLY)
        if (
            code in self.interceptors
            and self.failure is None
            and (on_return := self.interceptors[code](frame))
        ):
            self._returns.append((frame, on_return))

    def _first_entry(self, frame: FrameType) -> CodeFacts:
        code, module = frame.f_code, _module_of(frame)
        self._nested_code.update(constant for constant in code.co_consts if type(constant) is CodeType)
        if module.startswith(_PLUMBING) or code is _NEW_MODULE:
            # A jitted module's `forward` calls the module's.
            self.snapshot.add_names([code.co_name], consumed=code.co_freevars)
            self.snapshot.add_code(code)
            return CodeFacts()
        facts = facts_about(code)
        self.snapshot.variables.exact_types_matter |= facts.tests_exact_type
        self.snapshot.add_names(facts.attributes, facts.consumed)
        self.snapshot.add_code(code)
        package = module.partition(".")[0]
        if package == "os" or package not in sys.stdlib_module_names:
            self.snapshot.add_globals(frame.f_globals, facts.globals, facts.attributes)
            for name in facts.imports:
                for imported in _imported_modules(name, frame.f_globals):
                    self.snapshot.add_globals(vars(imported), facts.attributes, facts.attributes)
            hidden = code not in self._nested_code and code not in self.snapshot.function_codes
            if hidden and package != "torch" and set(code.co_freevars) - {"__class__"}:
                raise Untraceable(f"it calls {code.co_qualname}, whose closure cannot be reached to guard it")
        if module == "torch.nn.modules.module":  # It looks into `__dict__` only for names that it spells out.
            return dataclasses.replace(facts, reflects=False)
        return facts

    def _on_c_call(self, frame: FrameType, builtin: Any) -> None:
        name = builtin.__qualname__
        if builtin.__name__ == "apply" and self.names_seen is None and _is_function(builtin.__self__):
            raise Untraceable(*_UNSEEN_APPLY)
        if builtin is id and not kinds.is_library(_module_of(frame)):  # The number may be kept, or looked up.
            for node in filter(None, map(self.snapshot.node_of, frame.f_locals.values())):
                if isinstance(node.value, torch.Tensor):
                    self.snapshot.pin(node)
        if name in ("list.append", "deque.append"):
            self.snapshot.note_append(builtin.__self__)
        if name in ("getattr", "hasattr", "setattr", "delattr", "vars", "dir") or "__reduce_ex__" in name:
            self._on_reflection(frame, builtin)
        if builtin is torch.overrides.has_torch_function and _module_of(frame).startswith("torch.nn.modules"):
            # Our mode would turn off their fast paths, which give other values and strides.
            while torch_internals.foreign_function_modes():
                self._hidden_modes.append(torch_internals.pop_function_mode())
        elif purity.is_pure(builtin):
            if purity.is_torch_getter(builtin) and not _module_of(frame).startswith(_PLUMBING):
                self.settings_read[builtin] = None
        elif not _module_of(frame).startswith(_TRUSTED):
            raise Untraceable(f"it calls {purity.qualified_name(builtin)}(), which a trace cannot repeat")

    def _on_reflection(self, frame: FrameType, builtin: Any) -> None:
        code = frame.f_code
        if _module_of(frame).startswith(_PLUMBING):
            return
        if code not in self._computes_names:
            self._computes_names[code] = computes_attribute_names(code)
        values = _values_in(frame)
        names = [value for value in values if type(value) is str]
        self.snapshot.add_names(names)
        for module in values:
            if type(module) is type(sys):
                self.snapshot.add_globals(vars(module), [*names, *self._facts[code].attributes], [])
        if self._computes_names[code] or builtin not in _BY_NAME:
            self.snapshot.open_whole(values, code.co_names)


def _is_function(owner: Any) -> bool:
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


def _is_in_a_function(frame: FrameType) -> bool:
    """Catches an `apply` that C code has called, for which there is no event."""
    if torch_internals.forward_ad_enabled() or torch.is_inference_mode_enabled():
        return False
    return any(issubclass(type(value), FunctionCtx) for value in frame.f_locals.values())


def _values_in(frame: FrameType) -> list[Any]:
    return [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]


def _imported_modules(name: str, importer: dict[str, Any]) -> list[Any]:
    """The loaded modules that `import name` may mean, absolute or relative."""
    parts = str(importer.get("__package__") or "").split(".")
    candidates = [name, name.partition(".")[0]]
    candidates += [".".join(filter(None, [*parts[:depth], name])) for depth in range(1, len(parts) + 1)]
    return [sys.modules[candidate] for candidate in candidates if sys.modules.get(candidate) is not None]
