import pytest
import torch
from pydantic import TypeAdapter
from torch.optim import lr_scheduler

from tests.support.components import python
from trainshed.components.trackers import build_tracks
from trainshed_core.config.trackers import TrackerConfig
from trainshed_core.errors import JobError

NAMES = ["body.0.weight", "body.0.bias", "body.1.weight", "head.weight", "head.bias"]


def schedules(tracker, length=None):
    tracks = build_tracks(TypeAdapter(TrackerConfig).validate_python(tracker), NAMES, length, "lr")
    assert sorted(name for track in tracks for name in track.names) == sorted(NAMES)
    return {name: track.schedule for track in tracks for name in track.names}


def values(tracker, count, length=None):
    return list(map(schedules(tracker, length)["head.bias"], range(count)))


def per_var(entries, default=1):
    return {"type": "fixed_per_var", "default": default, "values": entries}


def torch_values(make, count):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler, rates = make(optimizer), []
    for _ in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("tracker", "make"),
    [
        ({"type": "factor", "factor": 0.7, "every_iterations": 3}, ("StepLR", 3, 0.7)),
        ({"type": "factor", "factor": 0.9}, ("ExponentialLR", 0.9)),
        (
            {"type": "multi_factor", "factor": 0.3, "milestones": [9, 2, 9]},
            ("MultiStepLR", [2, 9, 9], 0.3),
        ),
        ({"type": "cosine", "final": 0.1, "iterations": 19}, ("CosineAnnealingLR", 19, 0.1)),
        ({"type": "polynomial", "iterations": 12, "power": 2}, ("PolynomialLR", 12, 2)),
        ({"type": "cyclical", "max": 2, "up_iterations": 4}, ("CyclicLR", 0.5, 2, 4)),
        (
            {"type": "cyclical", "max": 2, "up_iterations": 2, "down_iterations": 5}
            | {"mode": "triangular2"},
            ("CyclicLR", 0.5, 2, 2, 5, "triangular2"),
        ),
        (
            {"type": "cyclical", "max": 2, "up_iterations": 3, "mode": "exp_range", "gamma": 0.9},
            ("CyclicLR", 0.5, 2, 3, 3, "exp_range", 0.9),
        ),
    ],
)
def test_a_tracker_equals_torchs_scheduler(tracker, make):
    name, *arguments = make
    expected = torch_values(lambda o: getattr(lr_scheduler, name)(o, *arguments), 20)
    assert values({"base": 0.5, **tracker}, 20) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("tracker", "expected"),
    [
        (0.3, [0.3, 0.3]),
        ({"type": "fixed", "value": 0.3}, [0.3, 0.3]),
        ({"type": "factor", "base": 1, "factor": 0.5, "min": 0.2}, [1, 0.5, 0.25, 0.2, 0.2]),
        ({"type": "linear", "base": 1, "slope": -0.4}, [1, 0.6, 0.2, 0, 0]),
        ({"type": "linear", "base": 0, "slope": 1, "min": 0.5, "max": 2}, [0.5, 1, 2, 2]),
        ({"type": "cosine", "base": 3, "final": 1, "iterations": 2}, [3, 2, 1, 1, 1]),
        ({"type": "polynomial", "base": 3, "final": 1}, [3, 2.5, 2, 1.5, 1, 1]),
        ({"type": "warm_up", "iterations": 2, "begin": 1, "main": 2}, [1, 1.5, 2, 2]),
        ({"type": "warm_up", "iterations": 0, "main": 2}, [2, 2]),
        ({"type": "warm_up", "iterations": 2, "mode": "constant", "main": 2}, [0, 0, 2]),
        (
            {"type": "warm_up", "iterations": 2, "main": {"type": "cosine", "base": 2}},
            [0, 1, 2, 1, 0],
        ),
        ({"type": "warm_up", "iterations": 4, "main": {"type": "cosine", "base": 4}}, [0, 1, 2, 3]),
    ],
)
def test_a_tracker_follows_its_formula_in_a_job_of_four_iterations(tracker, expected):
    assert values(tracker, len(expected), length=4) == pytest.approx(expected)


def test_a_curve_of_unknown_length_is_refused():
    with pytest.raises(JobError, match=r"lr\.iterations: the job's length is not known"):
        schedules({"type": "cosine", "base": 1})


@pytest.mark.parametrize("order", [1, -1])
def test_an_exact_name_wins_and_then_the_longest_glob_whatever_the_key_order(order):
    entries = [("body.*", 2), ("body.0.*", 3), ("head.bias", 4), ("head.[bw]*[st]", 5)]
    found = schedules(per_var(dict(entries[::order])))
    assert [found[name](0) for name in NAMES] == [3, 3, 2, 5, 4]


def test_each_entry_warms_up_to_its_own_tracker():
    main = per_var({"body.*": {"type": "linear", "base": 4, "slope": -1}}, default=8)
    found = schedules({"type": "warm_up", "iterations": 2, "main": main})
    assert [found["body.1.weight"](n) for n in range(4)] == [0, 2, 4, 3]
    assert [found["head.bias"](n) for n in range(4)] == [0, 4, 8, 8]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"hed.*": 2}, r'lr\.values: "hed\.\*" matches no parameter; did you mean "head\.\*"\?'),
        ({"head.wieght": 2}, r'did you mean "head\.weight"'),
        ({"head": 2}, r'did you mean "head\.\*"'),
        ({"zzz": 2}, r"The parameters are: body\.0\.weight, "),
        ({"head.*": 2, "*.bias": 3}, r'"\*\.bias" and "head\.\*" tie for "head\.bias"'),
        ({"h*": 2, "head.*": 3}, r'"h\*" wins no parameter'),
    ],
)
def test_a_key_never_silently_leaves_the_default_rate(entries, message):
    with pytest.raises(JobError, match=message):
        schedules(per_var(entries))


def test_a_python_tracker_is_asked_for_each_name():
    found = schedules(python(lambda by: lambda name, n: len(name) + by * n, args={"by": 10}))
    assert {name: found[name](2) for name in NAMES} == {name: len(name) + 20 for name in NAMES}


@pytest.mark.parametrize("value", [None, -1, float("nan"), "fast"])
def test_a_python_tracker_must_give_a_rate(value):
    with pytest.raises(JobError, match=r'lr: the tracker gave .* for "head\.bias" at iteration 0'):
        values(python(lambda: lambda name, n: value), 1)


def test_a_factor_that_overflows_says_so():
    with pytest.raises(JobError, match="lower `factor`"):
        schedules({"type": "factor", "base": 1, "factor": 10})["head.bias"](400)
