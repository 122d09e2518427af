"""Ranks that drift apart, or go different ways."""

import pytest

from tests.support.awkward_code import edits
from tests.support.training_code import job, python


@pytest.mark.parametrize("way", ["shared", "gloo"])
@pytest.mark.parametrize("data", [python("classes"), python("classes", validation=0)])
def test_a_weight_that_one_rank_changes_fails_the_job_by_name(run, way, data):
    noise = edits("on_batch_end", "model[3].bias.data += 0.01 * torch.randn(96)")
    result = run(job(data=data, listeners=[noise]), way)
    assert '"3.bias" differs between rank 0 and rank 1' in result.failure.message
    assert not result.failure.retry
    assert not result.checkpoints


def test_a_difference_of_rounding_is_removed(run):
    nudge = edits("on_batch_end", "model[3].bias.data *= 1 + 2e-7 * at.rank")
    show = edits("on_validation_end", "run.log('sum', model[3].bias.double().abs().sum())")
    result = run(job(listeners=[nudge, show], epochs=1), "shared").finished()
    first, second = result.values("sum", "training_validation")
    assert first == second


@pytest.mark.parametrize("way", ["shared", "gloo"])
@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("run.sum_over_ranks(torch.ones(5))", "rank 1 is at run.sum_over_ranks"),
        ("run.scale_learning_rate(0.5)", "rank 1 is at run.scale_learning_rate"),
        ("model.add_module('7', nn.PReLU())", "having changed which parameters are trained"),
        ("run.fail('no good')", "no good"),
    ],
)
def test_what_only_one_rank_does_is_an_error_and_no_hang(run, way, statement, words):
    listener = edits("on_batch_end", f"if at.rank == 1: {statement}")
    assert words in run(job(listeners=[listener]), way).failure.message
