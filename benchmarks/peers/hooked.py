"""The hand-tuned DDP loop with a cosine schedule, a final validation, and maybe a gradient hook."""

import itertools
import os

import torch
from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.peers import parts, read_task, write_answer
from benchmarks.peers.hand_tuned import RANK, batches
from benchmarks.workloads import Config


def train(config: Config, hook: str | None) -> tuple[list[float], float]:
    data = parts.load_data(config)
    module = parts.build_model(config, data)
    # In one bucket, since PowerSGD's rounds for several can reach gloo in different orders.
    options = {"bucket_cap_mb": 100} if hook == "power_sgd" else {}
    model = DistributedDataParallel(module, gradient_as_bucket_view=True, **options)
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "power_sgd":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=10)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    rate = config["optimizer"]["learning_rate"]["base"]
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["iterations"])
    ends = []
    for x, y in itertools.islice(batches(data, config["batch_size"]), config["iterations"]):
        ends.append(parts.update(model, optimizer, x, y).ended)
        schedule.step()
    x, y = parts.load_data(config, "validation").tensors
    with torch.no_grad():
        return ends, parts.loss_of(module.eval(), x, y).item()


def main() -> None:
    distributed.init_process_group("gloo")
    torch.set_num_threads(1)
    answer = train(**read_task())
    if RANK == 0:
        write_answer(answer)
    distributed.barrier()
    os._exit(0)  # gloo sometimes aborts while it is torn down.


if __name__ == "__main__":
    main()
