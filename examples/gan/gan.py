"""A GAN that draws handwritten digits of 8 by 8 pixels."""

import torch
from torch import nn
from torch.nn.functional import softplus

from trainshed import At, Listener, Run, Step

NOISE, PIXELS = 16, 64


def layers(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, outputs),
    )


def networks():
    return nn.ModuleDict({"D": layers(PIXELS, 1), "G": layers(NOISE, PIXELS).append(nn.Sigmoid())})


class Gan(Step):
    """The discriminator steps first, and the generator then learns from its new verdict."""

    def train_step(self, run: Run, batch) -> None:
        D, G = run.model["D"], run.model["G"]
        real = batch.args[0].flatten(1)
        fake = G(torch.randn(batch.rows, NOISE, device=run.device))
        run.optimize("d", softplus(-D(real)).mean() + softplus(D(fake.detach())).mean())
        run.optimize("g", softplus(-D(fake)).mean())


class Samples(Listener):
    """Draws from the same noise each time, so that the dashboard's slider shows digits forming."""

    def __init__(self, every_epochs):
        self.every_epochs = every_epochs
        self.noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0))

    def on_epoch_end(self, run: Run, at: At) -> None:
        if run.rank == 0 and (at.epoch + 1) % self.every_epochs == 0:
            with torch.no_grad(), run.averaged_weights():
                digits = run.model["G"](self.noise.to(run.device))
            run.log_image("samples", digits.view(-1, 1, 8, 8))
