"""Small configs, batches and factories for the tests of components and listeners."""

import sys
from types import ModuleType

import torch

from trainshed.data.base import Batch, DataInfo
from trainshed.listener import Weighted
from trainshed_core.at import At, Operation
from trainshed_core.config import JobConfig

CPU = torch.device("cpu")
UNKNOWN = DataInfo(None, None, None)

_made = sys.modules["made_in_tests"] = ModuleType("made_in_tests")


def job(**keys):
    data = {"type": "npz", "train": "train.npz", "validation": "validation.npz"}
    return JobConfig.model_validate({"model": {"type": "mlp"}, "data": data, "epochs": 1} | keys)


def python(factory, **keys):
    """The config of a component that `factory` builds."""
    name = f"factory_{len(vars(_made))}"
    setattr(_made, name, factory)
    return {"type": "python", "factory": f"made_in_tests:{name}", **keys}


def pair(target):
    """A batch of (inputs, target), for code that never looks at the inputs."""
    return Batch((), {}, target, len(target))


def mapping(labels, **others):
    return Batch((), {"labels": labels, **others}, labels, len(labels))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def randint(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


class CausalLMOutput(dict):
    """Named as Hugging Face names the outputs of models that predict the next token."""


class ScriptedRun:
    """The part of `Run` that the built-in listeners use, with no loop behind it."""

    def __init__(self, config, model=None, rank=0):
        self.config, self.model, self.rank, self.device = config, model, rank, CPU
        self.metrics, self.series, self.logged = {}, {}, []
        self.epoch_loss = Weighted(1.0, 1.0)
        self.scale, self.reason = 1.0, None

    def log(self, name, value, weight=1):
        self.logged.append((name, float(value)))

    def latest(self, name, operation):
        return self.series.get((name, operation))

    def scale_learning_rate(self, factor):
        self.scale *= factor

    def stop(self, reason):
        self.reason = reason

    def epoch(self, listener, epoch, **metrics):
        """End an epoch whose validation gave `metrics`."""
        self.metrics = metrics
        listener.on_validation_end(self, At(epoch, operation=Operation.TRAINING_VALIDATION))
        listener.on_epoch_end(self, At(epoch, operation=Operation.TRAINING))
