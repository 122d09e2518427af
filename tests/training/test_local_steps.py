"""`sync.every_iterations`: ranks that train apart, and are joined."""

import copy

import pytest
import torch

from tests.support import components, step_code, training_code
from tests.support.awkward_code import edits
from tests.support.components import ScriptedRun
from tests.support.plain_training import assert_matches, cross_entropy, sgd, train_plainly
from tests.support.training_code import job, python
from trainshed import At
from trainshed.listener import UpdateTime
from trainshed.listeners.timing import Timing
from trainshed_core.protocol import Finished, ScaleChange, Suspend, Suspended

V = "training_validation"
SYNC = {"every_iterations": 3, "outer_learning_rate": 0.7, "outer_momentum": 0.6}


def apart(validation=0, **more):
    """Four updates an epoch, so that rounds of three cross the epochs' ends."""
    data = python("classes", rows=60, validation=validation)
    return job(data=data, **({"epochs": 3, "sync": SYNC} | more))


def diloco(joins):
    """The joined model after the given iterations, and both ranks' losses."""
    torch.manual_seed(0)
    joined = training_code.mlp()
    outer = torch.optim.SGD(joined.parameters(), lr=0.7, momentum=0.6, nesterov=True)
    replicas = [copy.deepcopy(joined) for _ in range(2)]
    inner = [sgd(replica.parameters()) for replica in replicas]
    x, y = training_code.classes(60)["train"].tensors
    losses = []
    for iteration, batch in enumerate(list(zip(x.split(16), y.split(16), strict=True)) * 3):
        for rank, (replica, optimizer) in enumerate(zip(replicas, inner, strict=True)):
            optimizer.zero_grad()
            loss = cross_entropy(replica, *(tensor.chunk(2)[rank] for tensor in batch))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if iteration in joins:
            for ours, *theirs in zip(*(m.parameters() for m in (joined, *replicas)), strict=True):
                ours.grad = (ours - sum(theirs) / 2).detach()
            outer.step()
            for replica in replicas:
                replica.load_state_dict(joined.state_dict())
    return joined, losses


@pytest.mark.parametrize(
    ("way", "validation", "joins"),
    [("nodes", 0, [2, 5, 8, 11]), ("micro", 21, [2, 3, 5, 7, 8, 11])],
)
def test_joins_are_steps_of_nesterov_sgd_on_the_mean_change(run, way, validation, joins):
    result, (joined, losses) = run(apart(validation), way).finished(), diloco(joins)
    assert result.values("loss") == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(result.weights, dict(joined.state_dict()), atol=1e-5, rtol=0)
    weights = [8] * 6 + [6] * 2
    means = [sum(map(float.__mul__, losses[i : i + 8], weights)) / 60 for i in (0, 8, 16)]
    assert result.values("epoch_loss") == pytest.approx(means, abs=1e-5)
    if validation:
        rows = training_code.classes()["validation"].tensors
        assert result.values("loss", V)[-1] == pytest.approx(cross_entropy(joined, *rows).item())


def test_a_plain_mean_on_one_device_is_plain_training(run):
    config = apart(sync=SYNC | {"outer_learning_rate": 1, "outer_momentum": 0})
    assert_matches(run(config), train_plainly(config))


def test_between_joins_no_rank_waits_for_another(run, tmp_path):
    """Rank 1 starts each round only when rank 0 has made all the updates of it."""
    mark = f"open('{tmp_path}/%d' % at.iteration, 'w').close()"
    wait = (
        "from tests.support.service import wait_until\n"
        f"if at.rank: wait_until(lambda: __import__('os').path.exists('{tmp_path}/%d' % "
        "(at.iteration // 4 * 4 + 3)))"
    )
    listeners = [edits("on_batch_end", mark), edits("on_batch_start", wait)]
    config = apart(
        model=python("mlp", norm=True), sync={"every_iterations": 4}, listeners=listeners
    )
    assert len(run(config, "nodes").finished().events("loss")) == 24


def noisy(**more):
    adam = {"type": "adam", "learning_rate": 0.01}
    return apart(model=python("Noisy"), optimizer=adam, ema={"decay": 0.9}, **more)


def assert_same_run(second, first, checkpoint):
    torch.testing.assert_close(second.finished().weights, first.weights, atol=0, rtol=0)
    assert second.curve() == first.curve()[checkpoint.iteration + 1 :]
    assert second.values("epoch_loss")[-1:] == first.values("epoch_loss")[-1:]


def test_checkpoints_wait_for_a_join_and_resume_exactly(run):
    config = noisy(checkpoints={"every_iterations": 4})
    unbroken = run(config, "shared").finished()
    assert [saved.iteration for saved in unbroken.checkpoints] == [5, 8, 11]
    for checkpoint in unbroken.checkpoints[:2]:
        assert_same_run(run(config, "shared", resume_from=checkpoint), unbroken, checkpoint)
    for way in ("one", "three"):
        assert len(run(config, way, resume_from=unbroken.checkpoints[0]).finished().curve()) == 6


@pytest.mark.parametrize("poll", [2, 3, 4])
def test_a_pause_comes_at_the_next_join(run, poll):
    first = run(noisy(), "shared", commands={poll: Suspend()})
    assert first.outcomes == [Suspended()] * 2
    checkpoint = first.checkpoints[-1]
    assert checkpoint.iteration == (2 if poll == 2 else 5)
    second = run(noisy(), "shared", resume_from=checkpoint)
    assert_same_run(second, run(noisy(), "shared"), checkpoint)


def test_rate_changes_and_stops_reach_all_ranks_at_a_join(run):
    show = edits("on_batch_end", "run.log('rate', run.optimizer.param_groups[0]['lr'])")
    stop = edits("on_batch_end", "if (at.rank, at.iteration) == (1, 4): run.stop('enough')")
    result = run(apart(listeners=[show, stop]), "shared", commands={2: ScaleChange(1, 0.5)})
    assert result.outcomes == [Finished("enough")] * 2
    assert result.values("rate") == [0.1] * 6 + [0.05] * 6


def test_one_rank_that_diverges_fails_the_job(run):
    poison = edits("on_batch_end", "if at.rank: model[0].weight.data.fill_(torch.nan)")
    assert "diverged" in run(apart(listeners=[poison]), "gloo").failure.message


def test_a_fork_may_join_more_or_less_often_than_its_parent(run):
    parent = run(apart(checkpoints={"every_iterations": 3}), "shared").finished()
    exact = apart(sync={}, init_from={"job": "parent"}, checkpoints={"every_iterations": 3})
    fork = run(exact, "shared", init_from=parent.checkpoints[0]).finished()
    back = run(exact | {"sync": SYNC}, "shared", init_from=fork.checkpoints[0]).finished()
    assert (len(fork.curve()), len(back.curve())) == (9, 6)


def test_a_step_trains_apart_too(run):
    usual = "run.optimize('optimizer', functional.cross_entropy(model(x), y))"
    result = run(apart(step=step_code.python("Does", statement=usual)), "shared").finished()
    joined, _ = diloco([2, 5, 8, 11])
    torch.testing.assert_close(result.weights, dict(joined.state_dict()), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("sync_seconds", "times"), [(3.0, 1), (0.9, 0)])
def test_a_job_that_mostly_waits_is_told_once_of_the_key(capsys, sync_seconds, times):
    run, timing = ScriptedRun(components.job()), Timing()
    run.update_time = UpdateTime(16, 0.0, 1.0, sync_seconds)
    for _ in range(4):
        timing.on_batch_end(run, At())
        timing.on_epoch_end(run, At())
    assert capsys.readouterr().out.count("sync.every_iterations") == times
