"""Lightning's DDP under torchrun, with a DataLoader, fused Adam and bucket views.

Its logger, checkpoints and progress bar are off.
"""

import os
import time
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from benchmarks.options import RANKS
from benchmarks.peers import parts, read_task, write_answer
from benchmarks.workloads import Config, Update


class Module(LightningModule):
    def __init__(self, config: Config, model: torch.nn.Module) -> None:
        super().__init__()
        self.config, self.model = config, model
        self.updates: list[Update] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return parts.build_optimizer(self.config, self.model)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return parts.loss_of(self.model, *batch)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.updates.append(Update(time.time(), outputs["loss"].item()))


def train(config: Config) -> list[Update]:
    data = parts.load_data(config)
    module = Module(config, parts.build_model(config, data))
    trainer = Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=DDPStrategy(gradient_as_bucket_view=True),
        max_steps=config["iterations"],
        barebones=True,
    )
    trainer.fit(module, DataLoader(data, config["batch_size"] // RANKS, shuffle=True))
    return module.updates


def main() -> None:
    torch.set_num_threads(1)
    answer = {name: train(config) for name, config in read_task()["configs"].items()}
    if os.environ["RANK"] == "0":
        write_answer(answer)
    torch.distributed.destroy_process_group()  # Or gloo's threads may abort the exit.


if __name__ == "__main__":
    main()
