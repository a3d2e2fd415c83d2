"""Whatever a call reads may change before the next one."""

import collections
import contextvars
import dataclasses
import enum
import functools
import itertools
import math
import operator
import os
import random
import re
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import attempt, cached, compare, compiled, faithful, leaf, snap
from torch import nn

READERS = {}


def reader(make):
    """`make()` gives a function of one tensor, and then changes that each alter its result."""
    READERS[make.__name__] = make
    return make


def setter(owner, name, value):
    return functools.partial(setattr, owner, name, value)


def new_module(text="", **members):
    module = types.ModuleType("settings_for_a_test")
    vars(module).update(members)
    exec(text, vars(module))
    return module


@reader
def global_variable():
    module = new_module("k = 1\ndef f(x): return x * k")
    return module.f, setter(module, "k", 2), setter(module, "k", torch.tensor(3.0))


@reader
def global_of_a_function_that_is_a_copy_of_another():
    first, second = (new_module("k = 2\ndef f(x): return x * k") for _ in range(2))
    return (lambda x: second.f(first.f(x))), setter(second, "k", 3)


@reader
def stored_slot_of_a_list():
    items = [1]
    length = items.__len__
    return (lambda x: x * length()), functools.partial(items.append, 2)


@reader
def global_that_shadows_a_builtin():
    module = new_module("def f(x): return abs(x)")
    return module.f, setter(module, "abs", torch.neg)


@reader
def module_attribute_that_appears():
    module = new_module()
    return (lambda x: x * getattr(module, "gain", 1)), setter(module, "gain", 2)


@reader
def computed_name_on_a_module():
    module, layer = new_module(gain_1=1), 1
    return (lambda x: x * getattr(module, f"gain_{layer}")), setter(module, "gain_1", 2)


@reader
def computed_name_on_an_object():
    holder = types.SimpleNamespace(inner=types.SimpleNamespace(w0=1, w1=2))
    return (lambda x: sum(x * getattr(holder.inner, "w" + str(i)) for i in range(2))), setter(
        holder.inner, "w1", 5
    )


@reader
def computed_name_deep_down():
    leaves = types.SimpleNamespace(w0=1)
    root = types.SimpleNamespace(a=types.SimpleNamespace(b=[types.SimpleNamespace(c=leaves)]))
    return (lambda x: x * getattr(root.a.b[0].c, f"w{x.ndim - 1}")), setter(leaves, "w0", 5)


@reader
def names_held_in_a_list():
    holder, names = types.SimpleNamespace(alpha=1, beta=2), ["alpha", "beta"]
    return (lambda x: x * sum(map(getattr, [holder] * 2, names))), setter(holder, "beta", 5)


@reader
def dotted_path_through_reduce():
    root, path = types.SimpleNamespace(left=types.SimpleNamespace(right=1)), "left.right"
    return (lambda x: x * functools.reduce(getattr, path.split("."), root)), setter(root.left, "right", 5)


@reader
def attrgetter_made_in_the_call():
    root, path = types.SimpleNamespace(a=types.SimpleNamespace(b=types.SimpleNamespace(c=1))), "a.b.c"
    return (lambda x: x * operator.attrgetter(path)(root)), setter(root.a.b, "c", 5)


@reader
def format_field():
    holder = types.SimpleNamespace(label="a")
    return (lambda x: (x, "it is {0.label}".format(holder))), setter(holder, "label", "b")  # noqa: UP030, UP032


@reader
def vars_and_asdict():
    @dataclasses.dataclass
    class Weights:
        a: int = 1
        b: int = 2

    first, second = Weights(), Weights()

    def f(x):
        return x * sum(vars(first).values()) + sum(dataclasses.asdict(second).values())

    return f, setter(first, "b", 3), setter(second, "a", 7)


@reader
def structural_match():
    @dataclasses.dataclass
    class Scale:
        by: int

    step = Scale(1)

    def f(x):
        match step:
            case Scale(amount):
                return x * amount

    return f, setter(step, "by", 2)


@reader
def slots_and_changed_class():
    class A:
        __slots__ = ("k",)

        def apply(self, x):
            return x * self.k

    class B:
        __slots__ = ("k",)

        def apply(self, x):
            return x + self.k

    thing = A()
    thing.k = 2
    return (lambda x: thing.apply(x)), setter(thing, "k", 3), setter(thing, "__class__", B)


