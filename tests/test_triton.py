"""The values of generated Triton kernels, against eager mode and the torch executor."""

import copy
import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import CASES, CHANGING, INTEGERS, SPECIAL, Case, check, check_changing_sizes, fusions
from random_programs import build_trace, claim, compare, random_program, run
from triton_support import DEVICE, ON_GPU, compile_all, moved, new_executor, on_device

import tracecomp
from tracecomp.executors.triton import autotune, tiling
from tracecomp.ir import Kind
from tracecomp.ops import lang, prims
from tracecomp.ops.dtypes import STORED

pytestmark = pytest.mark.filterwarnings("error:tracecomp")


@pytest.fixture
def executor():
    """Without a GPU, every kernel that the test interpreted is also compiled."""
    executor = new_executor()
    yield executor
    if not ON_GPU and executor.interpreter.launches:
        compile_all(executor.interpreter.launches, architectures=[90])


def agrees(executor, fn, *tensors, **tolerances):
    """Compares `fn`, a function of proxies, with the torch executor, and returns its kernels' source."""
    tensors = [on_device(tensor) for tensor in tensors]
    trace = build_trace(fn, *tensors)
    claimed = claim(executor, trace)
    compare(claimed, trace, tensors, **tolerances)
    return source_of(claimed)


def source_of(trace):
    return "\n".join(bsym.sym.source for bsym in fusions(trace))


def sources(executor, fn, inputs):
    """Compares `fn` with eager mode, and returns the source of its forward and of its backward."""
    jitted = check(Case(fn.__name__, fn, inputs), [executor], DEVICE)
    return [
        source_of(traces(jitted)[-1]) for traces in (tracecomp.last_traces, tracecomp.last_backward_traces)
    ]


def launches(source):
    return source.count("tl.program_id")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case):
    check(case, [executor := new_executor()], DEVICE)
    if not ON_GPU:
        compile_all(executor.interpreter.launches, architectures=[80, 90])


@pytest.mark.parametrize("tiny_tiles", [False, True], ids=["real-tiles", "tiny-tiles"])
def test_random_programs(tiny_tiles, monkeypatch):
    """With tiny tiles, small tensors take the loops and split reductions of large ones."""
    if tiny_tiles:
        shrunk = {"_WARP": 1, "_MAX_WARPS": 4, "MAX_ROW": 8, "MAX_COLUMN": 8, "_LINE": 4, "_FEW_STEPS": 1}
        for name, value in (shrunk | {"_LEAST_PER_COPY": 2, "_ENOUGH_PROGRAMS": 16}).items():
            monkeypatch.setattr(tiling, name, value)
    for seed in range(12):
        trace, tensors = random_program(100 * tiny_tiles + seed)
        trace, tensors = moved(trace, DEVICE), [on_device(tensor) for tensor in tensors]
        compare(claim(new_executor(), trace), trace, tensors)


def edge_values(dtype):
    if dtype.is_floating_point:
        return torch.tensor((*SPECIAL, 1.5, 1e-42), dtype=torch.float64).to(dtype)
    if dtype is torch.bool:
        return torch.tensor([False, True])
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, -3, 7, limits.bits - 1, limits.bits, limits.min, limits.max]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bool, *INTEGERS], ids=str)
def test_every_pointwise_primitive(dtype, executor):
    binary = {"add", "sub", "mul", "div", "fmod", "pow", "maximum", "minimum", "atan2", "copysign", "hypot"}
    binary |= {"eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"}
    arities = dict.fromkeys([*binary, "shift_left", "shift_right"], 2) | {"random_bits": 3}
    symbols = [s for s in prims.PRIMITIVES.values() if s.kind is Kind.POINTWISE]
    symbols = [s for s in symbols if s not in (prims.where, prims.convert, prims.copy)]

    def fn(a, b):
        results = []
        for sym in symbols:
            try:
                results.append(sym(*(a, b, a)[: arities.get(sym.name, 1)]))
            except ValueError:  # It does not take this dtype.
                continue
        assert len(results) >= 6
        return results + [1 / -a] if dtype.is_floating_point else results

    pairs = torch.cartesian_prod(*[edge_values(dtype)] * 2)
    if dtype.is_floating_point:
        # Torch's fmod on the CPU gives NaN where the quotient overflows.
        pairs = pairs[(pairs[:, 0] / pairs[:, 1]).isinf() <= (pairs[:, 0].isinf() | (pairs[:, 1] == 0))]
    agrees(executor, fn, pairs[:, 0].contiguous(), pairs[:, 1].contiguous())


def test_a_comparison_of_scalars_is_broadcast(executor):
    agrees(executor, lambda x, scalar: (x > 0) & (scalar > 0), torch.randn(40), torch.ones(()))


