"""What job code keeps outside a `state_dict` survives a restart and the trial validation batch."""

import pytest
import torch

from tests.support import stateful_code
from tests.support.awkward_code import train_as_a_script
from tests.support.plain_training import assert_matches
from tests.support.training_code import job


def python(name):
    return {"type": "python", "factory": f"{stateful_code.__name__}:{name}"}


MODELS = ["Carries", "Draws", "Anneals", "Shuffles", "normalised", "lazy_without_weights"]


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        *(("model", kind) for kind in MODELS),
        ("optimizer", "LooksAhead"),
        ("optimizer", "scheduled"),
    ],
)
def test_code_that_keeps_state_trains_as_in_a_script_and_restarts_exactly(run, key, kind):
    config = job(checkpoints={"every_iterations": 3}) | {key: python(kind)}
    result = run(config)
    assert_matches(result, train_as_a_script(config)[0])
    resumed = run(config, resume_from=result.checkpoints[0]).finished()
    torch.testing.assert_close(resumed.weights, result.weights, atol=0, rtol=0)


def test_a_step_forgets_the_hook_that_it_registered_in_the_trial_validation_batch(run):
    result = run(job(step=python("TapsALayer")))
    plain, validation_losses = train_as_a_script(job())
    assert_matches(result, plain)
    assert result.values("loss", "training_validation") == pytest.approx(validation_losses)


def test_sharded_copies_that_an_optimizer_keeps_fail_a_restart_by_name(run):
    config = job(optimizer=python("LooksAhead"), checkpoints={"every_iterations": 3})
    saved = run(config, "fsdp").finished().checkpoints[0]
    assert '"(optimizer: LooksAhead).slow".' in run(config, resume_from=saved).failure.message
