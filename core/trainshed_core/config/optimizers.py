"""Optimizers. Their arguments and defaults are torch's, and `lr` is spelt `learning_rate`."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from trainshed_core.config.base import Amount, Fraction, Glob, Positive, Python, Section
from trainshed_core.config.trackers import TrackerConfig

Beta = Annotated[float, Field(ge=0, lt=1)]
_OR_LR = AliasChoices("learning_rate", "lr")


class Clipping(Section):
    """What every optimizer takes."""

    clip_norm: Positive | None = None
    """Scale the gradients down to this L2 norm, over all parameters together."""
    clip_value: Positive | None = None
    """Clamp each gradient element to plus or minus this."""
    parameters: Annotated[list[Glob], Field(min_length=1, max_length=1000)] | None = None
    """Under `optimizers`: globs of the parameters that it trains. Default: all."""


class TorchOptimizer(Clipping):
    """What torch's optimizers share."""

    learning_rate: TrackerConfig = Field(1e-3, validation_alias=_OR_LR)
    """A number or a tracker."""
    weight_decay: TrackerConfig = 0.0
    """A number or a tracker."""
    maximize: bool = False
    """Climb the loss rather than descend it."""


class Sgd(TorchOptimizer):
    """`torch.optim.SGD`."""

    type: Literal["sgd"]
    momentum: Amount = 0
    """The share of the last step that carries over."""
    dampening: Fraction = 0
    """The share of each gradient that the momentum leaves out."""
    nesterov: bool = False
    """Use Nesterov momentum."""

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        return self


class AdamFamily(TorchOptimizer):
    """What Adam and AdamW share."""

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decay of the running means of the gradient and of its square."""
    eps: Amount = 1e-8
    """Added to the denominator."""
    amsgrad: bool = False
    """Divide by the largest running mean so far."""


class Adam(AdamFamily):
    """`torch.optim.Adam`."""

    type: Literal["adam"]
    decoupled_weight_decay: bool = False
    """Decay the weights as `adamw` does."""


class AdamW(AdamFamily):
    """`torch.optim.AdamW`."""

    type: Literal["adamw"]
    weight_decay: TrackerConfig = 1e-2
    """A number or a tracker."""


class RmsProp(TorchOptimizer):
    """`torch.optim.RMSprop`."""

    type: Literal["rmsprop"]
    learning_rate: TrackerConfig = Field(1e-2, validation_alias=_OR_LR)
    """A number or a tracker."""
    alpha: Fraction = 0.99
    """The decay of the running mean of squared gradients."""
    eps: Amount = 1e-8
    """Added to the denominator."""
    momentum: Amount = 0
    """The share of the last step that carries over."""
    centered: bool = False
    """Divide by the gradient's variance rather than its mean square."""


class Adagrad(TorchOptimizer):
    """`torch.optim.Adagrad`."""

    type: Literal["adagrad"]
    learning_rate: TrackerConfig = Field(1e-2, validation_alias=_OR_LR)
    """A number or a tracker."""
    lr_decay: Amount = 0
    """The rate is divided by 1 + n · lr_decay."""
    initial_accumulator_value: Amount = 0
    """Where the sum of squared gradients starts."""
    eps: Amount = 1e-10
    """Added to the denominator."""


class Adadelta(TorchOptimizer):
    """`torch.optim.Adadelta`."""

    type: Literal["adadelta"]
    learning_rate: TrackerConfig = Field(1.0, validation_alias=_OR_LR)
    """A number or a tracker."""
    rho: Fraction = 0.9
    """The decay of the running means."""
    eps: Amount = 1e-6
    """Added to the denominator."""


class PythonOptimizer(Python, Clipping):
    """A torch optimizer from your own code. The parameter groups are its first argument."""

    learning_rate: TrackerConfig | None = Field(None, validation_alias=_OR_LR)
    """A number or a tracker. Default: the rate that the factory sets."""
    weight_decay: TrackerConfig | None = None
    """A number or a tracker. Default: the decay that the factory sets."""


OptimizerConfig = Annotated[
    Sgd | Adam | AdamW | RmsProp | Adagrad | Adadelta | PythonOptimizer,
    Field(discriminator="type"),
]