def test_every_conversion(executor):
    dtypes = sorted(STORED, key=str)
    values = torch.tensor(
        [0, -0.0, 1, -1, 0.5, 2.75, -100.25, 127, 1.00390625, 1.01171875], dtype=torch.float64
    )

    def fn(*tensors):
        return [prims.convert(x, dtype) for x in tensors for dtype in dtypes if dtype is not x.dtype]

    agrees(
        executor,
        fn,
        *[values.abs().to(d) if d is torch.uint8 else values.to(d) for d in dtypes],
        rtol=0,
        atol=0,
    )


def test_constants_keep_every_bit(executor):
    numbers = (-0.0, 0.1, 1e-45, 1e39, 16777217.0, -math.inf, math.nan)
    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
    tensors = [on_device(torch.ones(2, dtype=dtype)) for dtype in (torch.bool, torch.int64, *dtypes)]

    def fn(mask, whole, *floats):
        chosen = [lang.where(mask, lang.full_like(x, number), x) for x in floats for number in numbers]
        return *chosen, whole + -(2**63), whole * (2**63 - 1)

    results = run(claim(executor, build_trace(fn, *tensors)), tensors)[: -len(tensors)]
    expected = [torch.tensor(n, dtype=torch.float64).to(dtype).item() for dtype in dtypes for n in numbers]
    assert [repr(result[0].item()) for result in results] == list(
        map(repr, [*expected, 1 - 2**63, 2**63 - 1])
    )