@reader
def class_attribute_newly_shadowed():
    base = type("Base", (), {"k": 1})
    child = type("Child", (base,), {})
    thing = child()
    changes = setter(base, "k", 2), setter(child, "k", 3), setter(thing, "k", 4)
    return (lambda x: x * thing.k), *changes, lambda: delattr(thing, "k")


@reader
def special_methods():
    class Table:
        def __init__(self):
            self.rows = [1, 2]

        def __getitem__(self, at):
            return self.rows[at]

        def __len__(self):
            return len(self.rows)

        def __getattr__(self, name):
            return self.rows[0]

    table = Table()
    return (
        (lambda x: x * table[-1] + len(table) + table.anything),
        lambda: table.rows.append(5),
        setter(Table, "__len__", lambda self: 9),
    )


@reader
def replaced_code_and_keyword_defaults():
    def helper(x, *, by=1):
        return x + by

    def other(x, *, by=1):
        return x * by

    return (
        (lambda x: helper(x)),
        lambda: helper.__kwdefaults__.update(by=3),
        setter(helper, "__code__", other.__code__),
    )


@reader
def attributes_on_functions_and_tensors():
    def helper():
        return helper.k

    weight = torch.ones(3)
    helper.k = weight.boost = 1
    return (
        (lambda x: x * helper() + weight * weight.boost),
        setter(helper, "k", 2),
        setter(weight, "boost", 3),
    )


@reader
def equal_numbers_of_other_types():
    box = [1]
    changes = (functools.partial(box.__setitem__, 0, value) for value in (1.0, True, 0.0, -0.0))
    return (lambda x: (x.long() * box[0], 1 / (x * box[0]), repr(box[0]))), *changes


@reader
def containers():
    queue, counts = collections.deque([1]), collections.Counter(a=1)
    chain, raw = collections.ChainMap({}, {"k": 1}), {"k": 1}
    proxy, keys = types.MappingProxyType(raw), raw.keys()

    def f(x):
        return x * queue[0] + counts["b"] + chain["k"] * 10 + proxy["k"] * 100 + len(keys)

    return (
        f,
        lambda: queue.appendleft(2),
        lambda: counts.update("bb"),
        lambda: chain.update(k=2),
        lambda: raw.update(k=3),
    )


@reader
def empty_container_of_another_kind():
    holder = types.SimpleNamespace(extra={})
    return (
        (lambda x: x * isinstance(holder.extra, collections.defaultdict)),
        setter(holder, "extra", collections.defaultdict(int)),
    )


@reader
def enum_with_state():
    class Level(enum.Enum):
        LOW = 1

    Level.LOW.gain = 1
    return (lambda x: x * Level.LOW.gain), setter(Level.LOW, "gain", 2)


@reader
def subclasses_of_numbers():
    class Rate(float):
        pass

    box = [Rate(1.0)]
    box[0].extra = 0
    return (lambda x: x * box[0] + box[0].extra), setter(box[0], "extra", 1)


@reader
def environment():
    os.environ.pop("TRACECOMP_TEST_GAIN", None)
    return (
        (lambda x: x * int(os.getenv("TRACECOMP_TEST_GAIN", "1"))),
        lambda: os.environ.update(TRACECOMP_TEST_GAIN="2"),
        lambda: os.environ.pop("TRACECOMP_TEST_GAIN"),
    )


@reader
def numpy_contents():
    table = np.ones(3, dtype=np.float32)
    return (lambda x: x * torch.from_numpy(table) + float(table.sum())), lambda: table.fill(2)


@reader
def context_variable_and_thread_local():
    variable, local = contextvars.ContextVar("gain", default=1), threading.local()
    return (
        (lambda x: x * variable.get() + getattr(local, "k", 0)),
        lambda: variable.set(2),
        setter(local, "k", 3),
    )


@reader
def list_in_a_context_variable():
    variable, gains = contextvars.ContextVar("gains"), [1]
    variable.set(gains)
    return (lambda x: x * variable.get()[-1]), lambda: gains.append(2)


@reader
def weak_references():
    class Owner:
        k = 1

    owner = Owner()
    ref, table = weakref.ref(owner), weakref.WeakValueDictionary(a=owner)
    return (lambda x: x * ref().k + table["a"].k), lambda: setattr(owner, "k", 2)


@reader
def import_inside_the_function():
    module = sys.modules["settings_for_a_test"] = new_module(k=1)

    def f(x):
        from settings_for_a_test import k

        return x * k

    return f, setter(module, "k", 2)


