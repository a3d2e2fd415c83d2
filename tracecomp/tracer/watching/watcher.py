"""A profile hook that follows the rehearsal's Python: what it can read, and what it must not do."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch.autograd.function import FunctionCtx, FunctionMeta

from tracecomp import torch_internals
from tracecomp.ir import SourceLine
from tracecomp.torch_internals import catalogue
from tracecomp.tracer.errors import Raised, Untraceable
from tracecomp.tracer.knowledge import origins, table
from tracecomp.tracer.knowledge.of_torch import AUTOCAST
from tracecomp.tracer.knowledge.origins import Origin
from tracecomp.tracer.knowledge.table import Call, Code, Reads, Switches, known
from tracecomp.tracer.watching.bytecode import CodeFacts, Lines, facts_about
from tracecomp.tracer.watching.call_sites import CallSites
from tracecomp.tracer.watching.epilogue import Replay
from tracecomp.tracer.watching.objects import is_a
from tracecomp.tracer.watching.snapshot import Snapshot
from tracecomp.tracer.watching.substitutes import cannot_repeat, this_thread
from tracecomp.tracer.watching.texts import Texts

_CUDNN_FLAGS = inspect.unwrap(torch.backends.cudnn.flags).__code__
_NO_FACTS = CodeFacts()
_UNSEEN_APPLY = (
    "it calls an autograd.Function through a stored `apply`, which hides the arguments",
    "Write `TheFunction.apply(...)` in the call",
)

OnReturn = Callable[[Any], None]
Interceptor = Callable[[FrameType], OnReturn | None]  # runs before a frame, and may ask for its result


class _Module(NamedTuple):
    namespace: dict[str, Any]
    origin: Origin
    trust: Code
    defines_layers: bool  # It is one of `torch.nn`'s.


class _Pause:
    """No generator: the watcher would follow `contextlib` as it follows the program."""

    def __init__(self, watcher: "Watcher") -> None:
        self.watcher = watcher

    def __enter__(self) -> None:
        self.hook = sys.getprofile()
        sys.setprofile(None)

    def __exit__(self, _kind: Any, error: Any, _traceback: Any) -> None:
        if isinstance(error, Untraceable):
            self.watcher.remember(error)
        sys.setprofile(self.hook)


class Watcher:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.recorder: Any = None  # for substitutes that add steps to the trace
        self.islands: Any = None
        self.texts = Texts()
        self.messages: list[Replay] = []
        self.stdout, self.warning_filters = sys.stdout, warnings.filters  # as the call found them
        self.interceptors: dict[CodeType, Interceptor] = {}
        self.settings_read: dict[Any, None] = {}
        self.switched: dict[Switches, Any] = {}  # with their values from before the call
        self.locks: dict[Any, None] = {}  # that the call has held
        self.open_caches = 0  # the calls of `lru_cache`s that are running
        self.filled_cache = ""  # the name of one that now holds a tensor of the rehearsal
        self.follows_the_program = True  # and is not in the middle of an event
        self.names_seen: set[str] | None = None  # collects while an autograd.Function is followed
        self.failure: Untraceable | None = None
        self.muted: FrameType | None = None  # nothing below this frame belongs to the program
        self.cudnn_blocks: set[int] = set()  # the open `with cudnn.flags(...)` blocks, by their frames' ids
        self._call_sites = CallSites(snapshot.variables)
        self._hidden_modes: list[Any] = []
        # Also by the id of its globals: copies of one function in two files have equal code.
        self._facts: dict[tuple[CodeType, int], CodeFacts] = {}
        self._lines = Lines()
        self._modules: dict[int, _Module] = {}
        self._nested_code: set[CodeType] = set()
        self._returns: list[tuple[FrameType, OnReturn]] = []
        self.base: FrameType | None = None

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        profiler, tracer = sys.getprofile(), sys.gettrace()
        if profiler is not None and not callable(profiler):
            raise Raised("another profiler is running", "Make the first call outside it")
        table.enter_loaded_modules()
        # C++ turns these off with no event, as for a Function, so their first setter may find them changed.
        self.switched = {Switches(get, put): get() for get, put in (*catalogue.GRAD_SWITCHES, AUTOCAST)}
        self.base, this_thread.watcher = sys._getframe(), self
        sys.setprofile(self.on_event)
        try:
            return fn(*args, **kwargs)
        finally:
            if self.failure is not None or self._lines.names:
                sys.settrace(tracer)
            sys.setprofile(profiler)
            self._call_sites.withdraw()
            self.base = self.muted = this_thread.watcher = None
            self._returns.clear()

    def user_line(self, frame: FrameType | None = None) -> SourceLine | None:
        """The innermost line of the program outside torch, or else its innermost line in a torch module."""
        frame, fallback = frame or sys._getframe(), None
        while frame is not None and frame is not self.base:
            module = self._module_of(frame)
            if module.origin in (Origin.USER, Origin.NUMPY):
                return SourceLine(frame.f_code.co_filename, frame.f_lineno)
            if fallback is None and module.defines_layers:
                fallback = SourceLine(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return fallback

    def give_up(self, failure: Untraceable, frame: FrameType | None = None) -> NoReturn:
        self.remember(failure, frame)
        raise failure

    def remember(self, failure: Untraceable, frame: FrameType | None = None) -> None:
        """In case user code swallows it."""
        failure.source = failure.source or self.user_line(frame)
        self.failure = self.failure or failure

    def paused(self) -> _Pause:
        """For a substitute's own work, in the middle of the program."""
        return _Pause(self)

    def intercept(self, interceptor: Interceptor, *functions: Any) -> None:
        self.interceptors.update((function.__code__, interceptor) for function in functions)

    def mute(self, frame: FrameType, reads: Callable[[], Any] | None = None) -> None:
        """`reads` gives the setting on which the frame's result depends, for a guard."""
        self.muted = frame
        if reads is not None:
            self.settings_read[reads] = None

    def trusts_caller(self) -> bool:
        """Whether the code that has called a substitute may call any C function."""
        frame = sys._getframe(3)
        trusted = frame is not self.base and self._module_of(frame).trust >= Code.TRUSTED
        return trusted or self.muted is not None

    def note_attribute(self, owner: Any, name: str) -> None:
        """The program is about to use an attribute whose name it has computed."""
        if self.names_seen is not None:
            self.names_seen.add(name)
        is_module = is_a(owner, ModuleType)
        if is_module or not self.snapshot.has_read(name):
            with self.paused():
                self.snapshot.add_names([name])
                if is_module and not torch_internals.is_operator_namespace(owner):
                    caller = self._facts_of(sys._getframe(3))
                    self.snapshot.add_globals(vars(owner), [name], caller.attributes)

    def check_runs_once(self, doing: str) -> None:
        """For an effect that is replayed once for each call."""
        scope = self.recorder.builder.scope
        if self.recorder.observer is not None or (scope is not None and scope.name == "checkpoint"):
            self.give_up(Untraceable(f"it {doing} inside an autograd.Function or a checkpointed block"))

    def add_message(self, give: Callable[..., Any], *args: Any) -> None:
        self.messages.append(Replay(give, args, doing=f"writes a message ({self.user_line()}) with"))

    def release(self) -> None:
        """Breaks our cycles, so that the caller's objects do not wait for the collector."""
        self.interceptors, self.messages, self.texts = {}, [], Texts()
        self.failure = self.recorder = self.islands = None

    def left_switched(self) -> bool:
        return any(switch.get() != before for switch, before in self.switched.items())

    def switch_back(self) -> None:
        for switch, before in reversed(self.switched.items()):
            if switch.get() != before:
                switch.put(before)

    def _facts_of(self, frame: Any) -> CodeFacts:
        return self._facts.get((frame.f_code, id(frame.f_globals)), _NO_FACTS)

    def _open(self, facts: CodeFacts, values: list[Any]) -> None:
        """They have come within reach of code that reflects."""
        self.snapshot.open_whole(values, None if facts.follows_paths else facts.attributes)

    def _module_of(self, frame: FrameType) -> _Module:
        namespace = frame.f_globals
        module = self._modules.get(id(namespace))
        if module is None:
            with self.paused():
                layers = any(package is torch.nn.modules for package in origins.enclosing(namespace))
                origin, trust = origins.origin_of_namespace(namespace), origins.trust_in(namespace)
                module = self._modules[id(namespace)] = _Module(namespace, origin, trust, layers)
        return module

    def on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        self.follows_the_program = False
        sites = self._call_sites
        if sites.shown:
            sites.withdraw()
        try:
            if event == "call":
                self._on_call(frame)
            elif event == "c_call":
                if self.muted is None:
                    self._on_c_call(frame, arg)
            elif self._hidden_modes and event in ("c_return", "c_exception"):
                while self._hidden_modes:
                    torch_internals.push_function_mode(self._hidden_modes.pop())
            elif event == "line":
                self.snapshot.add_names(self._lines.reached(frame))
            elif event == "return":
                if frame is self.muted:
                    self.muted = None
                    self._on_muted_result(frame, arg)
                is_old = id(arg) in self.snapshot.nodes and not is_a(arg, type)
                if is_old and (caller := self._facts_of(frame.f_back)).reflects:
                    self._open(caller, [arg])
                if self._returns and self._returns[-1][0] is frame:
                    self._returns.pop()[1](arg)
        except Untraceable as failure:
            self._stay_armed(frame)
            self.give_up(failure, frame)
        finally:
            self.follows_the_program = True
        if sites.watched and event != "c_call":
            running = frame.f_back if event == "return" else frame
            if running is not None and running.f_code in sites.watched:
                sites.show(running)

    def _on_muted_result(self, frame: FrameType, result: Any) -> None:
        """As from `importlib.import_module`, or from an `import` of what was not yet loaded."""
        if type(result) is ModuleType:
            table.enter_loaded_modules()
            if frame.f_back is not None and self._module_of(frame.f_back).trust is Code.WATCHED:
                self.snapshot.add_root(result, result.__name__)

    def _stay_armed(self, frame: FrameType | None) -> None:
        """Python removes a hook that raises. A trace hook puts it back, for the `finally` blocks."""

        def rearm(frame: FrameType, event: str, arg: Any) -> None:
            if self.base is not None:
                sys.setprofile(self.on_event)

        sys.settrace(rearm)
        while frame is not None and frame is not self.base:
            frame.f_trace, frame = rearm, frame.f_back

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if self.muted is not None:
            return
        if code is _CUDNN_FLAGS:  # A generator: entered to set the flags, and again to put them back.
            self.cudnn_blocks ^= {id(frame)}
            return self.mute(frame)
        facts = self._facts.get(key := (code, id(frame.f_globals)))
        if facts is None:
            if self._module_of(frame).trust is Code.MUTED:
                return self.mute(frame)
            facts = self._facts[key] = self._first_entry(frame)
            if late := self.snapshot.late_defaults.get(code):
                held = frame.f_locals  # A profile hook's writes reach the frame.
                held.update({name: late[id(value)] for name, value in held.items() if id(value) in late})
        if self._lines.names.get(code) and self.failure is None:
            self._lines.follow(frame, self.on_event)
        if facts.reflects:
            self._open(facts, _values_in(frame, with_modules=facts.follows_paths))
        if self.texts.expected and self._module_of(frame).trust < Code.PLUMBING:
            self.texts.follow_into(frame)
        if facts.compares_identity and self._module_of(frame).origin is Origin.USER:
            nodes = filter(None, map(self.snapshot.node_of, frame.f_locals.values()))
            self.snapshot.compared.update(facts.attributes, nodes)
        if facts.looks_up_modules and self.snapshot.node_of(sys.modules):
            self._add_modules_named_in(frame, facts)
        if self.names_seen is not None:
            self.names_seen.update(facts.attributes, code.co_freevars)
        elif _is_in_a_function(frame):
            raise Untraceable(*_UNSEEN_APPLY)
        interceptor = self.interceptors.get(code)
        if interceptor and self.failure is None and (on_return := interceptor(frame)):
            self._returns.append((frame, on_return))

    def _first_entry(self, frame: FrameType) -> CodeFacts:
        code, module, snapshot = frame.f_code, self._module_of(frame), self.snapshot
        self._nested_code.update(constant for constant in code.co_consts if type(constant) is CodeType)
        if (known(Code, code) or module.trust) >= Code.PLUMBING:
            # A jitted module's `forward` calls the module's.
            snapshot.add_names([code.co_name], consumed=code.co_freevars)
            snapshot.add_code(code)
            return _NO_FACTS
        facts = facts_about(code)
        self._call_sites.add(code, facts.globals)
        certain = {*code.co_freevars, *facts.texts}
        later = self._lines.hold_back(code, snapshot.payloads.intersection(code.co_names) - certain)
        attributes = [name for name in facts.attributes if name not in later]
        snapshot.add_names(attributes, [name for name in facts.consumed if name not in later])
        snapshot.add_code(code)
        if module.trust is Code.WATCHED:
            snapshot.add_globals(frame.f_globals, facts.globals, facts.attributes)
            for name in facts.imports:
                for imported in _imported_modules(name, frame.f_globals):
                    snapshot.add_globals(vars(imported), facts.attributes, facts.attributes)
            hidden = code not in self._nested_code and code not in snapshot.function_codes
            if hidden and module.origin is not Origin.TORCH and set(code.co_freevars) - {"__class__"}:
                raise Untraceable(f"it calls {code.co_qualname}, whose closure cannot be reached to guard it")
        snapshot.substitute_builtins(frame.f_globals, facts.globals)
        if frame.f_globals is vars(torch.nn.modules.module):  # It spells out the names that it looks up.
            return facts._replace(reflects=False)
        return facts

    def _add_modules_named_in(self, frame: FrameType, facts: CodeFacts) -> None:
        """`sys.modules` holds too much to be read whole, so it counts as read at the names within reach."""
        values = _values_in(frame)
        homes = [(value if is_a(value, type) else type(value)).__module__ for value in values]
        for name in dict.fromkeys(name for name in (*facts.texts, *values, *homes) if type(name) is str):
            self.snapshot.add_module(name)

    def _on_c_call(self, frame: FrameType, builtin: Any) -> None:
        call = known(Call, builtin)
        if call is Call.SEEN or call is Call.DROPPED:
            return
        module = self._module_of(frame)
        if call is Call.APPENDS:
            if node := self.snapshot.node_of(builtin.__self__):
                node.appends += 1
        elif call is Call.REFLECTS:
            if (known(Code, frame.f_code) or module.trust) < Code.PLUMBING:
                self.snapshot.open_whole(_values_in(frame), frame.f_code.co_names)
        elif call is Call.FETCHES:
            if module.trust is Code.WATCHED:
                self.snapshot.add_result_of(builtin)
        elif call is Call.UNLOCKS:
            only_sets_up = module.origin is Origin.TORCH or frame.f_globals is vars(functools)
            if self.snapshot.node_of(builtin.__self__) and not only_sets_up:
                self.locks[builtin.__self__] = None
        elif call is Call.LOOKS_FOR_MODES:
            # Our mode would turn off the layers' fast paths, which give other values and strides.
            while module.defines_layers and torch_internals.foreign_function_modes():
                self._hidden_modes.append(torch_internals.pop_function_mode())
        elif reads := known(Reads, builtin):
            if module.trust < Code.PLUMBING:
                self.settings_read[reads.get] = None
        elif switch := known(Switches, builtin):
            if switch not in self.switched:
                self.switched[switch] = switch.get()
        elif builtin.__name__ == "apply" and is_a(builtin.__self__, FunctionMeta):
            if self.names_seen is None:
                raise Untraceable(*_UNSEEN_APPLY)
        elif (known(Code, frame.f_code) or module.trust) < Code.TRUSTED:
            raise cannot_repeat(builtin)


def _is_in_a_function(frame: FrameType) -> bool:
    """Catches an `apply` that C code has called, for which there is no event."""
    values = frame.f_locals.values() if torch_internals.in_a_function() else ()
    return any(is_a(value, FunctionCtx) for value in values)


def _values_in(frame: FrameType, with_modules: bool = True) -> list[Any]:
    named = map(frame.f_globals.get, frame.f_code.co_names)
    return [*frame.f_locals.values(), *(each for each in named if with_modules or not is_a(each, ModuleType))]


def _imported_modules(name: str, importer: dict[str, Any]) -> list[Any]:
    """The loaded modules that `import name` may mean, absolute or relative."""
    parts = str(importer.get("__package__") or "").split(".")
    candidates = [name, name.partition(".")[0]]
    candidates += [".".join(filter(None, [*parts[:depth], name])) for depth in range(1, len(parts) + 1)]
    return [sys.modules[candidate] for candidate in candidates if sys.modules.get(candidate) is not None]
