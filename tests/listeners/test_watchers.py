import math

import pytest
import torch

from tests.support.components import ScriptedRun, job, python, randn
from trainshed import JobError, Listener, Operation
from trainshed.listeners.build import build_listeners

EARLY = {"type": "early_stopping"}
CONVERGED = {"type": "convergence", "patience": 2}


def watch(listener, values, restart=False, **keys):
    """The run after each value until it is stopped, from a new listener each time if `restart`."""
    config = job(listeners=[listener], evaluators=[{"type": "accuracy"}], **keys)
    run, watcher = ScriptedRun(config), build_listeners(config)[-1]
    for epoch, value in enumerate(values):
        if restart:
            state, watcher = watcher.state_dict(), build_listeners(config)[-1]
            watcher.load_state_dict(state)
        run.epoch(watcher, epoch, **{listener.get("metric", "loss"): value})
        yield run
        if run.reason:
            return


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("listener", "values", "last"),
    [
        (EARLY | {"patience": 2}, [3, 2, 2, 2, 1], 3),
        (EARLY | {"patience": 2}, [3, 4, 2, 4, 1, 4], None),
        (EARLY | {"patience": 3}, [1, 5, 4, 3, 2], 3),
        (EARLY | {"patience": 0}, [3, 2, 2, 1], 2),
        (EARLY | {"patience": 2, "min_delta": 1}, [5, 4.5, 4, 0], 2),
        (EARLY | {"patience": 2, "min_delta": 1}, [5, 4.4, 3.8, 3.2, 2.6], None),
        (EARLY | {"patience": 1, "min_epochs": 4}, [1, 2, 3, 4, 5], 3),
        (EARLY | {"patience": 1, "metric": "accuracy"}, [0.1, 0.2, 0.15], 2),
        (EARLY | {"patience": 1, "metric": "accuracy", "mode": "min"}, [0.1, 0.2], 1),
        (EARLY | {"patience": 2}, [math.nan, 2, math.nan, math.nan, 1], 3),
        (CONVERGED | {"criterion": "absolute", "tolerance": 0.5}, [9, 5, 4.9, 4.8, 4.7], 3),
        (CONVERGED | {"criterion": "absolute", "tolerance": 0.5}, [5, 4.7, 4.4, 4.1], None),
        (CONVERGED | {"tolerance": 0.01}, [-200, -100, -100, -100.5], 3),
        (CONVERGED | {"tolerance": 0.01}, [0, 1, 1e-9, 0, 0, 0], 5),
        (CONVERGED | {"criterion": "standard_deviations", "tolerance": 1}, [9, 6, 3, 5.5], 3),
        (CONVERGED, [1, math.nan, 1, math.inf, math.inf, math.inf], None),
    ],
)
def test_a_job_stops_at_the_right_validation(listener, values, last, restart):
    stopped = [bool(run.reason) for run in watch(listener, values, restart)]
    assert stopped == ([False] * len(values) if last is None else [False] * last + [True])


def test_an_epoch_that_is_only_begun_does_not_count_for_min_epochs():
    listener = EARLY | {"patience": 1, "min_epochs": 2}
    runs = watch(listener, [1, 2, 3, 4], validation={"every_iterations": 5})
    assert [bool(run.reason) for run in runs] == [False, False, True]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {"patience": 1},
        {"patience": 0, "cooldown": 2, "factor": 0.5},
        {"patience": 1, "mode": "max", "threshold": 0.05},
        {"patience": 1, "threshold": 0.5, "threshold_mode": "abs"},
    ],
)
def test_reduce_on_plateau_equals_torchs(arguments, restart):
    values = (randn(25) + torch.linspace(9, 5, 25)).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=2e-3, **arguments)
    listener = {"type": "reduce_on_plateau", "min_scale": 2e-3, **arguments}
    for value, run in zip(values, watch(listener, values, restart), strict=True):
        scheduler.step(value)
        assert run.scale == pytest.approx(optimizer.param_groups[0]["lr"])
    assert run.scale < 1


def test_the_training_loss_is_followed_by_its_epoch_mean():
    config = job(listeners=[EARLY | {"operation": "training", "patience": 1}])
    run, listener = ScriptedRun(config), build_listeners(config)[-1]
    for epoch, mean in enumerate([2, 1, 1]):
        assert not listener.stopped
        run.series = {("epoch_loss", "training"): mean, ("loss", "training"): -epoch}
        run.epoch(listener, epoch, loss=-epoch)
    assert listener.stopped
    assert "epoch_loss has not improved on 1 in 1 epochs" in run.reason


def test_a_series_of_the_jobs_own_can_be_followed_but_must_be_logged():
    config = job(listeners=[python(Listener), EARLY | {"metric": "los", "mode": "min"}])
    run, listener = ScriptedRun(config), build_listeners(config)[-1]
    with pytest.raises(JobError, match=r'listeners\.1\.metric: .*"los".* did you mean "loss"'):
        run.epoch(listener, 0, loss=1)
    run.series = {("los", Operation.TRAINING_VALIDATION): 0.5}
    run.epoch(listener, 0, loss=1)
    assert listener.best == 0.5
