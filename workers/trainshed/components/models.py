"""Builds the job's model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from trainshed.components.networks import Cnn, Mlp
from trainshed.data.base import DataInfo
from trainshed.usercode import call_factory
from trainshed_core.config import JobConfig, losses
from trainshed_core.config.base import Python
from trainshed_core.errors import JobError
from trainshed_core.machine import usable_memory_bytes

_NETWORKS: dict[str, Callable[..., nn.Module]] = {"mlp": Mlp, "cnn": Cnn}


def build_model(config: JobConfig, info: DataInfo) -> nn.Module:
    chosen = config.model
    assert chosen is not None
    if isinstance(chosen, Python):
        model = call_factory(chosen, "model")
        if not isinstance(model, nn.Module):
            raise JobError(
                f"model: {chosen.factory} returned a {type(model).__name__}; it must return a "
                "torch.nn.Module"
            )
        return model

    if info.input_shape is None:
        raise JobError(
            f"model: `{chosen.type}` needs data whose rows are (tensor, target) pairs; for other "
            "rows, bring your own model with `type: python`"
        )
    outputs = chosen.outputs or _outputs(config.loss, info)
    arguments = chosen.model_dump(exclude={"type", "outputs"})
    build = partial(_NETWORKS[chosen.type], info.input_shape, outputs, **arguments)
    _expect_room(build)
    return build()


def _expect_room(build: Callable[[], nn.Module]) -> None:
    """Linux would grant the memory layer by layer, and then kill the job without a word."""
    with torch.device("meta"):
        size = sum(parameter.nbytes for parameter in build().parameters())
    if size > (memory := usable_memory_bytes()):
        raise JobError(
            f"model: its weights would take {size / 2**30:,.1f} GiB, and this node allows "
            f"{memory / 2**30:,.1f} GiB of memory; make `hidden` or the inputs smaller"
        )


def _outputs(loss: losses.LossConfig | None, info: DataInfo) -> int:
    """How wide a last layer the loss needs for these targets."""
    if info.outputs is None:
        raise JobError("model.outputs: the data does not tell how many there are; give the number")
    main = losses.main_loss(loss)
    if isinstance(main, losses.Quantile) and isinstance(main.quantile, list):
        return info.outputs * len(main.quantile)
    two_classes = info.classes is not None and info.outputs <= 2
    if two_classes and isinstance(main, losses.BceWithLogits | losses.Hinge):
        return 1
    return info.outputs
