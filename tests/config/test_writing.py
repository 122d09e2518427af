import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.config.test_parsing import parse, seeded, texts, values_of
from trainshed_core.config import JobConfig
from trainshed_core.config.writing import tidy, to_yaml

AWKWARD = [
    "1e-3",
    "true",
    "null",
    "a: b",
    "x #y",
    "",
    " ",
    "2027-01-02",
    "é\n'\"",
    "a,b",
    "<<",
    "=",
]
NUMBERS = [1.0, 1, 1e-8, 1e22, -0.0, 2**63 + 1, True, None]
SHORT = """\
name: mine
model: {type: python, factory: nets:make, args: {heat: 1.0}}
data: {type: table, train: /data/rows.csv, target: label}
epochs: 10
optimizer:
  type: adam
  learning_rate: {type: cosine, base: 0.01}
  clip_norm: 1.0
listeners: [{type: loss_monitor, print_every: 5}]
"""


@seeded
@given(values_of(texts | st.text(":?-#,[]{}'\" \n\x85a1.", max_size=4)))
@example({"all": AWKWARD + NUMBERS, **{text: [text] for text in AWKWARD}})
def test_any_value_reads_back_with_its_type(value):
    assert json.dumps(parse(to_yaml({"key": value}))) == json.dumps({"key": value})


def test_the_short_form_is_no_longer_than_what_was_written():
    written = to_yaml(tidy(JobConfig.model_validate(parse(SHORT)), defaults=False))
    assert parse(written) == parse(SHORT)
    assert to_yaml({"evaluators": [{"type": "f1"}]}) == "evaluators: [{type: f1}]\n"
    assert written.count("\n") <= SHORT.count("\n") + 3


@pytest.mark.parametrize("defaults", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        SHORT,
        SHORT + "stall_timeout_seconds: null",
        "script: {path: /a.py, args: {lr: 1.0, unset: null}}",
        "script: {path: /a.py, args: ['1.10', --x]}\nstall_timeout_seconds: 1800",
    ],
)
def test_both_forms_make_the_same_job(text, defaults):
    config = JobConfig.model_validate(parse(text))
    again = JobConfig.model_validate(parse(to_yaml(tidy(config, defaults=defaults))))
    assert again.model_dump_json() == config.model_dump_json()
