"""The `field` group: the kinds of model that people run besides large transformers and ResNets."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Loss, Workload, minilm, workload


def _inverted_residual(given: int, made: int, stride: int) -> nn.Module:
    wide = 6 * given
    layers = nn.Sequential(
        *(nn.Conv2d(given, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()),
        *(nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()),
        *(nn.Conv2d(wide, made, 1, bias=False), nn.BatchNorm2d(made)),
    )
    return Skip(layers) if given == made and stride == 1 else layers


class Skip(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


@workload("field")
def mobilenet_infer(scale: int) -> Workload:
    layers, given = [nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU6()], 16
    for made, count, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2)):
        for place in range(count):
            layers.append(_inverted_residual(given, made, 1 if place else stride))
            given = made
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000))
    return Workload(model.eval(), (torch.randn(8 * scale, 3, 224, 224),), train=False)


@workload("field")
def vit_infer(scale: int) -> Workload:
    import transformers as hf

    sizes = dict(hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=6)
    model = hf.ViTForImageClassification(hf.ViTConfig(**sizes))
    return Workload(model.eval(), (torch.randn(4 * scale, 3, 224, 224),), train=False)


@workload("field")
def short_query_infer(scale: int) -> Workload:
    return Workload(minilm().eval(), (torch.randint(30522, (scale, 24)),), train=False)


def _normed_convolution(given: int, made: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(8, given), nn.SiLU(), nn.Conv2d(given, made, 3, padding=1))


class UNetLevel(nn.Module):
    """Works at one resolution, around the levels for the rest of `widths`."""

    def __init__(self, given: int, widths: list[int]) -> None:
        super().__init__()
        width, *deeper = widths
        self.down = nn.Sequential(_normed_convolution(given, width), Skip(_normed_convolution(width, width)))
        self.inner = UNetLevel(width, deeper) if deeper else None
        self.up = _normed_convolution(width + deeper[0], width) if deeper else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if self.inner is None:
            return x
        coarse = F.interpolate(self.inner(F.avg_pool2d(x, 2)), scale_factor=2, mode="bilinear")
        return self.up(torch.cat([x, coarse], 1))


@workload("field")
def unet_train(scale: int) -> Workload:
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), UNetLevel(32, [32, 64, 128]), nn.Conv2d(32, 3, 1))
    return Workload(model, (torch.randn(4 * scale, 3, 64, 64),))


@workload("field")
def convnext_train(scale: int) -> Workload:
    import transformers as hf

    config = hf.ConvNextConfig(
        hidden_sizes=[48, 96, 192, 384], depths=[1, 1, 2, 1], layer_scale_init_value=1.0
    )
    batch = torch.randn(8 * scale, 3, 128, 128), torch.randint(2, (8 * scale,))
    return Workload(Loss(hf.ConvNextForImageClassification(config)), batch)


class MessagePassing(nn.ModuleList):
    def forward(self, nodes: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
        for layer in self:
            messages = layer(nodes).index_select(0, edges[0]) * weights.unsqueeze(1)
            nodes = torch.zeros_like(nodes).index_add(0, edges[1], messages).tanh()
        return nodes


@workload("field")
def graph_train(scale: int) -> Workload:
    nodes, edges = 20_000 * scale, 200_000 * scale
    graph = torch.randn(nodes, 64), torch.randint(nodes, (2, edges)), torch.rand(edges) / 5
    return Workload(MessagePassing(nn.Linear(64, 64) for _ in range(3)), graph)


class GatedCell(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(features, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, sequence: Tensor) -> Tensor:
        states = [sequence.new_zeros(sequence.shape[1], self.from_state.in_features)]
        for x in sequence:
            keep, admit, value = (self.from_input(x) + self.from_state(states[-1])).chunk(3, 1)
            states.append(keep.sigmoid() * states[-1] + admit.sigmoid() * value.tanh())
        return torch.stack(states[1:])


@workload("field")
def recurrent_train(scale: int) -> Workload:
    return Workload(GatedCell(64, 128), (torch.randn(48, 32 * scale, 64),))
