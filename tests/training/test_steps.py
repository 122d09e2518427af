"""Jobs with a `step` of their own."""

import pytest
import torch
from torch import nn

from tests.support import step_code, training_code
from tests.support.awkward_code import edits
from tests.support.plain_training import assert_matches, train_plainly
from tests.support.step_code import python
from trainshed_core.config import JobConfig
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.validation import validate

V = "training_validation"
USUAL = "run.optimize('optimizer', functional.cross_entropy(model(x), y))"
FALLING = {"type": "linear", "base": 0.01, "slope": -0.001}


def gan(**more):
    return {
        "model": python("networks"),
        "data": training_code.python("classes") | {"shuffle": False},
        "step": python("Gan"),
        "optimizers": {
            "d": {"type": "adam", "parameters": ["D.*"], "learning_rate": FALLING, "eps": 1e-4},
            "g": {"type": "sgd", "parameters": ["G.*"], "learning_rate": 0.1, "clip_norm": 0.05},
        },
        "epochs": 2,
        "batch_size": 16,
        "checkpoints": {"every_iterations": 3},
    } | more


def does(statement, kind="Does", **more):
    return training_code.job(step=python(kind, statement=statement), **more)


def plain_gan(autocast=False):
    torch.manual_seed(0)
    model = step_code.networks()
    D, G = model["D"], model["G"]
    optimizers = torch.optim.Adam(D.parameters(), eps=1e-4), torch.optim.SGD(G.parameters(), 0.1)
    losses = {"d": [], "g": []}
    for step, real in enumerate(training_code.classes()["train"].tensors[0].split(16) * 2):
        optimizers[0].param_groups[0]["lr"] = 0.01 - 0.001 * step
        with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
            fake = G(real.flip(1) + 0.01 * step)
            loss = step_code.critic_loss(D, real, fake)
        for name, optimizer in zip("dg", optimizers, strict=True):
            if name == "g":
                with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
                    loss = step_code.generator_loss(D, fake)
            optimizer.zero_grad()
            loss.backward()
            if name == "g":
                nn.utils.clip_grad_norm_(G.parameters(), 0.05)
            optimizer.step()
            losses[name].append(loss.item())
    return model, losses


@pytest.mark.parametrize("way", ["one", "shared", "three", "nodes"])
def test_two_optimizers_equal_plain_pytorch_also_where_a_rank_has_no_rows(run, way):
    result, (model, losses) = run(gan(), way).finished(), plain_gan()
    torch.testing.assert_close(result.weights, dict(model.state_dict()), atol=1e-5, rtol=0)
    for series, name in (("loss", "d"), ("loss/d", "d"), ("loss/g", "g")):
        assert result.curve(series) == pytest.approx(losses[name], abs=1e-5)
    assert result.values("learning_rate/d") == pytest.approx([0.01 - 0.001 * i for i in range(8)])
    assert sum(result.values("rows")) == 2 * 49
    realness = model["D"](training_code.classes()["validation"].tensors[0]).mean().item()
    assert result.checkpoints[-1].parts[0].metrics == pytest.approx(
        {"realness": realness, "rows": 1}, abs=1e-5
    )


