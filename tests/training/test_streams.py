"""Streams that are divided among the ranks."""

import pytest
import torch
from torch.nn.functional import mse_loss

from tests.support.stream_code import line, python, row


def job(data, **more):
    return {
        "model": python("line"),
        "data": data,
        "iterations": 9,
        "batch_size": 8,
        "loss": {"type": "mse"},
        "optimizer": {"type": "sgd", "learning_rate": 0.01, "momentum": 0},
        "listeners": [python("Rows")],
        **more,
    }


def batches(result, operation="training", epoch=None):
    found = {}
    for event in result.events("row", operation):
        if epoch in (None, event.at.epoch):
            found.setdefault(event.at.iteration, []).append(round(event.value))
    return [sorted(rows) for rows in found.values()]


def assert_trained_on(result, expected):
    assert batches(result) == expected
    model = line()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for numbers in expected:
        x, y = map(torch.stack, zip(*map(row, numbers), strict=True))
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(result.weights, dict(model.state_dict()))
    return model


@pytest.mark.parametrize(("way", "workers", "size"), [("shared", 1, 8), ("three", 0, 2)])
def test_every_nth_row_gives_the_batches_of_one_device(run, way, workers, size):
    expected = [list(range(17))[start : start + size] for start in range(0, 17, size)] * 2
    data = python("ByRank", count=17) | {"workers": workers}
    result = run(job(data, batch_size=size, iterations=len(expected)), way).finished()
    assert_trained_on(result, expected)


@pytest.mark.parametrize(("way", "ends"), [("gloo", [3, 14]), ("fsdp", [0, 10])])
def test_ranks_with_longer_streams_go_on_alone(run, way, ends):
    first, second = list(range(ends[0])), list(range(*ends))
    expected = [first + second[:4], second[4:8], second[8:]]
    result = run(job(python("splits", ends=ends), iterations=3), way).finished()
    model = assert_trained_on(result, expected)
    x, y = map(torch.stack, zip(*map(row, range(ends[1])), strict=True))
    loss = mse_loss(model(x), y).item()
    assert result.values("loss", "training_validation") == [pytest.approx(loss, rel=1e-5)]


def test_predictions_have_every_row_in_order(run):
    config = job(python("splits", count=37), operation="inference", iterations=None)
    lines = (run(config, "three").finished().folder / "artifacts/predictions.csv").read_text()
    assert lines.split()[1:] == list(map(str, range(37)))


def test_streams_that_begin_alike_are_told_apart_by_their_ends(run):
    result = run(job(python("Constant"), iterations=12), "shared").finished()
    assert sum(map(len, batches(result, epoch=0))) == 83


def test_a_built_in_model_is_sized_from_every_ranks_rows(run):
    config = job(python("LabelByRank"), model={"type": "mlp", "hidden": []}, loss=None)
    shapes = {tuple(x.shape) for x in run(config, "three").finished().weights.values()}
    assert shapes == {(5, 2), (5,)}


def test_each_rank_reads_only_its_shard_and_resumes_from_its_state(run, tmp_path):
    config = job(python("Shardable", log=str(log := tmp_path / "reads")), iterations=6)
    unbroken = run(config | {"checkpoints": {"every_iterations": 4}}, "shared").finished()
    first, second = list(range(22)), list(range(22, 45))
    assert_trained_on(unbroken, [first[n : n + 4] + second[n : n + 4] for n in range(0, 24, 4)])
    assert sorted(map(int, log.read_text().split())) == list(range(45))
    log.unlink()
    resumed = run(config, "shared", resume_from=unbroken.checkpoints[0]).finished()
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert sorted(map(int, log.read_text().split())) == first[16:] + second[16:]


def test_a_resume_goes_on_after_a_rank_has_ended_and_misses_no_row_on_other_devices(run):
    config = job(python("ByRank", ends=[3, 22]), iterations=7, checkpoints={"every_iterations": 3})
    unbroken = run(config, "shared").finished()
    resumed = run(config, "shared", resume_from=unbroken.checkpoints[0]).finished()
    assert batches(resumed) == batches(unbroken)[3:]
    alone = run(config, resume_from=unbroken.checkpoints[0]).finished()
    assert [row for rows in batches(alone, epoch=0) for row in rows] == list(range(22))


def test_a_state_that_cannot_be_stored_is_done_without(run):
    data = python("Unstorable", log="unused") | {"sharded": False}
    config = job(data, iterations=4, checkpoints={"every_iterations": 2})
    resumed = run(config, "shared", resume_from=run(config, "shared").finished().checkpoints[0])
    assert batches(resumed.finished()) == [list(range(16, 24)), list(range(24, 32))]
