"""An ordinary DDP script that tells three spirals apart. The `trainshed` calls are optional.

trainshed run train.py --devices 2 -- --lr 3e-3
torchrun --nproc-per-node 2 train.py --lr 3e-3
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainshed


def spirals(rows, seed, device):
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(3, (rows,), generator=generator)
    radius = torch.rand(rows, generator=generator)
    angle = 2 * math.pi * (arm / 3 + radius) + 0.25 * torch.randn(rows, generator=generator)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return points.to(device), arm.to(device)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--iterations", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks")
    parser.add_argument("--lr", type=float, default=3e-3)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    layers = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)]
    network = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(network.parameters(), args.lr)
    start = 0
    if folder := trainshed.restored():
        state = torch.load(folder / "state.pt", map_location=device)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        start = state["iteration"] + 1
    model = DistributedDataParallel(network)

    trainshed.set_total_iterations(args.iterations)
    for iteration in range(start, args.iterations):
        # Each batch follows from its iteration, so a resumed run sees the same data.
        points, arms = spirals(args.batch_size, iteration + 1, device)
        points, arms = points[rank::ranks], arms[rank::ranks]
        loss = nn.functional.cross_entropy(model(points), arms)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        trainshed.log("loss", loss, iteration=iteration, weight=len(arms))

        if rank == 0 and (iteration + 1) % 100 == 0:
            points, arms = spirals(3000, 0, device)
            with torch.no_grad():
                accuracy = (network(points).argmax(dim=1) == arms).float().mean()
            trainshed.log("accuracy", accuracy, operation="validation")
            print(f"iteration {iteration}: loss {loss:.4f}, accuracy {accuracy:.3f}")

        if trainshed.checkpoint_due():
            with trainshed.checkpoint(iteration) as folder:
                if rank == 0:
                    state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(state | {"iteration": iteration}, folder / "state.pt")

    if rank == 0:
        torch.save(network.state_dict(), "spirals.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
