"""An interrupted job is the same job, bit for bit."""

import pytest
import torch

from tests.support.plain_training import assert_matches, train_plainly
from tests.support.training_code import job, python
from trainshed_core.at import At, Operation
from trainshed_core.protocol import Finished, ScaleChange, Suspend, Suspended


def eventful(**more):
    """Stops early, after its third epoch, and has its rate reduced before that."""
    schedule = {"type": "cosine", "base": 0.01}
    listeners = [
        python("Counting"),
        python("Recorder"),
        {"type": "reduce_on_plateau", "patience": 0, "threshold": 0.99, "factor": 0.5},
        {"type": "early_stopping", "patience": 2, "min_delta": 100},
    ]
    return (
        job(
            python("Noisy"),
            python("classes", rows=40),
            shuffle=True,
            epochs=5,
            optimizer={"type": "adam", "learning_rate": schedule},
            evaluators=[{"type": "accuracy"}],
            listeners=listeners,
            checkpoints={"every_iterations": 1},
        )
        | more
    )


def stored(result, rank, count=None):
    """The events that do not read a clock, without the thread that differs between processes."""
    events = result.events_of(rank)[:count]
    timed = ("time/", "samples_per_second")
    return [e._replace(at=e.at.copy(thread=0)) for e in events if not e.name.startswith(timed)]


def assert_continues(unbroken, first, checkpoint, second):
    """`first` up to `checkpoint`, then `second`, add up to `unbroken`."""
    assert second.finished().outcomes == unbroken.outcomes
    torch.testing.assert_close(second.weights, unbroken.weights, atol=0, rtol=0)
    for rank, part in enumerate(checkpoint.parts):
        assert stored(first, rank, part.events) + stored(second, rank) == stored(unbroken, rank)
    for calls in unbroken.folder.glob("artifacts/calls-*"):
        assert (second.folder / "artifacts" / calls.name).read_text() == calls.read_text()


@pytest.mark.parametrize(
    ("way", "iterations"),
    [("shared", [0, 2, 4, 5, 7]), ("one", [4]), ("gloo", [4]), ("fsdp", [4])],
)
def test_resume_mid_epoch_and_at_an_epochs_end(run, way, iterations):
    unbroken = run(eventful(), way).finished()
    assert [saved.iteration for saved in unbroken.checkpoints] == list(range(9))
    assert "early stopping" in unbroken.outcomes[0].reason
    for checkpoint in map(unbroken.checkpoints.__getitem__, iterations):
        resumed = run(eventful(), way, resume_from=checkpoint)
        assert_continues(unbroken, unbroken, checkpoint, resumed)


def test_suspend_in_every_phase_of_the_loop(run):
    """The link is polled after every hook, and twice in each update."""
    config = eventful(checkpoints={"every_epochs": 100}, epochs=2)
    unbroken = run(config).finished()
    phases = set()
    for poll in range(6, 13):
        first = run(config, commands={poll: Suspend()})
        assert first.outcomes == [Suspended()]
        checkpoint = first.checkpoints[-1]
        assert checkpoint.parts[0].events == len(first.events_of(0))
        assert_continues(unbroken, first, checkpoint, run(config, resume_from=checkpoint))
        phases.add((first.folder / "artifacts/calls-0.json").read_text().rsplit('["', 1)[1][:17])
    assert len(phases) >= 4, phases


def test_a_long_validation_is_given_up_for_a_suspend_and_made_again(run):
    config = eventful(epochs=1, validation={"batch_size": 1})
    unbroken = run(config, "shared").finished()
    first = run(config, "shared", commands={9: Suspend()})
    assert first.outcomes == [Suspended()] * 2
    assert "on_validation_start" in (first.folder / "artifacts/calls-1.json").read_text()
    assert not first.events("loss", "training_validation")
    checkpoint = first.checkpoints[-1]
    assert_continues(unbroken, first, checkpoint, run(config, "shared", resume_from=checkpoint))


