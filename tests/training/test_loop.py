"""Hooks, their `At`, the default events, validation and stops."""

import json

import pytest
import torch
from torch.nn import functional
from torchmetrics.functional import auroc, f1_score

from tests.support import training_code
from tests.support.awkward_code import edits
from tests.support.plain_training import train_plainly
from tests.support.training_code import job, python
from trainshed_core.protocol import Finished, Progress

T, V = "training", "training_validation"


def calls(result, rank=0):
    return json.loads((result.folder / f"artifacts/calls-{rank}.json").read_text())


def test_every_rank_calls_the_hooks_in_order_with_their_at(run):
    data = python("classes", rows=17, validation=17)
    result = run(job(data=data, listeners=[python("Recorder", operations=[T, V])]), "shared")
    expected = [["on_train_start", 0, 0, T, None]]
    for epoch in range(2):
        first, last = 2 * epoch, 2 * epoch + 1
        expected.append(["on_epoch_start", epoch, first, T, None])
        for iteration in (first, last):
            for hook in ("on_batch_start", "on_before_update", "on_batch_end"):
                expected.append([hook, epoch, iteration, T, None])
        expected.append(["on_validation_start", epoch, last, V, None])
        for batch in range(2):
            for hook in ("on_batch_start", "on_batch_end"):
                expected.append([hook, epoch, last, V, ["validation", batch]])
        expected.append(["on_validation_end", epoch, last, V, None])
        expected.append(["on_epoch_end", epoch, last, T, None])
    expected.append(["on_train_end", 1, 3, T, None])
    assert calls(result.finished(), 0) == calls(result, 1) == expected


