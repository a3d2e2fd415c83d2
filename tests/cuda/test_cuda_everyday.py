"""What CUDA training scripts commonly do stays compiled, with few launches and no added sync."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cuda_support import count_launches, count_syncs, jit, leaf, needs_simulator, simulator
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tracecomp


@pytest.mark.parametrize("form", ["foreach", "fused", "capturable"])
def test_adamw_settles_and_steps_all_weights_in_few_launches(form):
    nets = [nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))).cuda()]
    nets.append(copy.deepcopy(nets[0]))
    ours, theirs = (list(net.parameters()) for net in nets)
    jitted, eager = (torch.optim.AdamW(weights, lr=0.05, **{form: True}).step for weights in (ours, theirs))
    jitted = jit(jitted)
    for _ in range(5):
        for mine, other in zip(ours, theirs):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        jitted(), eager()
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert tracecomp.stats(jitted).cache_misses <= 3
    assert simulator is None or (count_launches(jitted) <= 3 and not count_syncs(jitted))


@needs_simulator
def test_one_hot_does_not_wait_for_the_device():
    def fn(labels):
        return F.one_hot(labels, 4) + 1

    jitted, labels = jit(fn), torch.tensor([3, 0, 1], device="cuda")
    assert_close(jitted(labels), fn(labels))
    assert count_syncs(lambda: jitted(labels)) == 0


def in_a_range(x):
    with torch.cuda.nvtx.range("block"):
        return x.tanh()


def reentrant(x):
    return checkpoint(lambda y: F.dropout(y.tanh()), x + 1, use_reentrant=True)


def under_autocast(x):
    with torch.autocast("cuda", torch.bfloat16):
        return x @ x.T


def by_capability(x):
    return x * torch.cuda.get_device_capability(x.device)[0] + torch.cuda.device_count()


@pytest.mark.parametrize("fn", [in_a_range, reentrant, under_autocast, by_capability])
def test_ranges_checkpoints_autocast_and_questions_about_the_device_compile(fn):
    def observe(fn):
        torch.manual_seed(0)
        x = leaf(3, 8)
        (y := fn(x)).square().sum().backward()
        return y, x.grad

    assert_close(observe(jit(fn)), observe(fn))
