"""From a sweep's config to its trials' configs, and the checks that this takes."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import takewhile
from typing import Any

from pydantic import JsonValue

from trainshed_core.config.agreement import check_validated
from trainshed_core.config.job import JobConfig
from trainshed_core.config.keys import is_free_form, put, steps_of, usual_spelling
from trainshed_core.config.parsing import parse_config_text
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.sweep import MAX_TRIALS, Parameter, SweepSettings
from trainshed_core.config.validation import MAX_PROBLEMS, validate
from trainshed_core.errors import Problem
from trainshed_core.results import mode_of

Parameters = Mapping[str, JsonValue]
Check = Callable[[dict[str, Any]], JobConfig]
"""Gives the config of these values, or raises `ConfigError`."""

_NOT_SWEPT = ("sweep", "name", "operation", "priority", "notify")


def trial_values(config: Mapping[str, Any], parameters: Parameters) -> dict[str, Any]:
    """The config of the trial with these parameters, as if it had been posted so."""
    values = {key: deepcopy(value) for key, value in config.items() if key != "sweep"}
    # Outer keys first, so that `optimizer` does not undo `optimizer.learning_rate`.
    for key in sorted(parameters, key=lambda key: len(steps_of(key))):
        if key.startswith("optimizer.") and values.get("optimizer") is None and "model" in values:
            values["optimizer"] = {"type": "adam"}  # The default, spelt out to take a key.
        put(values, key, deepcopy(parameters[key]))
    return parse_config_text(json.dumps(values).encode())


def check_sweep(config: Mapping[str, Any], check: Check) -> tuple[SweepSettings, JobConfig]:
    """The sweep's settings with all that is inferred filled in, and the config of one trial.

    It checks each listed value and both ends of each range, beside the other parameters' first.
    """
    if "sweep" not in config:
        raise ConfigError.at("sweep", "is missing; a config without it is a single job's")
    settings = validate(SweepSettings, config["sweep"], at=("sweep",))
    spelt: dict[str, str] = {}
    for key in settings.parameters:
        if (twin := spelt.setdefault(usual_spelling(key), key)) != key:
            raise ConfigError.at(_field(key), f"is another name of {twin}; keep one of them")
        if not all(steps := steps_of(key)) or steps[0] in _NOT_SWEPT:
            raise ConfigError.at(_field(key), "is not a key of the config that can be swept")
    prober = _Prober(config, settings, check)
    example = prober.trial({})
    parameters = {key: prober.typed(key, each) for key, each in settings.parameters.items()}
    problems: list[Problem] = []
    for key, parameter in parameters.items():
        for value in parameter.values or map(parameter.number, parameter.range):
            problems += prober.problems({key: value})
            if len(problems) >= MAX_PROBLEMS:
                break
    if problems:
        raise ConfigError(list(dict.fromkeys(problems))[:MAX_PROBLEMS])
    settings = settings.model_copy(update={"parameters": parameters})
    inferred = _objective(settings, example) | {"trials": planned_trials(settings, settings.trials)}
    return settings.model_copy(update=inferred), example


def planned_trials(settings: SweepSettings, asked: int | None) -> int:
    """A grid has no more trials than points."""
    if settings.sampler != "grid":
        assert asked is not None
        return asked
    for key, parameter in settings.parameters.items():
        if parameter.size is None:
            raise ConfigError.at(
                _field(key), "a grid needs `values`, or a range with a `step` and without `log`"
            )
    if asked is None and settings.grid_size > MAX_TRIALS:
        raise ConfigError.at(
            "sweep.parameters",
            f"the grid has more than {MAX_TRIALS:,} points, the most trials that a sweep may have; "
            "list fewer values, or use another sampler",
        )
    return min(asked or MAX_TRIALS, settings.grid_size)


def _objective(settings: SweepSettings, trial: JobConfig) -> dict[str, Any]:
    if trial.operation == "inference":
        raise ConfigError.at("operation", "an inference job has no metric for a sweep to judge")
    own = "evaluation" if trial.operation == "evaluation" else "training_validation"
    operation, metric = settings.operation or own, settings.metric
    if trial.script is None:
        if operation not in (own, trial.operation):
            why = f"a job whose operation is {trial.operation} logs nothing in {operation}"
            raise ConfigError.at("sweep.operation", f"{why}; leave it out")
        if operation == own:
            check_validated(trial, "sweep.metric", metric)
        elif metric == "loss":  # The last batch's is mostly noise.
            metric = "epoch_loss"
    elif (printed := trial.script.printed_metrics.get(metric)) and not settings.operation:
        operation = printed.operation
    mode = settings.mode or mode_of(trial.model_dump(mode="json"), metric)
    if mode is None:
        raise ConfigError.at("sweep.mode", f'is missing; say whether "{metric}" is min or max')
    return {"metric": metric, "operation": operation, "mode": mode}


def _field(key: str) -> str:
    return f"sweep.parameters.{key}"


class _Prober:
    """Tries the config with some values, and blames the parameters for the faults they cause."""

    def __init__(self, config: Mapping[str, Any], settings: SweepSettings, check: Check) -> None:
        self._config, self._check = config, check
        self._first: dict[str, JsonValue] = {
            key: each.values[0] if each.values else _plain(each.range[0])
            for key, each in settings.parameters.items()
        }

    def trial(self, changes: Parameters) -> JobConfig:
        try:
            return self._check(trial_values(self._config, self._first | dict(changes)))
        except ConfigError as error:
            own = self._problems_without_parameters()
            suspects = list(changes or self._first)
            raise ConfigError(
                [p if p in own else _blame(p, suspects) for p in error.problems]
            ) from None

    def problems(self, changes: Parameters) -> list[Problem]:
        try:
            self.trial(changes)
        except ConfigError as error:
            return error.problems
        return []

    def typed(self, key: str, parameter: Parameter) -> Parameter:
        """With `integer` settled."""
        if parameter.values is not None or parameter.integer is not None:
            return parameter
        if not parameter.has_whole_numbers:
            integer = False
        elif not is_free_form(key):
            integer = bool(self.problems({key: parameter.range[0] + 0.5}))
        else:
            integer = self._is_written_as_integer(key, parameter)
        return parameter.model_copy(update={"integer": integer})

    def _is_written_as_integer(self, key: str, parameter: Parameter) -> bool:
        """Only its own code knows the type of an argument, so go by how its numbers are written."""
        written = self._config["sweep"]["parameters"][key]
        given: Any = None
        with suppress(LookupError, TypeError, ValueError):
            given = self._config
            for step in steps_of(key):
                given = given[int(step) if isinstance(given, list) else step]
        if any(isinstance(number, float) for number in (given, written["min"], written["max"])):
            return False
        if parameter.range == (0, 1) and parameter.step is None and not isinstance(given, int):
            raise ConfigError.at(
                f"{_field(key)}.integer",
                "is missing; false takes any number from 0 to 1, and true only those two",
            )
        return True

    def _problems_without_parameters(self) -> list[Problem]:
        try:
            self._check(trial_values(self._config, {}))
        except ConfigError as error:
            return error.problems
        return []


def _plain(number: float) -> int | float:
    return int(number) if float(number).is_integer() else number


def _blame(problem: Problem, keys: list[str]) -> Problem:
    """The problem, at the parameter whose key is nearest to its field."""

    def shared_steps(key: str) -> int:
        pairs = zip(key.split("."), problem.field.split("."), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    key = max(keys, key=shared_steps)
    if len(keys) > 1 and not shared_steps(key):
        return problem
    place = "" if problem.field == key else f"{problem.field}: "
    return Problem(_field(key), place + problem.message)
