"""A quick run of the random programs in `fuzz.py`."""

import fuzz
import pytest
import torch
from oracle import assert_same, jit, leaf

import tracecomp
from tracecomp.ops import prims

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("executor", "seeds"), [("torch", range(200)), ("cpu", range(120, 135)), ("triton", range(120, 135))]
)
def test_random_programs_agree_with_eager_mode(executor, seeds):
    if executor == "triton":
        pytest.importorskip("triton")
    outcomes = [fuzz.check(seed, executor) for seed in seeds]
    differences = [difference for difference, _ in outcomes if difference]
    assert not differences, "\n\n".join(differences)
    stats = [tracecomp.stats(fast) for _, fast in outcomes]
    assert 4 * sum(each.eager_calls for each in stats) < sum(each.calls for each in stats)
    assert any(fast.last_entry and fast.last_entry.recording.sizes.variables for _, fast in outcomes)


def test_floor_division_has_no_gradient():
    y = jit(lambda x: x // 2)(leaf(3))
    with pytest.raises(RuntimeError, match="not implemented"):
        y.sum().backward()


@pytest.mark.parametrize("fn", [torch.softmax, torch.log_softmax])
def test_softmax_of_no_integers(fn):
    x = torch.zeros(0, 5, dtype=torch.bool)
    assert_same(jit(lambda x: fn(x, 1))(x), fn(x, 1))


def test_a_copy_that_is_returned_before_its_source_has_its_own_memory():
    def fn(x):
        total = x.sum(0)
        return total.clone(), total

    copy, total = jit(fn)(torch.randn(3, 3))
    assert copy.data_ptr() != total.data_ptr()


def test_a_seed_always_gives_the_same_program():
    assert fuzz.Program(7).source == fuzz.Program(7).source != fuzz.Program(8).source


def test_a_kernel_that_does_not_build_is_found(monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert any("could not build" in (fuzz.check(seed, "cpu")[0] or "") for seed in range(10))


def test_a_wrong_primitive_is_found(monkeypatch):
    monkeypatch.setattr(prims.mul, "fn", torch.add)
    assert any(fuzz.check(seed, "torch")[0] for seed in range(40))