def test_a_suspend_before_the_first_update_takes_no_checkpoint(run):
    result = run(job(), "shared", commands={0: Suspend()})
    assert (result.outcomes, result.checkpoints) == ([Suspended()] * 2, [])


def test_a_stop_that_is_pending_at_a_suspend_still_stops(run):
    stop = python("Does", hook="on_batch_end", iteration=1, statement="run.stop('enough')", rank=1)
    config = job(listeners=[stop])
    first = run(config, "shared", commands={5: Suspend()})
    assert first.outcomes == [Suspended()] * 2
    second = run(config, "shared", resume_from=first.checkpoints[-1])
    assert second.outcomes == [Finished("enough")] * 2
    assert (second.curve(), second.checkpoints[-1].iteration) == ([], 1)


def test_the_loss_scale_is_restored(run):
    """A gradient this large overflows fp16, so the scale falls and early updates are skipped."""
    terms = [{"name": "big", "weight": 100, "loss": {"type": "cross_entropy"}}]
    config = eventful(precision="fp16", loss={"type": "composite", "terms": terms})
    unbroken = run(config).finished()
    first, second, *_, last = (saved.weights["body.0.bias"] for saved in unbroken.checkpoints)
    assert torch.equal(first, second)
    assert not torch.equal(first, last)
    checkpoint = unbroken.checkpoints[3]
    assert_continues(unbroken, unbroken, checkpoint, run(config, resume_from=checkpoint))


def test_a_stream_resumes_at_the_right_row(run):
    config = job(data=python("Stream"), iterations=8, checkpoints={"every_iterations": 6})
    del config["epochs"]
    unbroken = run(config, "shared")
    assert_matches(unbroken, train_plainly(job()))
    checkpoint = unbroken.checkpoints[0]
    assert_continues(unbroken, unbroken, checkpoint, run(config, "shared", resume_from=checkpoint))


def test_a_resume_from_the_final_checkpoint_just_finishes(run):
    unbroken = run(eventful()).finished()
    again = run(eventful(), resume_from=unbroken.checkpoints[-1])
    assert again.messages == [unbroken.outcomes]


@pytest.mark.parametrize(
    ("before", "after"), [("fsdp", "one"), ("shared", "three"), ("one", "fsdp")]
)
def test_resume_with_other_devices(run, before, after):
    config = job(checkpoints={"every_iterations": 3}, listeners=[python("Counting")])
    first = run(config, before).finished()
    second = run(config, after, resume_from=first.checkpoints[0])
    plain = train_plainly(config)
    assert_matches(second, plain._replace(losses=plain.losses[3:]))


def test_all_ranks_take_a_scale_change_at_one_update_and_a_restart_replays_it(run):
    config = job(checkpoints={"every_iterations": 1})
    first = run(config, "shared", commands={4: ScaleChange(1, 0.5)}).finished()
    [answer] = first.of(ScaleChange)
    start = answer.at.iteration
    assert 1 < start < 7
    assert first.values("learning_rate") == [0.1] * start + [0.05] * (8 - start)

    def halve(model, optimizer, iteration):
        optimizer.param_groups[0]["lr"] = 0.1 if iteration < start else 0.05

    assert_matches(first, train_plainly(config, before_step=halve))
    second = run(config, "shared", resume_from=first.checkpoints[0], scale_changes=[answer])
    assert_continues(first, first, first.checkpoints[0], second)
    assert not second.of(ScaleChange)


def test_a_waiting_scale_change_applies_from_the_first_update_and_replaces_older_ones(run):
    older = ScaleChange(1, 0.5, At(iteration=3, operation=Operation.TRAINING))
    result = run(job(), commands={0: ScaleChange(2, 2.0)}, scale_changes=[older]).finished()
    assert [(c.number, c.at.iteration) for c in result.of(ScaleChange)] == [(2, 0)]
    assert result.values("learning_rate") == [0.2] * 8
