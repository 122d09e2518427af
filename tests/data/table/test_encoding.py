import json

import pytest
import torch

from tests.support.data import OWN_MODEL, load, whole, write_predictions
from trainshed_core.errors import JobError

TRAIN = "id,color,size,label\na1,red,1,no\na2,blue,3,yes\na3,red,1,no\na4,blue,3,yes\n"


def with_targets(values):
    return "x,label\n" + "".join(f"{row},{value}\n" for row, value in enumerate(values))


def test_validation_rows_are_encoded_with_what_the_training_rows_taught(tmp_path, table, capsys):
    validation = "label,Size,extra,color\nYES,5,?,RED\nno,,?,green\nno,2,?,\n"
    data = load(tmp_path, table(train=TRAIN, validation=validation, drop=["ID"]))
    inputs, target = whole(data.validation)
    assert inputs.tolist() == [[0, 1, 3], [0, 0, 0], [0, 0, 0]]
    assert target.tolist() == [1, 0, 0]
    assert 'column "color" has 1 cells with a category that no' in capsys.readouterr().out


def test_held_out_rows_do_not_shape_the_scaling(tmp_path, table):
    content = "x,label\n" + "".join(f"{row**3},{row % 2}\n" for row in range(20))
    for seed in (0, 1):
        data = load(tmp_path, table(train=content, validation_fraction=0.25), seed=seed)
        inputs, _ = whole(data.train)
        assert (len(inputs), data.validation.rows) == (15, 5)
        torch.testing.assert_close(
            torch.std_mean(inputs, correction=0), (torch.tensor(1.0), torch.tensor(0.0))
        )


