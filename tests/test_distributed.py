"""Two ranks over gloo on loopback. One pair of processes runs every case, against eager mode."""

import contextlib
import datetime
import functools
import io
import json
import os
import runpy
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import attempt, compare, grads, jit, leaf, snap
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tracecomp.runtime.api import jitted_function
from tracecomp.transforms import stages

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="torch has no distributed support")

CASES = {}


def case(check):
    CASES[check.__name__] = check
    return check


def issued():
    """How many collectives the default group has seen from this rank."""
    return dist.group.WORLD._get_sequence_number_for_group()


def same_as_eager(scenario, **options):
    """Also in the number of collectives."""

    def counted(jit):
        torch.manual_seed(dist.get_rank())
        before = issued()
        return scenario(jit), issued() - before

    return compare(counted, **options)


def compiled(scenario):
    CASES[scenario.__name__] = lambda: same_as_eager(scenario)


def eager_because(reason):
    def register(scenario):
        def check():
            made = []

            def keeping(jit):
                return scenario(lambda fn: made.append(jit(fn)) or made[-1])

            assert same_as_eager(keeping, fallback="warn")[0].eager_calls
            reasons = [f"{each.reason}. {each.remedy}" for each in jitted_function(made[-1]).fallbacks.calls]
            assert any(reason in text for text in reasons), reasons

        CASES[scenario.__name__] = check

    return register


def blocks(width=8, depth=3):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = (
            nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(depth)
        )
        return nn.Sequential(*layers)


