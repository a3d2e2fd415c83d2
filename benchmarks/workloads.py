"""The programs that the benchmarks measure. Each builder returns a Workload on the default device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Workload:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    train: bool = True

    def leaves(self) -> list[Tensor]:
        parameters = list(self.fn.parameters()) if isinstance(self.fn, nn.Module) else []
        return parameters + [arg for arg in self.args if isinstance(arg, Tensor)]


Builder = Callable[[int], Workload]
GROUPS: dict[str, dict[str, Builder]] = {
    name: {} for name in ("kernels", "models", "field", "steps", "latency")
}


def workload(group: str) -> Callable[[Builder], Builder]:
    """Registers a builder. Its argument multiplies the batch size."""
    return lambda build: GROUPS[group].setdefault(build.__name__, build)


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


@workload("kernels")
def bias_gelu(scale: int) -> Workload:
    def fn(x: Tensor, bias: Tensor) -> Tensor:
        x = x + bias
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x.pow(3))))

    return Workload(fn, (leaf(1024 * scale, 3072), leaf(3072)))


@workload("kernels")
def residual_layer_norm(scale: int) -> Workload:
    def fn(x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x + skip, (768,), weight, bias)

    return Workload(fn, (leaf(4096 * scale, 768), leaf(4096 * scale, 768), leaf(768), leaf(768)))


@workload("kernels")
def rms_norm(scale: int) -> Workload:
    def fn(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return Workload(fn, (leaf(2048 * scale, 2048), leaf(2048)))


@workload("kernels")
def swiglu(scale: int) -> Workload:
    def fn(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    return Workload(fn, (leaf(1024 * scale, 5632),))


@workload("kernels")
def rotary_embedding(scale: int) -> Workload:
    def fn(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q = q.transpose(1, 2)
        return q * cos + torch.cat((-q[..., 32:], q[..., :32]), dim=-1) * sin

    return Workload(fn, (leaf(4 * scale, 512, 32, 64), torch.randn(512, 64), torch.randn(512, 64)))


@workload("kernels")
def masked_softmax(scale: int) -> Workload:
    def fn(scores: Tensor, mask: Tensor) -> Tensor:
        return (scores * 0.125).masked_fill(mask, -math.inf).softmax(-1)

    return Workload(fn, (leaf(2 * scale, 8, 512, 512), torch.ones(512, 512, dtype=torch.bool).triu(1)))


@workload("kernels")
def cross_entropy(scale: int) -> Workload:
    def fn(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)

    return Workload(fn, (leaf(256 * scale, 32000), torch.randint(32000, (256 * scale,))))


@workload("kernels")
def group_norm_silu(scale: int) -> Workload:
    def fn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.group_norm(x, 32, weight, bias))

    return Workload(fn, (leaf(4 * scale, 256, 64, 64), leaf(256), leaf(256)))


@workload("kernels")
def lstm_cell(scale: int) -> Workload:
    def fn(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        keep, forget, update, emit = gates.chunk(4, dim=1)
        cell = forget.sigmoid() * cell + keep.sigmoid() * update.tanh()
        return emit.sigmoid() * cell.tanh(), cell

    return Workload(fn, (leaf(1024 * scale, 4096), leaf(1024 * scale, 1024)))


@workload("kernels")
def black_scholes(scale: int) -> Workload:
    def fn(spot: Tensor, strike: Tensor, years: Tensor) -> Tensor:
        spread = 0.3 * years.sqrt()
        d1 = ((spot / strike).log() + 0.065 * years) / spread
        up, down = (0.5 * (1 + torch.erf(d / math.sqrt(2))) for d in (d1, d1 - spread))
        return spot * up - strike * torch.exp(-0.02 * years) * down

    return Workload(fn, tuple((torch.rand(2**21 * scale) + 0.5).requires_grad_() for _ in range(3)))


@workload("kernels")
def pair_potential(scale: int) -> Workload:
    def fn(points: Tensor) -> Tensor:
        gaps = points[:, :, None] - points[:, None]
        return (gaps.square().sum(-1) + 0.1).rsqrt().sum(-1)

    return Workload(fn, (leaf(scale, 1024, 3),))


@workload("kernels")
def adam_update(scale: int) -> Workload:
    def fn(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> None:
        mean.lerp_(grad, 0.1)
        square.mul_(0.999).addcmul_(grad, grad, value=0.001)
        weight.mul_(0.9999).addcdiv_(mean, square.sqrt() + 1e-8, value=-1e-3)

    return Workload(fn, tuple(torch.rand(2**22 * scale) for _ in range(4)), train=False)


class Loss(nn.Module):
    """A Hugging Face model as a training loop uses it: labels in, loss out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.model(inputs, labels=labels).loss


