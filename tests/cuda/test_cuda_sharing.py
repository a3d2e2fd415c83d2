"""Work fills the device in few launches: long rows, numbers from the host, and many tensors at once."""

import copy
import threading

import pytest
import torch
from cuda_support import count_launches, count_syncs, jit, leaf, needs_simulator, simulator, triton_launches
from torch import nn
from torch.testing import assert_close

import tracecomp


def triton_jit(target, **options):
    return jit(target, executors=["triton", "cpu"], **options)


def tensors(*shapes):
    return [torch.randn(shape, device="cuda") for shape in shapes]


def assert_launches(most, step):
    assert simulator is None or count_launches(step) <= most


def test_batch_norm_with_few_channels_fills_the_device():
    ours = nn.Sequential(nn.BatchNorm2d(2), nn.ReLU()).cuda()
    theirs, fast, x = copy.deepcopy(ours), triton_jit(ours), leaf(17, 2, 64, 64)
    results = []
    assert_close(fast(x), theirs(x))
    assert_launches(3, lambda: results.append(fast(x)))
    assert simulator is None or simulator.triton_launches[-3].grid[0] >= 132
    if results:
        assert_close(results[0], theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


@needs_simulator
def test_a_row_that_grows_long_is_spread_over_programs():
    fast = triton_jit(lambda x: x - x.mean(), dynamic=True)
    for length, count in ((100, 1), (20_000, 3), (300, 1)):
        (x,) = tensors(length)
        assert_close(fast(x), x - x.mean())
        assert count_launches(lambda: fast(x)) == count


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool], ids=str
)
def test_a_number_in_a_cpu_tensor_is_an_argument(dtype):
    def fn(x, number):
        return ((x.sin() * number).cos() + number).softmax(-1)

    fast, (x,) = triton_jit(fn), tensors((4, 16))
    for value in (2.5, 0, -3.1):
        number = torch.tensor(value).to(dtype)
        assert_close(fast(x, number), fn(x, number))
    assert tracecomp.stats(fast).cache_misses == 1
    assert_launches(1, lambda: fast(x, number))
    assert simulator is None or not count_syncs(lambda: fast(x, number))


def test_a_cpu_number_is_read_before_it_is_overwritten():
    def fn(x, number):
        y = (x * number) @ x
        number += 1
        return y * number

    fast, (x,), ours, theirs = triton_jit(fn), tensors((4, 4)), torch.tensor(2.0), torch.tensor(2.0)
    for _ in range(2):
        assert_close((fast(x, ours), ours), (fn(x, theirs), theirs))


def test_a_changing_python_number_takes_no_launch():
    def fn(x, rate, count):
        return x * rate + x.sin() / (1 + rate) + count

    fast, (x,) = triton_jit(fn), tensors(40)
    for rate, count in ((0.5, 3), (0.25, 4), (1e-3, 2**40)):
        assert_close(fast(x, rate, count), fn(x, rate, count))
    assert_launches(1, lambda: fast(x, 0.3, 7))


def update(weights, gradients, momenta, rate):
    for weight, gradient, momentum in zip(weights, gradients, momenta):
        momentum.mul_(0.9).add_(gradient)
        weight.sub_(rate * momentum)


@pytest.mark.parametrize(("count", "launches"), [(5, 1), (37, 2)])
def test_updates_of_any_sizes_share_a_launch(count, launches):
    shapes = [(3, 7), (1030,), (2, 3, 4, 4), (64, 32), (2,), *[(n + 2,) for n in range(count - 5)]]
    ours, gradients = [tensors(*shapes), tensors(*shapes)], tensors(*shapes)
    for group in (*ours, gradients):
        group[2] = group[2].contiguous(memory_format=torch.channels_last)
    theirs, fast = copy.deepcopy(ours), triton_jit(update)
    for rate in (0.1, 0.2, 0.3):
        versions = [weight._version for weight in ours[0]]
        fast(ours[0], gradients, ours[1], rate), update(theirs[0], gradients, theirs[1], rate)
        assert_close(ours, theirs)
        assert all(weight._version > version for weight, version in zip(ours[0], versions))
    assert_launches(launches, lambda: fast(ours[0], gradients, ours[1], 0.4))


def test_only_operands_with_one_layout_are_read_in_step():
    def fn(xs, ys):
        return [x + y for x, y in zip(xs, ys)]

    xs, ys = tensors((5, 5), (6, 6), (7, 7), (8, 8)), tensors((5, 5), (6, 6), (7, 14), (8,))
    xs[0], ys[0], ys[1], ys[2] = xs[0].T, ys[0].T, ys[1].T, ys[2][:, ::2]
    assert_close(triton_jit(fn)(xs, ys), fn(xs, ys), check_stride=True)


def test_a_batch_keeps_the_order_of_dependent_parts():
    def fn(a, b, c, m):
        first = a * 2
        second = (first @ m) * 2
        a.copy_(b), b.copy_(c)
        return first, second, c * 2

    ours = tensors((4, 4), (4, 4), (4, 4), (4, 4))
    theirs = copy.deepcopy(ours)
    assert_close((triton_jit(fn)(*ours), ours), (fn(*theirs), theirs))


def test_norms_of_many_tensors_share_their_launches():
    def fn(xs):
        return [x.norm() for x in xs]

    fast, xs = triton_jit(fn), tensors((3,), (50, 100), (9, 9), (2048,), (17,))
    assert_close(fast(xs), fn(xs))
    assert_launches(2, lambda: fast(xs))


def test_many_operands_stay_within_the_limit_on_arguments():
    def fn(groups):
        return [sum(group[1:], group[0]) for group in groups]

    fast, groups = triton_jit(fn), [tensors(*[(n + 2,)] * 30) for n in range(9)]
    assert_close(fast(groups), fn(groups))
    assert simulator is None or all(
        8 * len(each.arguments) < 4096 for each in triton_launches(lambda: fast(groups))
    )


def test_threads_launch_with_their_own_arguments():
    fast, xs, results = triton_jit(torch.sin), tensors(*[(9,)] * 3), {}
    fast(xs[0])
    threads = [threading.Thread(target=lambda x=x: results.update({x: fast(x)})) for x in xs]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_close([results[x] for x in xs], [x.sin() for x in xs])


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_adamw_updates_all_parameters_in_two_launches(options):
    ours = [leaf(n + 2, 3) for n in range(4)]
    theirs = copy.deepcopy(ours)
    fast, slow = (torch.optim.AdamW(each, lr=0.1, **options).step for each in (ours, theirs))
    fast = triton_jit(fast)
    for _ in range(4):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        fast(), slow()
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert_launches(2, fast)


def test_checks_of_indices_ride_along_with_other_work():
    def fn(x, rows, columns):
        return x[rows, columns] @ x

    fast, (x,), index = triton_jit(fn), tensors((4, 4)), torch.tensor([3, 0, -1, 2], device="cuda")
    args = x, index, index.flip(0)
    assert_close(fast(*args), fn(*args))
    assert simulator is None or len(triton_launches(lambda: fast(*args))) == 1