def train(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(torch.randn(4, 8)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return snap(losses)


def every_collective(x):
    world, rank = dist.get_world_size(), dist.get_rank()
    total, shared, highest = x * 2, x + rank, x.sin()
    dist.all_reduce(total)
    dist.broadcast(shared, src=1)
    dist.barrier()
    dist.reduce(highest, 0, dist.ReduceOp.MAX)
    parts, whole = [torch.empty_like(x) for _ in range(world)], x.new_empty(world * x.shape[0], 3)
    dist.all_gather(parts, x)
    dist.all_gather_into_tensor(whole, total + x)
    piece, other, swapped = torch.empty_like(x), torch.empty_like(x), torch.empty_like(whole)
    dist.reduce_scatter_tensor(piece, whole * (rank + 1))
    dist.reduce_scatter(other, [x, shared])
    dist.all_to_all_single(swapped, whole + rank)
    return total, shared, highest if rank == 0 else None, parts, whole, piece, other, swapped


@case
def each_collective_with_changing_sizes():
    def scenario(jit):
        fn = jit(every_collective)
        return [fn(torch.randn(rows, 3)) for rows in (4, 4, 5, 6, 7, 9)]

    for executors in (["torch"], ["cpu"]):
        assert same_as_eager(scenario, executors=executors)[0].cache_misses == 2


@compiled
def one_rank_retraces_alone(jit):
    def normalize(x):
        total = x.detach().square().sum()
        dist.all_reduce(total)
        return x / total.sqrt()

    fn, inputs = jit(normalize), [leaf(rows) for rows in (4, 4, 4 + dist.get_rank(), 4)]
    return [(y := fn(x), torch.autograd.grad(y.sum(), x)) for x in inputs]


@compiled
def unused_and_equal_collectives_all_run_in_order(jit):
    def fn(x):
        unused, first, second, other = x + 1, x * 2, x * 2, x.sum(0)
        for tensor in (unused, first, other, second):
            dist.all_reduce(tensor)
        return other, second, first

    if dist.get_rank():  # This rank stays eager, so a change of order or count would show.
        jit(fn)
    else:
        fn = jit(fn)
    return [fn(torch.randn(2, 3)) for _ in range(2)]


@compiled
def writes_reach_the_callers_tensors_and_views(jit):
    def fn(x, table):
        before = x * 1
        dist.all_reduce(x)
        dist.all_gather(list(table.chunk(2, 1)), x)
        dist.broadcast(table[1], 0)
        return before

    fn, seen = jit(fn), []
    for _ in range(2):
        x, table = torch.randn(3, 2), torch.zeros(3, 4)
        seen.append((fn(x, table), x, table))
    return seen


@compiled
def the_gradient_passes_through_an_all_reduce(jit):
    def fn(x):
        y = x.sin()
        dist.all_reduce(y)
        return y.square()

    fn, inputs = jit(fn), [leaf(3), leaf(3)]
    return [(y := fn(x), torch.autograd.grad(y.sum(), x)) for x in inputs]


@compiled
def a_guard_before_a_collective_restarts_on_one_rank(jit):
    def fn(x):
        y = x * 2 if x.sum() > 0 else x - 1
        dist.all_reduce(y)
        return y

    fn = jit(fn)
    return [fn(torch.ones(3) * sign) for sign in (1, 1 - 2 * dist.get_rank(), 1)]


@compiled
def an_error_after_a_collective_does_not_repeat_it(jit):
    def fn(x, index):
        y = x + 1
        dist.all_reduce(y)
        return y, x[index]

    fn = jit(fn)
    outcomes = [attempt(fn, torch.randn(3), torch.tensor([at])) for at in (0, 9 * dist.get_rank(), 1)]
    return ["raised" if type(outcome) is str else outcome for outcome in outcomes]


@compiled
def handles_that_are_waited_for(jit):
    def fn(x, group):
        y, z = x + 1, x * 3
        handles = [dist.all_reduce(t, group=group, async_op=True) for t in (y, z)]
        handles.append(dist.barrier(group, async_op=True))
        for handle in handles:
            handle.wait()
        return y * z + dist.get_rank(group)

    fn, group = jit(fn), dist.new_group([0, 1])
    return [fn(torch.randn(3), each) for each in (None, group, group)]


@case
def a_memory_budget_does_not_recompute_a_collective():
    def fn(x):
        for _ in range(6):
            x = (x @ x).tanh()
            scale = x.detach().abs().mean()
            dist.all_reduce(scale)
            x = x / (1 + scale)
        return x

    def scenario(jit):
        x = leaf(32, 32)
        return torch.autograd.grad(jit(fn)(x).sum(), x)

    same_as_eager(scenario, memory_budget=4 * 32 * 32 * 4)


@eager_because("reads a tensor's value after a collective")
def a_value_read_after_a_collective(jit):
    def fn(x):
        flag = x.new_full((), dist.get_rank())
        dist.all_reduce(flag)
        return x + 1 if flag > 0 else x - 1

    fn = jit(fn)
    return [fn(torch.randn(3)) for _ in range(2)]


@eager_because("does not wait")
def a_handle_that_is_returned(jit):
    x = torch.randn(3)
    jit(lambda x: dist.all_reduce(x, async_op=True))(x).wait()
    return x


@eager_because("returns a new _Work")
def a_handle_that_is_returned_after_its_wait(jit):
    def fn(x):
        handle = dist.all_reduce(x, async_op=True)
        handle.wait()
        return handle

    return jit(fn)(x := torch.randn(3)).is_completed(), x


@eager_because("checkpointed block")
def a_collective_under_checkpoint(jit):
    def block(x):
        scale = x.detach().sum()
        dist.all_reduce(scale)
        return (x * scale).sin()

    x = leaf(3)
    return torch.autograd.grad(jit(lambda x: checkpoint(block, x, use_reentrant=False))(x).sum(), x)


@eager_because("cannot be recorded in this form")
def a_collective_in_an_autograd_function(jit):
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            dist.all_reduce(y := x.clone())
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    return jit(lambda x: Sum.apply(x * 2))(leaf(3))


@eager_because("cannot be recorded in this form")
def point_to_point(jit):
    def fn(x):
        dist.send(x, 1) if dist.get_rank() == 0 else dist.recv(x, 0)
        return x + 1

    return jit(fn)(torch.randn(3))


@torch.library.custom_op("tracecomp_tests::total", mutates_args=())
def total(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(y := x.clone())
    return y


@eager_because("custom operator")
def a_collective_in_a_custom_operator(jit):
    return jit(lambda x: total(x) + 1)(torch.randn(3))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm = blocks(), nn.BatchNorm1d(8)

    def forward(self, x, branch):
        return self.layers[branch](self.norm(x))


@case
def ddp_accumulates_with_no_sync_and_unused_parameters():
    def scenario(jit, outside):
        net, options = Branches(), {"find_unused_parameters": True}
        model = jit(DistributedDataParallel(net, **options)) if outside else None
        model, seen = model or DistributedDataParallel(jit(net), **options), []
        for _ in range(2):
            model.zero_grad()
            with model.no_sync():
                model(torch.randn(4, 8), 0).square().sum().backward()
            seen.append(grads(net))
            model(torch.randn(4, 8), dist.get_rank()).square().sum().backward()
            seen.append(grads(net))
        return seen, list(model.state_dict()), snap(list(net.buffers()))

    for outside in (False, True):
        (stats,) = same_as_eager(lambda jit: scenario(jit, outside))
        assert stats.calls == 4 and stats.cache_hits


@eager_because("Jit that module instead")
def a_function_that_calls_ddp(jit):
    model = DistributedDataParallel(blocks())
    fn = jit(lambda x: model(x).sum())
    for _ in range(3):
        fn(torch.randn(4, 8)).backward()
    return grads(model)


@case
def gradients_leave_a_bucket_at_a_time():
    model = jit(DistributedDataParallel(blocks(64, 8), bucket_cap_mb=0.03))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "_GRADIENT_BUCKET_BYTES", 32 << 10)
        for _ in range(2):  # DDP settles its buckets in the second step.
            model(torch.randn(4, 64)).sum().backward()
    with torch.profiler.profile() as profile:
        model(torch.randn(4, 64)).sum().backward()
    order = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [event.name for event in order if event.name in ("c10d::allreduce_", "CompiledBackward")]
    assert names.count("CompiledBackward") == 4
    assert "CompiledBackward" in names[names.index("c10d::allreduce_") :]


@case
def fsdp2_blocks_share_their_kernels():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))

    def scenario(jit, whole_module):
        net = blocks()
        for place, block in enumerate(net):
            if whole_module:
                net[place] = jit(block)
            else:
                block.forward = jit(block.forward)
            fully_shard(net[place], mesh=mesh)
        fully_shard(net, mesh=mesh)
        return train(net), [parameter.full_tensor() for parameter in net.parameters()]

    for whole_module in (False, True):
        stats = same_as_eager(lambda jit: scenario(jit, whole_module), executors=["cpu"])
        assert [each.cache_misses for each in stats] == [1, 1, 1]
        assert stats[1].kernels_built == 0 or stats[2].kernels_built == 0  # The first has no input gradient.