@reader
def cached_property():
    class Config:
        base = 1

        @functools.cached_property
        def gain(self):
            return self.base * 2

    config = Config()
    return (lambda x: x * config.gain), setter(Config, "base", 3), lambda: vars(config).pop("gain")


@reader
def tensor_metadata():
    weight = torch.ones(3)
    return (
        (lambda x: x * weight),
        setter(weight, "data", torch.ones(2, 3)),
        setter(weight, "data", torch.ones(3, 2).double().T),
        weight.requires_grad_,
    )


@reader
def gradient_of_a_parameter():
    weight = nn.Parameter(torch.ones(3))
    return (
        (lambda x: x if weight.grad is None else x * weight.grad),
        setter(weight, "grad", torch.full((3,), 2.0)),
        setter(weight, "grad", torch.full((3,), 3.0)),
        setter(weight, "grad", None),
    )


@reader
def module_structure():
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5), nn.Linear(3, 3), nn.LeakyReLU())
    return (
        (lambda x: net(x)),
        setter(net[1], "p", 0.25),
        net.eval,
        setter(net[3], "negative_slope", 3.0),
        setter(net[2], "weight", net[0].weight),
        setter(net[0], "bias", None),
        lambda: net.append(nn.Tanh()),
        setter(net[0], "forward", torch.sin),
        lambda: nn.utils.parametrize.register_parametrization(net[2], "weight", nn.Softplus()),
        lambda: net[2].register_forward_hook(lambda _m, _a, _k, out: out + 1, with_kwargs=True),
    )


@reader
def parameters_by_iteration():
    net = nn.ModuleDict({"a": nn.Linear(3, 3), "b": nn.ParameterList([torch.ones(2)])})
    return (
        (lambda x: x + sum(p.square().sum() for p in net.parameters() if p.requires_grad)),
        lambda: net["b"].append(torch.ones(4)),
        lambda: net["a"].bias.requires_grad_(False),
        lambda: net["a"].register_parameter("extra", nn.Parameter(torch.ones(1))),
    )


@reader
def global_module_hook():
    net, handles = nn.Linear(3, 3), []
    return (
        (lambda x: net(x)),
        lambda: handles.append(nn.modules.module.register_module_forward_hook(lambda _m, _a, out: -out)),
        lambda: handles.pop().remove(),
    )


@reader
def patched_torch_functions():
    relu, sin = F.relu, torch.sin
    return (
        (lambda x: torch.sin(nn.ReLU()(x))),
        setter(F, "relu", lambda x, inplace=False: x * 2),
        setter(torch, "sin", torch.cos),
        setter(F, "relu", relu),
        setter(torch, "sin", sin),
    )


@reader
def torch_settings():
    return (
        (lambda x: x * torch.are_deterministic_algorithms_enabled() + torch.backends.mkldnn.enabled),
        lambda: torch.use_deterministic_algorithms(True),
        lambda: torch.use_deterministic_algorithms(False),
        setter(torch.backends.mkldnn, "enabled", False),
        setter(torch.backends.mkldnn, "enabled", True),
    )


@reader
def own_generator():
    generator = torch.Generator().manual_seed(1)
    return (lambda x: x + torch.rand(3, generator=generator)), lambda: generator.manual_seed(5)


def observe_changes(make, jit):
    fn, *changes = make()
    fn = jit(fn)
    seen = [snap(fn(torch.randn(3))) for _ in range(2)]
    for change in changes:
        change()
        seen += [attempt(fn, torch.randn(3)) for _ in range(2)]
    return seen


@pytest.mark.parametrize("name", READERS)
def test_a_change_is_noticed(name):
    compare(functools.partial(observe_changes, READERS[name]))


def changing_by_itself():
    counter, numbers, ticks = itertools.count(), iter(range(1, 99)), (n for n in range(99))
    python_rng, numpy_rng, legacy = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
    step, data = counter.__next__, bytearray(1)
    np.random.seed(0)
    random.seed(0)

    def first_of_loop():
        for number in numbers:
            return number

    def bump():
        data[0] += 1
        return data[0]

    return {
        "next": lambda: next(counter),
        "method wrapper": lambda: step(),
        "for": first_of_loop,
        "generator": lambda: next(ticks),
        "random": lambda: random.random(),
        "Random": lambda: python_rng.uniform(0, 1),
        "numpy Generator": lambda: numpy_rng.random(),
        "numpy RandomState": lambda: legacy.rand(),
        "numpy.random": lambda: np.random.rand(),
        "bytearray": bump,
        "manual_seed": lambda: torch.manual_seed(3) and torch.rand(()),
        "new Generator": lambda: torch.rand((), generator=torch.Generator().manual_seed(4)),
        "fork_rng": lambda: torch.random.fork_rng(devices=[])(torch.rand)(()),
    }


