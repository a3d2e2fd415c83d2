"""`jit(cuda_graphs=True)` replays, and still does what eager mode does."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from cuda_support import count_launches, jit, leaf, simulator
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tracecomp
from tracecomp.runtime.api import jitted_function
from tracecomp.runtime.graphs import replaying


def graphed(target, **options):
    return jit(target, cuda_graphs=True, **options)


def randn(*shape):
    return torch.randn(shape, device="cuda")


def replays(fast, name="forward"):
    return sum(part.outcomes[""] for part in jitted_function(fast).log.graphed if part.name == name)


def graph_count(fast):
    return sum(len(part.graphs) for part in jitted_function(fast).log.graphed)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.BatchNorm1d(8), nn.Linear(8, 4)).cuda()


def test_training_follows_eager_mode_and_launches_only_copies():
    ours = network()
    theirs, fast, losses = copy.deepcopy(ours), graphed(ours), ([], [])
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (ours, theirs)]
    batches = [randn(6, 8) for _ in range(6)]
    for step, x in enumerate(batches):
        for net, optimizer, kept in zip((fast, theirs), optimizers, losses):
            kept.append(net(x).square().mean())
            kept[-1].backward()
            if step % 2:  # In between, gradients accumulate.
                optimizer.step(), optimizer.zero_grad()
    assert_close(*losses)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert replays(fast) == replays(fast, "backward") == 5 and graph_count(fast) == 2
    assert simulator is None or count_launches(lambda: fast(x)) <= 2


def test_many_forwards_are_alive_at_once():
    net = network()
    fast, batches = graphed(net), [leaf(6, 8) for _ in range(replaying.MAX_GRAPHS + 3)]
    for _ in range(2):
        results = [[fn(x) for x in batches] for fn in (fast, net)]
        assert_close(*results)
        for x, *pair in zip(batches, *results):
            assert_close(*[torch.autograd.grad(y.sin().sum(), (x, net[0].weight)) for y in pair])
    assert replays(fast) == 2 * replaying.MAX_GRAPHS
    assert "with their saved tensors in use" in str(tracecomp.explain(fast))


def test_a_retained_graph_and_a_second_derivative_outlive_later_calls():
    def fn(x, w):
        return ((x @ w).tanh() @ w).exp()

    fast, x, w = graphed(fn), leaf(3, 3), leaf(3, 3)

    def run(fn):
        y = fn(x, w).sum()
        (first,) = torch.autograd.grad(y, x, create_graph=True)
        fn(leaf(3, 3), w).sum().backward()
        return first, *torch.autograd.grad(y, w, retain_graph=True), *torch.autograd.grad(first.sum(), w)

    for _ in range(3):
        assert_close(run(fast), run(fn))
    assert replays(fast)


def test_weights_are_seen_however_they_change():
    net, x = nn.Linear(8, 8).cuda(), randn(2, 8)
    fast, kept = graphed(net), []
    for step in range(9):
        if step % 2:
            kept.append(net.weight.data)  # So that the new weight lies elsewhere.
            net.weight.data = randn(8, 8)
        net.bias.data.add_(1)
        with torch.inference_mode():
            assert_close(fast(x), net(x))
    assert replays(fast) == 8 and graph_count(fast) == 1


def test_writes_views_and_layouts_are_eager_modes():
    def fn(x, total, wide):
        total[1:] += x.sum(0)
        y = x.T * wide
        return y, y[1:], x[1], x, x.cos()[:, ::2]

    fast, kept = graphed(fn), []
    for _ in range(4):
        x, total, wide = randn(3, 4), randn(5), randn(4, 1).expand(4, 3)
        expected, version = total.clone(), total._version
        got = fast(x, total, wide)
        kept.append(((*got, total), (*fn(x, expected, wide), expected)))
        assert total._version > version
        assert got[1]._base is got[0] and got[2]._base is x and got[3] is x and got[0]._base is None
    assert_close(*zip(*kept), check_stride=True)
    assert replays(fast) >= 3


def test_the_random_stream_advances_as_in_eager_mode():
    def fn(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    fast, x, results = graphed(fn), leaf(64), []
    for each in (fast, fn):
        torch.manual_seed(0)
        results.append([each(x).detach() for _ in range(4)] + [randn(4)])
    assert replays(fast) == 3 and not torch.equal(*results[0][2:4])
    start = -1 if simulator else 0  # Its replays draw other numbers, though as many.
    assert_close(results[0][start:], results[1][start:])


def test_memory_is_bounded_when_sizes_vary(monkeypatch):
    monkeypatch.setattr(replaying, "STALE_AFTER", 40)
    fast, w = graphed(lambda x, w: x @ w @ w, dynamic=True), randn(8, 8)
    reserved = []
    for rows in range(2, 50):
        for _ in range(4):
            x = randn(rows, 8)
            assert_close(fast(x, w), x @ w @ w)
        assert graph_count(fast) <= replaying.MAX_GRAPHS
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[12] and replays(fast) > 3 * replaying.MAX_GRAPHS


def test_graphs_go_with_their_function():
    def allocated_after_use():
        fast = graphed(lambda x: (x @ x).exp() @ x)
        for _ in range(3):
            fast(leaf(16, 16)).sum().backward()
        del fast
        gc.collect()
        return torch.cuda.memory_allocated()

    assert allocated_after_use() == allocated_after_use()


def test_a_changing_number_is_never_baked_in():
    fast, x = graphed(lambda x, scale: x.sin() * scale), randn(8)
    for scale in (0.5, 0.25, 0.25, 0.25, 3.0, 0.25, 3.0, 3.0):
        assert_close(fast(x, scale), x.sin() * scale)
    assert replays(fast) >= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_is_captured(dtype):
    def fn(x):
        return F.scaled_dot_product_attention(x * 2, x, x, is_causal=True)

    fast = graphed(fn, dynamic=True)
    for _ in range(3):
        x = leaf(2, 2, 8, 16, dtype=dtype)
        assert_close(*[torch.autograd.grad(each(x).sum(), x) for each in (fast, fn)], rtol=5e-2, atol=5e-2)
    assert replays(fast) == replays(fast, "backward") == 2


@torch.library.custom_op("graph_tests::count_", mutates_args=["x"])
def count_(x: torch.Tensor) -> None:
    x += 1


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x.detach()[x > -9].exp(), "reads a tensor's value on the host"),
        (lambda x: torch.special.i0(x).exp(), "autograd must see aten.i0"),
        (lambda x: x.cpu() + 1, "not on a CUDA device"),
        (lambda x: torch.histc(x.detach(), 3) + 1, "synchronizing CUDA operation"),
        (lambda x: count_(y := x.detach() * 2) or y, "may do more than launch kernels"),
        (lambda x: checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False), "saved-tensor hooks"),
    ],
)
def test_what_cannot_be_captured_runs_without_a_graph_and_explain_says_why(fn, reason):
    fast = graphed(fn)
    for _ in range(3):
        x = leaf(4, 4)
        assert_close(fast(x), fn(x))
    assert torch.randn(2, device="cuda").tolist() and not torch.cuda.is_current_stream_capturing()
    assert reason in " ".join(str(tracecomp.explain(fast)).split())


def test_a_users_own_capture_holds_the_kernels_themselves():
    fast, x, graph = graphed(torch.sin), randn(8), torch.cuda.CUDAGraph()
    fast(x), fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert_close(y, x.sin())


def test_the_option_is_checked_and_pickled():
    with pytest.raises(ValueError, match="cuda_graphs must be one of False, True"):
        tracecomp.jit(torch.sin, cuda_graphs="yes")
    fast, x = graphed(nn.Tanh()), randn(8)
    fast(x), fast(x)
    loaded = pickle.loads(pickle.dumps(fast))
    assert_close([loaded(x), loaded(x)], [x.tanh()] * 2)
    assert replays(loaded) == 1
