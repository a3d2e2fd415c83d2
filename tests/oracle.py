"""Eager mode as the oracle: a scenario takes `jit`, and returns what a user would observe."""

import contextlib
import gc
import os
import warnings

import torch

import tracecomp

# `TRACECOMP_TEST_EXECUTORS=torch` gives a quicker run, which builds no kernels.
EXECUTORS = os.environ.get("TRACECOMP_TEST_EXECUTORS", "").split() or None


def jit(target, **options):
    """On the real kernels, and with no way to run eagerly."""
    return tracecomp.jit(target, **{"executors": EXECUTORS, "fallback": "error", **options})


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def snap(value):
    """The tensors in plain containers, as they are now."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, dict):
        return {key: snap(item) for key, item in value.items()}
    return [snap(item) for item in value] if isinstance(value, (list, tuple)) else value


def grads(module):
    return snap([parameter.grad for parameter in module.parameters()])


def attempt(fn, *args, **kwargs):
    """The result, or the name of the exception."""
    try:
        return snap(fn(*args, **kwargs))
    except Exception as error:
        return type(error).__name__


@contextlib.contextmanager
def no_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_same(got, want, path="result"):
    if isinstance(want, torch.Tensor):
        assert isinstance(got, torch.Tensor), path
        assert got.requires_grad == want.requires_grad, f"{path}.requires_grad"
        rough = want.dtype in (torch.bfloat16, torch.float16)
        tolerance = 0 if not (want.is_floating_point() or want.is_complex()) else 3e-2 if rough else 1e-4
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{path}: {text}"
        )
    elif isinstance(want, dict):
        assert list(got) == list(want), path
        for key in want:
            assert_same(got[key], want[key], f"{path}[{key!r}]")
    elif isinstance(want, (list, tuple)):
        assert type(got).__name__ == type(want).__name__ and len(got) == len(want), path
        for place, pair in enumerate(zip(got, want)):
            assert_same(*pair, f"{path}[{place}]")
    elif type(want) is float:
        assert_same(torch.tensor(got), torch.tensor(want), path)
    else:
        assert type(got) is type(want) and got == want, f"{path}: {got!r}, but eager mode gives {want!r}"


def compare(scenario, **options):
    """Runs `scenario` both ways, and returns the stats of each thing that it jitted."""
    jitted = []

    def compiling(target):
        jitted.append(jit(target, **options))
        return jitted[-1]

    torch.manual_seed(0)
    want = scenario(lambda target: target)
    assert want is not None, "the scenario observes nothing"
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*runs eagerly")
        got = scenario(compiling)
    assert_same(got, want)
    return [tracecomp.stats(target) for target in jitted]


def compiled(scenario):
    """Makes a test: the scenario observes the same as in eager mode, and every call is compiled."""

    def test():
        assert compare(scenario)

    return test


def cached(scenario):
    """As `compiled`, and each function's calls share at most two traces."""

    def test():
        for stats in compare(scenario):
            assert stats.cache_hits and stats.cache_misses <= 2, stats

    return test


def faithful(*, eager_calls):
    """As `compiled`, but that many calls may run eagerly, since they do what no trace can."""

    def make_test(scenario):
        def test():
            every = compare(scenario, fallback="warn")
            assert every and sum(stats.eager_calls for stats in every) <= eager_calls, every

        return test

    return make_test
