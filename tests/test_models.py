"""Unmodified architectures, tiny and randomly initialised, against eager mode; and the faults they showed."""

import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils import rnn

import tracecomp

TEXT = dict(vocab_size=97, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4)

jit = functools.partial(tracecomp.jit, fallback="error")
jit_unfused = functools.partial(jit, executors=["torch"])
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


def padding(step, length=9):
    """None on the first step, and more on each later one."""
    return torch.arange(length) >= torch.tensor([[length - step], [length]])


def tokens(step):
    ids, padded = torch.randint(3, 97, (2, 9)), padding(step)
    return dict(input_ids=ids, attention_mask=(~padded).long(), labels=ids.masked_fill(padded, -100))


def images(_step):
    return dict(pixel_values=torch.randn(2, 3, 16, 16), labels=torch.randint(2, (2,)))


def sounds(step):
    return dict(input_values=torch.randn(2, 200), labels=tokens(step)["labels"])


def sequences(step):
    return dict(x=torch.randn(2, 4, 8), padded=padding(step, length=4))


def scored(y):
    return {"loss": y[..., :3].square().mean(), "logits": y}


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(8, 4, batch_first=True, bidirectional=True)

    def forward(self, x, padded):
        packed = rnn.pack_padded_sequence(x, (~padded).sum(1), batch_first=True, enforce_sorted=False)
        return scored(rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


class Encoder(nn.Module):
    def __init__(self, nested):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested)

    def forward(self, x, padded):
        return scored(self.encoder(x, src_key_padding_mask=padded))


def gpt2():
    config = hf.GPT2Config(vocab_size=97, n_embd=32, n_layer=1, n_head=4, bos_token_id=1, eos_token_id=2)
    return hf.GPT2LMHeadModel(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2))


def mistral():
    return hf.MistralForCausalLM(hf.MistralConfig(**TEXT, num_key_value_heads=2, sliding_window=4))


def mamba():
    return hf.MambaForCausalLM(hf.MambaConfig(**TEXT, state_size=4))


def swin():
    sizes = dict(image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
    return hf.SwinForImageClassification(hf.SwinConfig(**sizes))


def wav2vec2():
    features = dict(conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(8, 3), mask_time_prob=0.0)
    positions = dict(num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2)
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**TEXT, **features, **positions))


def train_then_evaluate(wrap, build, batch):
    torch.manual_seed(0)
    net = build().train()
    model, optimizer, seen = wrap(net), torch.optim.SGD(net.parameters(), lr=0.01), []
    for step in range(3):
        optimizer.zero_grad()
        loss = model(**batch(step))["loss"]
        loss.backward()
        seen.append((loss.detach(), {name: p.grad for name, p in net.named_parameters()}))
        optimizer.step()
    with torch.no_grad():
        logits = model.eval()(**batch(1))["logits"]
    return seen, logits, dict(net.named_buffers()), torch.rand(1)


@pytest.mark.parametrize(
    ("wrap", "build", "batch"),
    [
        pytest.param(jit, gpt2, tokens, id="gpt2"),
        pytest.param(jit, llama, tokens, id="llama"),
        pytest.param(jit, swin, images, id="swin"),
        pytest.param(jit_unfused, mistral, tokens, id="mistral"),
        pytest.param(jit_unfused, mamba, tokens, id="mamba"),
        pytest.param(jit_unfused, wav2vec2, sounds, id="wav2vec2"),
        pytest.param(jit_unfused, lambda: Recurrent(nn.LSTM), sequences, id="packed-lstm"),
        pytest.param(jit_unfused, lambda: Recurrent(nn.GRU), sequences, id="packed-gru"),
        pytest.param(jit, lambda: Encoder(nested=False), sequences, id="encoder"),
    ],
)
def test_trains_and_evaluates_as_in_eager_mode(wrap, build, batch):
    assert_close(train_then_evaluate(wrap, build, batch), train_then_evaluate(lambda net: net, build, batch))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_encoder_zeroes_padding_and_is_rehearsed_once():
    net = Encoder(nested=True).eval()
    model = tracecomp.jit(net, executors=["torch"])
    with torch.no_grad(), pytest.warns(UserWarning, match="enable_nested_tensor=False"):
        for batch in map(sequences, (1, 2, 1)):
            got = model(**batch)["logits"]
            assert not got[batch["padded"]].any()
            assert_close(got, net(**batch)["logits"])
    assert tracecomp.stats(model).cache_misses == 1
    model.train()(**sequences(1))
    assert tracecomp.stats(model).eager_calls == 3


