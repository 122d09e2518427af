"""Jobs that start from another job's checkpoint."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support import training_code
from tests.support.plain_training import assert_matches, cross_entropy, sgd, train_plainly
from tests.support.ranks import run_ranks
from tests.support.training_code import job, python
from trainshed_core.protocol import Progress, Suspend, Suspended

FORK = {"job": "parent"}
FINE_TUNE = {"job": "parent", "weights_only": True}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    config = job(checkpoints={"every_iterations": 2})
    return run_ranks(config, tmp_path_factory.mktemp("parent"), 2).finished()


def model_of(checkpoint):
    model = training_code.mlp()
    model.load_state_dict(checkpoint.weights)
    return model


def test_a_fork_goes_on_with_its_own_rate_and_its_parents_momentum(run, parent):
    config = job(init_from=FORK)
    config["optimizer"] |= {"learning_rate": 0.02, "weight_decay": 0}
    result = run(config, init_from=parent.checkpoints[0])

    def change(model, optimizer, iteration):
        if iteration == 2:
            optimizer.param_groups[0].update(lr=0.02, weight_decay=0)

    plain = train_plainly(config, before_step=change)
    assert_matches(result, plain._replace(losses=plain.losses[2:]))
    assert result.events("loss")[0].at.iteration == 2


def test_a_fork_may_change_the_optimizer_and_the_batch_size(run, parent):
    adam = {"type": "adam", "learning_rate": 0.01, "eps": 1e-4}
    config = job(init_from=FORK, optimizer=adam, batch_size=6, epochs=1)
    result = run(config, "shared", init_from=parent.checkpoints[0]).finished()

    model = model_of(parent.checkpoints[0])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)
    x, y = training_code.classes()["train"][32:]
    for inputs, target in zip(x.split(6), y.split(6), strict=True):
        optimizer.zero_grad()
        cross_entropy(model, inputs, target).backward()
        optimizer.step()
    torch.testing.assert_close(result.weights, dict(model.state_dict()), atol=1e-5, rtol=0)
    assert result.of(Progress)[-1].total_iterations == 5


def test_a_fork_with_nothing_left_to_do_says_so(run, parent):
    failure = run(job(init_from=FORK), init_from=parent.checkpoints[-1]).failure
    assert "Raise `epochs`" in failure.message
    assert not failure.retry


def test_weights_only_starts_at_0_with_a_new_optimizer(run, parent):
    def start_from_parent(parameters):
        parameters = list(parameters)
        for mine, theirs in zip(parameters, model_of(parent).parameters(), strict=True):
            mine.data.copy_(theirs)
        return sgd(parameters)

    result = run(job(init_from=FINE_TUNE), init_from=parent.checkpoints[-1])
    assert_matches(result, train_plainly(job(), optimizer=start_from_parent))
    assert result.events("loss")[0].at.iteration == 0


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (python("mlp", width=8), '"0.weight" has shape [96, 12] in the checkpoint and [8, 12]'),
        (python("Branching"), "of another model"),
    ],
)
def test_weights_of_another_model_are_refused(run, parent, model, words):
    failure = run(job(model, init_from=FINE_TUNE), init_from=parent.checkpoints[-1]).failure
    assert words in failure.message


def test_fine_tuning_may_add_layers(run, parent):
    config = job(python("mlp", norm=True), init_from=FINE_TUNE, trainable=["1.*"], iterations=1)
    weights = run(config, init_from=parent.checkpoints[-1]).finished().weights
    assert torch.equal(weights["3.weight"], parent.weights["3.weight"])
    assert "1.weight" in weights


def test_evaluation_scores_the_validation_rows(run, parent):
    config = job(operation="evaluation", init_from=FORK, evaluators=[{"type": "accuracy"}])
    result = run(config, "shared", init_from=parent.checkpoints[-1]).finished()
    x, y = training_code.classes()["validation"].tensors
    logits = model_of(parent)(x).detach()
    assert result.values("loss", "evaluation") == [
        pytest.approx(functional.cross_entropy(logits, y).item())
    ]
    assert result.values("accuracy", "evaluation") == [
        pytest.approx((logits.argmax(1) == y).float().mean().item())
    ]
    assert not result.checkpoints


@pytest.fixture
def inference(tmp_path):
    x = torch.randn(203, training_code.FEATURES, generator=torch.Generator().manual_seed(5))
    np.savez(tmp_path / "rows.npz", x=x.numpy())
    config = job(operation="inference", init_from=FORK, batch_size=5, micro_batch_size=1)
    return x, config | {"data": {"type": "npz", "predict": str(tmp_path / "rows.npz")}}


def test_inference_keeps_the_rows_in_order_over_ranks(run, parent, inference):
    x, config = inference
    result = run(config, "three", init_from=parent.checkpoints[-1]).finished()
    table = np.loadtxt(result.folder / "artifacts/predictions.csv", delimiter=",", skiprows=1)
    expected = model_of(parent)(x).softmax(1).detach().numpy()
    np.testing.assert_allclose(table[:, 1:], expected, atol=1e-5)


def test_inference_can_be_suspended(run, parent, inference):
    result = run(inference[1], "shared", init_from=parent.checkpoints[-1], commands={1: Suspend()})
    assert result.outcomes == [Suspended()] * 2


def test_fine_tuning_on_more_classes_keeps_all_but_the_last_layer(run, tmp_path):
    def on(kinds, **more):
        table = tmp_path / f"{kinds}.csv"
        rows = (f"{i / 2},{kinds[i % len(kinds)]}\n" for i in range(12))
        table.write_text("size,kind\n" + "".join(rows))
        return job(
            {"type": "mlp"}, {"type": "table", "train": str(table), "target": "kind"}, **more
        )

    parent = run(on("ab")).finished()
    config = on("abc", init_from={"job": "j", "weights_only": True}, trainable=["layers.1.*"])
    weights = run(config, "shared", init_from=parent.checkpoints[-1]).finished().weights
    assert torch.equal(weights["layers.0.weight"], parent.weights["layers.0.weight"])
    assert weights["layers.1.weight"].shape == (3, 128)
