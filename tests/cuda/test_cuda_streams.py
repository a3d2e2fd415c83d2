"""A user's streams and events inside a jitted function, and a first call inside a user's capture."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cuda_support import count_launches, count_syncs, jit, leaf, needs_two_gpus, simulator, triton_launches
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tracecomp


def randn(*shape, device="cuda"):
    return torch.randn(shape, device=device)


def streams_of(step):
    return [launch.stream for launch in triton_launches(step)]


def stream_steps(fast):
    steps = tracecomp.last_linked_trace(fast).bound_symbols
    return [step.sym.name for step in steps if step.sym.module == "streams" or step.sym.callee]


@pytest.mark.parametrize("enter", [torch.cuda.stream, lambda stream: stream], ids=["function", "with"])
def test_work_runs_on_its_own_stream_forward_and_backward(enter):
    side, caller = torch.cuda.Stream(), torch.cuda.Stream()

    def fn(x):
        y = x.sin()
        side.wait_stream(torch.cuda.current_stream())
        with enter(side):
            z = y.exp()
        torch.cuda.current_stream().wait_stream(side)
        return z.tanh()

    fast = jit(fn, executors=["triton"])
    for stream in (torch.cuda.current_stream(), caller, caller):
        with torch.cuda.stream(stream):
            x = leaf(40)
            got, want = fast(x), fn(x)
            assert torch.cuda.current_stream() == stream
            assert_close(*[(y, *torch.autograd.grad(y.sum(), x)) for y in (got, want)])
            if simulator:
                expected = [each.cuda_stream for each in (stream, side, stream)]
                assert streams_of(lambda: fast(x).sum().backward()) == expected * 2
                assert not count_syncs(lambda: fast(x))
    assert tracecomp.stats(fast).cache_misses == 2


def test_streams_and_events_made_in_the_call_keep_their_order():
    def fn(x):
        side, done = torch.cuda.Stream(), torch.cuda.Event()
        side.wait_event(torch.cuda.current_stream().record_event())
        with torch.cuda.stream(side):
            y = x * 2
            done.record()
        x.record_stream(side)
        done.wait()
        return y + 1

    fast = jit(fn)
    for x in (randn(8), randn(8)):
        assert_close(fast(x), fn(x))
    assert tracecomp.stats(fast).cache_misses == 1
    assert [name for name in stream_steps(fast) if not name.startswith("part")] == [
        *("record", "wait", "switch", "record", "switch", "record_stream", "wait", "hand_over")
    ]


def test_streams_that_fill_one_tensor_wait_for_each_other():
    """The trace makes the second write read the first one's result, which the user had no need to order."""
    sides = [torch.cuda.Stream() for _ in range(2)]

    def fn(x):
        result = torch.zeros_like(x)
        for row, side in enumerate(sides):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                result[row] = x[row].exp()
        for side in sides:
            torch.cuda.current_stream().wait_stream(side)
        return result

    fast, x = jit(fn), randn(2, 8)
    assert_close(fast(x), fn(x))
    steps = tracecomp.last_linked_trace(fast).bound_symbols
    assert tuple(sides) in [step.args[1:] for step in steps if step.sym.name == "hand_over"]


def test_an_event_and_a_sync_still_follow_the_write_before_them():
    side, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))

    def fn(total, x):
        start.record()
        with torch.cuda.stream(side):
            start.wait()
            total.add_(x)
            end.record()
        end.synchronize()

    fast, total, x = jit(fn), torch.zeros(8, device="cuda"), randn(8)
    fast(total, x), fast(total, x)
    assert_close(total, 2 * x)
    assert start.elapsed_time(end) >= 0
    assert stream_steps(fast)[-3:] == ["wait_stream", "record", "synchronize"]


def test_a_failed_guard_leaves_the_callers_stream_current():
    side, before = torch.cuda.Stream(), torch.cuda.current_stream()

    def fn(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x + 1 if x.sum() > 0 else x - 1
        torch.cuda.synchronize()
        return y

    fast = jit(fn)
    for sign in (1, -1, 1):
        x = sign * torch.ones(4, device="cuda")
        assert_close(fast(x), fn(x))
        assert torch.cuda.current_stream() == before
    assert tracecomp.stats(fast).cache_misses == 2


@needs_two_gpus
def test_a_stream_of_another_device():
    side = torch.cuda.Stream(1)

    def fn(x, y):
        side.wait_stream(torch.cuda.current_stream(1))
        with torch.cuda.stream(side):
            results = x.sin(), y.cos()
        side.synchronize()
        return results

    fast, args = jit(fn, executors=["triton"]), (randn(8), randn(8, device="cuda:1"))
    assert_close(fast(*args), fn(*args))
    assert torch.cuda.current_device() == 0
    assert simulator is None or sorted(streams_of(lambda: fast(*args))) == [0, side.cuda_stream]


def _waits(x):
    torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
    return x.sin()


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: torch.cuda.set_stream(torch.cuda.Stream()), "leaves another CUDA stream current"),
        (lambda x: torch.cuda.current_stream().record_event(), "a new Event"),
        (lambda x: x + torch.cuda.current_stream().query(), "query"),
        (lambda x: checkpoint(_waits, x, use_reentrant=False), "inside a checkpoint block"),
    ],
)
def test_what_a_trace_cannot_repeat_is_refused(fn, reason):
    before = torch.cuda.current_stream()
    with pytest.raises(tracecomp.CompileError, match=reason):
        jit(fn)(leaf(4))
    assert torch.cuda.current_stream() == before


def test_a_first_call_inside_a_capture_adds_only_its_own_kernels():
    ours = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3)).cuda()
    theirs, x, graph, results = copy.deepcopy(ours), randn(5, 2, 4, 4), torch.cuda.CUDAGraph(), []

    def fn(net, x):
        y = net(x)
        return y, F.dropout(y, 0.5)

    fast, warm = jit(fn), jit(fn)
    spare = copy.deepcopy(ours)
    with torch.no_grad():
        warm(spare, x)  # The libraries cannot start inside a capture.
        with torch.cuda.graph(graph):
            captured = (count_launches if simulator else lambda step: step())(
                lambda: results.extend(fast(ours, x))
            )
        if simulator:  # The generator's state takes two launches.
            assert captured <= count_launches(lambda: warm(spare, x)) + 2
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert_close(results[0], theirs(x))
        assert_close(ours.state_dict(), theirs.state_dict())
        assert_close(fast(ours, x)[0], theirs(x))
    assert tracecomp.stats(fast).cache_misses == 1
