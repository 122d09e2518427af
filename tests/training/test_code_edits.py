"""Torch hooks and replaced code are back after a restart, or the job fails and names them."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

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
        after.expect_back()
    edit(*second)
    after.expect_back()


def test_hooks_for_all_modules_count_and_what_was_undone_does_not():
    model, _, seen = built()
    with nn.modules.module.register_module_forward_hook(nothing):
        assert seen.state_dict()["edits"] == {"the global forward hooks of torch": 1}
    model[0].register_forward_hook(nothing).remove()
    model[0].forward = model[0].forward
    model.handle.remove()
    model.register_forward_hook(nothing)
    assert seen.state_dict()["edits"] == {}


def test_compiling_and_gradient_checkpointing_do_not_count():
    model, _, seen = built()
    model.compile(backend="eager")
    model[0].recompute = partial(checkpoint, use_reentrant=False)
    assert seen.state_dict()["edits"] == {}


def test_a_wrapper_may_keep_a_method_of_what_it_wraps():
    class Wrapper(nn.ModuleDict):
        def __getattr__(self, name):
            return self["inner"].append if name == "append" else super().__getattr__(name)

    model = Wrapper({"inner": nn.Sequential()})
    seen = CodeEdits(JobModules(model), {})
    model.append = model["inner"].append  # As PEFT's generate leaves it.
    assert seen.state_dict()["edits"] == {}
    model.append = model["inner"].extend
    assert seen.state_dict()["edits"] == {"the function append of the model": 1}


def test_what_a_validation_has_made_is_missed_only_by_the_next_one():
    first, _, before = built()
    with before.validating():
        first[0].register_forward_hook(nothing)
    second, _, after = built()
    after.load_state_dict(before.state_dict())
    after.expect_back()
    with pytest.raises(JobError, match='the forward hooks of "0"'), after.validating():
        pass
    with after.validating():
        second[0].register_forward_hook(nothing)


def test_a_restart_fails_without_a_hook_and_is_exact_with_on_resume(run):
    register = edits("on_epoch_start", f"if at.epoch == 1: {HALVE}")
    again = edits("on_resume", f"if at.iteration > 4: {HALVE}; torch.rand(1)")
    config = job(listeners=[register, again], checkpoints={"every_iterations": 3})
    result = run(config, "gloo")
    assert_matches(result, train_as_a_script(config)[0])
    before, after = (saved for saved in result.checkpoints if saved.iteration in (2, 5))
    for saved in (before, after):
        resumed = run(config, "gloo", resume_from=saved).finished()
        torch.testing.assert_close(resumed.weights, result.weights, atol=0, rtol=0)

    forgetful = config | {"listeners": [register, python("Listener")]}
    lost = run(forgetful, resume_from=after)
    assert 'the backward hooks of "0.weight"' in lost.failure.message
    assert (lost.failure.retry, lost.checkpoints, lost.curve()) == (False, [], [])


def test_a_hook_of_the_trial_validation_batch_is_not_registered_twice(run):
    config = job({"type": "python", "factory": f"{stateful_code.__name__}:HooksItself"})
    assert_matches(run(config), train_as_a_script(config)[0])
