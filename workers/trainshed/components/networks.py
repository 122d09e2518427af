"""The built-in models: plain modules that a downloaded model loads into."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from trainshed_core.errors import JobError

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_NOT_MONOTONIC = ("gelu", "silu")


class _BatchNorm(nn.BatchNorm1d):
    """A last batch of one row has no variance, so it takes the running statistics."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if len(input) > 1:
            return super().forward(input)
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


class Mlp(nn.Module):
    """Linear layers `layers.0`, `layers.1`, … on the flattened input."""

    def __init__(
        self,
        input_shape: int | Sequence[int],
        outputs: int,
        hidden: Sequence[int] = (128,),
        activation: str = "relu",
        dropout: float = 0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.inputs = input_shape if isinstance(input_shape, int) else math.prod(input_shape)
        widths = [self.inputs, *hidden, outputs]
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(map(_BatchNorm, hidden)) if batch_norm else None
        self.activation = _ACTIVATIONS[activation]()
        self.dropout = nn.Dropout(dropout) if dropout else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = _rows_of(x, (self.inputs,))
        *hidden, last = self.layers
        for index, layer in enumerate(hidden):
            x = layer(x)
            if self.norms is not None:
                x = self.norms[index](x)
            x = self.activation(x)
            if self.dropout is not None:
                x = self.dropout(x)
        output: torch.Tensor = last(x)
        return output


class Cnn(nn.Module):
    """`convolutions.0`, `convolutions.1`, … with pooling, then an `Mlp` called `head`."""

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        channels: Sequence[int] = (32, 64),
        kernel_size: int = 3,
        padding: str = "same",
        pool: int = 2,
        hidden: Sequence[int] = (128,),
        activation: str = "relu",
        dropout: float = 0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        if len(input_shape) not in (2, 3):
            raise JobError(
                f"model: `cnn` takes images of shape (channels, height, width) or (height, width), "
                f"and a row of the data has shape {tuple(input_shape)}; use `mlp`, or reshape it"
            )
        self.input_shape = (1, *input_shape)[-3:]
        depth, height, width = self.input_shape
        lost = kernel_size - 1 if padding == "valid" else 0
        for index in range(len(channels)):
            height, width = (height - lost) // pool, (width - lost) // pool
            if min(height, width) < 1:
                raise JobError(
                    f"model.channels: nothing is left of an image of shape {self.input_shape} "
                    f"after convolution {index + 1}; use fewer of them, or a smaller `pool`"
                )

        self.convolutions = nn.ModuleList(
            nn.Conv2d(a, b, kernel_size, padding=padding) for a, b in pairwise([depth, *channels])
        )
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, channels)) if batch_norm else None
        self.activation = _ACTIVATIONS[activation]()
        self.pool = pool
        # The maximum commutes with a rising function, which then has fewer values to work on.
        self.pool_first = activation not in _NOT_MONOTONIC
        self.head = Mlp((channels[-1], height, width), outputs, hidden, activation, dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = _rows_of(x, self.input_shape, exact_sides=2)
        if x.is_cpu and not torch.compiler.is_compiling():
            # oneDNN's convolutions and pooling are much quicker so. Each layer keeps the layout.
            x = x.to(memory_format=torch.channels_last)
        for index, convolution in enumerate(self.convolutions):
            x = convolution(x)
            if self.norms is not None:
                x = self.norms[index](x)
            if self.pool_first:
                x = self.activation(self._pooled(x))
            else:
                x = self._pooled(self.activation(x))
        output: torch.Tensor = self.head(x)
        return output

    def _pooled(self, x: torch.Tensor) -> torch.Tensor:
        return functional.max_pool2d(x, self.pool) if self.pool > 1 else x


def _rows_of(x: torch.Tensor, shape: tuple[int, ...], exact_sides: int = 0) -> torch.Tensor:
    """`x` as floats with rows of `shape`, of which the last `exact_sides` must be there already."""
    row = x.shape[1:]
    if row != shape:
        sides_differ = exact_sides and row[-exact_sides:] != shape[-exact_sides:]
        if sides_differ or math.prod(row) != math.prod(shape):
            raise JobError(
                f"data: a row has shape {tuple(row)}, and the model was built for {shape}; all "
                "rows must have the shape of the training rows"
            )
        x = x.reshape(x.shape[0], *shape)
    return x if x.is_floating_point() and x.dtype != torch.float64 else x.float()
