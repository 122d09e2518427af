"""A checkpoint's scores are those of the weights that it delivers."""

import pytest
import torch
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.support import awkward_code, training_code
from tests.support.awkward_code import edits
from tests.support.plain_training import train_plainly
from tests.support.training_code import job
from trainshed_core.protocol import Suspend

V = "training_validation"


def loss_of(weights):
    model = training_code.mlp()
    model.load_state_dict(weights)
    x, y = training_code.classes()["validation"].tensors
    return functional.cross_entropy(model(x), y).item()


def assert_scores_are_of_the_weights(result):
    scored = [saved for saved in result.checkpoints if saved.parts[0].metrics]
    assert scored[-1] is result.checkpoints[-1]
    for saved in scored:
        assert saved.parts[0].metrics["loss"] == pytest.approx(loss_of(saved.weights), abs=1e-5)


@pytest.mark.parametrize("way", ["one", "shared", "fsdp"])
def test_validation_and_the_model_use_the_moving_average(run, way):
    config = job(ema={"decay": 0.7}, checkpoints={"every_iterations": 1})
    average = AveragedModel(training_code.mlp(), multi_avg_fn=get_ema_multi_avg_fn(0.7))
    plain = train_plainly(config, after_step=average.update_parameters)
    result = run(config, way).finished()
    assert result.curve() == pytest.approx(plain.losses, abs=1e-5)
    torch.testing.assert_close(result.weights, dict(average.module.state_dict()))
    assert_scores_are_of_the_weights(result)
    for checkpoint in (result.checkpoints[1], result.checkpoints[3]):
        resumed = run(config, way, resume_from=checkpoint).finished()
        torch.testing.assert_close(resumed.weights, result.weights, atol=0, rtol=0)


def test_a_listener_can_look_at_the_average(run):
    look = "with run.averaged_weights(): run.log('bias', model[6].bias[0])"
    result = run(job(ema={"decay": 0.7}, listeners=[edits("on_train_end", look)])).finished()
    assert result.values("bias") == [result.weights["6.bias"][0].item()]


@pytest.mark.parametrize("way", ["one", "shared"])
def test_weights_that_a_listener_swaps_in_for_validation_are_delivered(run, way):
    config = job(
        listeners=[awkward_code.python("SwapsForValidation")], validation={"batch_size": 1}
    )
    plain, result = train_plainly(config), run(config, way).finished()
    assert result.curve() == pytest.approx(plain.losses, abs=1e-5)
    halved = {name: tensor / 2 for name, tensor in plain.model.state_dict().items()}
    torch.testing.assert_close(result.weights, halved)
    assert_scores_are_of_the_weights(result)
    # The suspends come around the last validation, which is long enough to be given up.
    for poll in range(21, 26):
        first = run(config, way, commands={poll: Suspend()})
        resumed = run(config, way, resume_from=first.checkpoints[-1]).finished()
        last = (first.checkpoints + resumed.checkpoints)[-1]
        torch.testing.assert_close(last.weights, result.weights, atol=0, rtol=0)


@pytest.mark.parametrize("hook", ["on_validation_end", "on_epoch_end", "on_train_end"])
def test_weights_that_are_changed_after_a_validation_are_not_given_its_scores(run, hook):
    config = job(listeners=[edits(hook, "model[6].weight.data[:, ::2] = 0")], epochs=3)
    result = run(config).finished()
    assert not result.weights["6.weight"][:, ::2].any()
    assert_scores_are_of_the_weights(result)
    resumed = run(config, resume_from=result.checkpoints[0]).finished()
    torch.testing.assert_close(resumed.weights, result.weights, atol=0, rtol=0)


@pytest.mark.parametrize(("factor", "is_better"), [(-1, False), (1.05, True)])
def test_weights_that_are_edited_at_the_end_are_the_best_only_if_they_score_best(
    run, factor, is_better
):
    edit = edits("on_train_end", f"for p in model[6].parameters(): p.data *= {factor}")
    optimizer = {"type": "sgd", "learning_rate": 0.02}
    config = job(listeners=[edit], optimizer=optimizer, checkpoints={"best": {"metric": "loss"}})
    result = run(config).finished()
    best = [saved for saved in result.checkpoints if saved.parts[0].best][-1]
    losses = [*result.values("loss", V), loss_of(result.weights)]
    assert loss_of(best.weights) == pytest.approx(min(losses), abs=1e-6)
    assert (best is result.checkpoints[-1]) == is_better