@workload("models")
def gpt2_train(scale: int) -> Workload:
    import transformers as hf

    config = hf.GPT2Config(n_layer=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    ids = torch.randint(50257, (2 * scale, 256))
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Unset, it logs a warning on the first call.
    return Workload(Loss(model), (ids, ids.clone()))


@workload("models")
def llama_train(scale: int) -> Workload:
    import transformers as hf

    sizes = dict(vocab_size=8192, hidden_size=384, intermediate_size=1024, num_hidden_layers=6)
    config = hf.LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=2, use_cache=False)
    ids = torch.randint(8192, (4 * scale, 256))
    return Workload(Loss(hf.LlamaForCausalLM(config)), (ids, ids.clone()))


def minilm() -> Any:
    import transformers as hf

    sizes = dict(hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12)
    return hf.BertForSequenceClassification(hf.BertConfig(**sizes))


@workload("models")
def bert_train_with_dropout(scale: int) -> Workload:
    return Workload(Loss(minilm()), (torch.randint(30522, (8 * scale, 128)), torch.randint(2, (8 * scale,))))


@workload("models")
def bert_infer(scale: int) -> Workload:
    return Workload(minilm().eval(), (torch.randint(30522, (8 * scale, 128)),), train=False)


def resnet18() -> Any:
    import transformers as hf

    config = hf.ResNetConfig(hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic")
    return hf.ResNetForImageClassification(config)


@workload("models")
def resnet_train(scale: int) -> Workload:
    return Workload(Loss(resnet18()), (torch.randn(8 * scale, 3, 128, 128), torch.randint(2, (8 * scale,))))


@workload("models")
def resnet_infer(scale: int) -> Workload:
    return Workload(resnet18().eval(), (torch.randn(8 * scale, 3, 224, 224),), train=False)


class WholeStep(nn.Module):
    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss, self.optimizer = loss, torch.optim.AdamW(loss.parameters(), lr=1e-5)

    @torch.enable_grad()
    def forward(self, *batch: Tensor) -> Tensor:
        loss = self.loss(*batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@workload("steps")
def llama_adamw(scale: int) -> Workload:
    work = llama_train(scale)
    assert isinstance(work.fn, nn.Module)
    return Workload(WholeStep(work.fn), work.args, train=False)


@workload("latency")
def tiny_function(scale: int) -> Workload:
    def fn(x: Tensor, y: Tensor) -> Tensor:
        return (x * y + 1).relu().sum()

    return Workload(fn, (torch.randn(64 * scale), torch.randn(64 * scale)), train=False)


@workload("latency")
def tiny_mlp_train(scale: int) -> Workload:
    layers = (layer for _ in range(4) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()))
    return Workload(nn.Sequential(*layers), (torch.randn(16 * scale, 32),))


@workload("latency")
def tiny_llama_one_token(scale: int) -> Workload:
    import transformers as hf

    sizes = dict(vocab_size=1024, hidden_size=128, intermediate_size=352, num_hidden_layers=8)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=4, use_cache=False))
    return Workload(model.eval(), (torch.randint(1024, (scale, 1)),), train=False)
