"""Models that keep state where no `state_dict` has it."""

import random
from collections import deque

import numpy as np
import torch
from torch import nn

from tests.support.training_code import CLASSES, FEATURES
from trainshed import Step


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


class LooksAhead(torch.optim.Optimizer):
    """Adam inside, a counter, slow copies of the weights, and views of them."""

    def __init__(self, groups):
        self.inner = torch.optim.Adam(groups, lr=0.02, eps=1e-4)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.fast = [p.data for group in self.param_groups for p in group["params"]]
        self.slow, self.steps = [each.clone() for each in self.fast], 0

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.steps += 1
        self.param_groups[0]["lr"] *= 0.9
        if self.steps % 4 == 0:
            for slow, fast in zip(self.slow, self.fast, strict=True):
                fast.copy_(slow.lerp_(fast, 0.5))
        return loss


def scheduled(groups):
    optimizer = torch.optim.SGD(groups, lr=0.2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


def lazy_without_weights():
    return nn.Sequential(
        nn.LazyBatchNorm1d(affine=False).eval(),
        nn.Linear(FEATURES, CLASSES),
    )


class TapsALayer(Step):
    """Reads the logits through a hook that it registers at its first batch."""

    handle = None

    def loss(self, run, batch):
        self.handle = self.handle or run.model.register_forward_hook(self.keep)
        run.model(*batch.args)
        return nn.functional.cross_entropy(self.logits, batch.target)

    def keep(self, module, inputs, output):
        self.logits = output

    def train_step(self, run, batch):
        run.optimize("optimizer", self.loss(run, batch))

    def validation_step(self, run, batch):
        return self.loss(run, batch)


class HooksItself(nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, CLASSES)
        self.is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.is_ready = True
            self.weight.register_hook(lambda grad: grad / 2)
        return super().forward(x)
