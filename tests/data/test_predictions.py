import csv

import numpy as np
import pytest
import torch

from trainshed.data.predictions import Predictions
from trainshed.task import Task
from trainshed_core.errors import JobError

NUMBERS = Task("regression", "numbers")


def written(folder, task, *outputs, **data):
    Predictions(**data).write(iter(outputs), folder, task)
    with (folder / "predictions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_each_row_gets_its_class_and_probabilities_in_order(tmp_path):
    logits = torch.randn(30_000, 3, generator=torch.Generator().manual_seed(0))
    task = Task("multiclass", classes=("a", "b,c", "é"))
    header, *rows = written(tmp_path, task, *logits.split(7000))
    assert header == ["prediction", "probability_a", "probability_b,c", "probability_é"]
    assert [row[0] for row in rows] == [("a", "b,c", "é")[i] for i in logits.argmax(1).tolist()]
    probabilities = torch.tensor([[float(cell) for cell in row[1:]] for row in rows])
    torch.testing.assert_close(probabilities, logits.softmax(1))


def test_one_logit_stands_for_two_classes(tmp_path):
    _, no, yes = written(tmp_path, Task("binary", classes=("no", "yes")), torch.tensor([-1.0, 2.0]))
    assert (no[0], yes[0]) == ("no", "yes")
    assert float(yes[2]) == pytest.approx(1 / (1 + np.exp(-2)))


def test_text_is_never_a_formula(tmp_path):
    files = {"file": ["+a", " =b", "c", "\td"]}
    task = Task("multiclass", classes=("=1+1", "-1", "@a", "-1+A1"))
    _, *rows = written(tmp_path, task, torch.eye(4), keys=lambda: files)
    assert [row[0] for row in rows] == ["'+a", "' =b", "c", "'\td"]
    assert [row[1] for row in rows] == ["'=1+1", "-1", "'@a", "'-1+A1"]


def test_very_many_classes_get_only_the_best_probability(tmp_path):
    task = Task("multiclass", classes=tuple(f"c{index}" for index in range(2000)))
    rows = written(tmp_path, task, torch.eye(2000)[[1500]] * 100)
    assert rows == [["prediction", "probability"], ["c1500", "1"]]


def test_numbers_go_back_to_their_own_units(tmp_path):
    outputs = torch.tensor([[0.5, -1]], dtype=torch.bfloat16)
    rows = written(tmp_path, NUMBERS, outputs, targets=["a", "b"], scaling=([100, 0], [10, 2]))
    assert rows == [["prediction_a", "prediction_b"], ["105", "-2"]]


def test_outputs_that_are_no_table_become_one_padded_array(tmp_path):
    Predictions().write([torch.ones(2, 3, 2), torch.zeros(1, 2, 2)], tmp_path, NUMBERS)
    expected = np.ones((3, 3, 2), np.float32)
    expected[2, :2], expected[2, 2] = 0, np.nan
    np.testing.assert_array_equal(np.load(tmp_path / "predictions.npy"), expected, strict=True)


def test_an_output_without_rows_is_refused(tmp_path):
    with pytest.raises(JobError, match="one row for each input row"):
        Predictions().write([torch.tensor(1.0)], tmp_path, NUMBERS)


def test_each_quantile_of_several_targets_is_in_its_own_targets_units(tmp_path):
    predictions = Predictions(targets=["a", "b"], scaling=([10, 100], [2, 5]))
    predictions.write([torch.tensor([[-1.0, 1, -1, 1]])], tmp_path, NUMBERS)
    assert (tmp_path / "predictions.csv").read_text().splitlines()[1] == "8,12,95,105"


@pytest.mark.parametrize(
    ("outputs", "values"),
    [
        ("logits", torch.tensor([[0.75, 0.25]]).logit()),
        ("probabilities", torch.tensor([[0.75, 0.25]])),
        ("log_probabilities", torch.tensor([[0.75, 0.25]]).log()),
    ],
)
def test_each_label_gets_a_yes_or_no_and_its_probability(tmp_path, outputs, values):
    header, row = written(tmp_path, Task("multilabel", outputs), values, targets=["a", "b"])
    assert header == ["prediction_a", "prediction_b", "probability_a", "probability_b"]
    assert list(map(float, row)) == pytest.approx([1, 0, 0.75, 0.25])


def test_one_output_may_stand_for_the_first_class(tmp_path):
    task = Task("binary", "probabilities", classes=("fraud", "legit"), output_class=0)
    assert written(tmp_path, task, torch.tensor([0.75]))[1] == ["fraud", "0.75", "0.25"]
