"""Steps that tests name as factories."""

import torch
from torch import nn
from torch.nn import functional

from tests.support.training_code import CLASSES, FEATURES
from trainshed import Step


def python(name, **args):
    return {"type": "python", "factory": f"{__name__}:{name}", "args": args}


def networks():
    def network(outputs):
        return nn.Sequential(nn.Linear(FEATURES, 16), nn.Tanh(), nn.Linear(16, outputs))

    return nn.ModuleDict({"D": network(1), "G": network(FEATURES)})


def critic_loss(D, real, fake):
    return functional.softplus(-D(real)).mean() + functional.softplus(D(fake.detach())).mean()


def generator_loss(D, fake):
    return functional.softplus(-D(fake)).mean()


class Gan(Step):
    """Without `noise`, the generator's input is made from the rows."""

    def __init__(self, noise=False):
        self.noise, self.steps = noise, 0

    def train_step(self, run, batch):
        D, G, (real,) = run.model["D"], run.model["G"], batch.args
        fake = G(torch.randn_like(real) if self.noise else real.flip(1) + 0.01 * self.steps)
        run.optimize("d", critic_loss(D, real, fake))
        run.optimize("g", generator_loss(D, fake))
        run.log("rows", batch.rows)
        self.steps += 1

    def validation_step(self, run, batch):
        return {"realness": run.model["D"](batch.args[0]).mean(), "rows": 1.0}

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Does(Step):
    """Its train_step is `statement`."""

    def __init__(self, statement):
        self.statement = statement

    def train_step(self, run, batch):
        names = {"run": run, "batch": batch, "model": run.model}
        if batch is not None:
            names["x"], names["y"] = batch.args[0], batch.target
        exec(self.statement, globals() | names)


class ValidatesWithLogits(Does):
    def validation_step(self, run, batch):
        logits = run.model(*batch.args)
        return {"loss": functional.cross_entropy(logits, batch.target), "logits": logits}


def classifier():
    return nn.Linear(FEATURES, CLASSES)


class TakesTurns(Gan):
    """Each network requires gradients only for its own update."""

    def train_step(self, run, batch):
        D, G, (real,) = run.model["D"], run.model["G"], batch.args
        D.requires_grad_(True)
        run.optimize("d", critic_loss(D, real, G(real.flip(1) + 0.01 * self.steps)))
        D.requires_grad_(False)
        G.requires_grad_(True)
        run.optimize("g", generator_loss(D, G(real.flip(1) + 0.01 * self.steps)))
        G.requires_grad_(False)
        self.steps += 1


def student_and_teacher():
    return nn.ModuleDict({"student": classifier(), "teacher": classifier().requires_grad_(False)})