@pytest.mark.parametrize("name", changing_by_itself())
def test_a_source_of_new_values_is_never_frozen(name):
    def scenario(jit):
        source = changing_by_itself()[name]
        fn = jit(lambda x: x * source())
        return [fn(torch.ones(2)) for _ in range(4)], source(), torch.rand(1)

    compare(scenario, fallback="warn")


@faithful(eager_calls=6)
def test_clocks_keep_running(jit):
    clock = functools.partial(time.perf_counter_ns)
    fns = jit(lambda x: (x + 1, time.perf_counter_ns())), jit(lambda x: (x + 1, clock()))
    return [len({fn(torch.ones(1))[1] for _ in range(3)}) for fn in fns]


@faithful(eager_calls=3)
def test_reseeding_a_generator_inside(jit):
    generator = torch.Generator()
    fn = jit(lambda x: x + torch.rand(3, generator=generator.manual_seed(7)))
    return [fn(torch.ones(3)) for _ in range(3)]


@pytest.mark.parametrize("capacity", [None, 1])
def test_tensors_from_an_lru_cache(capacity):
    def scenario(jit):
        table = functools.lru_cache(capacity)(lambda size: (torch.arange(float(size)), size))
        fn, seen = jit(lambda x: x * table(len(x))[0]), []
        for size in (3, 3, 2, 3, 3):
            seen.append(fn(torch.randn(size)))
            table(size)[0].add_(1)
        table.cache_clear()
        return seen, fn(torch.randn(3))

    compare(scenario)


@faithful(eager_calls=3)
def test_tensors_from_another_thread(jit):
    def in_thread(x):
        out = []
        thread = threading.Thread(target=lambda: out.append(x * 2))
        thread.start()
        thread.join()
        return out[0] + 1

    fn = jit(in_thread)
    return [fn(torch.randn(3)) for _ in range(3)]


@compiled
def test_a_cached_function_is_as_stale_as_in_eager_mode(jit):
    settings = {"k": 1}
    gain = functools.cache(lambda: settings["k"])
    fn, seen = jit(lambda x: x * gain()), []
    for k in (2, 3, 4):
        seen += [fn(torch.ones(1)), fn(torch.ones(1))]
        settings["k"] = k
        if k == 3:
            gain.cache_clear()
    return seen


VALUE_READS = {
    "item": lambda x, n: x * n[0].item(),
    "tolist": lambda x, n: x * sum(n.tolist()),
    "float tolist": lambda x, n: x * sum(x.tolist()),
    "index": lambda x, n: x[: n[0]],
    "range": lambda x, n: sum(x * i for i in range(n[1])),
    "size": lambda x, n: torch.ones(n[0], n[1]),
    "view": lambda x, n: x.new_ones(12).view(n[0], -1),
    "arange": lambda x, n: torch.arange(n[1]),
    "fill value": lambda x, n: torch.full((2,), x[0]),
    "alpha": lambda x, n: torch.add(x, x, alpha=x[1]),
    "linspace": lambda x, n: torch.linspace(x[0], x[1], 3),
    "list of tensors": lambda x, n: torch.tensor([x[0], n[1]]),
    "as_tensor": lambda x, n: torch.as_tensor([[n[0]], [n[1]]]),
    "legacy constructor": lambda x, n: torch.FloatTensor([x[0], x[1]]),
    "new": lambda x, n: x.new([x[0], x[1]]),
    "new_zeros": lambda x, n: x.new_zeros(n[0]),
    "list index": lambda x, n: x.expand(4, 5)[n[0], n[1]],
    "python list index": lambda x, n: x * [1, 2, 3, 4][n[0]],
    "tensor_split": lambda x, n: x.tensor_split(n),
    "repeat_interleave": lambda x, n: x[:2].repeat_interleave(n),
    "roll": lambda x, n: x.roll(n[0].item()),
    "narrow": lambda x, n: x.narrow(0, n[0], 1),
    "pad": lambda x, n: F.pad(x, (n[0], n[1])),
    "one_hot": lambda x, n: F.one_hot(n),
    "mask": lambda x, n: x[x > 0].sum(),
    "unique": lambda x, n: (x > 0).unique(),
    "equal": lambda x, n: x * torch.equal(n, n.flip(0)),
    "allclose": lambda x, n: x * torch.allclose(n[0], n[1]),
    "contains": lambda x, n: x * (2 in n),
    "sorted": lambda x, n: sorted(x)[0],
    "setitem": lambda x, n: torch.zeros(5).index_fill_(0, n, x[0]),
    "dropout rate": lambda x, n: F.dropout(x, n[0] / 4),
    "packed": lambda x, n: nn.utils.rnn.pack_padded_sequence(x.expand(2, 5), n, True, False).data,
}
ESCAPES = {
    "numpy": lambda x, n: x * float(x.numpy().sum()),
    "array": lambda x, n: x * float(np.asarray(x).sum()),
    "ufunc": lambda x, n: np.exp(x),
    "str": lambda x, n: str(x),
    "format": lambda x, n: f"{x[0]:.2f}",
    "data_ptr": lambda x, n: x * (x.data_ptr() == x[n[0] - 1 :].data_ptr()),
}


