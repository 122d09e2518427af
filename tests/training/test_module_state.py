"""What a model keeps outside its `state_dict` survives a restart and the trial validation batch."""

import pytest
import torch

from tests.support import stateful_code
from tests.support.awkward_code import train_as_a_script
from tests.support.plain_training import assert_matches
from tests.support.training_code import job


@pytest.mark.parametrize("kind", ["Carries", "Draws", "Anneals", "Shuffles", "normalised"])
def test_a_model_that_keeps_state_trains_as_in_a_script_and_restarts_exactly(run, kind):
    model = {"type": "python", "factory": f"{stateful_code.__name__}:{kind}"}
    config = job(model, checkpoints={"every_iterations": 3})
    result = run(config)
    assert_matches(result, train_as_a_script(config)[0])
    resumed = run(config, resume_from=result.checkpoints[0]).finished()
    torch.testing.assert_close(resumed.weights, result.weights, atol=0, rtol=0)
