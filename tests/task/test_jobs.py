"""The task on its way through training, a checkpoint, inference and `trainshed.load`."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import trainshed
from tests.support import training_code
from tests.support.awkward_code import train_as_a_script
from tests.support.plain_training import assert_matches
from tests.support.ranks import run_ranks
from trainshed_core.protocol import MODEL_FILE

TRAINING = {"epochs": 6, "optimizer": {"type": "adam", "learning_rate": 0.05}}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Fraud is the rare class, and the first by name."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"order_id": range(120), "amount": random.normal(500, 100, 120).round(2)})
    rows["city"] = random.choice(["Oslo", "Lima", "Pune"], 120)
    rows["verdict"] = np.where(rows.amount > 580, "fraud", "legit")
    rows["large"], rows["north"] = (rows.amount > 500) * 1, (rows.city == "Oslo") * 1
    rows.loc[3, "amount"] = None
    path = tmp_path_factory.mktemp("table") / "rows.csv"
    rows.to_csv(path, index=False)
    return path


def on_table(path, target, **keys):
    drop = [name for name in ("verdict", "large", "north") if name not in target]
    return {"type": "table", "train": str(path), "target": target, "drop": drop, **keys}


def train_and_predict(config, file, folder, ranks=1):
    """The model's file, and the columns that an inference job writes."""
    stored = run_ranks(TRAINING | config, folder, ranks).finished().checkpoints[-1]
    return stored.folder / MODEL_FILE, predict(config, stored, file, folder)


def predict(config, stored, file, folder):
    data = config["data"] | {"predict": str(file), "positive_class": None}
    config = config | {"operation": "inference", "data": data, "init_from": {"job": "j1"}}
    done = run_ranks(config, folder, init_from=stored).finished()
    with (done.folder / "artifacts/predictions.csv").open(newline="") as written:
        return {name: list(cells) for name, *cells in zip(*csv.reader(written), strict=True)}


def assert_same(found, written):
    assert list(found) == list(written)
    for name, cells in written.items():
        if np.asarray(found[name]).dtype.kind == "f":
            np.testing.assert_allclose(found[name], list(map(float, cells)), rtol=1e-4, atol=1e-7)
        else:
            assert list(map(str, found[name])) == cells


def as_released(file):
    """Take from a stored model what version 0.1.0 did not store."""
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    fitted = json.loads(metadata["trainshed.fitted"])
    metadata["trainshed.fitted"] = json.dumps(
        {k: fitted[k] for k in fitted.keys() - {"task", "recipe"}}
    )
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file, metadata)


def test_a_sigmoids_probabilities_are_written_as_they_are_also_for_a_released_model(
    table, tmp_path
):
    model = {"type": "python", "factory": "tests.support.tasks:ends_in_sigmoid"}
    config = {"model": model, "data": on_table(table, "verdict")}
    stored = run_ranks(TRAINING | config | {"epochs": 15}, tmp_path, 2).finished().checkpoints[-1]
    written = predict(config, stored, table, tmp_path)
    assert (pd.read_csv(table).verdict == written["prediction"]).mean() > 0.9
    assert min(map(float, written["probability_legit"])) < 0.2
    with pytest.raises(trainshed.JobError, match="your own code"):
        trainshed.load(stored.folder)
    as_released(stored.folder / MODEL_FILE)
    assert predict(config, stored, table, tmp_path) == written


@pytest.mark.parametrize(
    "keys",
    [
        {"sharding": "fsdp"},
        {
            "step": {"type": "python", "factory": "tests.support.tasks:ReturnsProbabilities"},
            "optimizer": None,
            "optimizers": {"main": TRAINING["optimizer"] | {"parameters": ["*"]}},
        },
    ],
)
def test_a_sigmoid_is_seen_under_fsdp_and_in_a_steps_validation(table, tmp_path, keys):
    config = {
        "model": {"type": "python", "factory": "tests.support.tasks:ends_in_sigmoid"},
        "data": on_table(table, "large", validation=str(table)),
        "evaluators": [{"type": "accuracy"}],
    }
    done = run_ranks(TRAINING | config | keys, tmp_path, 2).finished()
    assert done.values("accuracy", "training_validation")[-1] > 0.8


def test_a_loaded_model_answers_as_an_inference_job_does(table, tmp_path):
    config = {
        "model": {"type": "mlp", "hidden": [8], "activation": "tanh", "batch_norm": True},
        "data": on_table(table, "verdict", positive_class="fraud"),
        "loss": {"type": "bce_with_logits", "pos_weight": 3},
    }
    file, written = train_and_predict(config, table, tmp_path, ranks=2)
    rows = pd.read_csv(table)
    assert (rows.verdict == written["prediction"]).mean() > 0.85

    state = torch.get_rng_state()
    model = trainshed.load(file)
    assert torch.get_rng_state().equal(state)
    assert model.task.classes[model.task.positive_class] == "fraud"
    for given in (table, str(table), rows, rows.to_dict("records"), rows.to_dict("list")):
        assert_same(model.predict(given), written)
    assert list(model.predict(rows[::-2]).index) == list(rows.index[::-2])
    del written["order_id"]
    assert_same(model.predict(rows[["amount", "city"]].to_numpy()), written)
    city = rows.city[3]
    for one in ({"CITY": city, "amount": None}, rows.iloc[3][["amount", "city"]], [None, city]):
        found = {name: [value] for name, value in model.predict(one).items()}
        assert_same(found, {name: cells[3:4] for name, cells in written.items()})
    for wrong, words in [({"city": "Oslo"}, "amount"), ([[1]], "needs 2 values"), ([], "no rows")]:
        with pytest.raises(trainshed.JobError, match=words):
            model.predict(wrong)