@pytest.mark.parametrize("name", [*VALUE_READS, *ESCAPES])
def test_values_read_by_python_are_not_frozen(name):
    def scenario(jit):
        fn = jit({**VALUE_READS, **ESCAPES}[name])
        return [fn(torch.randn(5), torch.tensor(n)) for n in ([1, 3], [2, 2], [3, 1], [1, 3])]

    compare(scenario, fallback="warn" if name in ESCAPES else "error")


@compiled
def test_packed_lstm_with_new_lengths(jit):
    lstm = nn.LSTM(2, 3)

    @jit
    def encode(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])[0]

    return [encode(torch.randn(3, 2, 2), torch.tensor(n)) for n in ([3, 1], [2, 2], [1, 3])]


@compiled
def test_arguments_that_become_the_same_object(jit):
    fn = jit(lambda a, b, left, right: (a + b * (a is b), left is right))
    x, y, one, two = torch.randn(2), torch.randn(2), [], []
    return [fn(x, y, one, two), fn(x, x, one, two), fn(x, y, one, one), fn(y, x, two, one)]


@compiled
def test_an_argument_that_becomes_a_captured_container(jit):
    shared = []

    @jit
    def count(x, mine):
        mine.append(1)
        return x * len(shared)

    return count(torch.ones(1), []), count(torch.ones(1), shared), shared


@compiled
def test_a_failed_guard_puts_the_generator_back(jit):
    fn = jit(lambda x: torch.rand(2) * (2 if (x + 0 * torch.rand(2)).sum() > 0 else 3))
    return [fn(torch.full((2,), sign)) for sign in (1.0, -1.0, 1.0, -1.0)], torch.rand(1)


@compiled
def test_requires_grad_and_grad_mode_steer_branches(jit):
    fn, seen = (
        jit(lambda x: x * (1 + (x + 1).requires_grad + 2 * x.is_leaf + 4 * torch.is_grad_enabled())),
        [],
    )
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        for x in (torch.randn(2), leaf(2), leaf(2) + 1):
            with mode():
                out = fn(x)
            seen.append((out, out.is_inference()))
    return seen


@compiled
def test_a_warm_autocast_cache_does_not_hide_the_weights(jit):
    net, seen = nn.Linear(4, 4), []
    fast = jit(net)
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype=dtype):
            net(torch.ones(1, 4))
            out = fast(torch.randn(2, 4))
        out.sum().backward()
        seen.append(snap((out, net.weight.grad.bfloat16())))
        with torch.no_grad():
            net.weight.mul_(2)
    return seen


@faithful(eager_calls=2)
def test_the_encoder_fast_path_zeroes_padding(jit):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder = jit(nn.TransformerEncoder(layer, 1).eval())
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        return [encoder(torch.randn(2, 3, 8), src_key_padding_mask=padding) for _ in range(2)]


@pytest.mark.parametrize("grad", [False, True])
def test_a_float_read_with_item_is_a_variable(grad):
    def scenario(jit):
        log, seen = [], []

        @jit
        def clip(x):
            norm = x.norm().item()
            log.append(norm)
            return x.sin() / (norm + 1e-6) if norm > 1.5 else x.clamp(max=norm / 2) * 2

        for _ in range(10):
            x = torch.randn(3, requires_grad=grad)
            out = clip(x)
            seen.append((out, torch.autograd.grad(out.sum(), x) if grad else None))
        return seen, log

    (stats,) = compare(scenario)
    assert stats.cache_misses <= 3


