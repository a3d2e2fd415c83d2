"""Compiles a whole training step: forward, backward, clipping, the optimizer and the scheduler."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tracecomp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="default: 200")
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 2))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @tracecomp.jit(fallback="error")
    def train_step(points: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(net(points), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()  # The step keeps no gradient, so each is freed with its update.
        schedule.step()
        return loss.detach()

    for step in range(steps):
        points = torch.randn(100 + step % 50, 2)  # Neither the batch size nor the learning rate is baked in.
        loss = train_step(points, (points.norm(dim=1) < 1).long())
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step:4}  loss {loss:.4f}")
    print(f"{steps} steps ran on {tracecomp.stats(train_step).cache_misses} traces.")


if __name__ == "__main__":
    main()
