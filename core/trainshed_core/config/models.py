"""Models. The built-in ones take their input and output sizes from the data."""

from typing import Annotated, Literal

from pydantic import Field

from trainshed_core.config.base import Python, Section

Width = Annotated[int, Field(ge=1, le=1_000_000)]
Widths = Annotated[list[Width], Field(max_length=200)]
Activation = Literal["relu", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid"]


class Layered(Section):
    """What the built-in models share."""

    hidden: Widths = Field([128])
    """The widths of the fully connected layers before the last."""
    activation: Activation = "relu"
    """Follows every layer but the last."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of each hidden layer's values that training drops."""
    outputs: Width | None = None
    """The width of the last layer. Default: what the data and the loss call for."""


class Mlp(Layered):
    """A multilayer perceptron on the flattened input."""

    type: Literal["mlp"]
    batch_norm: bool = False
    """Normalise each hidden layer before its activation."""


class Cnn(Layered):
    """Convolutions with max pooling, then fully connected layers."""

    type: Literal["cnn"]
    channels: Annotated[list[Width], Field(min_length=1, max_length=50)] = Field([32, 64])
    """The channels of each convolution."""
    kernel_size: Annotated[int, Field(ge=1, le=99)] = 3
    """The side of each convolution's window."""
    padding: Literal["same", "valid"] = "same"
    """`same` pads with zeros, so that a convolution keeps the image's size."""
    pool: Annotated[int, Field(ge=1, le=99)] = 2
    """The side of the pooling window after each convolution. 1 means no pooling."""
    batch_norm: bool = False
    """Normalise each convolution before its activation."""


ModelConfig = Annotated[Mlp | Cnn | Python, Field(discriminator="type")]