@eager_because("DTensor")
def tensor_parallelism(jit):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    parallelize_module(net, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train(jit(net)), [parameter.full_tensor() for parameter in net.parameters()]


def run_example(rank, rendezvous, flag):
    """With the variables that torchrun sets."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    sys.argv[1:] = ["--init-method", rendezvous, *f"--steps 8 --width 16 --depth 1 {flag}".split()]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(
            str(Path(__file__).parent.parent / "examples/train_distributed.py"), run_name="__main__"
        )
    if rank == 0:
        *steps, summary = output.getvalue().splitlines()
        assert float(steps[-1].split()[-1]) < float(steps[0].split()[-1])
        assert summary == "Calls that ran eagerly: 0."


def failure_of(check):
    try:
        check()
    except Exception:
        return traceback.format_exc()
    return ""


def run_rank(rank, folder, names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    timeout, failures = datetime.timedelta(seconds=120), {}
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout, world_size=2, rank=rank)
    for name in names or CASES:
        failures[name] = failure_of(CASES[name])
        Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()
    for flag in () if names else ("", "--fsdp"):
        name = f"example{flag}"
        failures[name] = failure_of(functools.partial(run_example, rank, f"file://{folder}/{name}", flag))
        Path(folder, f"{rank}.json").write_text(json.dumps(failures))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, __file__, rank, folder], env=environment) for rank in "01"]
    try:
        for process in ranks:
            process.wait(timeout=300)
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", [*CASES, "example", "example--fsdp"])
def test_on_two_ranks(outcomes, name):
    for rank, failures in enumerate(outcomes):
        failure = failures.get(name, "its process ended early")
        assert not failure, f"on rank {rank}: {failure}"


def test_a_collective_without_a_process_group_raises_as_in_eager_mode():
    with pytest.raises(ValueError, match="not been initialized"):
        jit(lambda x: dist.all_reduce(x))(torch.ones(2))


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
