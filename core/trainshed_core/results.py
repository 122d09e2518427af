"""Which checkpoint is a job's model, and which way a metric improves. For stored configs."""

import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from trainshed_core.config.evaluators import EvaluatorConfig, Named, PythonEvaluator

Mode = Literal["min", "max"]

_NAME_OF_A_LOSS = re.compile(
    r"(?i)loss|(^|[\W_])(err(or)?|nll|kl|r?mse|mae|perplexity|ppl|[wc]er)($|[\W_])"
)
_EVALUATOR: TypeAdapter[Named] = TypeAdapter(EvaluatorConfig)
_BUILT_IN_MODES: dict[str, Mode] = {
    name: "max" if evaluator.higher_is_better else "min"
    for evaluator in get_args(get_args(EvaluatorConfig)[0])
    if evaluator is not PythonEvaluator
    for name in get_args(evaluator.model_fields["type"].annotation)
}


def best_rules(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """`checkpoints.best` and each `early_stopping`. With any, the model is the best checkpoint."""
    rules = [each for each in config.get("listeners") or () if each["type"] == "early_stopping"]
    best = config["checkpoints"].get("best")
    return [best, *rules] if best else rules


def mode_of(config: Mapping[str, Any], metric: str) -> Mode | None:
    """Which way `metric` improves in this job. None where neither its config nor the name says."""
    for rule in best_rules(config):
        if rule["metric"] == metric and rule["mode"]:
            return "max" if rule["mode"] == "max" else "min"
    family = metric.partition("/")[0]
    for evaluator in map(_EVALUATOR.validate_python, config.get("evaluators") or ()):
        if evaluator.series in (metric, family):
            return _BUILT_IN_MODES.get(evaluator.type)
    terms = (config.get("loss") or {}).get("terms", ())
    is_loss = _NAME_OF_A_LOSS.search(family) or any(term["name"] == metric for term in terms)
    return "min" if is_loss else _BUILT_IN_MODES.get(metric)
