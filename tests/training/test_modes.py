"""Which modules train, and what the trial validation batch leaves behind."""

import pytest
import torch
from torch import nn

from tests.support import components
from tests.support.awkward_code import edits
from tests.support.training_code import job, python
from trainshed.training.modes import in_eval_mode, prepare_for_training
from trainshed.training.modules import JobModules


def block():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())


@pytest.mark.parametrize(
    ("factory", "kept"),
    [
        ("model.eval()", []),
        ("model.body.eval()", []),
        ("model.body.requires_grad_(False)", []),
        ("model.body.eval().requires_grad_(False)", ["body"]),
        ("model.eval().body.requires_grad_(False)", ["body"]),
        ("model.body[1].eval(); model.head[2].eval()", ["body.1", "head.2"]),
        ("model.eval().body.requires_grad_(False); model.peft_config = {}", []),
    ],
)
def test_frozen_parts_and_single_layers_stay_in_eval_mode(factory, kept):
    model = nn.ModuleDict({"body": block(), "head": block()})
    exec(factory)
    assert prepare_for_training(model, components.job()) == kept
    inside = [
        name for part in kept for name, _ in model.get_submodule(part).named_modules(None, part)
    ]
    assert in_eval_mode(model) == inside


@pytest.mark.parametrize(
    ("hook", "statement", "expected"),
    [
        ("on_epoch_end", "model.eval()", [1] * 8),
        ("on_train_start", "model.eval()", [1] * 8),
        ("on_validation_end", "model.eval()", [1] * 8),
        ("on_train_start", "model[4].eval()", [0] * 8),
        ("on_epoch_start", "model[4].train(at.epoch > 0)", [0] * 4 + [1] * 4),
        ("on_epoch_start", "if at.epoch == 0: model[4].eval()", [0] * 4 + [1] * 4),
    ],
)
def test_what_a_hook_does_to_modes_lasts_through_validations_and_restarts(
    run, hook, statement, expected
):
    watch = edits("on_batch_start", "run.log('training', model[4].training)")
    config = job(
        listeners=[edits(hook, statement), watch],
        validation={"every_iterations": 3},
        checkpoints={"every_iterations": 1},
    )
    result = run(config).finished()
    assert result.values("training") == expected
    assert run(config, resume_from=result.checkpoints[2]).values("training") == expected[3:]


def test_a_listener_may_keep_dropout_on_in_validation(run):
    config = job(python("mlp", dropout=0.9), iterations=1)
    noisy = config | {"listeners": [edits("on_validation_start", "model[4].train()")]}
    losses = [run(each).values("loss", "training_validation") for each in (config, noisy)]
    assert losses[0] != losses[1]


class Scribbles(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 2, max_norm=0.01)
        self.register_buffer("range", torch.zeros(0))
        self.seen, self.started = [], False

    def forward(self, x):
        self.range.resize_(2).fill_(1)
        self.seen.append(x)
        self.started, self.cache = True, x
        self.register_buffer("late", x)
        return self.table(x)


def test_a_trial_leaves_no_trace():
    model = Scribbles()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with JobModules(model).untouched(), torch.no_grad():
        model.eval()(torch.arange(3))
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
    assert (model.seen, model.started, hasattr(model, "cache")) == ([], False, False)
    assert model.training
