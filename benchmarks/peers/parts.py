"""The model, data, optimizer and loss of a workload's config, in plain PyTorch."""

import gzip
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks import factories
from benchmarks.workloads import Config, Update
from trainshed.components.networks import Cnn, Mlp

CLASSES = 10


def load_data(config: Config, split: str = "train") -> TensorDataset:
    """All in memory, and converted beforehand."""
    data = config["data"]
    if data["type"] == "python":
        made = getattr(factories, data["factory"].partition(":")[2])()
        return made[split] if isinstance(made, dict) else made
    if data["type"] == "npz":
        with np.load(data[split]) as arrays:
            x, y = torch.tensor(arrays["x"]), torch.tensor(arrays["y"])
    else:
        x = _idx(data[split]["images"], header_bytes=16).view(-1, 1, 28, 28)
        y = _idx(data[split]["labels"], header_bytes=8)
    return TensorDataset(x.float().div_(255) if x.dtype == torch.uint8 else x.float(), y.long())


def _idx(file: str, header_bytes: int) -> torch.Tensor:
    content = bytearray(gzip.decompress(Path(file).read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)


def build_model(config: Config, data: TensorDataset) -> nn.Module:
    """Trainshed's built-in models are plain modules, so the peers train the very same classes."""
    torch.manual_seed(config["seed"])
    arguments = dict(config["model"])
    kind = arguments.pop("type")
    if kind == "python":
        return factories.Transformer(**arguments["args"])
    built_in = Mlp if kind == "mlp" else Cnn
    return built_in(tuple(data.tensors[0].shape[1:]), CLASSES, **arguments)


def build_optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), config["optimizer"]["learning_rate"], fused=True)


def loss_of(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())


def update(
    model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor
) -> Update:
    optimizer.zero_grad()
    loss = loss_of(model, x, y)
    loss.backward()
    optimizer.step()
    return Update(time.time(), loss.item())
