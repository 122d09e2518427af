"""The jobs that are measured, as Trainshed's configs. `peers.parts` builds the same from them."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from benchmarks.options import RANKS, ROOT

Config = dict[str, Any]

FASHION = Path("/usr/share/datasets/fashion-mnist")
FASHION_FILES = {
    "images": str(FASHION / "train-images-idx3-ubyte.gz"),
    "labels": str(FASHION / "train-labels-idx1-ubyte.gz"),
}

COMMON: Config = {
    "seed": 0,
    "devices": {"kind": "cpu", "count": RANKS},
    "optimizer": {"type": "adam", "learning_rate": 1e-3},
    "loss": {"type": "cross_entropy"},
}
ONE_DEVICE: Config = {"devices": {"kind": "cpu", "count": 1}}
CODE: Config = {"code": str(ROOT / "benchmarks" / "factories.py")}


def factory(name: str, **args: Any) -> Config:
    return {"type": "python", "factory": f"factories:{name}", "args": args}


MLP: Config = COMMON | {
    "model": {"type": "mlp", "hidden": [512, 512]},
    "data": {"type": "idx", "train": FASHION_FILES},
    "batch_size": 128,
}
CNN: Config = MLP | {
    "model": {
        "type": "cnn",
        "channels": [32, 64],
        "kernel_size": 5,
        "hidden": [1024],
        "dropout": 0.4,
    },
}
TRANSFORMER: Config = {
    **COMMON,
    **CODE,
    "model": factory("Transformer", width=128, depth=2),
    "data": factory("help_text"),
    "batch_size": 32,
}
TINY: Config = COMMON | {
    "model": {"type": "mlp", "hidden": [128]},
    "data": {"type": "npz", "train": str(ROOT / "examples" / "digits" / "digits.npz")},
    "batch_size": 64,
}

_FASHION_TEST = {key: file.replace("/train-", "/t10k-") for key, file in FASHION_FILES.items()}
_TO_A_LOSS: Config = {
    "data": {"type": "idx", "train": FASHION_FILES, "validation": _FASHION_TEST},
    "optimizer": {"type": "adam", "learning_rate": {"type": "cosine", "base": 1e-3}},
    "listeners": [{"type": "loss_monitor", "print_every": 0}],
}
VALIDATED: dict[str, Config] = {
    "MLP": MLP | _TO_A_LOSS | {"iterations": 1400},
    "transformer": {
        **TRANSFORMER,
        **_TO_A_LOSS,
        "model": factory("Transformer", width=192, depth=2),
        "data": factory("split_help_text"),
        "batch_size": 4,
        "iterations": 1200,
    },
    "CNN": {
        **MLP,
        **_TO_A_LOSS,
        "model": {"type": "cnn", "channels": [8, 16], "hidden": [512]},
        "batch_size": 64,
        "iterations": 1000,
    },
}
"""Jobs that train to a validation loss."""


def for_updates(config: Config, updates: int) -> Config:
    """With one validation, at the end."""
    validation = {"every_iterations": updates, "batch_size": 1000}
    return config | {"iterations": updates, "validation": validation}


class Update(NamedTuple):
    """One update, as rank 0 saw it."""

    ended: float
    loss: float


class Timed(NamedTuple):
    """A job whose first `warm_up` updates do not count."""

    config: Config
    warm_up: int

    def samples_per_second(self, updates: Sequence[Update]) -> float:
        if len(updates) != self.config["iterations"]:
            raise RuntimeError(f"{len(updates)} updates, not {self.config['iterations']}")
        samples: int = (len(updates) - self.warm_up) * self.config["batch_size"]
        return samples / (updates[-1].ended - updates[self.warm_up - 1].ended)

    def loss(self, updates: Sequence[Update]) -> float:
        return mean(update.loss for update in updates[self.warm_up :])


def timed(config: Config, warm_up: int, updates: int) -> Timed:
    return Timed(config | {"iterations": warm_up + updates}, warm_up)
