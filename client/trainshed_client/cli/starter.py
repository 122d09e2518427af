"""What `trainshed init` writes."""

import math
import random
from pathlib import Path

from trainshed_client.errors import TrainshedError

_CONFIG = """\
# Train:    trainshed run config.yaml --output out
# Predict:  trainshed predict spirals new.csv
# `trainshed schema` describes every key. Paths are relative to this file.
name: spirals
code: model.py                  # a .py file or a folder
model:
  type: python                  # or a built-in one: {type: mlp, hidden: [64, 64]}
  factory: model:Net
  args: {inputs: 2, hidden: 64, classes: 3}
data:
  type: table
  train: train.csv
  target: arm
  validation_fraction: 0.2
devices: {count: 1}
epochs: 20
batch_size: 64
optimizer:
  type: adam
  learning_rate: {type: cosine, base: 1e-2}
loss: {type: cross_entropy}
evaluators: [{type: accuracy}]
listeners:
  - {type: python, factory: "model:HeadNorm"}
"""

_MODEL = '''\
"""The model and the listener that config.yaml names."""

from torch import nn

from trainshed import At, Listener, Run


class Net(nn.Module):
    def __init__(self, inputs: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
        )
        self.head = nn.Linear(hidden, classes)

    def forward(self, x):
        return self.head(self.body(x))


class HeadNorm(Listener):
    """Logs a series of its own: `trainshed history spirals --name head_norm` plots it."""

    def on_batch_end(self, run: Run, at: At) -> None:
        run.log("head_norm", run.model.head.weight.norm())
'''

_ARMS = ("red", "green", "blue")


def write_starter(folder: Path) -> list[Path]:
    """The files, the config first. It overwrites nothing."""
    noise = random.Random(0)
    contents = {
        folder / "config.yaml": _CONFIG,
        folder / "model.py": _MODEL,
        folder / "train.csv": "x,y,arm\n"
        + "".join(f"{_point(row % 3, noise)},{_ARMS[row % 3]}\n" for row in range(1500)),
        folder / "new.csv": "x,y\n" + "".join(f"{_point(row % 3, noise)}\n" for row in range(9)),
    }
    if taken := [file for file in contents if file.exists()]:
        raise TrainshedError(f"{taken[0]} exists already; name a new folder: trainshed init DIR")
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in contents.items():
        file.write_text(content)
    return list(contents)


def _point(arm: int, noise: random.Random) -> str:
    """A point on one arm of a spiral."""
    radius = noise.uniform(0.1, 1)
    angle = 2 * math.pi * arm / len(_ARMS) + 5 * radius + noise.gauss(0, 0.3)
    return f"{radius * math.cos(angle):.4f},{radius * math.sin(angle):.4f}"
