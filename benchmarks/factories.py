"""The `code` of the benchmarks' jobs. The peers import the same model and data."""

import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainshed import At, Listener, LossMonitor, Run
from trainshed.listeners.divergence_check import DivergenceCheck
from trainshed.listeners.timing import Timing
from trainshed.training.reporter import Reporter

CONTEXT = 64


class Transformer(nn.Module):
    """Predicts each next byte."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.places = nn.Parameter(torch.zeros(CONTEXT, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        x = self.bytes(tokens) + self.places
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits: torch.Tensor = self.head(self.norm(x))
        return logits


def help_text() -> TensorDataset:
    """Python's own help, cut into rows of bytes."""
    text = bytearray(" ".join("".join(topics.values()).split()).encode())
    rows = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())


def split_help_text() -> dict[str, TensorDataset]:
    """Every tenth row is for validation."""
    x, y = help_text().tensors
    held_out = torch.arange(len(x)) % 10 == 0
    return {
        "train": TensorDataset(x[~held_out], y[~held_out]),
        "validation": TensorDataset(x[held_out], y[held_out]),
    }


def random_images() -> TensorDataset:
    """In the shape of Fashion-MNIST, and a whole number of batches."""
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(12_800, 1, 28, 28, generator=generator)
    return TensorDataset(images, torch.randint(10, (len(images),), generator=generator))


def settled_time(device: torch.device) -> float:
    """The clock, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Stopwatch(Listener):
    """Writes to `file` how many seconds the updates after the warm-up took. It logs nothing."""

    def __init__(self, warm_up: int, file: str) -> None:
        self.warm_up, self.file = warm_up, file

    def on_batch_end(self, run: Run, at: At) -> None:
        if at.iteration == self.warm_up - 1:
            self.began = settled_time(run.device)
        elif at.iteration + 1 == run.total_iterations:
            self.ended = settled_time(run.device)

    def on_train_end(self, run: Run, at: At) -> None:
        if at.rank == 0:
            Path(self.file).write_text(str(self.ended - self.began))


class Silence(Listener):
    """Takes the default listeners' work out of the process that builds it, and drops all events."""

    def __init__(self) -> None:
        for kind in (LossMonitor, DivergenceCheck, Timing):
            for hook in [name for name in vars(kind) if name.startswith("on_")]:
                delattr(kind, hook)
        Reporter.log = lambda *_: None


class Flood(Listener):
    """Logs a value of each of many series on every update."""

    def __init__(self, series: int) -> None:
        self.names = [f"flood/{index}" for index in range(series)]

    def on_batch_end(self, run: Run, at: At) -> None:
        value = run.local_loss
        for name in self.names:
            run.log(name, value)


class Chatter(Listener):
    """Prints lines on every update."""

    def __init__(self, lines: int) -> None:
        self.lines = lines

    def on_batch_end(self, run: Run, at: At) -> None:
        for line in range(self.lines):
            print(f"iteration {at.iteration}, line {line}: an ordinary line of a job's output")
