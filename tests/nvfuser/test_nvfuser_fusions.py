"""nvFuser's results against eager mode: from a GPU if there is one, and otherwise as offline.py describes."""

import ctypes
import math

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import CASES, CHANGING, check, check_changing_sizes, fusions
from random_programs import build_trace, claim, compare, opaque, random_program

import tracecomp
from tracecomp.executors import nvfuser, registry
from tracecomp.executors.base import ClaimLog
from tracecomp.executors.nvfuser import support
from tracecomp.ops import lang, prims

pytest.importorskip("nvfuser_direct")
pytestmark = pytest.mark.filterwarnings("error:tracecomp")

if torch.cuda.is_available():
    DEVICE, executor = torch.device("cuda", 0), nvfuser.nvfuser_executor
elif hasattr(ctypes.CDLL(None), "mock_launches"):
    from offline import OfflineExecutor

    DEVICE, executor = torch.device("cpu"), OfflineExecutor()
else:
    pytest.skip("with no GPU, run scripts/test_nvfuser.sh", allow_module_level=True)

offline_only = pytest.mark.skipif(DEVICE.type == "cuda", reason="it uses the mock device")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def agree(fn, *tensors):
    """Compares `fn`, which must become one region, with the torch executor. Returns the definition."""
    trace = build_trace(fn, *tensors)
    claimed = claim(executor, trace)
    (fusion,) = claimed.bound_symbols
    assert fusion.sym.is_fusion
    compare(claimed, trace, tensors)
    return fusion.sym.source


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case):
    check(case, executors=[executor], device=DEVICE)


