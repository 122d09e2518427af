import itertools
from functools import partial

import pytest

from tests.support.sweeps import JOB, RATE
from trainshed_core.config import JobConfig
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.trials import check_sweep, trial_values
from trainshed_core.config.validation import validate

SCRIPT = {"script": {"module": "train", "args": {"decay": 0.5}}}
RATES = {RATE: {"min": 1e-4, "max": 1e-1, "log": True}}


def checked(parameters=RATES, job=JOB, **settings):
    sweep = {"trials": 5, "parameters": parameters} | settings
    return check_sweep(job | {"sweep": sweep}, partial(validate, JobConfig))[0]


def refusal(*arguments, **settings):
    with pytest.raises(ConfigError) as raised:
        checked(*arguments, **settings)
    [problem] = raised.value.problems
    return problem


@pytest.mark.parametrize(
    ("key", "parameter", "field", "words"),
    [
        ("optimizer.learning_rat", {"values": [0.1]}, "", 'did you mean "learning_rate"'),
        ("optimiser.learning_rate", {"values": [0.1]}, "", 'did you mean "optimizer"'),
        ("epochs.count", {"values": [1]}, "", "has no keys"),
        ("evaluators.5.k", {"values": [1]}, "", "give an index up to 1"),
        ("model..dropout", {"values": [0]}, "", "can be swept"),
        ("name", {"values": ["a"]}, "", "can be swept"),
        ("model.activation", {"values": ["relu", "rellu"]}, "", 'not "rellu"'),
        ("model.dropout", {"min": 0, "max": 1}, "", "below 1"),
        ("model.hidden", {"min": 1, "max": 9}, "", "a list"),
        ("batch_size", {"min": 1.5, "max": 9}, "", "a whole number"),
        (RATE, {"min": 0.1, "max": 0.01}, ".min", "not below max"),
        (RATE, {"min": 0, "max": 1, "log": True}, ".min", "above 0"),
        (RATE, {"min": 1, "max": 9, "log": True, "step": 1}, ".step", "cannot go with"),
        (RATE, {"min": 0.5, "max": 9, "integer": True}, ".integer", "whole numbers"),
        (RATE, {"values": [1], "max": 9}, ".max", "belongs to a range"),
        (RATE, {"values": []}, ".values", "at least 1"),
        (RATE, {"min": 1}, "", "`min` and `max`"),
        (RATE, {"min": 1, "max": 2, "logg": True}, ".logg", 'did you mean "log"'),
    ],
)
def test_a_bad_parameter_is_named(key, parameter, field, words):
    problem = refusal({"seed": {"values": [1, 2]}, key: parameter})
    assert problem.field == f"sweep.parameters.{key}{field}"
    assert words in problem.message


@pytest.mark.parametrize(
    ("settings", "field", "words"),
    [
        ({"mode": "maximize"}, "sweep.mode", '"min" or "max"'),
        ({"metric": "acuracy"}, "sweep.metric", 'did you mean "accuracy"'),
        ({"metric": "odd", "operation": "training"}, "sweep.mode", "is missing"),
        ({"operation": "evaluation"}, "sweep.operation", "logs nothing"),
        ({"trials": None}, "sweep.trials", "only a grid"),
        ({"trials": 10_001}, "sweep.trials", "at most 10000"),
        ({"sampler": "grid"}, f"sweep.parameters.{RATE}", "a grid needs"),
        ({"prune": "hyperband"}, "sweep.prune.type", "asha, median"),
        ({"prune": {"type": "asha", "min_trials": 1}}, "sweep.prune.min_trials", "unknown key"),
        ({"job": JOB | {"epochs": 0}}, "epochs", "at least 1"),
        ({"job": JOB | {"data": {"type": "npz", "train": "/a"}}}, "sweep.metric", "validation"),
    ],
)
def test_a_bad_setting_is_named(settings, field, words):
    problem = refusal(**settings)
    assert problem.field == field
    assert words in problem.message


def test_a_key_is_swept_under_one_name_only():
    assert f"another name of {RATE}" in refusal(RATES | {"optimizer.lr": {"values": [1]}}).message
    own = {f"script.args.{name}": {"values": [1]} for name in ("lr", "learning_rate")}
    assert checked(own, SCRIPT).parameters.keys() == own.keys()


def test_a_sweep_has_limits():
    def seeds(count, parameters):
        return {f"labels.l{n}": {"values": list(range(count))} for n in range(parameters)}

    assert "at most 50" in refusal(seeds(1, 51)).message
    assert "1,000 values" in refusal(seeds(600, 2)).message
    assert "10,000 points" in refusal(seeds(101, 2), sampler="grid", trials=None).message
    assert checked(seeds(101, 2), sampler="grid").trials == 5


@pytest.mark.parametrize(
    ("job", "key", "low", "high", "integer"),
    [
        (JOB, "batch_size", 16.0, 256.0, True),
        (JOB, "optimizer.weight_decay", 0, 1, False),
        (JOB, "optimizer.clip_norm", 1, 10, False),
        (SCRIPT, "script.args.layers", 1, 4, True),
        (SCRIPT, "script.args.scale", 1.0, 4.0, False),
        (SCRIPT, "script.args.decay", 0, 1, False),
    ],
)
def test_a_range_has_whole_numbers_where_its_key_does(job, key, low, high, integer):
    assert checked({key: {"min": low, "max": high}}, job).parameters[key].integer is integer


def test_an_argument_from_0_to_1_must_say_whether_it_is_whole():
    problem = refusal({"script.args.dropout": {"min": 0, "max": 1}}, SCRIPT)
    assert problem.field == "sweep.parameters.script.args.dropout.integer"


def test_the_objective_is_filled_in():
    def objective(**settings):
        found = checked(**settings)
        return found.metric, found.operation, found.mode

    assert objective() == ("loss", "training_validation", "min")
    assert objective(metric="accuracy", operation="validation", prune="none")[2] == "max"
    assert objective(operation="training") == ("epoch_loss", "training", "min")
    printed = {"script": {"module": "train", "metrics": {"loss": r"loss (\S+)"}}}
    parameters = {"script.args.lr": {"values": [1]}}
    assert objective(job=printed, parameters=parameters) == ("loss", "training", "min")


def test_a_grid_has_each_combination_in_order():
    parameters = {
        "model.hidden": {"values": [[64], [8, 8]]},
        "model.dropout": {"min": 0, "max": 0.3, "step": 0.1},
        "epochs": {"min": 1, "max": 2},
    }
    settings = checked(parameters, sampler="grid", trials=None)
    points = [tuple(settings.grid_point(n).values()) for n in range(settings.trials)]
    assert points == list(itertools.product([[64], [8, 8]], [0, 0.1, 0.2, 0.3], [1, 2]))
    assert checked(parameters, sampler="grid", trials=99).trials == 16


def test_a_trial_changes_only_its_keys():
    def optimizer(given, parameters):
        config = JOB | {"optimizer": given, "sweep": {}}
        return trial_values(config, parameters)["optimizer"]

    given = {"type": "sgd", "lr": 1, "momentum": 0.9}
    assert optimizer(given, {RATE: 2}) == {"type": "sgd", "lr": 2, "momentum": 0.9}
    assert given["lr"] == 1
    assert optimizer(None, {RATE: 2}) == {"type": "adam", "learning_rate": 2}
    inner_first = {RATE: 2, "optimizer": {"type": "adamw"}}
    assert optimizer(given, inner_first) == {"type": "adamw", "learning_rate": 2}
    assert trial_values(SCRIPT, {"environment.vars.N": 3})["environment"] == {"vars": {"N": "3"}}
