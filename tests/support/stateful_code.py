"""Models that keep state where no `state_dict` has it."""

import random
from collections import deque

import numpy as np
import torch
from torch import nn

from tests.support.training_code import CLASSES, FEATURES


class Carries(nn.Module):
    """An LSTM's pair of states, a queue of recent inputs, and a large bank of them."""

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(FEATURES, CLASSES)
        self.state, self.recent = None, deque(maxlen=2)
        self.register_buffer("bank", torch.zeros(30_000, FEATURES), persistent=False)

    def forward(self, x):
        self.recent.append(x.mean(0))
        self.bank[: len(x)] += x
        state = self.state and tuple(each.expand(len(x), -1) for each in self.state)
        state = self.cell(x + sum(self.recent) + self.bank[0], state)
        self.state = tuple(each.detach().mean(0) for each in state)
        return state[0]


class Draws(nn.Linear):
    """From generators of its own, in either mode."""

    def __init__(self):
        super().__init__(FEATURES, CLASSES)
        self.torch, self.python = torch.Generator().manual_seed(1), random.Random(2)
        self.numpy, self.legacy = np.random.default_rng(3), np.random.RandomState(4)

    def forward(self, x):
        shift = self.python.random() + self.numpy.random() + self.legacy.normal()
        return super().forward(x + 0.1 * shift + torch.randn(FEATURES, generator=self.torch))


class Schedule:
    def __init__(self):
        self.calls = 0


class Anneals(nn.Linear):
    """Counts in itself and in an object, and keeps a distribution that cannot be stored."""

    def __init__(self):
        super().__init__(FEATURES, CLASSES)
        self.calls, self.schedule = 0, Schedule()

    def forward(self, x):
        self.calls += 1
        self.schedule.calls += 2
        self.posterior = torch.distributions.Normal(x, 1.0)
        return super().forward(x) * (1 + 0.05 * (self.calls + self.schedule.calls))


class Shuffles(nn.Linear):
    """Only the order of its tensor's values changes."""

    def __init__(self):
        super().__init__(FEATURES, CLASSES)
        self.order = torch.arange(FEATURES)

    def forward(self, x):
        self.order = self.order.roll(1)
        return super().forward(x[:, self.order])


def normalised():
    """Its `weight` starts as a view of the trained one, and each forward pass replaces it."""
    return nn.utils.spectral_norm(nn.Linear(FEATURES, CLASSES))


class HooksItself(nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, CLASSES)
        self.is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.is_ready = True
            self.weight.register_hook(lambda grad: grad / 2)
        return super().forward(x)