def test_several_labels_are_predicted_as_probabilities(table, tmp_path):
    data = on_table(table, ["large", "north"])
    config = {"model": {"type": "mlp"}, "data": data, "task": {"kind": "multilabel"}}
    file, written = train_and_predict(config, table, tmp_path)
    assert written["prediction_north"] == list(map(str, pd.read_csv(table).north))
    assert all(0 <= float(cell) <= 1 for cell in written["probability_large"])
    assert_same(trainshed.load(file).predict(table), written)


def test_a_released_model_loads_with_its_config(table, tmp_path):
    data = on_table(table, "large", task="regression")
    config = {"model": {"type": "mlp", "activation": "gelu"}, "data": data}
    file, written = train_and_predict(config, table, tmp_path)
    as_released(file)
    with pytest.raises(trainshed.JobError, match="Pass its job's config"):
        trainshed.load(file)
    assert_same(trainshed.load(file, config).predict(table), written)


def test_a_model_that_version_0_1_0_wrote_loads():
    storage = Path(__file__).parents[1] / "fixtures/homes/0.1.0/storage"
    file = storage / "jobs/j75974ecbac1/checkpoints/000000000119-0-5" / MODEL_FILE
    first_bias, first, last_bias, last = (tensor for _, tensor in sorted(load_file(file).items()))
    x = torch.linspace(-1, 1, 2 * first.shape[1]).reshape(2, -1)
    expected = ((x @ first.T + first_bias).relu() @ last.T + last_bias).softmax(1)
    model = trainshed.load(file, {"model": {"type": "mlp", "hidden": [8]}, "data": {"type": "npz"}})
    np.testing.assert_allclose(model.predict(x)["probability_1"], expected[:, 1], rtol=1e-5)


def test_a_loaded_cnn_takes_files_images_and_arrays(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
    files = [tmp_path / "images" / "ab"[index // 6] / f"{index:02}.png" for index in range(12)]
    for file, array in zip(files, pixels, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(file)
    data = {"type": "image_folder", "train": str(tmp_path / "images")}
    config = {"model": {"type": "cnn", "channels": [2]}, "data": data, "epochs": 1}
    file, written = train_and_predict(config, tmp_path / "images", tmp_path)
    model = trainshed.load(file)
    assert_same(model.predict(tmp_path / "images"), written)
    del written["file"]
    for given in (files, list(map(Image.fromarray, pixels)), pixels, torch.tensor(pixels)):
        assert_same(model.predict(given), written)
    for one in (pixels[0], Image.fromarray(pixels[0])):
        assert model.predict(one)["probability_a"] == pytest.approx(
            float(written["probability_a"][0])
        )


def test_what_is_no_model_is_refused_and_importing_load_loads_no_torch(tmp_path):
    (tmp_path / "notes.txt").write_text("not a model")
    with pytest.raises(trainshed.JobError, match="not a model that Trainshed stored"):
        trainshed.load(tmp_path / "notes.txt")
    code = "import sys; from trainshed import load; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_model_with_a_softmax_only_in_eval_mode_is_trained_on_its_logits(tmp_path):
    model = {"type": "python", "factory": "tests.support.tasks:SoftmaxWhenDone"}
    config = training_code.job(model, checkpoints={"every_iterations": 3})
    plain = train_as_a_script(config)[0]
    del config["loss"]
    result = run_ranks(config, tmp_path)
    assert_matches(result, plain)
    x, y = training_code.classes()["validation"].tensors
    loss = torch.nn.functional.cross_entropy(plain.model.train()(x), y).item()
    assert result.values("loss", "training_validation")[-1] == pytest.approx(loss, abs=1e-5)
    resumed = run_ranks(config, tmp_path, resume_from=result.checkpoints[0]).finished()
    torch.testing.assert_close(resumed.weights, result.weights, atol=0, rtol=0)


def test_ranks_that_read_the_labels_differently_fail_also_without_validation(tmp_path):
    model, data = (
        {"type": "python", "factory": f"tests.support.tasks:{name}"}
        for name in ("TinyCausalLM", "shifted_in_half")
    )
    failure = run_ranks(training_code.job(model, data), tmp_path, 2).failure
    assert failure.message.startswith("task.label_shift: the first batches suggest 0 and 1")
