"""What the tracer's table does not hold is not trusted, and what it holds is guarded or repeated."""

import collections
import contextvars
import ctypes
import functools
import importlib
import itertools
import os
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from oracle import attempt, cached, compare, compiled, faithful, leaf, snap
from test_guards import new_module, observe_changes, setter
from torch import nn

from tracecomp.ir.sizes import is_symbolic


def loaded(monkeypatch, name, text):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(text, vars(module))
    return module


@pytest.mark.parametrize("name", ["abc_model", "typing_helpers", "torch_extras", "logging_tools", "sched"])
def test_a_module_is_not_trusted_for_its_name(name, monkeypatch):
    def reader():
        module = loaded(monkeypatch, name, "k = 1\nclass Config: pass\ndef f(x, c): return x * k + c.shift")
        config = module.Config()
        config.shift = 0
        return (lambda x: module.f(x, config)), setter(module, "k", 2), setter(config, "shift", 5)

    compare(functools.partial(observe_changes, reader))


LOOKUPS = {
    "constant": lambda: sys.modules["flags_for_a_test"],
    "variable": lambda name="flags_for_" + "a_test": sys.modules.get(name),
    "import_module": lambda: importlib.import_module("_".join(["flags", "for", "a", "test"])),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_module_that_is_looked_up_is_guarded(name, monkeypatch):
    def reader():
        module = loaded(monkeypatch, "flags_for_a_test", "scale = 2.0")
        return (lambda x: x * LOOKUPS[name]().scale), setter(module, "scale", 3.0)

    compare(functools.partial(observe_changes, reader))


def cached_getter():
    settings = functools.cache(lambda: {"gain": 2.0})
    return (lambda x: x * settings()["gain"]), lambda: settings().update(gain=3.0), settings.cache_clear


def cached_method():
    class Schedule:
        @property
        @functools.lru_cache(2)  # noqa: B019
        def table(self):
            return types.SimpleNamespace(gain=1.0)

    schedule = Schedule()
    return (lambda x: x * schedule.table.gain), lambda: setattr(schedule.table, "gain", 4.0)


def default_of_a_context_variable():
    variable = contextvars.ContextVar("options", default=(options := {"gain": 1}))
    return (lambda x: x * variable.get()["gain"]), lambda: options.update(gain=2)


def view_of_a_dict():
    values = (weights := {"a": 1}).values()
    return (lambda x: x * sum(values)), lambda: weights.update(b=2)


def computed_name_on_a_class():
    config, module = type("Config", (), {"gain_0": 1.0})(), new_module(inner_0=new_module(k=1))
    return (
        (lambda x: x * getattr(config, f"gain_{x.ndim - 1}") * getattr(module, "inner_" + str(0)).k),
        setter(type(config), "gain_0", 3.0),
        setter(module.inner_0, "k", 2),
    )


def switch_on_a_class_of_torchs():
    validate = torch.distributions.Distribution.set_default_validate_args
    validate(True)  # Importing Dynamo turns it off.
    checks = lambda x: x * torch.distributions.Normal(x, 1.0)._validate_args
    return checks, functools.partial(validate, False), functools.partial(validate, True)


def precision_setting():
    matmul = torch.backends.mkldnn.matmul
    return (
        (lambda x: x * (matmul.fp32_precision == "bf16")),
        setter(matmul, "fp32_precision", "bf16"),
        setter(matmul, "fp32_precision", matmul.fp32_precision),
    )


def dict_that_is_its_own_attributes():
    options = type("Options", (dict,), {})(gain=1.5)
    options.__dict__ = options
    changes = (setter(options, "gain", value) for value in (2.5, 3.5))
    return (lambda x: x * options.gain + options["gain"]), *changes


def current_thread():
    thread = threading.current_thread()
    gain = lambda x: x * getattr(threading.current_thread(), "gain", 1)
    return gain, setter(thread, "gain", 3), lambda: delattr(thread, "gain")


def subclasses():
    base, made = type("Base", (), {}), []
    total = lambda x: x * sum(cls.k for cls in base.__subclasses__())
    return total, lambda: made.append(type("Child", (base,), {"k": 2})), lambda: setattr(made[0], "k", 3)


def lists_that_become_one():
    holder = types.SimpleNamespace(left=[1], right=[1])
    return (lambda x: x * (holder.left is holder.right)), lambda: setattr(holder, "left", holder.right)


@pytest.mark.parametrize(
    "reader",
    [
        *(cached_getter, cached_method, default_of_a_context_variable, view_of_a_dict),
        *(dict_that_is_its_own_attributes, current_thread, subclasses),
        *(computed_name_on_a_class, switch_on_a_class_of_torchs, precision_setting, lists_that_become_one),
    ],
)
def test_a_change_is_noticed(reader):
    compare(functools.partial(observe_changes, reader))


def unseen_calls():
    libc = ctypes.CDLL(None)
    libc.srand(1)
    table, number, cached_calls = {"rand": libc.rand}, ctypes.c_int(0), []

    once = functools.cache(lambda: cached_calls.append(1))

    def bump():
        number.value += 1
        return number.value

    return {
        "ctypes": lambda x: x * (libc.rand() % 100),
        "ctypes in a dict": lambda x: x * (table["rand"]() % 100),
        "ctypes data": lambda x: x * bump(),
        "called by C": lambda x: x * len(set(itertools.starmap(os.urandom, [(8,)] * 2))) * (libc.rand() % 9),
        "script": torch.jit.CompilationUnit("def f(x):\n  return x * 2 if x.size(0) > 3 else x * 3\n").f,
        "store in a cache": lambda x: (once(), x * len(cached_calls)),
    }


@pytest.mark.parametrize("name", unseen_calls())
def test_a_call_that_gives_no_event_is_not_frozen(name):
    def scenario(jit):
        fn = jit(unseen_calls()[name])
        return [fn(torch.ones(size)) for size in (2, 2, 3, 4, 5)]

    compare(scenario, fallback="warn")


@cached
def test_an_unknown_function_that_is_not_called_does_no_harm(jit):
    rand, debug = ctypes.CDLL(None).rand, False
    fn = jit(lambda x: (x * rand() * time.time() if debug else x + 1, rand))
    return [(y, found is rand) for y, found in map(fn, torch.ones(3, 2))]


@compiled
def test_a_cached_call_holds_the_lock(jit):
    lock, state = threading.Lock(), types.SimpleNamespace(total=torch.zeros(2))

    @jit
    def add(x):
        with lock:
            state.total = state.total + x

    add(torch.ones(2)), add(torch.ones(2))
    with lock:
        (worker := threading.Thread(target=add, args=(torch.ones(2),))).start()
        worker.join(0.2)
        state.total = state.total * 10
    worker.join()
    return state.total


def test_a_scaler_and_a_stored_autocast():
    def scenario(jit):
        net, scaler = nn.Linear(3, 2), torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

        @jit
        def step(x, precision):
            with precision:
                y = net(x)
            scaler.scale(y.float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return y.dtype

        modes = [torch.autocast("cpu", enabled=n > 3) for n in range(6)]
        return [(step(torch.randn(4, 3), mode), scaler.get_scale()) for mode in modes]

    compare(scenario)


@compiled
def test_inner_blocks_decide_which_tensors_are_inference_tensors(jit):
    with torch.inference_mode():
        count = torch.zeros(1)

    @jit
    def step(x):
        with torch.inference_mode():
            inside = x * 2 + count.add_(1)
        with torch.inference_mode(False):
            outside = x.detach() + torch.arange(2.0)
        return inside, inside[:1], outside, x[:1]

    seen = []
    for mode in (False, False, True, True):
        x = torch.randn(2)
        with torch.inference_mode(mode):
            seen += [(t.clone(), t.is_inference()) for t in step(x)]
    return seen, count.item()


@faithful(eager_calls=2)
def test_gradients_outside_the_callers_inference_mode(jit):
    fn, x = jit(torch.inference_mode(False)(lambda x: x.sin())), leaf(2)
    with torch.inference_mode():
        results = [fn(x) for _ in range(2)]
    return [torch.autograd.grad(y.sum(), x) for y in results]


def test_numbers_in_containers_vary_and_leave_no_symbol_behind():
    def scenario(jit):
        Range = collections.namedtuple("Range", "low high")
        group, limits, seen = {"betas": (0.9, 0.5)}, [2, Range(0.5, 2.5)], []
        recipe = functools.lru_cache(lambda n: [n, n])

        @jit
        def step(x, pair):
            return x.clamp(*limits[1]) * group["betas"][0] + limits[0] * pair[1][0] + len(recipe(x.shape[0]))

        for n in range(2, 8):
            group["betas"], limits[:] = (n / 10, 0.5), (n, Range(n / 9, 2.5))
            seen.append(step(torch.randn(3), (None, [n * 1.5])))
        assert not any(map(is_symbolic, (*group["betas"], limits[0], *limits[1], *recipe(3))))
        return seen

    (stats,) = compare(scenario)
    assert stats.cache_misses == 2


@compiled
def test_a_store_is_repeated_though_it_wrote_what_a_variable_held(jit):
    state, table, seen = types.SimpleNamespace(), {}, []

    @jit
    def reset(x):
        state.patience = table["patience"] = 4
        return x + 1

    for state.patience in (3, 4, 6, 7):
        table["patience"] = state.patience
        seen.append((reset(torch.ones(1)), state.patience, dict(table)))
    return seen


@compiled
def test_a_changing_number_as_a_key_is_stored_as_a_number(jit):
    table, seen = {}, set()
    note = jit(lambda x, rate: (table.update({rate: len(table)}), seen.add(x.shape[0] // 2), x + 1)[-1])
    results = [note(torch.ones(4 + 2 * n), n / 8 + 0.1) for n in range(4)]
    return results, table, sorted(seen), {type(key).__name__ for key in (*table, *seen)} == {"int", "float"}


@compiled
def test_stores_leave_iterators_valid(jit):
    totals, recent = dict.fromkeys("abc", torch.zeros(2)), collections.deque([torch.ones(1)] * 3)
    ordered = collections.OrderedDict(totals)
    del totals["a"]

    @jit
    def add(key, x):
        totals[key], ordered[key], recent[0] = totals[key] + x, x * 2, x[:1]

    keys = [(key, other, add(key, torch.ones(2))) for _ in recent for key in totals for other in ordered]
    return keys, totals, ordered, list(recent)


@compiled
def test_a_rehearsal_leaves_every_function_in_its_place(jit):
    module = new_module("import time\ndef f(x): return getattr(x, 'sin')() if id(time.time) else print(x)")
    before = dict(vars(module)), time.time, dict(vars(torch.Tensor)), np.random.rand
    result = attempt(jit(module.f), torch.ones(1))
    after = dict(vars(module)), time.time, dict(vars(torch.Tensor)), np.random.rand
    return snap(result), before == after, type(time.time).__name__
