"""Imports and warms what attempts need, once, in the process that forks them."""

import io
import os
from contextlib import redirect_stdout, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from trainshed.training.attempt import run_attempt
from trainshed.training.kernels import FAST_PATHS, onednn_is_faster
from trainshed.training.packing import from_bytes, to_bytes
from trainshed_core.frames import frame
from trainshed_core.protocol import AttemptSpec, Message

_IMPORTED_ON_FIRST_USE = (
    "encodings.cp437",  # by zipfile
    "_strptime",  # by datetime
)


def preload() -> None:
    """Touches no GPU and starts no thread pool, since a forked child could use neither."""
    for module in _IMPORTED_ON_FIRST_USE:
        import_module(module)
    torch.set_num_threads(1)
    onednn_is_faster()
    from_bytes(to_bytes([torch.zeros(1), np.zeros(1)], "a warm-up"))
    # Torchmetrics imports `transformers` where it can, which reads HF_HOME before a job sets it.
    if find_spec("transformers") is None:
        # Its first metric reads the versions of several packages from the disk.
        import_module("torchmetrics").MeanMetric()
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2, 2))
    torch.optim.Adam(model.parameters(), fused=True)
    loss = nn.functional.cross_entropy(model(torch.zeros(2, 1, 3, 3)), torch.arange(2))
    if not torch.backends.cuda.is_built():  # There, training asks the driver for its devices.
        loss.backward()
        with suppress(OSError):  # A full disk is for the first job to report.
            rehearse()


def rehearse() -> Message:
    """Train a tiny job here, and return its outcome. It leaves no thread, file or setting.

    Python and torch fill many caches on first use. In a forked child, each such write also copies
    a page.
    """
    link, chosen = _Unheard(), os.environ.get(FAST_PATHS)
    os.environ[FAST_PATHS] = "0"  # They would stay on for scripts, and for jobs that want none.
    try:
        with TemporaryDirectory(prefix="trainshed-") as folder, redirect_stdout(io.StringIO()):
            np.savez(Path(folder, "rows.npz"), x=np.eye(16, dtype=np.uint8), y=np.arange(16) % 4)
            config = {
                "data": {"type": "npz", "train": f"{folder}/rows.npz", "validation_fraction": 0.5},
                "model": {"type": "mlp", "hidden": [4]},
                "evaluators": [{"type": "accuracy"}],
                "batch_size": 2,
                "epochs": 3,
            }
            run_attempt(
                AttemptSpec("", 0, config, 0, 1, "cpu", folder, f"{folder}/out", folder), link
            )
    finally:
        del os.environ[FAST_PATHS]
        if chosen is not None:
            os.environ[FAST_PATHS] = chosen
    return link.last


class _Unheard:
    """A `Link` to nobody."""

    last: Message

    def send(self, message: Message) -> None:
        frame(message)
        self.last = message

    def receive(self) -> None:
        return None
