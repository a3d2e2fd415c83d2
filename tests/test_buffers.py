"""Allocation of kernel outputs."""

import copy
import io
import os
import pickle
import resource
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tracecomp.executors.cpu import buffers

LARGE = buffers.POOLED_BYTES // 4


def vector(count):
    return buffers.allocator((count,), (1,), torch.float32)


def warmed(count):
    """An allocator whose size the pool has learnt to keep."""
    allocate = vector(count)
    for _ in range(3):
        allocate()
    return allocate


@pytest.fixture(autouse=True)
def empty_pool():
    buffers.release_buffers()
    yield
    buffers.release_buffers()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((), ()),
        ((0, LARGE), (LARGE, 1)),
        ((3, 5), (1, 3)),
        ((5, LARGE), (1, 5)),
        ((3, LARGE), (LARGE + 7, 1)),
    ],
)
def test_the_result_is_what_empty_strided_gives(shape, strides, dtype):
    def describe(x):
        layout = x.shape, x.stride(), x.storage_offset(), x.untyped_storage().nbytes(), x.data_ptr() % 64
        return layout, type(x), x.dtype, x.device, x._base, x._version, x.is_inference()

    allocate = buffers.allocator(shape, strides, dtype)
    for inference in (False, True):
        with torch.inference_mode(inference):
            assert allocate().is_inference() == inference
    with torch.device("meta"), FlopCounterMode(display=False):
        result = allocate()
    assert describe(result) == describe(torch.empty_strided(shape, strides, dtype=dtype))


def test_a_loop_takes_no_page_faults():
    allocate = warmed(10 * 2**20)  # past the size that malloc ever keeps
    allocate().fill_(1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        allocate().fill_(1)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 100
    assert buffers.idle_bytes() == 40 * 2**20
    buffers.release_buffers()
    assert buffers.idle_bytes() == 0


@pytest.mark.parametrize(
    "hold", [lambda x: x[1:], torch.Tensor.detach, torch.Tensor.untyped_storage, torch.Tensor.numpy]
)
def test_memory_is_reused_only_once_nothing_sees_it(hold):
    allocate = warmed(LARGE)
    x = allocate()
    address, storage, holder = x.data_ptr(), weakref.ref(x.untyped_storage()), hold(x)
    del x
    other = allocate()
    assert other.data_ptr() != address
    del holder
    assert storage() is None
    assert allocate().data_ptr() == address


def test_the_storage_can_be_resized_shared_and_saved():
    allocate = warmed(LARGE)
    values = torch.randn(LARGE)
    assert torch.equal(allocate().copy_(values).resize_(3 * LARGE)[:LARGE], values)
    x = allocate()
    for size in (0, 12, values.nbytes):
        assert x.untyped_storage().resize_(size).nbytes() == size
    x.copy_(values)
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    lazy = torch._lazy_clone(x).add_(0)
    for twin in (torch.load(file), pickle.loads(pickle.dumps(x)), copy.deepcopy(x), lazy, x.share_memory_()):
        assert torch.equal(twin, values)
    assert x.is_shared()


def test_autograd_takes_the_result_as_a_gradient_without_a_copy():
    allocate, addresses = warmed(LARGE), []

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sum()

        @staticmethod
        def backward(ctx, grad):
            result = allocate().fill_(1)
            addresses.append(result.data_ptr())
            return result

    x = torch.zeros(LARGE, requires_grad=True)
    Function.apply(x).backward()
    assert [x.grad.data_ptr()] == addresses


def test_a_size_that_is_not_asked_for_again_is_not_kept():
    vector(LARGE)()
    assert buffers.idle_bytes() == 0
    warmed(8 * LARGE)
    assert buffers.idle_bytes() == 8 * buffers.POOLED_BYTES
    held = vector(3 * LARGE)()
    assert buffers.idle_bytes() == 0, "idle blocks go before the pool grows"
    del held

    busy = warmed(LARGE)
    warmed(8 * LARGE)
    for _ in range(20):
        busy()
    assert buffers.idle_bytes() == buffers.POOLED_BYTES


def test_a_huge_block_waits_for_the_next_call_unless_the_pool_would_grow():
    busy = warmed(LARGE)
    warmed(40 * LARGE)
    for _ in range(100):
        busy()
    assert buffers.idle_bytes() == 41 * buffers.POOLED_BYTES
    held = [busy() for _ in range(60)]
    assert buffers.idle_bytes() == 0 and held


def test_idle_memory_is_bounded():
    allocate = warmed(LARGE)
    held = [allocate() for _ in range(40)]
    del held
    assert 0 < buffers.idle_bytes() <= 16 * buffers.POOLED_BYTES


def test_running_out_of_memory_is_torchs_error():
    with pytest.raises(RuntimeError, match="allocate"):
        vector(2**45)()
    assert warmed(LARGE)().fill_(1).sum() == LARGE


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_threads_and_a_forked_child_never_share_a_block():
    allocate = warmed(LARGE)

    def work(mark):
        for _ in range(200):
            x, y = allocate(), allocate()
            x[:8], y[:8] = mark, -mark
            if (x[:8] != mark).any() or (y[:8] != -mark).any():
                return False
        return True

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(1, 5)))
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(60)
            os._exit(0 if work(9) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert allocate()[0].abs() != 9


def test_allocation_works_without_a_compiler_and_the_pool_returns_with_one(monkeypatch):
    buffers._start_pool_build.cache_clear()
    buffers._pool.cache_clear()
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        assert warmed(LARGE)().shape == (LARGE,)
        assert buffers.idle_bytes() == 0
    warmed(LARGE)
    assert buffers.idle_bytes() == buffers.POOLED_BYTES
