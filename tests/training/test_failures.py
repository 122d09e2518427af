"""What the service is told when a job goes wrong."""

import math
import re
from functools import partial

import pytest
import torch

from tests.support import training_code
from tests.support.training_code import job, python
from trainshed_core.protocol import Failed

POISON = "next(run.model.parameters()).data.fill_(nan)"


def does(statement, iteration, hook="on_batch_end", rank=None):
    return [python("Does", hook=hook, iteration=iteration, statement=statement, rank=rank)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"model": python("mlp", inputs=7)},
            ["model: failed on the first batch", "float32[16, 12]"],
        ),
        ({"model": python("mlp", outputs=2)}, ["loss", "2"]),
        ({"data": python("classes", rows=0)}, ["data", "no rows"]),
        ({"data": python("Stream", rows=0), "iterations": 3}, ["data", "no rows"]),
        ({"data": python("with_bad_validation")}, ["float32[4, 5]"]),
        (
            {
                "data": python("classes", validation=0),
                "listeners": [{"type": "early_stopping"}],
                "validation": {"every_iterations": 2},
            },
            ["listeners.0.metric", "no validation data"],
        ),
        ({"model": {"type": "mlp", "hidden": [10**6] * 9}}, ["model: its weights would take"]),
        ({"model": python("Greedy")}, ["out of memory", "micro_batch_size"]),
        ({"model": python("missing")}, ['has no "missing"']),
        ({"listeners": does("1 / 0", 0, "on_train_start")}, ["ZeroDivisionError"]),
    ],
)
def test_what_can_never_work_fails_before_the_first_update(run, changes, words):
    result = run(job() | changes)
    assert all(word in result.failure.message for word in words), result.failure.message
    assert not result.failure.retry
    assert not result.curve()


@pytest.mark.parametrize("way", ["shared", "gloo"])
def test_a_later_exception_may_be_retried_and_the_peer_only_echoes_it(run, way):
    result = run(job(listeners=does("raise ValueError('boom')", 5, rank=1)), way)
    echo, cause = result.outcomes
    assert (cause.message, cause.retry, cause.echo) == ("ValueError: boom", True, False)
    assert (cause.at.epoch, cause.at.iteration, cause.at.rank) == (1, 5, 1)
    assert "in act" in cause.traceback
    assert result.events("loss")[-1].at == cause.at
    assert (echo.echo, echo.retry) == (True, True)


@pytest.mark.parametrize(
    ("changes", "first_frame", "last_line"),
    [
        ({"listeners": does("1 / 0", 1)}, "act", "ZeroDivisionError: division by zero"),
        ({"model": python("Viewing")}, "forward", "RuntimeError: Expected 3D"),
        ({"model": python("mlp", dropout=2)}, "mlp", "ValueError: dropout probability"),
    ],
)
def test_a_traceback_starts_in_the_jobs_own_code(run, changes, first_frame, last_line):
    lines = run(job() | changes).failure.traceback.splitlines()
    assert re.fullmatch(rf'  File ".*training_code.py", line \d+, in {first_frame}', lines[1])
    assert lines[-1].startswith(last_line)


def test_a_fault_outside_the_jobs_code_keeps_all_its_frames(run):
    failure = run(job(listeners=does("run.total_iterations = 'many'", 1))).failure
    assert failure.traceback.splitlines()[1].endswith("in run_attempt")


def test_a_killed_rank_frees_its_peers_and_its_shared_memory_has_no_name_to_leave(run):
    listeners = does("assert 'memfd:trainshed' in open('/proc/self/maps').read(); die()", 2, rank=0)
    dead, *peers = run(job(listeners=listeners), "three").outcomes
    assert dead is None
    assert [peer.echo for peer in peers] == [True, True]


def test_an_exit_is_a_failure_and_an_os_error_in_set_up_may_be_retried(run):
    assert run(job(listeners=does("raise SystemExit(3)", 1))).failure.message == "SystemExit: 3"
    assert run(job(listeners=does("raise TimeoutError", 0, "on_train_start"))).failure.retry


def test_divergence_fails_at_its_at_with_the_value_stored_and_no_bad_checkpoint(run):
    config = job(listeners=does(POISON, 4), checkpoints={"every_iterations": 1})
    result = run(config, "shared")
    for rank, outcome in enumerate(result.outcomes):
        assert isinstance(outcome, Failed)
        assert (outcome.at.iteration, outcome.retry, outcome.echo) == (5, False, False)
        assert "diverged" in outcome.message
        assert math.isnan([e for e in result.events_of(rank) if e.name == "loss"][-1].value)
    assert [saved.iteration for saved in result.checkpoints] == [0, 1, 2, 3]


def test_an_infinite_loss_is_divergence_too(run):
    statement = "run.model[6].bias.data.copy_(torch.tensor([-math.inf, 0, 0]))"
    failure = run(job(listeners=does(statement, 1))).failure
    assert "the loss is infinite at iteration 2" in failure.message


def test_weights_that_the_last_update_ruins_are_not_a_success(run):
    result = run(job(listeners=does(POISON, 7), data=python("classes", validation=0)))
    assert "diverged" in result.failure.message
    assert all(torch.isfinite(saved.weights["0.weight"]).all() for saved in result.checkpoints)


def test_without_the_check_a_diverged_job_runs_to_its_end(run):
    listeners = [*does(POISON, 4), {"type": "divergence_check", "enabled": False}]
    result = run(job(listeners=listeners)).finished()
    assert math.isnan(result.curve()[7])
    assert result.checkpoints[-1].iteration == 7
    assert not result.checkpoints[-1].parts[0].best


def test_a_full_disk_is_a_clear_failure_and_little_shared_memory_is_none(run, tmp_path):
    prepare = partial(training_code.with_reducers_noted, tmp_path, training_code.with_small_files)
    result = run(job(iterations=2), "shared", prepare=prepare)
    assert [kind for kind, _ in training_code.noted_reducers(tmp_path)] == ["AllReduce"] * 2
    assert "disk is full" in result.failure.message
    assert not result.failure.retry
    assert not list(result.folder.glob("work/checkpoint-*-rank-0/*"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"listeners": [python("Unstorable")]},
            "Unstorable.state_dict()['thing'] is of type object",
        ),
        ({"checkpoints": {"best": {"metric": "los"}}}, 'did you mean "loss"'),
    ],
)
def test_what_a_checkpoint_cannot_do_is_named(run, changes, words):
    failure = run(job(**changes)).failure
    assert words in failure.message
    assert not failure.retry
