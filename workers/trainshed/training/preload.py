"""Imports and warms what attempts need, once, in the process that forks them."""

from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn

from trainshed.training.packing import from_bytes, to_bytes

_IMPORTED_ON_FIRST_USE = (
    "trainshed.training.attempt",
    "encodings.cp437",  # by zipfile
    "_strptime",  # by datetime
)


def preload() -> None:
    """Touches no GPU and starts no thread pool, since a forked child could use neither."""
    for module in _IMPORTED_ON_FIRST_USE:
        import_module(module)
    torch.set_num_threads(1)
    from_bytes(to_bytes([torch.zeros(1), np.zeros(1)], "a warm-up"))
    # Torchmetrics imports `transformers` where it can, which reads HF_HOME before a job sets it.
    if find_spec("transformers") is None:
        # Its first metric reads the versions of several packages from the disk.
        import_module("torchmetrics").MeanMetric()
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    loss = nn.functional.cross_entropy(model(torch.zeros(2, 1, 3, 3)), torch.arange(2))
    if not torch.backends.cuda.is_built():  # There, both of these ask the driver for its devices.
        loss.backward()
        optimizer.step()


def preload_for_metrics() -> None:
    """Where `preload` had to leave torchmetrics out, import its slowest dependency, if any."""
    with suppress(Exception):  # It is optional. If it is broken, the job's import will say so.
        import_module("scipy.signal")
