"""Optuna's samplers and pruners, on a study in memory that is built from our rows.

Only a sweep that needs this module imports it, since Optuna takes a while to load.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.pruners import BasePruner, MedianPruner, NopPruner, SuccessiveHalvingPruner
from optuna.samplers import RandomSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import TrialState as OptunaState
from pydantic import JsonValue

from trainshed_core.config.sweep import Asha, Parameter, SweepSettings
from trainshed_core.schemas.sweeps import TrialState
from trainshed_service.store.trials import Report, TrialRecord

_STARTUP_TRIALS = 10
"""How many trials `TPESampler` wants before it learns from them."""
_GROWTH = 500
"""After so many more trials, a study is built anew from those that the store remembers."""

optuna.logging.set_verbosity(optuna.logging.WARNING)


class Search:
    """One sweep's study. Tell it all that is stored; after any error, build a new one."""

    def __init__(self, settings: SweepSettings, records: Sequence[TrialRecord]) -> None:
        self._settings = settings
        self._space = Space(settings.parameters)
        self._study = new_study(settings)
        self._study.pruner = _pruner(settings, records)
        self._open: dict[int, optuna.Trial] = {}
        self._awaits_length = _first_step(settings, records) is None
        self._room = len(records) + _GROWTH
        for record in records:
            self.add(record.number, record.parameters)
            self.report(record.number, record.reports)
            if record.state:
                self._tell(record.number, record.state, record.value)

    @property
    def is_full(self) -> bool:
        """Whether it has grown so that one built from fewer trials should take its place."""
        return self._room <= 0

    def is_open(self, number: int) -> bool:
        return number in self._open

    def suggest(self, number: int) -> dict[str, JsonValue]:
        """Seeded by the trial's number, so that a rebuilt study repeats no earlier draw."""
        if self._settings.sampler == "tpe" and number < _STARTUP_TRIALS:
            self.add(number, parameters := _spread_out(self._settings, number))
            return parameters
        [seed] = np.random.SeedSequence([self._settings.seed, number]).generate_state(1).tolist()
        sampler = TPESampler if self._settings.sampler == "tpe" else RandomSampler
        self._study.sampler = sampler(seed=seed)
        return self._space.from_optuna(self._ask(number).params)

    def add(self, number: int, parameters: Mapping[str, JsonValue]) -> None:
        """Open a trial whose parameters are settled already."""
        self._study.enqueue_trial(self._space.to_optuna(parameters))
        self._ask(number)

    def report(self, number: int, reports: Sequence[Report]) -> int | None:
        """Gives the first of these steps at which the trial is to be pruned, if there is one."""
        trial, verdicts = self._open[number], []
        for step, value in reports:
            trial.report(math.nan if value is None else value, step)
            if trial.should_prune():
                verdicts.append(step)
        return min(verdicts, default=None)

    def finish(self, number: int, state: TrialState, value: float | None) -> bool:
        """Gives whether the study is still up to date. A first length changes the pruner."""
        if not self.is_open(number):
            return False
        self._tell(number, state, value)
        return not (self._awaits_length and state == TrialState.SUCCEEDED)

    def _ask(self, number: int) -> optuna.Trial:
        self._room -= 1
        self._open[number] = self._study.ask(self._space.distributions)
        return self._open[number]

    def _tell(self, number: int, state: TrialState, value: float | None) -> None:
        trial = self._open.pop(number)
        if state == TrialState.SUCCEEDED:
            self._study.tell(trial, value)
        elif state == TrialState.CANCELLED:
            self._study.tell(trial, state=OptunaState.FAIL)
        else:
            # TPE ignores a failed trial, and would go on drawing the values that diverge. It
            # ranks a pruned one below all that finished.
            self._study.tell(trial, state=OptunaState.PRUNED)


def _spread_out(settings: SweepSettings, number: int) -> dict[str, JsonValue]:
    """A Latin hypercube over the first trials. So few random draws often miss half of a range."""
    count = min(settings.trials or _STARTUP_TRIALS, _STARTUP_TRIALS)
    random = np.random.default_rng([settings.seed, number // count])
    drawn = {}
    for key, parameter in settings.parameters.items():
        shares = (random.permutation(count) + random.random(count)) / count
        drawn[key] = parameter.at(shares[number % count])
    return drawn


def new_study(settings: SweepSettings) -> optuna.Study:
    direction = StudyDirection.MAXIMIZE if settings.mode == "max" else StudyDirection.MINIMIZE
    return optuna.create_study(direction=direction, sampler=RandomSampler())


def _pruner(settings: SweepSettings, records: Sequence[TrialRecord]) -> BasePruner:
    prune, first_step = settings.prune, _first_step(settings, records)
    if prune is None or first_step is None:
        return NopPruner()
    if isinstance(prune, Asha):
        return SuccessiveHalvingPruner(first_step, prune.reduction_factor)
    return MedianPruner(n_startup_trials=prune.min_trials, n_warmup_steps=first_step)


def _first_step(settings: SweepSettings, records: Sequence[TrialRecord]) -> int | None:
    """Where pruning may begin. None until a trial has shown how long a dense series gets."""
    if settings.prune and settings.prune.after:
        return settings.prune.after
    if not settings.prune or settings.operation != "training" or settings.metric == "epoch_loss":
        return 1
    lengths = (record.steps for record in records if record.state == TrialState.SUCCEEDED)
    return next((max(length // 100, 1) for length in lengths), None)


class Space:
    """The parameters in Optuna's terms. It takes only scalars, so a listed value is its index."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = parameters
        self.distributions = {key: _distribution(each) for key, each in parameters.items()}
        self._indices = {
            key: {json.dumps(value): index for index, value in enumerate(each.values)}
            for key, each in parameters.items()
            if each.values
        }

    def from_optuna(self, drawn: Mapping[str, Any]) -> dict[str, JsonValue]:
        return {
            key: each.number(drawn[key]) if each.size is None else each.nth(drawn[key])
            for key, each in self._parameters.items()
        }

    def to_optuna(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._index_or_number(key, value) for key, value in parameters.items()}

    def _index_or_number(self, key: str, value: Any) -> Any:
        parameter = self._parameters[key]
        if parameter.values:
            return self._indices[key][json.dumps(value)]
        if parameter.size is None:
            return value
        return round((value - parameter.range[0]) / (parameter.step or 1))


def _distribution(parameter: Parameter) -> BaseDistribution:
    """A range with steps is drawn as the step's index, which has no rounding errors."""
    if parameter.values:
        return CategoricalDistribution(range(len(parameter.values)))
    if parameter.size is not None:
        return IntDistribution(0, parameter.size - 1)
    low, high = parameter.range
    if parameter.integer:
        return IntDistribution(int(low), int(high), log=parameter.log)
    return FloatDistribution(low, high, log=parameter.log)
