"""Trains a small transformer on several processes, with DDP or FSDP2.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py [--fsdp]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tracecomp

VOCABULARY, LENGTH, BATCH = 64, 16, 8


def build(width: int, depth: int) -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY))


def shard(model: nn.Sequential, device: torch.device) -> list[nn.Module]:
    """FSDP2 gathers a block's parameters in its hooks, which run around the compiled forward."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for place in range(1, len(model) - 1):
        model[place] = tracecomp.jit(model[place])
        fully_shard(model[place], mesh=mesh)
    fully_shard(model, mesh=mesh)
    return list(model)[1:-1]


@tracecomp.jit
def losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """This rank's loss, and the mean over all ranks. The collective is a step of the trace."""
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    mean = loss.detach() / dist.get_world_size()
    dist.all_reduce(mean)
    return loss, mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fsdp", action="store_true", help="shard the parameters, instead of DDP")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4")
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--init-method", default="env://", help="such as file:///path/to/rendezvous")
    options = parser.parse_args()
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        parser.error("start this with torchrun, or set RANK and WORLD_SIZE")

    rank, world, device = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank))))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, options.init_method, rank=rank, world_size=world)

    net = build(options.width, options.depth).to(device)
    compiled = shard(net, device) if options.fsdp else [tracecomp.jit(net)]
    model = net if options.fsdp else DistributedDataParallel(compiled[0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    torch.manual_seed(rank)
    for step in range(options.steps):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), device=device)
        loss, mean = losses(model(tokens), (tokens + 1) % VOCABULARY)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step:3}  loss {mean.item():.4f}")
    if rank == 0:
        print(f"Calls that ran eagerly: {sum(tracecomp.stats(f).eager_calls for f in (*compiled, losses))}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
