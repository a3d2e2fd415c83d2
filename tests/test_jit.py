"""`jit` itself: options, warnings, limits, threads and interruptions."""

import copy
import cProfile
import gc
import pickle
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import jit, leaf, no_cycle_collector
from torch.testing import assert_close

import tracecomp
from tracecomp.extend import Transform
from tracecomp.runtime import settling


def chatty(x):
    sys.stdout.write("step\n")
    return x + 1


@tracecomp.jit(executors=["torch"])
def decorated(x):
    """Adds one."""
    return x + 1


@pytest.mark.parametrize(
    "options",
    [
        {"fallback": "ignore"},
        {"dynamic": 1},
        {"rng": None},
        {"memory_budget": -1},
        {"memory_budget": "1GB"},
        {"transforms": [len]},
        {"executors": ["tpu"]},
    ],
    ids=str,
)
def test_a_bad_option_is_named_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options)).rstrip("s")):
        tracecomp.jit(**options)


def test_what_is_not_callable_or_not_jitted_is_refused():
    with pytest.raises(TypeError, match="not int"):
        tracecomp.jit(3)
    with pytest.raises(TypeError, match=r"what tracecomp\.jit returned"):
        tracecomp.stats(chatty)
    with pytest.raises(RuntimeError, match="has not been called"):
        tracecomp.last_traces(jit(chatty))


def test_any_callable_can_be_jitted():
    class Holder:
        k = 2

        def __call__(self, x):
            return x * self.k

        @jit
        @classmethod
        def by_class(cls, x):
            return x * cls.k

        @jit
        @staticmethod
        def static(self):
            return self * 2

    x = torch.randn(2)
    for fn in (jit(Holder()), jit(Holder().__call__), Holder().by_class, Holder().static):
        assert_close(fn(x), x * 2)
    assert_close(Holder.static(self=x), x * 2)
    assert_close([jit(torch.sin)(x), jit(torch.Tensor.sin)(x), jit(x.sin)()], [x.sin()] * 3)


def test_a_decorated_function_keeps_its_name_and_pickles():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Adds one.")
    assert pickle.loads(pickle.dumps(decorated)) is copy.deepcopy(decorated) is decorated


def test_falling_back_warns_once_with_the_line_and_a_remedy(capsys):
    fn = jit(chatty, fallback="warn")
    with pytest.warns(UserWarning) as caught:
        for size in (1, 1, 2):
            fn(torch.ones(size))
    (warning,) = caught
    assert f"test_jit.py:{chatty.__code__.co_firstlineno + 1}" in str(warning.message)
    assert "write" in str(warning.message) and "Move it out" in str(warning.message)
    assert warning.filename == __file__ and capsys.readouterr().out == "step\n" * 3
    assert (tracecomp.stats(fn).eager_calls, tracecomp.stats(fn).cache_misses) == (3, 1)


def test_fallback_error_raises_before_anything_happens(capsys):
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match=r"cannot be compiled.*write"):
        jit(lambda t: chatty(t.add_(1)))(x)
    assert x.item() == 1 and not capsys.readouterr().out


def test_one_call_that_cannot_be_compiled_does_not_condemn_the_others():
    fn = jit(lambda x: x * 2, fallback="warn")
    with pytest.warns(UserWarning, match="sparse"):
        fn(torch.ones(2).to_sparse())
    fn(torch.ones(2))
    assert tracecomp.stats(fn).eager_calls == 1


def test_the_users_errors_are_eager_modes_own_and_use_up_nothing():
    fn = jit(lambda a, b: a @ b)
    for _ in range(settling.MAX_FAILED_REHEARSALS + 1):
        with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
            fn(torch.ones(2, 3), torch.ones(2, 3))
    assert caught.value.__context__ is None
    assert fn(torch.ones(1, 2), torch.ones(2, 1)).item() == 2


@pytest.mark.parametrize("by_value", [False, True])
def test_retracing_is_capped(by_value, monkeypatch):
    monkeypatch.setattr(settling, "MAX_TRACES_FOR_VALUES" if by_value else "MAX_TRACES", 3)
    fn = jit(lambda x, label: (x + 1, label, x.tolist() if by_value else None), fallback="warn")
    with pytest.warns(UserWarning, match="new values" if by_value else "traces already"):
        for step in range(8):
            x, label = torch.tensor([[step]]), "same" if by_value else str(step)
            assert fn(x, label)[1:] == (label, [[step]] if by_value else None)
    assert tracecomp.stats(fn).cache_misses == 3


def test_threads_share_one_first_call():
    fn, barrier = jit(lambda x: (x.sin() * 2).sum()), threading.Barrier(4)

    def work(_):
        x = leaf(3)
        barrier.wait(60)
        for _ in range(5):
            assert_close(torch.autograd.grad(fn(x), x)[0], 2 * x.detach().cos())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert tracecomp.stats(fn).cache_misses == 1


def test_first_calls_in_threads_lose_no_write():
    count, barrier = torch.zeros(()), threading.Barrier(4)
    fn = jit(lambda x: (count.add_(1), x.sin().cos().tanh())[1], dynamic=False)

    def work(size):
        barrier.wait(60)
        fn(torch.ones(size))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))
    assert count.item() == 4


def test_an_interrupted_rehearsal_leaves_no_mark():
    state, log, interrupt = torch.zeros(2), [], [True]

    def step(x):
        state.add_(torch.rand(2))
        log.append(1)
        if interrupt:
            with torch.no_grad(), torch.autocast("cpu"):
                raise KeyboardInterrupt
        return x * 2

    fn, x, generator = jit(step), leaf(2), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        fn(x)
    assert not state.any() and not log and torch.equal(generator, torch.get_rng_state())
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and sys.getprofile() is None
    interrupt.clear()
    assert fn(leaf(2)).requires_grad and log == [1]


def test_an_interrupted_compilation_can_be_repeated():
    class Interrupts(Transform):
        armed = True

        def transform_trace(self, trace):
            if self.armed:
                self.armed = False
                raise KeyboardInterrupt
            return trace

    fn, x = jit(lambda x: x.add_(1), transforms=[Interrupts()]), torch.zeros(1)
    with pytest.raises(KeyboardInterrupt):
        fn(x)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fn, x).result(60).item() == 1


def test_under_another_profiler():
    fn = jit(lambda x: x + 1, fallback="warn")
    with warnings.catch_warnings(), cProfile.Profile() as profile:
        warnings.simplefilter("ignore")
        assert fn(torch.ones(1)).item() == 2
        torch.zeros(1)
    assert any("zeros" in str(entry.code) for entry in profile.getstats())
    fn(torch.ones(1))
    assert tracecomp.last_traces(fn)


def test_a_dropped_model_is_freed_at_once():
    jit(torch.nn.Linear(2, 2))(leaf(2))
    with no_cycle_collector():
        fast = jit(torch.nn.Linear(2, 2))
        fast(leaf(2)).sum().backward()
        weight = weakref.ref(fast.weight)
        del fast
        assert weight() is None


def test_cached_calls_do_not_grow_the_heap():
    fn, counts = jit(lambda x: x.sin().sum()), []
    for _ in range(3):
        for _ in range(100):
            fn(leaf(2)).backward()
        counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 50


def test_compiling_does_not_import_torchs_compiler():
    program = (
        "import sys, torch, tracecomp\n"
        "net = tracecomp.jit(torch.nn.Linear(2, 2), executors=['torch'], fallback='error')\n"
        "net(torch.ones(2)).sum().backward()\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