def hard_rows(length):
    x = torch.randn(6, length) * 5
    x[1, : length // 2], x[2], x[3, 5], x[4, 9000] = -math.inf, -math.inf, math.nan, math.inf
    return x


@pytest.fixture
def any_rows_suffice(executor):
    """Interpreting as many long rows as it takes to fill a device would be slow."""
    executor.limits = dataclasses.replace(executor.limits, min_rows=1)


def test_long_rows_take_an_online_softmax(executor, any_rows_suffice):
    forward, _ = sources(executor, lambda x: x.softmax(1), lambda: [hard_rows(17_001)])
    assert "fn.add_exp" in forward and forward.count("    for ") == 2 and launches(forward) == 1


def test_a_long_row_is_overwritten_only_after_its_last_use(executor, any_rows_suffice):
    def fn(x, y):
        kept = prims.tanh(x) * prims.exp(y)
        result = kept - lang.mean(kept, [1])
        prims.copy_(x, y + 1)
        return result

    source = agrees(executor, fn, torch.randn(2, 17_001), torch.randn(2, 17_001))
    assert launches(source) == 1 and source.count("    for ") == 2


def test_layer_norm_backward_splits_its_column_sums(executor):
    def inputs():
        return [torch.randn(shape).bfloat16() for shape in ((203, 520), (520,), (520,))]

    forward, backward = sources(executor, lambda x, w, b: F.layer_norm(x, (520,), w, b), inputs)
    assert "for " not in forward and launches(forward) == 1
    assert "part0_1" in backward and launches(backward) == 2


@pytest.mark.parametrize(
    ("shape", "dims"), [((70_001,), [0]), ((3, 20_001), [1]), ((3001, 20), [0]), ((301, 5, 21), [0, 2])]
)
def test_split_reductions_are_accurate_and_repeatable(shape, dims, executor):
    x = on_device(torch.full(shape, 0.1) + torch.rand(shape) * 1e-6)
    claimed = claim(executor, build_trace(lambda x: (lang.sum(x, dims), lang.reduce(prims.amin, x, dims)), x))
    (total, least, _), (again, _, _) = run(claimed, [x]), run(claimed, [x])
    assert launches(source_of(claimed)) == 2 and "atomic" not in source_of(claimed)
    torch.testing.assert_close(total.double(), x.double().sum(dims, keepdim=True), rtol=1e-6, atol=0)
    assert torch.equal(total, again) and torch.equal(least, x.amin(dims, keepdim=True))


def test_a_transposed_operand_is_read_in_square_tiles(executor):
    source = agrees(
        executor, lambda a, b: a + lang.transpose(b), torch.randn(130, 200), torch.randn(200, 130)
    )
    assert "tl.arange(0, 64)[:, None]" in source and "tl.arange(0, 64)[None, :]" in source


def test_offsets_past_two_to_the_31_take_64_bits(executor):
    x = torch.empty_strided(
        (3, 40), (2**30 + 8, 1), dtype=torch.uint8, device=DEVICE
    )  # Most is never touched.
    x.copy_(torch.arange(120).view(3, 40))
    claimed = claim(executor, build_trace(lambda x: (x + 1, lang.reduce(prims.amax, x, [0])), x))
    assert "tl.int64" in source_of(claimed)
    torch.testing.assert_close(claimed.python_callable()(x), (x + 1, x.amax(0, keepdim=True)))
    assert "tl.int64" not in agrees(executor, lambda x: x + 1, x.contiguous())


def test_any_storage_offset_is_read_and_written_correctly(executor):
    jitted = tracecomp.jit(lambda x, y: x.add_(y) * 2, executors=[executor], fallback="error")
    for first, second in ((0, 0), (1, 0), (8, 3)):
        memory, other = (torch.randn(1100, device=DEVICE).bfloat16() for _ in range(2))
        expected, version = memory.clone(), memory._version
        result = jitted(memory[first : first + 1024], other[second : second + 1024])
        assert torch.equal(result, expected[first : first + 1024].add_(other[second : second + 1024]) * 2)
        assert torch.equal(memory, expected) and memory._version > version
    assert tracecomp.stats(jitted).cache_misses == 1


@pytest.mark.skipif(ON_GPU, reason="a failed assertion would end the CUDA context")
def test_a_check_is_an_assertion_that_idle_lanes_pass(executor):
    from tracecomp.executors.triton.interpreter import DeviceAssertionFailed

    message = 'bad """ \\ \n\'value\''

    def fn(x):
        prims.require(x > 0, IndexError, message)

    x = torch.ones(1100)
    step = claim(executor, build_trace(fn, x)).python_callable()
    step(x)
    x[-1] = 0
    with pytest.raises(DeviceAssertionFailed) as caught:
        step(x)
    assert str(caught.value) == f"IndexError: {message}"


def test_autotuning_keeps_the_fastest_on_disk_and_writes_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACECOMP_CACHE_DIR", str(tmp_path))
    executor, timed = new_executor(autotune=True), []
    device = executor.device(DEVICE)
    real_seconds = device.seconds

    def seconds(run):
        timed.append(real_seconds(run))
        return abs(len(timed) - 2)  # The second candidate wins.

    monkeypatch.setattr(device, "seconds", seconds)
    x = torch.zeros(1 << 16, device=DEVICE)
    trace = build_trace(lambda x: prims.copy_(x, x + 1), x)
    step = claim(executor, trace).python_callable()
    step(x), step(x)
    assert len(timed) == len(autotune.CANDIDATES) and x.eq(2).all()
    again = claim(executor, trace)
    again.python_callable()(x)
    assert len(timed) == len(autotune.CANDIDATES) and x.eq(3).all()
    assert "256 programs of 2 warps" in source_of(again)


@pytest.mark.parametrize("name", CHANGING)
def test_a_new_size_builds_no_kernel(name, executor, monkeypatch):
    check_changing_sizes(CHANGING[name], executor, DEVICE, monkeypatch, longest=120)  # No row is long.


@pytest.mark.parametrize(
    "fn", [torch.softmax, torch.log_softmax, torch.logsumexp], ids=lambda fn: fn.__name__
)
def test_a_few_long_rows_are_read_once_for_their_maximum_and_their_sum(fn, executor):
    x = on_device(hard_rows(17_408))
    jitted = tracecomp.jit(lambda x: fn(x, 1), executors=[executor], fallback="error")
    torch.testing.assert_close(jitted(x), fn(x, 1), equal_nan=True)
    assert launches(source_of(tracecomp.last_traces(jitted)[-1])) == 2 + (fn is not torch.logsumexp)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_variance_in_pieces_survives_a_large_mean(layout, executor):
    def fn(x):
        mean = lang.mean(x, [0, 2, 3])
        return mean, lang.mean((centred := x - mean) * centred, [0, 2, 3])

    x = on_device((torch.randn(6, 5, 50, 60) + 1000).contiguous(memory_format=layout))
    claimed = claim(executor, build_trace(fn, x))
    expected = torch.var_mean(x.double(), (0, 2, 3), correction=0, keepdim=True)[::-1]
    torch.testing.assert_close([t.double() for t in run(claimed, [x])[:2]], list(expected), rtol=1e-4, atol=0)
    assert launches(source_of(claimed)) == 2


def test_random_updates_of_many_tensors_keep_their_order():
    """A few look-alike steps on tensors that depend on each other, so that batches form and must break."""
    steps = (
        lambda a, b: a.mul_(0.5),
        lambda a, b: a.add_(b),
        lambda a, b: a.copy_(b),
        lambda a, b: a * 2 + b,
        lambda a, b: a.T.contiguous() - b,
        lambda a, b: a @ b,
        lambda a, b: a.div_(1 + b.abs().amax()),
    )
    batches = 0
    for seed in range(16):
        choose = random.Random(seed).choice
        some = [(choose(steps), choose(range(3)), choose(range(3))) for _ in range(4)]
        plan = [(step, size, first, second) for step, first, second in some for size in range(3)]

        def fn(groups, plan=plan):
            groups = [list(group) for group in groups]
            for step, size, first, second in plan:
                groups[size][first] = step(groups[size][first], groups[size][second])
            return groups

        ours = [[torch.randn(size, size, device=DEVICE) for _ in range(3)] for size in (2, 3, 5)]
        theirs, jitted = copy.deepcopy(ours), tracecomp.jit(fn, executors=[new_executor()], fallback="error")
        torch.testing.assert_close((jitted(ours), ours), (fn(theirs), theirs), rtol=1e-4, atol=1e-4)
        batches += source_of(tracecomp.last_traces(jitted)[-1]).count("def one_part")
    assert batches >= 10