def test_inference_needs_only_what_was_fitted(tmp_path, table):
    config = table(train=TRAIN, drop=["id"])
    fitted = json.loads(json.dumps(load(tmp_path, config).fitted))
    config["train"].unlink()
    config = table(None, predict="New rows\nsize;color\n2,5;blue\n1;red\n")
    data = load(tmp_path, config, fitted, operation="inference")
    assert whole(data.predict)[0].tolist() == [[1, 0, 0.5], [0, 1, -1]]
    write_predictions(data, [torch.tensor([[0.0, 9], [9, 0]])], tmp_path)
    lines = (tmp_path / "predictions.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ["prediction", "yes", "no"]


def test_number_targets_are_standardised_and_predicted_in_their_own_units(tmp_path, table):
    config = table(train=with_targets([100.5, 300.5]), predict="x\n1\n0\n")
    trained = load(tmp_path, config)
    assert whole(trained.train)[1].tolist() == [[-1], [1]]
    assert (trained.info.classes, trained.info.target_scaling) == (None, ((200.5,), (100,)))
    data = load(tmp_path, config, trained.fitted, operation="inference")
    write_predictions(data, [torch.tensor([[1.0], [-0.5]])], tmp_path)
    assert (tmp_path / "predictions.csv").read_text().split() == ["prediction", "300.5", "150.5"]
    unscaled = load(tmp_path, config | {"scale_target": False})
    assert whole(unscaled.train)[1].tolist() == [[100.5], [300.5]]


def test_several_targets_are_numbers(tmp_path, table):
    data = load(tmp_path, table(["b", "a"], train="a,x,b\n0,1,5\n1,2,1\n"))
    assert (data.info.outputs, whole(data.train)[1].tolist()) == (2, [[1, -1], [-1, 1]])


@pytest.mark.parametrize(
    ("values", "options", "job", "classes"),
    [
        ([1, 0, 2, "1.0"], {}, {}, ("0", "1", "2")),
        ([-1, 1], {}, {}, ("-1", "1")),
        ([0, 1, 2], {}, {"loss": {"type": "mse"}}, None),
        (range(500, 600, 3), {}, {}, None),
        ([3, 10, 7], {"task": "classification"}, {}, ("3", "7", "10")),
        ([3, 10, 7], {"categorical": ["label"]}, {}, ("3", "7", "10")),
        ([3, 10, 7], {}, {"evaluators": [{"type": "accuracy"}]}, ("3", "7", "10")),
        ([3, 10, 7], {"task": "regression"}, {}, None),
        (range(30), {}, {"evaluators": [{"type": "rmse"}]}, None),
    ],
)
def test_the_config_or_the_values_say_what_the_target_is(
    tmp_path, table, values, options, job, classes
):
    data = load(tmp_path, table(train=with_targets(values), **options), **job)
    assert data.info.classes == classes


def test_numbers_may_be_listed_as_categories_and_short_codes_keep_their_case(tmp_path, table):
    content = "zip,gene,label\n10,Aa,x\n9,aa,y\n10.0,Aa,y\n"
    data = load(tmp_path, table(train=content, categorical=["zip"]))
    assert whole(data.train)[0].tolist() == [[0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": with_targets([3, 10, 7])}, r"classes or amounts\. Set `data\.task`"),
        ({"train": with_targets([0, 1, "l", 1])}, 'column "label", line 4: "l" is not a number'),
        ({"train": with_targets("aa")}, "nothing to learn"),
        ({"train": with_targets("ab"), "task": "regression"}, 'line 2: "a" is not a number'),
        ({"train": with_targets([1.5, "NA"])}, 'line 3: "NA" is missing'),
        (
            {"train": "id,label\n" + "".join(f"u{row},{row % 2}\n" for row in range(30))},
            r'column "id", line 2: "u0" is one of 30 different.*data\.drop',
        ),
        ({"train": TRAIN, "drop": ["colour"]}, r'data\.drop.*did you mean "color"'),
        ({"train": TRAIN, "validation": "id,size,label\na,1,no\n"}, 'no column "color"'),
        (
            {"train": TRAIN, "validation": TRAIN.replace("3,yes", "3,yess")},
            r'validation.*line 3: "yess" is not one of.*did you mean "yes"',
        ),
    ],
)
def test_what_would_be_a_guess_is_refused(tmp_path, table, options, message):
    with pytest.raises(JobError, match=message):
        load(tmp_path, table(**options))


@pytest.mark.parametrize(
    ("name", "values", "left_out"),
    [
        *((name, [1, 2, 3, 4], True) for name in ("id", "Row", "#", "No.", "Unnamed: 0")),
        *((name, [70, 3, 512, 9], True) for name in ("ID", "user_id", "PassengerId", "Order ID")),
        *((name, [1, 2, 3, 4], False) for name in ("day", "acid", "PAID", "rows")),
        ("index", [70, 3, 512, 9], False),
        ("shop_id", [1, 2, 1, 2], False),
        ("id", [1.5, 2, 3, 4], False),
    ],
)
def test_numbered_ids_are_left_out_with_a_note(tmp_path, table, capsys, name, values, left_out):
    rows = "".join(f"{value},{row % 2},{'ab'[row // 2]}\n" for row, value in enumerate(values))
    config = table(train=f"{name},x,label\n{rows}")
    for _ in ("parsed", "cached"):
        inputs, _ = whole(load(tmp_path, config).train)
        assert inputs[:, -1].tolist() == [-1, 1, -1, 1]
        assert inputs.shape[1] == (1 if left_out else 2)
        assert (f'left out as ids: "{name}"' in capsys.readouterr().out) == left_out


def test_a_column_that_never_varied_cannot_sway_a_built_in_model(tmp_path, table, capsys):
    train = "x,year,remark,tip,label\n1,2023,checked,,a\n3,2023,checked,,b\n"
    config = table(train=train, validation="x,year,tip,label\n1,2024,500,a\n3,2024,0,b\n")
    assert whole(load(tmp_path, config).validation)[0].tolist() == [[-1], [1]]
    assert 'same cell: "year", "remark", "tip"' in capsys.readouterr().out
    assert load(tmp_path, table(train=train, numeric=["year"])).info.input_shape == (2,)
    assert load(tmp_path, table(train=train), model=OWN_MODEL).info.input_shape == (3,)
