"""Jobs made of awkward parts equal a plain loop, however they run, or are refused with a reason.

Set TRAINSHED_TEST_SEEDS to `START:STOP` for other seeds, or more of them.
"""

import os
import random

import pytest
import torch

from tests.support import training_code
from tests.support.awkward_code import EDITS, PARTS, edit, python, train_as_a_script
from tests.support.plain_training import assert_matches
from trainshed_core.protocol import Failed

SEEDS = range(*map(int, os.environ.get("TRAINSHED_TEST_SEEDS", "0:8").split(":")))
WAYS = ["one", "shared", "gloo", "nodes", "fsdp"]
OPTIMIZERS = [
    {"type": "sgd", "learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    {"type": "adamw", "learning_rate": 0.01, "eps": 1e-3},
    python("by_shape"),
]
BEYOND_FSDP = {
    *("tied by data", "tied and transposed", "scalar", "double"),
    *("new memory", "new layout", "a loss with parameters"),
}


def compose(seed):
    """A job, and the names of what it is made of."""
    draw = random.Random(seed)
    parts = draw.sample(sorted(PARTS), draw.randint(1, 4))
    names = draw.sample(sorted(EDITS), draw.randint(0, 3))
    if "add a group" in names and "unfreeze" in names:
        names.remove("unfreeze")
    config = training_code.job(
        python("Composed", parts=parts),
        training_code.python("classes", rows=20, validation=12),
        epochs=3,
        batch_size=8,
        optimizer=draw.choice(OPTIMIZERS),
        listeners=[edit(name) for name in names],
        checkpoints={"every_iterations": 1},
    )
    if draw.random() < 0.25:
        config["loss"] = python("Tempered")
        names.append("a loss with parameters")
    return config, {*parts, *names}, draw


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_job_equals_the_plain_loop_also_across_a_restart(run, seed, way):
    config, made_of, draw = compose(seed)
    result = run(config, way)
    if way == "fsdp" and made_of & BEYOND_FSDP and isinstance(result.outcomes[0], Failed):
        assert result.failure.message.startswith("sharding: fsdp cannot"), result.failure
        return

    plain, validation_losses = train_as_a_script(config)
    assert_matches(result, plain, 1e-4)
    scores = result.values("loss", "training_validation")
    assert scores == pytest.approx(validation_losses, abs=1e-4)

    checkpoint = draw.choice(result.checkpoints[:-1])
    resumed = run(config, way, resume_from=checkpoint).finished()
    assert resumed.curve() == pytest.approx(result.curve()[checkpoint.iteration + 1 :], abs=1e-6)
    # A restart gives a weight its factory's layout again, which changes the rounding.
    tolerance = 1e-6 if "new layout" in made_of else 0
    torch.testing.assert_close(resumed.weights, result.weights, atol=tolerance, rtol=0)