def test_hooks_that_collect_hidden_states_are_installed_by_a_compiled_call():
    net = llama().eval()
    model = jit_unfused(net)
    for batch in map(tokens, (0, 0, 0)):
        got, want = (m(**batch, output_hidden_states=True).hidden_states for m in (model, net))
        assert len(got) == 2
        assert_close(got, want)


def test_each_call_returns_closures_of_its_own():
    offset = 1

    def fn(x):
        total, usual = x * 2, x + 1

        def add(step=usual):
            nonlocal total
            total = total + step

        return add, lambda: total + offset

    compiled = jit_unfused(fn)
    pairs = [(compiled(x), fn(x)) for x in torch.randn(2, 3)]
    offset = 5
    for (add, read), (eager_add, eager_read) in pairs:
        add(), eager_add()
        assert_close(read(), eager_read())
    assert tracecomp.stats(compiled).cache_hits == 1


def test_attention_keeps_the_values_and_strides_of_its_inference_path():
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    model = jit_unfused(attention)
    for step in (1, 4):  # The second pads one sequence entirely.
        x, padded = sequences(step).values()
        with torch.no_grad():
            got, want = (m(x, x, x, key_padding_mask=padded, need_weights=False) for m in (model, attention))
        assert_close(got, want, check_stride=True, equal_nan=True)


def test_cell_may_write_to_one_gate_after_another_is_saved():
    cell = nn.GRUCell(8, 4)
    model = jit(cell)
    for _ in range(2):
        x = torch.randn(3, 8, requires_grad=True)
        got, want = (torch.autograd.grad(m(x, m(x)).sum(), [x, *cell.parameters()]) for m in (model, cell))
        assert_close(got, want)


def test_write_to_the_saved_gate_itself_is_refused():
    def fn(x):
        gate, _ = (x * 2).unsafe_chunk(2)
        return gate.sigmoid_().add_(1)

    with pytest.raises(tracecomp.CompileError, match="saved for backward"):
        jit_unfused(fn)(torch.randn(4, requires_grad=True))


def test_custom_operator_may_return_shapes_that_depend_on_data():
    library = torch.library.Library("test_models", "DEF")
    library.define("positives(Tensor x) -> Tensor")
    library.impl("positives", lambda x: x[x > 0], "CPU")

    def fn(x):
        return torch.ops.test_models.positives(x).mean()

    compiled = jit(fn)
    for x in torch.tensor([[1.0, 2, -3], [4, 5, 6], [7, -8, -9]]):
        assert_close(compiled(x), fn(x))


def test_cudnn_flags_are_put_back_when_recording_gives_up(capsys):
    def fn(x):
        with torch.backends.cudnn.flags(enabled=False):
            print(torch.backends.cudnn.enabled, x.numpy().size)
            return F.relu(x)

    with pytest.warns(UserWarning, match="numpy"):
        tracecomp.jit(fn)(torch.randn(3))
    assert capsys.readouterr().out == "False 3\n"
    assert torch.backends.cudnn.enabled


def test_class_of_a_jitted_module_shows_the_signature_of_forward():
    net = Encoder(nested=False)
    assert inspect.signature(type(jit(net)).forward) == inspect.signature(Encoder.forward)
