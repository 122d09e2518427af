"""Which of a sweep's parameters matter.

Import it only when asked: `optuna.importance` loads scikit-learn, where that is installed.
"""

import random
from collections.abc import Sequence

import optuna
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances

from trainshed_core.config.sweep import SweepSettings
from trainshed_core.schemas.sweeps import Importance
from trainshed_service.store.trials import TrialRecord
from trainshed_service.sweeps.search import Space, new_study

MIN_RANKED_TRIALS = 6
"""With fewer trials that have a value, no parameter's importance is told."""
MAX_RANKED_TRIALS = 1000
"""Of more, a random sample is taken."""
_TOP_TRIALS = 5


def importance(settings: SweepSettings, records: Sequence[TrialRecord]) -> Importance:
    """PED-ANOVA (Watanabe et al., 2023): how far each parameter's best trials stand out.

    Failed trials count as the worst, since a value that diverges matters a great deal.
    """
    if len(records) > MAX_RANKED_TRIALS:
        records = random.Random(0).sample(records, MAX_RANKED_TRIALS)
    values = [record.value for record in records if record.value is not None]
    if len(values) < MIN_RANKED_TRIALS or min(values) == max(values):
        return Importance(importance={}, trials=len(records))
    worst = min(values) if settings.mode == "max" else max(values)
    space, study = Space(settings.parameters), new_study(settings)
    study.add_trials(
        optuna.create_trial(
            params=space.to_optuna(record.parameters),
            distributions=space.distributions,
            value=worst if record.value is None else record.value,
        )
        for record in records
    )
    quantile = min(max(_TOP_TRIALS / len(records), 0.1), 0.5)
    evaluator = PedAnovaImportanceEvaluator(target_quantile=quantile)
    shares = get_param_importances(study, evaluator=evaluator)
    return Importance(importance=shares, trials=len(records))
