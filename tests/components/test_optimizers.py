import copy

import pytest
import torch
from torch import nn

from tests.support.components import job, python, randn
from trainshed.components.networks import Mlp
from trainshed.components.optimizers import plan_optimizers
from trainshed_core.errors import JobError

TORCH = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}


def create(optimizer, model):
    parameters = dict(model.named_parameters())
    [plan] = plan_optimizers(job(optimizer=optimizer), parameters, 10).values()
    tensors = [{name: parameters[name] for name in group.names} for group in plan.groups]
    return plan, plan.create(tensors, list(plan.groups), True)


def assert_same_steps(model, optimizer, make_reference, loss_of):
    reference = copy.deepcopy(model)
    for each, stepper in [(model, optimizer), (reference, make_reference(reference.parameters()))]:
        for step in range(4):
            stepper.zero_grad()
            loss_of(each, step).backward()
            stepper.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *((kind, {}) for kind in ("sgd", "adam", "adamw", "rmsprop", "adagrad", "adadelta")),
        ("sgd", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "maximize": True}),
        ("adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.1, "amsgrad": True}),
        ("adam", {"lr": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": True}),
        ("adamw", {"lr": 0.1, "weight_decay": 0.5}),
        ("rmsprop", {"alpha": 0.5, "momentum": 0.5, "centered": True, "eps": 0.1}),
        ("adagrad", {"lr": 0.1, "lr_decay": 0.5, "initial_accumulator_value": 1.0}),
        ("adadelta", {"rho": 0.5, "eps": 0.01, "weight_decay": 0.1}),
    ],
)
def test_an_optimizer_steps_as_torchs_does(kind, arguments):
    torch.manual_seed(0)
    model = Mlp(3, 2, [4], "tanh")
    plan, optimizer = create({"type": kind, **arguments}, model)
    assert plan.built_in
    assert_same_steps(
        model,
        optimizer,
        lambda parameters: TORCH[kind](parameters, **arguments),
        lambda model, step: model(randn(5, 3, seed=step)).square().sum(),
    )


def test_momentum_copes_with_a_parameter_that_is_first_used_late():
    model = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    _, optimizer = create({"type": "sgd", "learning_rate": 0.1, "momentum": 0.9}, model)
    assert_same_steps(
        model,
        optimizer,
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        lambda model, step: sum(layer(randn(3, 2)).sum() for layer in model[: step + 1]),
    )


def test_the_default_is_fused_adam():
    plan, optimizer = create(None, nn.Linear(2, 2))
    assert type(optimizer) is torch.optim.Adam
    assert optimizer.defaults["fused"]
    assert [(group.series, group.learning_rate(0)) for group in plan.groups] == [
        ("learning_rate", 1e-3)
    ]


def test_groups_split_by_rate_and_by_decay():
    model = Mlp(2, 2, [2])
    rate = {"type": "fixed_per_var", "default": 1, "values": {"layers.0.*": 2}}
    decay = {"type": "fixed_per_var", "default": 0.5, "values": {"*.bias": 0}}
    plan, optimizer = create({"type": "sgd", "learning_rate": rate, "weight_decay": decay}, model)
    assert [
        (group.names, group.series, made["lr"], made["weight_decay"])
        for group, made in zip(plan.groups, optimizer.param_groups, strict=True)
    ] == [
        (("layers.1.weight",), "learning_rate", 1, 0.5),
        (("layers.1.bias",), "learning_rate", 1, 0),
        (("layers.0.weight",), "learning_rate/layers.0.*", 2, 0.5),
        (("layers.0.bias",), "learning_rate/layers.0.*", 2, 0),
    ]


@pytest.mark.parametrize(("keys", "rate"), [({}, 0.25), ({"learning_rate": 0.5}, 0.5)])
def test_a_python_optimizer_keeps_its_rate_unless_the_config_gives_one(keys, rate):
    config = {"type": "python", "factory": "torch.optim:NAdam", "args": {"lr": 0.25}, **keys}
    plan, optimizer = create(config | {"clip_norm": 2}, nn.Linear(2, 2))
    assert optimizer.param_groups[0]["lr"] == rate
    assert (plan.groups[0].learning_rate is None) == (not keys)
    assert (plan.built_in, plan.clip_norm) == (False, 2)


def test_a_factory_must_return_an_optimizer():
    with pytest.raises(JobError, match=r"optimizer: .* returned a list"):
        create(python(lambda groups: groups), nn.Linear(2, 2))


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(JobError, match="nothing to train"):
        create(None, nn.ReLU())
