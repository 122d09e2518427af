"""When checkpoints are taken, and what their files hold."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_model

from tests.support import training_code
from tests.support.training_code import job, python
from trainshed.training.checkpoints.files import Checkpoint
from trainshed.training.tensors import as_tensor
from trainshed_core.events import EventBatch
from trainshed_core.protocol import MODEL_FILE, CheckpointPart


def iterations(result):
    return [saved.iteration for saved in result.finished().checkpoints]


def optimizer_state(folder):
    state = Checkpoint(folder).state["shared"]["optimizers"]["optimizer"]["state"]
    return {name: {key: as_tensor(x) for key, x in own.items()} for name, own in state.items()}


def unvalidated(**more):
    return job(data=python("classes", validation=0), **more)


@pytest.mark.parametrize(
    ("checkpoints", "expected"),
    [
        ({"every_epochs": 2}, [7, 15, 19]),
        ({"every_iterations": 7}, [6, 13, 19]),
        ({"every_iterations": 100, "keep_every": 9}, [8, 17, 19]),
        # Nothing collects them here, so the default takes no second one before the end.
        ({}, [3, 19]),
    ],
)
def test_triggers(run, checkpoints, expected):
    assert iterations(run(unvalidated(epochs=5, checkpoints=checkpoints))) == expected


def test_ranks_agree_on_timed_checkpoints(run):
    result = run(unvalidated(checkpoints={"every_seconds": 1e-9}), "shared")
    assert len(iterations(result)) >= 4
    for saved in result.checkpoints:
        assert [part.at.iteration for part in saved.parts] == [saved.iteration] * 2


@pytest.mark.parametrize(
    ("settings", "metric", "pick"),
    [
        ({}, "loss", min),
        ({"checkpoints": {"best": {"metric": "auroc"}}}, "auroc", max),
        (
            {"listeners": [{"type": "early_stopping", "metric": "auroc", "patience": 9}]},
            "auroc",
            max,
        ),
    ],
)
def test_each_improvement_is_kept_and_flagged(run, settings, metric, pick):
    config = job(validation={"every_iterations": 1}, evaluators=[{"type": "auroc"}], **settings)
    result = run(config).finished()
    values = result.values(metric, "training_validation")
    records = [i for i in range(8) if values.index(pick(values[: i + 1])) == i]
    assert 1 < len(records) < 8
    assert [saved.iteration for saved in result.checkpoints if saved.parts[0].best] == records


def test_the_events_before_a_checkpoint_are_sent_before_it(run):
    result = run(job(checkpoints={"every_iterations": 1}), "shared").finished()
    for messages in result.messages:
        sent = 0
        for message in messages:
            if isinstance(message, EventBatch):
                sent += len(message.rows)
            elif isinstance(message, CheckpointPart):
                assert 0 < message.events <= sent


def test_every_strategy_stores_the_same_state_and_a_plain_tied_model_loads_it(run, tmp_path):
    adam = {"type": "adam", "learning_rate": 0.01, "eps": 1e-4}
    config = job(python("Tagger", tied=True), python("tokens"), optimizer=adam, iterations=2)
    one, *others = (run(config, way).finished() for way in ("one", "three", "fsdp"))
    expected = optimizer_state(one.checkpoints[-1].folder)
    assert expected["table.weight"]["exp_avg"].shape == (11, 96)
    for result in others:
        folder = result.checkpoints[-1].folder
        torch.testing.assert_close(optimizer_state(folder), expected)
        model = training_code.Tagger(tied=True)
        (tmp_path / MODEL_FILE).write_bytes(result.checkpoints[-1].model_file)
        load_model(model, tmp_path / MODEL_FILE, strict=True)
        torch.testing.assert_close(model.head.weight, one.weights["table.weight"])
        assert model.head.weight is model.table.weight
        for file in folder.rglob("*.safetensors"):
            with safe_open(file, "pt") as opened:
                assert opened.keys()


def test_what_the_data_fitted_travels_with_the_model(run, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text("size,kind\n" + "".join(f"{i / 2},{'ab'[i % 2]}\n" for i in range(20)))
    data = {"type": "table", "train": str(table), "target": "kind"}
    result = run(job({"type": "mlp"}, data)).finished()
    assert Checkpoint(result.checkpoints[-1].folder).fitted["classes"] == ["a", "b"]