@compiled
def test_a_float_read_with_item_may_be_nan_or_zero(jit):
    @jit
    def scale(x):
        total = x.sum().item()
        return x * 0 if total != total else x * total - 1 / total

    return [attempt(scale, torch.tensor([first, 1.0])) for first in (2.0, 3.0, math.nan, math.inf, -1.0, 0.0)]


@compiled
def test_a_float_read_with_item_is_a_float(jit):
    fn = jit(lambda x: (type(total := x.sum().item()) is float, x * total))
    return [fn(torch.full((2,), value)) for value in (2.0, 3.0)]


@compiled
def test_the_id_of_an_argument(jit):
    fn, tensors = jit(lambda x: (x + 1, id(x))), [torch.ones(1), torch.ones(1)]
    return [fn(x)[1] == id(x) for x in tensors]


@pytest.mark.parametrize("view", [lambda x: x.unflatten(1, (-1, 2)), torch.flatten, lambda x: x.chunk(2)[0]])
def test_a_view_of_a_leaf_requires_grad_in_inference_mode(view):
    def scenario(jit):
        fn, leaves = jit(lambda x: (y := view(x), y.requires_grad)), [leaf(rows, 2) for rows in (2, 4, 6)]
        with torch.inference_mode():
            return list(map(fn, leaves))

    compare(scenario)


@compiled
def test_a_named_result_that_torch_keeps_private_is_rebuilt(jit):
    fn = jit(lambda x: torch.lu(x, get_infos=True))
    return [tuple(fn(torch.randn(3, 3))) for _ in range(2)]


class Key:
    pass


class Counts(collections.defaultdict):
    pass


class Partial(functools.partial):
    pass


def named(name):
    def function(): ...

    function.__name__ = name
    return function


def lookalikes():
    """A function, and arguments that differ only in what it looks at."""
    key, tensor, grid = Key(), torch.ones(1), np.arange(4.0).reshape(2, 2)
    table, space = {key: 2, tensor: 3}, types.SimpleNamespace
    return {
        "key of a dict": (lambda a: table.get(a, 1), Key(), key),
        "tensor as a key": (lambda a: table.get(a, 1), torch.ones(1), tensor),
        "factory": (lambda a: a["new"], *map(collections.defaultdict, (int, lambda: 2, lambda: 3))),
        "room in a deque": (lambda a: a.maxlen, collections.deque([1], 2), collections.deque([1], 3)),
        "subclass of partial": (lambda a: a(1), Partial(operator.add, 1), Partial(operator.add, 2)),
        "name of a function": (lambda a: len(a.__name__), named("a"), named("bc")),
        "defaults of a function": (lambda a: a.__defaults__[0], *(lambda b=n: b for n in (1, 2))),
        "sign of a NaN": (lambda a: math.copysign(1, a[0]), [math.nan] * 65, [-math.nan] * 65),
        "type of a key": (lambda a: len(type(*a).__name__), {"a": 1}, {enum.StrEnum("K", "a").a: 1}),
        "functions with one code": (lambda a: int(a is F.max_pool2d), F.max_pool1d, F.max_pool2d),
        "order of attributes": (lambda a: next(iter(vars(a).values())), space(a=1, b=2), space(b=2, a=1)),
        "order of an array": (lambda a: a.ravel("K").tolist()[1], grid, np.asfortranarray(grid)),
    }


@pytest.mark.parametrize("name", lookalikes())
def test_arguments_that_look_alike_are_told_apart(name):
    def scenario(jit):
        read, *arguments = lookalikes()[name]
        fn = jit(lambda x, argument: x * read(argument))
        return [fn(torch.ones(1), argument) for argument in arguments]

    compare(scenario)


@compiled
def test_a_store_through_a_stored_slot_is_repeated(jit):
    table = {}
    put = table.__setitem__
    fn = jit(lambda x: put("last", x + 1))
    return [(fn(torch.randn(2)), snap(table)) for _ in range(2)]


@compiled
def test_a_subclass_of_defaultdict_keeps_its_factory(jit):
    return jit(lambda x: Counts(list, a=x + 1))(torch.ones(1))["absent"]


