import argparse

import pytest

from trainshed_core.config import JobConfig
from trainshed_core.config.parsing import parse_config_text
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.validation import validate


def read(text):
    return validate(JobConfig, parse_config_text(f"code: /code\n{text}".encode()))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("{lr: 3e-4, epochs: 5}", ["--lr", "0.0003", "--epochs", "5"]),
        ("{amp: true, slow: false, out: null}", ["--amp"]),
        ("{sizes: [8, 16], -j: 2, seed: -1}", ["--sizes", "8", "16", "-j", "2", "--seed", "-1"]),
        ('{"lr=": 0.1, "--compile=": false}', ["lr=0.1", "--compile=False"]),
        ("{note: a b; c, extra: {a: 1}}", ["--note", "a b; c", "--extra", '{"a": 1}']),
        ("[--lr, 3e-4, 1.10, 007, true]", ["--lr", "3e-4", "1.10", "007", "true"]),
    ],
)
def test_args_become_a_command_line(args, words):
    assert read(f"script: {{path: train.py, args: {args}}}").script.arguments == words


def test_argparse_reads_a_small_negative_number():
    parser = argparse.ArgumentParser()
    parser.add_argument("--shift", type=float)
    script = read("script: {path: train.py, args: {shift: -1e-5}}").script
    assert parser.parse_args(script.arguments).shift == -1e-5


@pytest.mark.parametrize(
    ("text", "field", "words"),
    [
        ("script: {}", "script", "either `path`"),
        ("script: {path: a.py, module: a}", "script", "either `path`"),
        ("script: {path: ../a.py}", "script.path", "leads out of `code`"),
        ("script: {path: a.py}\nmodel: {type: mlp}", "model", "either `script` or `model`"),
        ("script: {path: a.py}\nepochs: 3", "epochs", "script.args.epochs"),
        ("script: {path: a.py, metrics: {x: 'a ('}}", "script.metrics.x", "does not compile"),
        ("script: {path: a.py, metrics: {x: 'a .*'}}", "script.metrics.x", "captures no value"),
        (
            "script: {path: a.py, metrics: {x: {pattern: '(?P<epoch>.)'}}}",
            "script.metrics.x.pattern",
            "captures no value",
        ),
        ("epochs: 1\nmodel: {type: mlp}", "data", "is missing"),
    ],
)
def test_a_mistake_is_named(text, field, words):
    with pytest.raises(ConfigError) as caught:
        read(text)
    [problem] = caught.value.problems
    assert problem.field == field
    assert words in problem.message


def test_silence_is_no_stall_unless_the_config_says_so():
    assert read("script: {module: a}").stall_timeout_seconds is None
    assert read("script: {module: a}\nstall_timeout_seconds: 9").stall_timeout_seconds == 9


def test_a_stored_config_is_valid_again():
    config = read("script: {path: a.py, args: [1], metrics: {x: '(.)'}}")
    assert validate(JobConfig, config.model_dump(mode="json")) == config
