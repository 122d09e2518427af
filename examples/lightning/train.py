"""A LightningModule that reads handwritten digits. Only the callback is Trainshed's.

trainshed run train.py --devices 2 -- --data ../digits/digits.npz
python train.py --data ../digits/digits.npz
"""

import argparse
import os

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import trainshed.lightning


class Digits(L.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
        )

    def training_step(self, batch):
        images, digits = batch
        return nn.functional.cross_entropy(self.network(images), digits)

    def validation_step(self, batch):
        images, digits = batch
        logits = self.network(images)
        loss = nn.functional.cross_entropy(logits, digits)
        accuracy = (logits.argmax(dim=1) == digits).float().mean()
        self.log_dict({"val_loss": loss, "accuracy": accuracy}, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-2)
    args = parser.parse_args()

    L.seed_everything(0)
    arrays = np.load(args.data)
    images = torch.as_tensor(arrays["x"] / arrays["x"].max(), dtype=torch.float32)
    rows = TensorDataset(images, torch.as_tensor(arrays["y"], dtype=torch.int64))
    train, validation = random_split(rows, [len(rows) - 360, 360])

    trainer = L.Trainer(
        max_epochs=args.epochs,
        # As under torchrun, the processes exist already, and Lightning must be told how many.
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", "1")),
        logger=False,
        enable_progress_bar=False,
        callbacks=[trainshed.lightning.Callback()],
    )
    trainer.fit(Digits(args.lr), DataLoader(train, 32, shuffle=True), DataLoader(validation, 180))


if __name__ == "__main__":
    main()
