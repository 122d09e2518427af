import pytest

from trainshed_client.cli.plot import MARGIN, plot
from trainshed_core.schemas.history import History


def curve(means, highs=None, bucket=1):
    return History(
        name="loss",
        operation="training",
        rank=None,
        bucket=bucket,
        iteration=[index * bucket for index in range(len(means))],
        time=[""] * len(means),
        mean=means,
        min=means,
        max=highs or means,
        nonfinite=[mean is None for mean in means],
    )


def rows(history, log=False):
    return plot({"loss": history}, 60, 5, log).plain.splitlines()


def test_a_falling_line_runs_from_top_left_to_bottom_right():
    lines = rows(curve([4, 3, 2, 1, 0]))[:5]
    assert [line.split()[0] for line in lines] == ["4", "3", "2", "1", "0"]
    starts = [len(line[MARGIN:]) - len(line[MARGIN:].lstrip()) for line in lines]
    assert starts[0] == 0
    assert starts == sorted(set(starts))
    assert len(lines[-1]) == 59


def test_a_log_scale_has_even_ratios():
    labels = [line.split()[0] for line in rows(curve([100, 0, 0.01]), log=True)[:5]]
    assert labels == ["100", "10", "1", "0.1", "0.01"]


def test_a_spike_inside_a_bucket_and_a_nan_both_show():
    lines = rows(curve([1, 1, 1, None], [1, 50, 1, None], bucket=100))
    label, _, spike, nan = lines[0].split()
    assert (label, len(spike), nan) == ("50", 1, "!")
    assert lines[-1].endswith("not finite at 1 iteration")


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("means", [[], [None], [1], [2, 2], [-1.7e308, 1.7e308], [5e-324, 0]])
def test_odd_curves_fit_the_width(means, log):
    assert 0 < max(map(len, rows(curve(means), log))) <= 60