def test_the_default_events(run):
    result, plain = run(job(), "shared").finished(), train_plainly(job())

    losses = [(e.at.epoch, e.at.iteration, e.at.rank, e.weight) for e in result.events("loss")]
    whole = [(i // 4, i, rank, 8) for i in (0, 1, 2, 4, 5, 6) for rank in (0, 1)]
    assert losses == sorted([*whole, (0, 3, 0, 1), (1, 7, 0, 1)])
    assert len({event.at.thread for event in result.events("loss")}) == 2

    rates = [(e.at.iteration, e.at.rank, e.value) for e in result.events("learning_rate")]
    assert rates == [(iteration, 0, 0.1) for iteration in range(8)]

    totals = [loss * rows for loss, rows in zip(plain.losses, plain.rows, strict=True)]
    assert result.values("epoch_loss") == pytest.approx(
        [sum(totals[:4]) / 49, sum(totals[4:]) / 49]
    )

    for name in ("samples_per_second", "time/data", "time/compute", "time/sync"):
        places = {(event.at.iteration, event.at.rank) for event in result.events(name)}
        assert places >= {(3, 0), (3, 1), (7, 0), (7, 1)}

    first, *_, last = result.of(Progress, rank=1)
    assert result.messages[1][0] == first
    assert (first.done, first.total_iterations, last.done, last.at.iteration) == (0, 8, 1, 7)


@pytest.mark.parametrize(("way", "batch_size"), [("one", 8), ("shared", 8), ("fsdp", 1)])
def test_evaluators_see_all_rows_as_one_also_where_a_rank_gets_none(run, way, batch_size):
    evaluators = [{"type": "auroc"}, {"type": "f1", "average": "macro"}]
    config = job(evaluators=evaluators, validation={"batch_size": batch_size}, epochs=1)
    result = run(config, way).finished()
    x, y = training_code.classes()["validation"].tensors
    logits = train_plainly(config).model(x).detach()
    expected = {
        "loss": functional.cross_entropy(logits, y).item(),
        "auroc": auroc(logits, y, "multiclass", num_classes=3).item(),
        "f1": f1_score(logits, y, "multiclass", num_classes=3, average="macro").item(),
    }
    for name, value in expected.items():
        [event] = result.events(name, V)
        assert (event.value, event.at.rank) == (pytest.approx(value, abs=1e-5), 0)
    assert result.checkpoints[-1].parts[0].metrics == pytest.approx(expected, abs=1e-5)


def test_validation_every_so_many_iterations_and_at_the_end_on_its_first_batches(run):
    validation = {"every_iterations": 3, "max_batches": 2, "batch_size": 5}
    events = run(job(validation=validation)).finished().events("loss", V)
    assert [(e.at.iteration, e.weight) for e in events] == [(2, 10), (5, 10), (7, 10)]


def test_iterations_end_the_job_mid_epoch_with_a_validation(run):
    result = run(job(iterations=6)).finished()
    assert len(result.curve()) == 6
    assert [event.at.iteration for event in result.events("loss", V)] == [3, 5]
    assert [event.weight for event in result.events("epoch_loss")] == [49, 32]


@pytest.mark.parametrize(
    ("way", "hook", "iteration", "last"),
    [
        ("one", "on_batch_end", 5, 5),
        ("three", "on_batch_end", 5, 5),
        ("gloo", "on_before_update", 5, 5),
        ("shared", "on_batch_start", 5, 5),
        ("shared", "on_validation_end", 3, 3),
        ("shared", "on_epoch_start", 4, 3),
    ],
)
def test_one_ranks_stop_ends_all_at_that_iteration(run, way, hook, iteration, last):
    rank = 0 if way == "one" else 1
    stop = python("Does", hook=hook, iteration=iteration, statement="run.stop('ok')", rank=rank)
    result = run(job(listeners=[stop]), way)
    assert set(result.outcomes) == {Finished("ok")}
    assert len(result.curve()) == last + 1
    assert {part.at.iteration for part in result.checkpoints[-1].parts} == {last}


def test_the_jobs_loss_is_the_same_on_every_rank_and_the_local_one_is_its_own(run):
    statement = "run.log('job', run.loss); run.log('own', run.local_loss)"
    logs = [python("Does", hook="on_batch_end", iteration=i, statement=statement) for i in (2, 3)]
    result = run(job(listeners=logs), "shared").finished()
    curve = result.curve()
    assert result.values("job") == pytest.approx([curve[2]] * 2 + [curve[3]] * 2)
    own = [event.value for event in result.events("loss") if event.at.iteration in (2, 3)]
    assert result.values("own") == pytest.approx([*own, torch.nan], nan_ok=True)


def test_ranks_draw_different_random_numbers(run):
    draws = "[run.log('draw', x) for x in (torch.rand(()), random.random(), np.random.rand())]"
    draw = python("Does", hook="on_train_start", iteration=0, statement=draws)
    result = run(job(listeners=[draw], iterations=1), "three").finished()
    assert len(set(result.values("draw"))) == 9


def test_a_scale_applies_to_a_rate_that_the_optimizers_factory_chose(run):
    halve = python(
        "Does", hook="on_batch_end", iteration=1, statement="run.scale_learning_rate(.5)"
    )
    config = job(optimizer=python("whole_tensor_optimizer"), listeners=[halve], iterations=4)
    assert run(config).finished().values("learning_rate") == [0.01, 0.01, 0.005, 0.005]


def test_a_listeners_time_counts_as_its_ranks_own(run):
    """Rank 1's listener moves that rank's clock on by 1,000 seconds in each update."""
    skip = (
        "from trainshed.training import loop\n"
        "loop.perf_counter = lambda before=loop.perf_counter: before() + 1000 * at.rank"
    )
    result = run(job(listeners=[edits("on_batch_end", skip)], epochs=1), "shared").finished()
    compute = [e for e in result.events("time/compute") if e.at.rank == 1]
    assert sum(e.value * e.weight for e in compute) == pytest.approx(4000, abs=300)
    assert min(result.values("samples_per_second")) < 0.1


def test_a_listener_hears_of_an_exception_and_cannot_replace_it(run):
    listeners = [python("Mourns"), edits("on_batch_end", "1 / (at.iteration - 2)")]
    result = run(job(listeners=listeners))
    assert result.failure.message == "ZeroDivisionError: division by zero"
    assert [event.at.iteration for event in result.events("ZeroDivisionError")] == [2]