@pytest.mark.parametrize("name", CHANGING)
def test_one_definition_serves_every_size(name, monkeypatch):
    check_changing_sizes(CHANGING[name], executor, DEVICE, monkeypatch)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_training_step_in_bfloat16(name):
    hf = pytest.importorskip("transformers")
    shared = {"vocab_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 128}
    if name == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**shared, attn_pdrop=0, use_cache=False))
        model.loss_type = "ForCausalLM"  # Unset, it logs a warning on the first call.
    else:
        sizes = {"intermediate_size": 352, "num_key_value_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**shared, **sizes, use_cache=False))
    model, ids = model.to(DEVICE, torch.bfloat16), torch.randint(512, (2, 32), device=DEVICE)
    jitted = tracecomp.jit(model, executors=[executor], fallback="error")

    def step(fn):
        torch.manual_seed(1)
        loss = fn(ids, labels=ids.clone()).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    for got, want in zip(step(jitted), step(model), strict=True):
        assert (got - want).float().norm() <= 0.04 * want.float().norm()
    for traces in (tracecomp.last_traces(jitted), tracecomp.last_backward_traces(jitted)):
        assert len(fusions(traces[-1])) >= 5


@offline_only
@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    trace, tensors = random_program(seed, steps=10)
    compare(claim(executor, trace), trace, tensors)


def test_every_pointwise_operator():
    def accepts(sym, *operands):
        try:
            torch.broadcast_tensors(sym.fn(*operands))
            build_trace(sym, *operands)
        except (TypeError, ValueError, RuntimeError):
            return False
        return True

    floats, integers = [2 * randn(64), randn(64)], [(50 * randn(64)).int(), (50 * randn(64)).int()]
    uses = {prims.where: lambda f, i: prims.where(f[0] > 0, 0.1, f[1])}
    for sym in support.POINTWISE.keys() - uses.keys():
        if sym in (prims.shift_left, prims.shift_right):
            uses[sym] = lambda f, i, sym=sym: sym(i[0], 3)
            continue
        count = 1 if accepts(sym, floats[0]) or accepts(sym, integers[0]) else 2
        on_floats = accepts(sym, *floats[:count])
        uses[sym] = lambda f, i, s=sym, n=count, on_floats=on_floats: s(*(f if on_floats else i)[:n])

    def fn(*tensors):
        f, i = [x * 1.5 for x in tensors[:2]], [x + 1 for x in tensors[2:]]
        link = f[0] + f[1] + lang.convert(i[0] + i[1], torch.float32)  # makes it one region
        return [link, *[uses[sym](f, i) for sym in support.POINTWISE]]

    agree(fn, *floats, *integers)


def test_layouts_of_inputs_and_outputs():
    def fn(permuted, gapped, expanded):
        total = permuted + gapped * expanded
        return [prims.copy(total, strides) for strides in ((1, 3, 12), (4, 1, 12), (5, 15, 1))]

    agree(fn, randn(5, 3, 4).permute(1, 2, 0), randn(3, 9, 5)[:, 1::2], randn(3, 1, 5).expand(3, 4, 5))


def test_copies_and_repeats_are_new_memory():
    x = randn(4, 1)
    agree(lambda x: prims.copy(x, x.strides), x)
    agree(lambda x: prims.copy(lang.expand(x, (4, 6)), (6, 1)), x)
    agree(lambda x: lang.sum(lang.reshape(lang.expand(x, (4, 6)), (2, 2, 3, 2)), [1, 2]), x)


def test_an_infinite_element_keeps_its_mean():
    def fn(x):
        mean = lang.mean(x, [1])
        centered = x - mean
        return mean, lang.sum(centered * centered, [1]) / 39

    x = randn(3, 40)
    x[0, 0] = math.inf
    assert "var_mean" in agree(fn, x)


def test_a_result_that_is_reshaped_and_then_rounded():
    def fn(x):
        return lang.convert(lang.reshape(x - lang.reduce(prims.amax, x, [1]), (2, 32, 512)), torch.bfloat16)

    assert "reshape" not in agree(fn, randn(64, 512))


def test_indices_are_clamped():
    index = torch.tensor([[-5, 0, 2, 99]] * 3, device=DEVICE)
    agree(lambda x, index: prims.gather(x, 1, index), randn(3, 7), index)


def test_equal_regions_share_one_definition():
    log, x = ClaimLog(), randn(11, 13)
    for _ in range(2):
        (fusion,) = claim(executor, build_trace(lambda x: prims.tanh(x * 7), x), log).bound_symbols
    assert log.kernels_built == 1
    assert fusion.sym.source.startswith("def define_fusion(fd):") and "fd.ops.tanh" in fusion.sym.source


@offline_only
@pytest.mark.parametrize(
    ("fn", "forward", "backward"),
    [
        (lambda x, w: F.gelu(x + w) + x.exp() * w, 1, 2),  # The second sums the gradient of `w`.
        (lambda x, w: F.layer_norm(x, (1024,), w, w), 1, 2),
        (lambda x, w: (x * w).softmax(-1), 1, 2),
    ],
    ids=["pointwise", "layer_norm", "softmax"],
)
def test_launches(fn, forward, backward):
    jitted = tracecomp.jit(fn, executors=[executor], fallback="error")
    inputs = [randn(*shape, dtype=torch.bfloat16).requires_grad_() for shape in ((256, 1024), (1024,))]
    output = jitted(*inputs)
    output.backward(torch.randn_like(output))
    for traces, most in ((tracecomp.last_traces, forward), (tracecomp.last_backward_traces, backward)):
        assert 1 <= sum(executor.launches[bsym.sym.source] for bsym in fusions(traces(jitted)[-1])) <= most


def test_a_failed_build_runs_through_torch_with_one_warning(monkeypatch, capsys):
    monkeypatch.setitem(support.POINTWISE, prims.sin, "cat")  # nvFuser rejects the definition.
    x = randn(5)
    trace = build_trace(lambda x: prims.sin(opaque(prims.sin(x) + 1)), x)
    with pytest.warns(UserWarning, match="nvfuser executor could not build") as caught:
        claimed = claim(executor, trace)
    assert len(caught) == 1 and not fusions(claimed) and not capsys.readouterr().out
    compare(claimed, trace, [x])


def test_it_comes_first_on_cuda_and_triton_takes_what_it_declines():
    executors = registry.resolve_executors(None, {"cuda"})
    assert [each.name for each in executors] == ["nvfuser", "triton", "torch"]

    if DEVICE.type == "cpu":
        from tracecomp.executors.triton.interpreter import InterpretingExecutor

        executors = [executor, InterpretingExecutor()]
    x, log = randn(9), ClaimLog()
    claimed = trace = build_trace(lambda x: prims.hypot(prims.exp(x), x), x)
    for each in executors[:2]:
        claimed = claim(each, claimed, log)
    assert [bsym.sym.executor for bsym in fusions(claimed)] == executors[:2]
    assert [refusal.reason for refusal in log.refusals] == ["nvFuser has no hypot"]
    compare(claimed, trace, [x])
