"""Builds the job's model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from trainshed.components.networks import Cnn, Mlp
from trainshed.data.base import DataInfo
from trainshed.usercode import call_factory
from trainshed_core.config import JobConfig, losses
from trainshed_core.config.base import Python
from trainshed_core.errors import JobError
from trainshed_core.machine import usable_memory_bytes

RECIPE = "recipe"
"""The key under which a built-in model stores what `trainshed.load` rebuilds it from."""

_NOT_PREPROCESSING = {
    *("train", "validation", "validation_fraction", "predict"),
    *("shuffle", "workers", "drop_last", "positive_class"),
}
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
        if any(kind.__name__ == "LightningModule" for kind in type(model).__mro__):
            raise JobError(
                f"model: {chosen.factory} returned a LightningModule, and this loop would ignore "
                "its `training_step` and `configure_optimizers`. Run your Lightning program as a "
                "`script` job (`trainshed run train.py`), or return the plain network inside it"
            )
        return model

    if info.input_shape is None:
        raise JobError(
            f"model: `{chosen.type}` needs data whose rows are (tensor, target) pairs; for other "
            "rows, bring your own model with `type: python`"
        )
    outputs = chosen.outputs or _outputs(config, info)
    arguments = chosen.model_dump(exclude={"type", "outputs"})
    build = partial(_NETWORKS[chosen.type], info.input_shape, outputs, **arguments)
    _expect_room(build)
    return build()


def recipe(config: JobConfig, info: DataInfo) -> dict[str, Any]:
    """What to store with the weights besides the data's own: nothing, for the job's own model."""
    model, data = config.model, config.data
    if model is None or data is None or isinstance(model, Python):
        return {}
    options = {"type": "python"}
    if not isinstance(data, Python):
        options = data.model_dump(mode="json", exclude=_NOT_PREPROCESSING, exclude_defaults=True)
    # A transform's arguments may be paths on the worker node.
    options |= {key: getattr(data, key).factory for key in options if key.endswith("transform")}
    layers = model.model_dump() | {"outputs": model.outputs or _outputs(config, info)}
    return {RECIPE: {"model": layers, "data": options, "precision": config.precision}}


def _expect_room(build: Callable[[], nn.Module]) -> None:
    """Linux would grant the memory layer by layer, and then kill the job without a word."""
    with torch.device("meta"):
        size = sum(parameter.nbytes for parameter in build().parameters())
    if size > (memory := usable_memory_bytes()):
        raise JobError(
            f"model: its weights would take {size / 2**30:,.1f} GiB, and this node allows "
            f"{memory / 2**30:,.1f} GiB of memory; make `hidden` or the inputs smaller"
        )


def _outputs(config: JobConfig, info: DataInfo) -> int:
    """How wide a last layer the loss needs for these targets."""
    if info.outputs is None:
        raise JobError("model.outputs: the data does not tell how many there are; give the number")
    main = losses.main_loss(config.loss)
    if isinstance(main, losses.Quantile) and isinstance(main.quantile, list):
        return info.outputs * len(main.quantile)
    two_classes = info.classes is not None and info.outputs <= 2
    takes_one = isinstance(main, losses.BceWithLogits | losses.Hinge)
    if two_classes and (config.task.kind == "binary" or (takes_one and not config.task.kind)):
        return 1
    return info.outputs