class Spy:
    """Counts the reads of its attributes, as a lazy proxy would load its target on the first."""

    def __init__(self):
        self.reads, self.scale = 0, 2.0

    def __getattribute__(self, name):
        members = object.__getattribute__(self, "__dict__")
        members["reads"] += 1
        return object.__getattribute__(self, name)


SPY = None
SPIED_ON = {
    "argument": lambda x, spy: x * spy.scale,
    "global": lambda x, spy: x * SPY.scale,
    "opened whole": lambda x, spy: x * vars(spy)["scale"],
    "item of a set": lambda x, spy: x * len(spy.group),
    "returned": lambda x, spy: (x + 1, spy)[::-1],
}


@pytest.mark.parametrize("name", SPIED_ON)
def test_the_tracer_does_not_run_a_getattribute(name, monkeypatch):
    def scenario(jit):
        spy, fn = Spy(), jit(SPIED_ON[name])
        spy.group = {spy}
        monkeypatch.setitem(globals(), "SPY", spy)
        return [(fn(torch.ones(1), spy)[-1], spy.reads) for _ in range(3)]

    compare(scenario)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_changing_default_is_not_frozen(by_keyword):
    def scenario(jit):
        fn, scales = jit(lambda x, scaled: scaled(x)), (1, 2, 3, 4, 1)
        if by_keyword:
            return [fn(torch.ones(1), lambda x, *, by=scale: x * by) for scale in scales]
        return [fn(torch.ones(1), lambda x, by=scale: x * by) for scale in scales]

    compare(scenario)


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x, draw=np.random.rand: x * draw(),
        lambda x, *, draw=np.random.rand: x * draw(),
        lambda x, draws=(np.random.rand,): x * draws[0](),
    ],
)
def test_a_compiled_function_in_a_default_is_seen(noisy):
    def scenario(jit):
        np.random.seed(0)
        fn = jit(noisy)
        return [fn(torch.ones(1)) for _ in range(3)]

    compare(scenario)


@compiled
def test_a_new_deleter_of_a_property_is_seen(jit):
    class Cached:
        value = property()

    def drop(x, holder):
        del holder.value
        return x + 1

    fn, seen = jit(drop), []
    for deleter in (lambda self: setattr(self, "state", 1), lambda self: setattr(self, "state", 2)):
        Cached.value, holder = Cached.value.deleter(deleter), Cached()
        seen.append((fn(torch.ones(1), holder), holder.state))
    return seen


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@compiled
def test_a_dict_that_is_its_own_attributes_is_rebuilt_so(jit):
    result = jit(lambda x: AttrDict(a=x + 1))(torch.ones(1))
    result.b = 2
    return dict(result)


@faithful(eager_calls=2)
def test_a_numpy_record_follows_its_array(jit):
    array = np.zeros(1, dtype=[("scale", "f8")])
    record, fn = array[0], jit(lambda x, record: x * float(record["scale"]))
    return [(array.fill(scale), fn(torch.ones(1), record)) for scale in (1, 2)]


OPTIONS = None
TAKEN_WHOLE = {
    "global": lambda: dict(**OPTIONS.__dict__),
    "result": lambda: (lambda: OPTIONS)().__dict__,
    "vars of a result": lambda: vars((lambda: OPTIONS)()),
    "vars called by C": lambda: next(map(vars, [OPTIONS])),
    "state": lambda: OPTIONS.__getstate__(),
}


@pytest.mark.parametrize("name", TAKEN_WHOLE)
def test_attributes_that_no_code_names_are_guarded(name, monkeypatch):
    def scenario(jit):
        monkeypatch.setitem(globals(), "OPTIONS", Key())
        members = TAKEN_WHOLE[name]
        fn = jit(lambda x: x * sum(members().values()))
        return [(setattr(OPTIONS, "unnamed", value), fn(torch.ones(1))) for value in (1, 2, 3, 4)]

    compare(scenario)


@cached
def test_reflecting_beside_a_function_s_globals_keeps_one_trace(jit):
    def count(x):
        namespace = count.__globals__
        return x * len(dir(Key())) * (namespace is not None)

    fn = jit(count)
    return [fn(torch.ones(1)) for _ in range(4)]


@compiled
def test_regular_expressions_are_followed(jit):
    fn = jit(lambda x, pattern: x * len(re.sub("a", "bb", "a")) + pattern.match("aab").end())
    return [fn(torch.ones(1), re.compile(text)) for text in ("a", "a+")]
