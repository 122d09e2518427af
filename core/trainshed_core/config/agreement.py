"""Checks that the components of a job agree with each other."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainshed_core.config import listeners, losses
from trainshed_core.config.base import Python
from trainshed_core.config.problems import ConfigError
from trainshed_core.errors import did_you_mean

if TYPE_CHECKING:
    from trainshed_core.config.job import JobConfig

_ONE_OF_A_KIND = ("loss_monitor", "divergence_check", "timing")
_KEYS_OF_A_SCRIPT = {
    *("name", "labels", "devices", "code", "script", "checkpoints", "init_from", "environment"),
    *("max_restarts", "stall_timeout_seconds", "priority", "notify"),
}


def check_agreement(config: JobConfig) -> None:
    """Raises `ConfigError`."""
    if config.script:
        _check_script(config)
        return
    _check_evaluator_names(config)
    _check_single_listeners(config)
    _check_optimizers(config)
    if config.step:
        _check_step(config)
    if config.sync.every_iterations > 1 and config.sharding == "fsdp":
        raise ConfigError.at(
            "sync.every_iterations", "must be 1 under fsdp, where no rank has a model of its own"
        )
    if config.memory_format == "channels_last" and config.sharding == "fsdp":
        raise ConfigError.at(
            "memory_format", "must be contiguous under fsdp, which splits no other"
        )
    if config.operation == "training":
        _check_penalties(config)
        _check_followed_metrics(config)


def _check_script(config: JobConfig) -> None:
    """Refuse what only the built-in loop could act on, since a script would ignore it."""
    for key, field in type(config).model_fields.items():
        if key not in _KEYS_OF_A_SCRIPT and getattr(config, key) != field.default:
            raise ConfigError.at(
                key,
                "has no effect on a `script`, which has a loop of its own; "
                f"remove it, or pass it to the script as script.args.{key}",
            )
    if config.init_from and config.init_from.weights_only:
        raise ConfigError.at(
            "init_from.weights_only",
            "has no effect on a `script`, which decides what it loads "
            "from trainshed.restored(); remove it",
        )
    if config.checkpoints.best and config.checkpoints.best.mode is None:
        why = "is missing; say whether the script's metric is best at its `min` or its `max`"
        raise ConfigError.at("checkpoints.best.mode", why)
    path = config.script and config.script.path
    if path and not path.startswith("/") and config.code is None:
        raise ConfigError.at(
            "code", f"is missing; give the folder that holds {path}, as in code: ."
        )


def _check_optimizers(config: JobConfig) -> None:
    if config.optimizers and config.optimizer:
        raise ConfigError.at("optimizers", "cannot stand beside `optimizer`; remove one of them")
    if config.optimizers and not config.step:
        raise ConfigError.at("optimizers", "needs a `step` that calls them; else use `optimizer`")
    if config.optimizer and config.optimizer.parameters:
        raise ConfigError.at(
            "optimizer.parameters", "is for `optimizers`; with one optimizer, use `trainable`"
        )


def _check_step(config: JobConfig) -> None:
    if config.data is None and config.operation != "training":
        raise ConfigError.at("data", f"is missing; a job needs it for {config.operation}")
    if config.operation != "training":
        return
    if config.data is None and config.epochs is not None:
        raise ConfigError.at("epochs", "are passes over `data`; without that, give `iterations`")
    if config.micro_batch_size is not None:
        raise ConfigError.at(
            "micro_batch_size",
            "cannot split a `step`, which updates the weights itself; lower `batch_size`",
        )
    if config.sharding == "fsdp":
        raise ConfigError.at(
            "sharding", "cannot be fsdp with a `step`, which calls the model's parts itself"
        )


def _terms(config: JobConfig) -> list[losses.CompositeTerm]:
    return config.loss.terms if isinstance(config.loss, losses.Composite) else []


def _check_evaluator_names(config: JobConfig) -> None:
    taken = {"loss", *(term.name for term in _terms(config))}
    for index, evaluator in enumerate(config.evaluators):
        if evaluator.series in taken:
            raise ConfigError.at(
                f"evaluators.{index}",
                f'would be a second series called "{evaluator.series}"; '
                "give it a `name` of its own",
            )
        taken.add(evaluator.series)


def _check_single_listeners(config: JobConfig) -> None:
    types = [listener.type for listener in config.listeners]
    for index, kind in enumerate(types):
        if kind in _ONE_OF_A_KIND and kind in types[:index]:
            raise ConfigError.at(f"listeners.{index}", f"is a second {kind}; keep one of them")


def _check_penalties(config: JobConfig) -> None:
    for index, term in enumerate(_terms(config)):
        if config.sharding == "fsdp" and isinstance(term.loss, losses.Penalty):
            raise ConfigError.at(
                f"loss.terms.{index}",
                "is a penalty on whole weights, which no device has under "
                "fsdp; use `optimizer.weight_decay`",
            )


def _check_followed_metrics(config: JobConfig) -> None:
    followed = {
        f"listeners.{index}.metric": listener.metric
        for index, listener in enumerate(config.listeners)
        if isinstance(listener, listeners.Watching) and listener.operation == "training_validation"
    }
    if config.checkpoints.best:
        followed["checkpoints.best.metric"] = config.checkpoints.best.metric

    for field, metric in followed.items():
        check_validated(config, field, metric)


def check_validated(config: JobConfig, field: str, metric: str) -> None:
    """Raises `ConfigError` at `field` where the config shows that no validation logs `metric`."""
    data = config.data
    validates = data and (isinstance(data, Python) or data.validation or data.validation_fraction)
    known = _validation_series(config)
    if not validates:
        raise ConfigError.at(
            field,
            f'is "{metric}" in validation, which a job without validation data '
            "never logs; give `data.validation` or `data.validation_fraction`",
        )
    if known is not None and metric not in known:
        raise ConfigError.at(
            field,
            f'is "{metric}", which the job never logs: its validations give '
            f"{', '.join(known)}{did_you_mean(metric, known) or '; add it to `evaluators`'}",
        )


def _validation_series(config: JobConfig) -> list[str] | None:
    """All that a validation logs; None where the job's own code may add to it."""
    parts = (*config.evaluators, *config.listeners, config.step)
    own_code = any(isinstance(part, Python) for part in parts)
    own_losses = isinstance(config.loss or config.model, Python | losses.ModelLoss)
    if own_code or own_losses:
        return None
    terms = (term.name for term in _terms(config))
    return ["loss", *terms, *(evaluator.series for evaluator in config.evaluators)]
