import copy
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainshed_core.config import JobConfig
from trainshed_core.config.parsing import parse_config_text
from trainshed_core.config.problems import ConfigError, dotted
from trainshed_core.config.validation import MAX_PROBLEMS, validate

BASE = {"model": {"type": "mlp"}, "data": {"type": "npz", "train": "a"}, "epochs": 1}


def problems(config):
    with pytest.raises(ConfigError) as caught:
        validate(JobConfig, config)
    return caught.value.problems


@pytest.mark.parametrize(
    ("text", "field", "words"),
    [
        ("epoch: 1", "epoch", 'unknown key; did you mean "epochs"?'),
        ("Seed: 1", "Seed", 'did you mean "seed"?'),
        ("devices: {zzz: 1}", "devices.zzz", "the choices are kind, count"),
        ("lr: 1", "lr", "belongs under `optimizer`"),
        ("model: {type: mpl}", "model.type", 'unknown type "mpl"; did you mean "mlp"?'),
        ("model: {}", "model.type", "is missing; the choices are mlp, cnn, python"),
        ("model: mlp", "model", 'should be a mapping with a `type`, not "mlp"'),
        ("model: {type: mlp, mlp: 1}", "model.mlp", "unknown key"),
        ("model: {type: mlp, hidden: [8, 0]}", "model.hidden.1", "should be at least 1, not 0"),
        ("model: {type: python, factory: a.b}", "model.factory", "`module:callable`"),
        ("model: {type: python, factry: 'a:b'}", "model.factry", 'did you mean "factory"?'),
        ("precision: BF16", "precision", 'did you mean "bf16"?'),
        ("epochs: 1.5", "epochs", "should be a whole number, not 1.5"),
        ("epochs: true", "epochs", "should be a number, not true"),
        ("epochs: null", "epochs", "needs `epochs` or `iterations`"),
        ("data: {type: npz}", "data.train", "a training job needs"),
        ("data: {type: idx, train: {imges: a}}", "data.train.imges", 'did you mean "images"?'),
        ("data: {type: idx, train: 3}", "data.train", "should be a mapping or text, not 3"),
        ("devices: {count: 1, min_count: 2}", "devices", "min_count (2) is above count (1)"),
        ("labels: {a=b: c}", "labels.a=b", "without `=`"),
        ("optimizer: {type: sgd, lr: fast}", "optimizer.lr", 'should be a number, not "fast"'),
        ("optimizer: {type: sgd, lr: false}", "optimizer.lr", "should be a number, not false"),
        ("optimizer: {type: sgd, lr: 1, learning_rate: 1}", "optimizer.lr", "means the same"),
        ("optimizer: {type: adam, betas: [0.9]}", "optimizer.betas.1", "is missing"),
        ("loss: {type: quantile, quantile: [2]}", "loss.quantile.0", "should be below 1"),
        ("initializer: [{type: xavier, gian: 1}]", "initializer.0.gian", 'did you mean "gain"?'),
        ("listeners: [{type: timing}, {type: memry}]", "listeners.1.type", '"memory"?'),
        ("init_from: {job: a, checkpoint: bset}", "init_from.checkpoint", 'did you mean "best"?'),
        (
            "optimizer: {type: sgd, learning_rate: {type: fixed_per_var, default: 1, values: "
            "{tracker: {type: warm_up, iterations: 1, main: {type: cosine, base: 1, finl: 0}}}}}",
            "optimizer.learning_rate.values.tracker.main.finl",
            'did you mean "final"?',
        ),
    ],
)
def test_one_mistake_gets_one_message_at_its_field(text, field, words):
    [problem] = problems(BASE | parse_config_text(text.encode()))
    assert problem.field == field
    assert words in problem.message


def test_a_rule_about_several_keys_is_told_at_the_key_that_it_blames():
    [problem] = problems(BASE | {"evaluators": [{"type": "f1"}] * 2})
    assert str(problem).startswith('evaluators.1: would be a second series called "f1"')


def test_all_mistakes_are_told_together_up_to_a_limit():
    assert [p.field for p in problems(BASE | {"seed": -1, "compile": 3})] == ["seed", "compile"]
    assert len(problems(BASE | {f"key{n}": 0 for n in range(5000)})) == MAX_PROBLEMS


def test_a_missing_key_takes_the_line_of_the_mapping_around_it():
    error = ConfigError(problems(BASE | {"model": {"type": "python"}}))
    assert str(error.with_lines({"model": 4})) == "model.factory (line 4): is missing"


RICH = parse_config_text(b"""
labels: {a: b}
model: {type: python, factory: "a:b", args: {c: [true, {d: 1}]}}
data: {type: image_folder, train: a, validation: b, size: [8, 8], transform: "a:b"}
iterations: 5
initializer: [{type: uniform, low: 0, match: a}]
optimizer:
  type: adam
  betas: [0.9, 0.99]
  lr: {type: fixed_per_var, default: 1, values: {a: {type: warm_up, iterations: 1, main: 1}}}
loss: {type: composite, terms: [{name: a, output: 0, loss: {type: quantile, quantile: [0.5]}}]}
evaluators: [{type: f1}]
listeners: [{type: early_stopping, mode: max}]
checkpoints: {best: {metric: f1}}
init_from: {job: a, checkpoint: best}
environment: {pip: [a], vars: {A: b}}
""")
ODD = [None, True, -1, 0.5, 2**70, "", "tracker", "x" * 5000, [], [[]], [None] * 3, {}]
ODD += [{"type": value} for value in (None, [], {}, 1, "python", "fixed")] + [{"": {}}]


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from places(item, (*path, key))


def with_value(config, path, value):
    config = parent = copy.deepcopy(config)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return config


def check_valid_or_refused(config):
    """A valid config must survive being stored. Gives the problems of any other."""
    try:
        valid = validate(JobConfig, config)
    except ConfigError as error:
        return error.problems
    assert JobConfig(**valid.model_dump(mode="json")) == valid
    return []


def test_any_odd_value_anywhere_is_refused_near_its_place_or_survives_being_stored():
    assert check_valid_or_refused(RICH) == []
    for path in places(RICH):
        for value in ODD:
            found = check_valid_or_refused(with_value(RICH, path, value))
            assert len({problem.field for problem in found}) == len(found)
            for problem in found:
                # A rule about several keys is told at one of them, and names the others.
                named = [problem.field, *re.findall(r"`([\w.]+)`", problem.message)]
                assert any(
                    name.startswith(dotted(path[:-1])) or dotted(path).startswith(name)
                    for name in named
                ), (path, value, problem)
                assert len(problem.message) < 400


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(list(places(RICH))), st.sampled_from(ODD)), min_size=2))
def test_many_mistakes_at_once_never_show_a_union_branch(changes):
    config = RICH
    for path, value in changes:
        with suppress(LookupError, TypeError):  # An earlier change took that place away.
            config = with_value(config, path, copy.deepcopy(value))
    known = {dotted(path) for path in places(config)} | {""}
    for problem in check_valid_or_refused(config):
        assert problem.field in known or problem.field.rpartition(".")[0] in known