def test_the_second_loss_sees_the_first_optimizers_step_in_mixed_precision(run):
    result, (model, losses) = run(gan(precision="bf16")).finished(), plain_gan(autocast=True)
    assert result.curve("loss/g") == pytest.approx(losses["g"], abs=1e-4)
    torch.testing.assert_close(result.weights, dict(model.state_dict()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_with_random_draws_resumes_bit_for_bit(run, precision):
    config = gan(step=python("Gan", noise=True), precision=precision, ema={"decay": 0.5})
    unbroken = run(config, "shared").finished()
    resumed = run(config, "shared", resume_from=unbroken.checkpoints[0]).finished()
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)
    assert resumed.curve("loss/g") == unbroken.curve("loss/g")[3:]


def test_a_steps_own_state_survives_a_restart_on_other_devices(run):
    first = run(gan()).finished()
    resumed = run(gan(), "shared", resume_from=first.checkpoints[0]).finished()
    torch.testing.assert_close(resumed.weights, first.weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["Does", "ValidatesWithLogits"])
def test_a_step_is_scored_by_the_jobs_evaluators(run, kind):
    evaluators = [{"type": "accuracy"}]
    result = run(does(USUAL, kind, evaluators=evaluators), "shared")
    assert_matches(result, train_plainly(training_code.job()))
    usual = run(training_code.job(evaluators=evaluators)).finished()
    for name in ("loss", "accuracy"):
        assert result.values(name, V) == pytest.approx(usual.values(name, V), abs=1e-5)


def test_a_loss_is_weighted_by_what_it_is_a_mean_over(run):
    statement = (
        "loss = functional.cross_entropy(model(x).flatten(0, 1), y.flatten())\n"
        "run.optimize('optimizer', loss, weight=(y >= 0).sum())"
    )
    model, data = training_code.python("Tagger"), training_code.python("tokens", rows=50)
    config = does(statement, model=model, data=data)
    assert_matches(run(config, "three"), train_plainly(config))


def test_lbfgs_on_two_devices_equals_one(run):
    search = {"line_search_fn": "strong_wolfe", "max_iter": 4}
    optimizer = {"type": "python", "factory": "torch.optim:LBFGS", "args": search}
    closure = "run.optimize('optimizer', lambda: functional.cross_entropy(model(x), y))"
    keys = {"model": python("classifier"), "optimizer": optimizer, "batch_size": 49}
    one, two = (run(does(closure, **keys), way).finished() for way in ("one", "shared"))
    torch.testing.assert_close(two.weights, one.weights, atol=1e-4, rtol=0)
    assert one.curve()[1] < 0.7 * one.curve()[0]
    assert "pass a function" in run(does(USUAL, **keys)).failure.message


def test_a_job_without_data_runs_its_iterations(run):
    statement = (
        "assert batch is None; run.optimize('optimizer', (model.bias - run.rank).square().sum())"
    )
    config = {
        "model": python("classifier"),
        "step": python("Does", statement=statement),
        "optimizer": {"type": "sgd", "learning_rate": 0.25},
        "iterations": 30,
        "checkpoints": {"every_iterations": 10},
    }
    result = run(config, "shared").finished()
    assert result.weights["bias"].tolist() == pytest.approx([0.5] * 3)
    resumed = run(config, "shared", resume_from=result.checkpoints[0]).finished()
    assert resumed.curve() == result.curve()[10:]


@pytest.mark.parametrize("way", ["shared", "gloo"])
@pytest.mark.parametrize(
    "statement",
    [
        "run.optimize('dg'[run.rank], model['DG'[run.rank]](x).mean())",
        "if run.rank == 0: run.optimize('d', model['D'](x).mean())",
    ],
)
def test_ranks_that_take_different_branches_get_an_error(run, way, statement):
    data = training_code.python("classes", validation=0)
    failure = run(gan(step=python("Does", statement=statement), data=data), way).failure
    assert 'different branches: rank 0 is at run.optimize("d")' in failure.message
    assert not failure.retry


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (
            gan(optimizers={"d": {"type": "sgd", "parameters": ["d.*"]}}),
            'parameters: "d.*" matches',
        ),
        (gan(optimizers={"critic": {"type": "sgd"}}), "the job's optimizers are critic"),
        (gan(step=python("Does", statement="")), "give the step a validation_step"),
        (gan(step=python("networks")), "subclass of trainshed.Step"),
        (does("run.optimize('optimizer', model(x))"), "the loss has shape [16, 3]"),
        (does("run.optimize('optimizer', model(x).mean().detach())"), "has no gradient"),
        (training_code.job(listeners=[edits("on_batch_end", "run.optimize('a', 1)")]), "only the"),
    ],
)
def test_a_faulty_step_is_explained(run, config, words):
    assert words in run(config).failure.message


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"step": None}, "optimizers"),
        ({"optimizer": {"type": "sgd"}}, "optimizers"),
        ({"micro_batch_size": 4}, "micro_batch_size"),
        ({"sharding": "fsdp"}, "sharding"),
        ({"data": None}, "epochs"),
    ],
)
def test_what_a_step_cannot_do_is_refused_at_submission(changes, field):
    with pytest.raises(ConfigError) as refusal:
        validate(JobConfig, gan(**changes))
    assert [problem.field for problem in refusal.value.problems] == [field]


def test_networks_that_are_frozen_between_their_turns_are_joined(run):
    config = gan(sync={"every_iterations": 2})
    turns = run(config | {"step": python("TakesTurns")}, "shared").finished()
    torch.testing.assert_close(turns.weights, run(config, "shared").finished().weights)


def test_a_teacher_that_follows_its_student_is_joined_by_the_mean(run):
    statement = (
        "run.optimize('optimizer', functional.cross_entropy(model.student(x), y))\n"
        "model.teacher.bias.copy_(model.student.bias.detach())"
    )
    sync = {"every_iterations": 2, "outer_learning_rate": 1, "outer_momentum": 0}
    data = training_code.python("classes", validation=0)
    config = does(statement, model=python("student_and_teacher"), data=data, sync=sync)
    weights = run(config, "shared").finished().weights
    torch.testing.assert_close(weights["teacher.bias"], weights["student.bias"])


def test_a_graph_whose_weights_have_been_updated_is_refused_as_in_a_script(run):
    statement = (
        "loss = functional.cross_entropy(model(x), y)\n"
        "run.optimize('optimizer', loss, retain_graph=True)\n"
        "run.optimize('optimizer', loss)"
    )
    assert "modified by an inplace operation" in run(does(statement)).failure.message
