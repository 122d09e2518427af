"""Torch hooks and replaced code are back after a restart, or the job fails and names them."""

import pytest
import torch
from torch import nn

from tests.support import stateful_code
from tests.support.awkward_code import edits, train_as_a_script
from tests.support.plain_training import assert_matches
from tests.support.training_code import job, python
from trainshed.training.code_edits import CodeEdits
from trainshed.training.modules import JobModules
from trainshed_core.errors import JobError

HALVE = "model[0].weight.register_hook(lambda grad: grad / 2)"


def nothing(*_):
    return None


def built():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model.handle = model.register_forward_hook(nothing)
    optimizer = torch.optim.SGD(model.parameters())
    return model, optimizer, CodeEdits(JobModules(model), {"main": optimizer})


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m, o: m[0].register_forward_hook(nothing), 'the forward hooks of "0"'),
        (lambda m, o: m[1].register_forward_pre_hook(nothing), 'the forward pre hooks of "1"'),
        (lambda m, o: m[0].register_full_backward_hook(nothing), 'the backward hooks of "0"'),
        (lambda m, o: m[0].bias.register_hook(nothing), 'the backward hooks of "0.bias"'),
        (lambda m, o: m[0].bias.register_post_accumulate_grad_hook(nothing), "post accumulate"),
        (lambda m, o: o.register_step_post_hook(nothing), 'hooks of the optimizer "main"'),
        (lambda m, o: m.handle.remove(), "the forward hooks of the model"),
        (lambda m, o: setattr(m[1], "forward", torch.tanh), 'the function forward of "1"'),
        (lambda m, o: setattr(m, "1", nn.Tanh()), 'the class of "1"'),
    ],
)
def test_each_kind_of_edit_is_missed_until_it_is_made_again(edit, words):
    *first, before = built()
    edit(*first)
    *second, after = built()
    after.load_state_dict(before.state_dict())
    assert after.state_dict() == before.state_dict(), "a second restart must miss it too"
    with pytest.raises(JobError, match=words):
        after.expect_all_back()
    edit(*second)
    after.expect_all_back()


def test_hooks_for_all_modules_count_and_what_was_undone_does_not():
    model, _, seen = built()
    with nn.modules.module.register_module_forward_hook(nothing):
        assert seen.state_dict() == {"the global forward hooks of torch": 1}
    model[0].register_forward_hook(nothing).remove()
    model[0].forward = model[0].forward
    assert seen.state_dict() == {}


def test_a_restart_fails_without_a_hook_and_is_exact_with_on_resume(run):
    register = edits("on_epoch_start", f"if at.epoch == 1: {HALVE}")
    again = edits("on_resume", f"if at.iteration > 4: {HALVE}; torch.rand(1)")
    config = job(listeners=[register, again], checkpoints={"every_iterations": 3})
    result = run(config, "gloo")
    assert_matches(result, train_as_a_script(config)[0])
    before, after = (saved for saved in result.checkpoints if saved.iteration in (2, 5))
    for checkpoint in (before, after):
        resumed = run(config, "gloo", resume_from=checkpoint).finished()
        torch.testing.assert_close(resumed.weights, result.weights, atol=0, rtol=0)

    forgetful = config | {"listeners": [register, python("Listener")]}
    lost = run(forgetful, resume_from=after)
    assert 'the backward hooks of "0.weight"' in lost.failure.message
    assert (lost.failure.retry, lost.checkpoints, lost.curve()) == (False, [], [])


def test_a_hook_of_the_trial_validation_batch_is_not_registered_twice(run):
    config = job({"type": "python", "factory": f"{stateful_code.__name__}:HooksItself"})
    assert_matches(run(config), train_as_a_script(config)[0])
