"""The DDP script that `scripts` runs both ways. It prints its own times as one line of JSON."""

import argparse
import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--iterations", type=int, required=True)
parser.add_argument("--calls", action="store_true", help="log, and ask for checkpoints")
args = parser.parse_args()
if args.calls:
    import trainshed

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.Adam(model.parameters())
rows, labels = torch.randn(16, 64, 784), torch.randint(10, (16, 64))
ends = []
for iteration in range(args.iterations):
    loss = nn.functional.cross_entropy(model(rows[iteration % 16]), labels[iteration % 16])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if args.calls:
        trainshed.log("loss", loss, iteration=iteration)
        trainshed.checkpoint_due()
    ends.append(time.time())

if dist.get_rank() == 0:
    steady = ends[len(ends) // 5 :]
    rate = (len(steady) - 1) / (steady[-1] - steady[0])
    print(json.dumps({"first": ends[0], "rate": rate, "loss": loss.item()}), flush=True)
dist.barrier()
os._exit(0)  # Gloo sometimes aborts a rank while it is torn down.
