import pytest

from tests.support.training_code import job, python


@pytest.mark.parametrize("way", ["one", "shared"])
def test_batch_norm_on_a_last_row_fails_for_good_and_names_the_remedy(run, way):
    failure = run(job(python("mlp", norm=True)), way).failure
    assert (failure.retry, failure.at.iteration) == (False, 3)
    assert "data.drop_last" in failure.message


def test_the_schedule_and_the_total_count_whole_batches_only(run):
    config = job(python("mlp", norm=True), python("classes") | {"drop_last": True})
    config["optimizer"] |= {"learning_rate": {"type": "cosine", "base": 0.1}}
    result = run(config).finished()
    assert [(e.at.epoch, e.weight) for e in result.events("loss")] == [(0, 16)] * 3 + [(1, 16)] * 3
    assert [e.weight for e in result.events("loss", "training_validation")] == [21, 21]
    even = config | {"data": python("classes", rows=48)}
    assert result.values("learning_rate") == run(even).values("learning_rate")
