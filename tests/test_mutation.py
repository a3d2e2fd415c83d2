"""Writes and aliases: the caller's memory ends as it would in eager mode."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import attempt, cached, compare, compiled, faithful, grads, jit, leaf, snap
from torch import nn

import tracecomp
from tracecomp.ir import Effect

VIEWS = {
    "whole": lambda t: t,
    "row": lambda t: t[1],
    "stepped": lambda t: t[::2, 1:],
    "transposed": lambda t: t.T[1:],
    "diagonal": lambda t: t.diagonal(1),
    "flat": lambda t: t.view(-1)[3:9],
    "chunk": lambda t: t.narrow(1, 2, 2).unsqueeze(0),
    "unfold": lambda t: t.unfold(1, 2, 2)[:, 1],
    "strided": lambda t: t.as_strided((2, 2), (5, 2)),
    "moved": lambda t: t.view(2, 2, 4).movedim(0, 2)[..., 1],
    "expanded": lambda t: t[:1].expand(1, 1, 4),
    "empty": lambda t: t[2:2],
}
WRITES = {
    "add_": lambda view, w: view.add_(w),
    "mul_": lambda view, w: view.mul_(3),
    "zero_": lambda view, w: view.zero_(),
    "copy_": lambda view, w: view.copy_(w * 2),
    "fill_": lambda view, w: view.fill_(w),
    "masked_fill_": lambda view, w: view.masked_fill_(view > 0, -1.0),
    "cumsum_": lambda view, w: view.cumsum_(-1),
    "uniform_": lambda view, w: view.uniform_(),
}


@pytest.mark.parametrize("seed", range(24))
def test_random_writes_through_views(seed):
    chooser = random.Random(seed)
    steps = [(chooser.randrange(2), *map(chooser.choice, ([*VIEWS], [*WRITES]))) for _ in range(3)]
    steps[0] = (seed % 2, [*VIEWS][seed // 2], steps[0][2])
    early, late = chooser.choices([*VIEWS], k=2)

    def edit(x, w):
        bases = x, x + 1
        before = VIEWS[early](bases[seed % 2])
        for base, view, write in steps:
            WRITES[write](VIEWS[view](bases[base]), w)
        return before, VIEWS[late](bases[1]), (x * 2 + bases[1]).sum()

    def scenario(jit):
        fn, seen = jit(edit), []
        for needs_grad in (False, True, True):
            source, w = (t.requires_grad_(needs_grad) for t in (torch.randn(4, 4), torch.randn(())))
            x = source + 0
            outs = fn(x, w)
            outs[0].mul_(2)
            if needs_grad:
                sum(t.sin().sum() for t in (*outs, x)).backward()
            seen.append(snap((outs, [t.stride() for t in outs[:2]], x, source.grad, w.grad)))
        return seen

    compare(scenario)


@compiled
def test_the_rehearsal_leaves_history_and_versions_alone(jit):
    fn, seen = jit(lambda x, y: (x.mul_(2), y.sin())[1]), []
    for _ in range(2):
        source, y = leaf(3), torch.randn(3)
        x, kept = source + 1, source * y
        fn(x, y)
        (x.sum() + kept.sum()).backward()
        seen.append((source.grad, x._version > 0, y._version))
    return seen


@compiled
def test_a_write_invalidates_what_the_caller_saved(jit):
    fns = jit(lambda t: t.add_(1)), jit(lambda t: t[0].zero_()), jit(lambda t: t.data.add_(1))
    seen = []
    for fn in fns * 2:
        w, x = leaf(3), torch.randn(3)
        loss = (w * x).sum()
        fn(x)
        seen.append((attempt(loss.backward), w.grad))
    return seen


@cached
def test_swapping_and_rotating_inputs(jit):
    @jit
    def rotate(a, b, c):
        first = a.clone()
        a.copy_(b)
        b.copy_(c.flip(0))
        c.copy_(first)
        return first

    state = [torch.randn(3) for _ in range(3)]
    return [snap((rotate(*state), state)) for _ in range(3)]


@cached
def test_out_arguments_and_foreach(jit):
    @jit
    def fill(x, values, indices, many):
        torch.sort(x, out=(values, indices))
        torch._foreach_mul_(many, 2)
        grown = torch.empty(0)
        torch.add(x, many[0], out=grown)
        return torch.mul(grown, 2, out=x)

    seen = []
    for _ in range(2):
        args = (
            torch.randn(4),
            torch.empty(4),
            torch.empty(4, dtype=torch.long),
            list(torch.randn(2, 4).clone()),
        )
        seen.append((fill(*args) is args[0], args))
    return seen


@cached
def test_running_statistics(jit):
    net = nn.Sequential(nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True))
    fast, seen = jit(lambda x: net(x) + net[0](x * 2)), []
    for _ in range(3):
        fast(torch.randn(4, 3, 5)).square().sum().backward()
        seen.append(snap((dict(net.state_dict()), grads(net))))
    return seen


@cached
def test_spectral_norm_and_embedding_renorm(jit):
    net = nn.Sequential(
        nn.Embedding(5, 3, max_norm=1.0), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2))
    )
    fast, seen = jit(net), []
    for _ in range(3):
        fast(torch.randint(5, (4,))).sum().backward()
        seen.append(snap((dict(net.state_dict()), grads(net))))
    return seen


@cached
def test_a_literal_is_fresh_on_each_call(jit):
    fn = jit(lambda x: torch.tensor([1.0, 2.0]).add_(x))
    return [fn(torch.randn(2)).mul_(2) for _ in range(3)]


@cached
def test_a_result_is_not_changed_by_a_later_write(jit):
    total = torch.zeros(3)

    @jit
    def step(x):
        old, view = total * 1, total[1:]
        total.add_(x)
        return old, view, total.clone(), total

    return [step(torch.randn(3)) for _ in range(3)]


@faithful(eager_calls=1)
def test_illegal_writes_raise(jit):
    with torch.inference_mode():
        frozen = torch.ones(3)
    with torch.no_grad():
        quiet_view = (leaf(4) + 1)[1:]
    fn, seen = jit(lambda t, w: t.mul_(w).sum()), []
    targets = [torch.ones(3), frozen, torch.ones(1).expand(3), leaf(3) + 1, leaf(3), leaf(4)[1:], quiet_view]
    for target in (*targets, (leaf(2, 3) + 1).unbind()[0]):
        seen.append((attempt(fn, target, torch.full((3,), 2.0)), snap(target)))
    return seen


@compiled
def test_a_failed_write_comes_after_the_earlier_ones(jit):
    fn, seen = jit(lambda count, t: (count.add_(1), t.mul_(2))), []
    for target in (leaf(3) + 1, leaf(4)[1:], leaf(3) + 1):
        count = torch.zeros(1)
        seen.append((attempt(fn, count, target), count))
    return seen


@faithful(eager_calls=2)
def test_writing_to_what_backward_needs_raises_in_backward(jit):
    fn = jit(lambda x: x.exp().add_(1).sum())
    return [attempt(fn(leaf(3)).backward) for _ in range(2)]


@faithful(eager_calls=6)
def test_writes_that_change_memory(jit):
    programs = (
        lambda t: t.resize_(2, 3).fill_(1),
        lambda t: t.set_(t * 2),
        lambda t: t.view(torch.int32).add_(1),
    )
    seen = []
    for fn in map(jit, programs):
        for x in torch.randn(4), torch.randn(4):
            seen.append((fn(x), x))
    return seen


@compiled
def test_a_view_as_an_argument_passes_history_to_its_base(jit):
    fn, seen = jit(lambda view, w: view.mul_(w).sum()), []
    for _ in range(2):
        source, w = leaf(2, 3), leaf(3)
        base = source + 1
        (fn(base[1], w) + base.square().sum()).backward()
        seen.append((source.grad, w.grad))
    return seen


def overlap(left, right):
    left.mul_(2)
    seen = right + 1
    right.sub_(3)
    return seen, left.sum(), right[1:]


@compiled
def test_arguments_that_overlap(jit):
    fn, seen = jit(overlap), []
    pairs = (
        lambda t: (t[0], t[1]),
        lambda t: (t[0], t[0]),
        lambda t: (t[0, :3], t[0, 1:]),
        lambda t: (t[0, 1:], t[0, :3]),
        lambda t: (t[1, 1:], t[1, :3]),
        lambda t: (t, t.T),
        lambda t: (t[:, 0], t[:, 1]),
        lambda t: (t[:, 1], t[2]),
        lambda t: (t[1], t),
        lambda t: (t[0], t[1]),
    )
    for pair in pairs:
        for _ in range(2):
            base = torch.randn(4, 4)
            outs = fn(*pair(base))
            outs[2].add_(5)
            seen.append((outs, base))
    return seen


@faithful(eager_calls=4)
def test_overlap_with_gradients_or_other_dtypes(jit):
    fn, seen = jit(overlap), []
    for _ in range(2):
        source, plain = leaf(4), torch.randn(4)
        base = source + 0
        sum(t.square().sum() for t in fn(base[:3], base[1:])).backward()
        seen.append(snap((source.grad, fn(plain, plain.view(torch.int32)), plain)))
    return seen


@faithful(eager_calls=3)
def test_a_parameter_and_its_detached_alias(jit):
    weight = nn.Parameter(torch.randn(3))
    alias = weight.detach()

    @jit
    def step(x):
        alias.mul_(0.5)
        return (weight.sin() * x).sum()

    seen = []
    for _ in range(3):
        step(torch.randn(3)).backward()
        seen.append(snap((weight, weight.grad)))
    return seen


OPTIMIZERS = {
    "SGD": lambda ps: torch.optim.SGD(ps, lr=0.1, momentum=0.9, weight_decay=0.1),
    "foreach SGD": lambda ps: torch.optim.SGD(ps, lr=0.1, momentum=0.9, foreach=True),
    "RMSprop": lambda ps: torch.optim.RMSprop(ps, lr=0.1, eps=1e-3),
    "AdamW": lambda ps: torch.optim.AdamW(ps, lr=0.1, eps=1e-3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stock_optimizers(name):
    def scenario(jit):
        net, seen = nn.Linear(3, 2), []
        optimizer = OPTIMIZERS[name](net.parameters())

        @jit
        def step():
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(5):
            net(torch.randn(4, 3)).square().sum().backward()
            step()
            seen.append(snap((list(net.parameters()), grads(net), optimizer.state_dict()["state"])))
        return seen

    (stats,) = compare(scenario)
    assert stats.cache_hits >= 2


@cached
def test_gradient_stores(jit):
    net, seen = nn.Linear(3, 2), []

    @jit
    @torch.no_grad()
    def step():
        net.weight -= 0.1 * net.weight.grad
        net.weight.grad = None
        net.bias.grad = net.bias.grad * 0.5
        net.bias.grad.add_(1)
        return net.weight.grad is None, net.bias.grad

    for _ in range(3):
        net(torch.randn(4, 3)).square().sum().backward()
        gone, kept = step()
        seen.append(snap((gone, kept is net.bias.grad, list(net.parameters()), grads(net))))
    return seen


@compiled
def test_a_gradient_of_the_wrong_shape_raises(jit):
    weight = nn.Parameter(torch.ones(3))
    fn = jit(lambda g: setattr(weight, "grad", g * 2))
    return [(attempt(fn, torch.ones(n)), snap(weight.grad)) for n in (3, 2, 3)]


@cached
def test_data_stores(jit):
    net, seen = nn.Linear(3, 2), []
    average = copy.deepcopy(net)

    @jit
    def update(x):
        for mine, theirs in zip(average.parameters(), net.parameters()):
            mine.data = 0.9 * mine.data + 0.1 * theirs.data
            theirs.data -= 0.1
        with torch.no_grad():
            return average(x)

    for _ in range(3):
        old = average.weight.detach()
        seen.append(snap((update(torch.randn(3)), old, list(average.parameters()), list(net.parameters()))))
    return seen


@faithful(eager_calls=2)
def test_a_view_of_replaced_data(jit):
    weight = nn.Parameter(torch.randn(3))
    fn = jit(lambda: (setattr(weight, "data", weight.data * 2), weight.detach())[1])
    return [snap((fn().add_(1), weight)) for _ in range(2)]


@faithful(eager_calls=2)
def test_data_stores_that_autograd_can_tell(jit):
    weight, seen = nn.Parameter(torch.randn(3)), []

    def before(x):
        weight.data = weight.data.clamp(-0.5, 0.5) * 0.9
        return (weight * x).square().sum()

    def after(x):
        loss = (weight * x).sum()
        weight.data = weight.data * 2
        return loss

    def straight_through(x):
        y = x * weight
        y.data = y.data.round()
        return y.square().sum()

    for fn in map(jit, (before, after, straight_through)):
        for x in leaf(3), leaf(3):
            fn(x).backward()
            seen.append(snap((weight, weight.grad, x.grad)))
    return seen


def test_a_write_to_a_slice_stores_only_that_slice():
    def append(cache, row):
        cache[:, 5:6] = row
        cache[0, 7].add_(1)
        return cache[:, :6].sum(1)

    fn, cache = jit(append), torch.randn(2, 100, 4)
    for _ in range(2):
        expected, row = cache.clone(), torch.randn(2, 1, 4)
        torch.testing.assert_close((fn(cache, row), cache), (append(expected, row), expected))
    stores = [bsym for bsym in tracecomp.last_traces(fn)[-1].bound_symbols if Effect.WRITES in bsym.effects]
    assert sorted(bsym.args[1].numel() for bsym in stores) == [4, 8]


@pytest.mark.parametrize("executor", ["torch", "cpu"])
def test_slices_that_read_what_other_stores_overwrite(executor):
    def scenario(jit):
        @jit
        def shuffle(table, small, at):
            old = table[at] * 1
            table[at] = table[0]
            table[0] = small
            small.copy_(old)
            table[at, 1:].neg_()
            return old, table[: at + 1], table.sum(0)

        table, small = torch.randn(16, 4), torch.randn(4)
        return [snap((shuffle(table, small, at), table, small)) for at in (3, 3, 5, 7)]

    compare(scenario, executors=[executor])


@cached
def test_inplace_activations_and_dropout(jit):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5, inplace=True), nn.ELU(inplace=True), nn.Linear(4, 4))
    fn, seen = jit(lambda x: F.hardswish(net(x), inplace=True).clamp_(max=0.2)), []
    for _ in range(2):
        out = fn(torch.randn(2, 3, 4))
        out.sum().backward()
        seen.append((out, grads(net)))
    return seen


def test_a_scheduled_learning_rate_settles():
    def scenario(jit):
        net = nn.Linear(3, 2)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        step = jit(optimizer.step)
        for count in range(2, 8):
            optimizer.param_groups[0]["lr"] = 0.3 / count
            net(torch.randn(3)).sum().backward()
            step()
        return list(net.parameters()), optimizer.param_groups[0]["lr"]

    (stats,) = compare(scenario)
    assert stats.cache_misses <= 2


@compiled
def test_equal_constants_made_like_a_leaf_share_no_memory(jit):
    first, second = jit(lambda x: (torch.zeros_like(x), torch.zeros_like(x).clone()))(leaf(3))
    first.add_(1)
    return first, second
