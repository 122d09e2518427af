import errno
from importlib.metadata import version

from trainshed_core.protocol import Failed
from trainshed_service.scheduler.endings import after_failure, as_failure, first_cause
from trainshed_service.scheduler.shared_cluster import mismatch
from trainshed_service.store.attempts import Claim


def claim(restarts):
    return Claim("job", restarts, {"max_restarts": 10_000}, restarts, None)


def test_only_failures_with_no_checkpoint_between_them_back_off():
    died = Failed("died", retry=True)
    delays = [after_failure(claim(9_999), 0, died, n).delay_seconds for n in (0, 1, 2, 3, 9_999)]
    assert delays == [0, 1, 2, 4, 60]


def test_a_script_that_logs_nothing_is_not_restarted_after_the_same_exception_twice():
    raised = Failed("ValueError: bad", retry=True, traceback="Traceback")
    config = {"max_restarts": 3, "script": {"path": "train.py"}}
    first = after_failure(Claim("job", 0, config, 0, None), 0, raised, 0)
    second = after_failure(Claim("job", 1, config, 1, first.failure), 0, raised, 1)
    assert (first.state, second.state) == ("queued", "failed")


def test_the_cause_is_reported_rather_than_its_echo():
    cause = Failed("cause", retry=True)
    assert first_cause({0: Failed("peer lost", retry=True, echo=True), 2: cause}) == (2, cause)


def test_a_full_disk_spends_no_restart_and_is_tried_less_and_less_often():
    full = as_failure(OSError(errno.ENOSPC, "No space left"))
    endings = [after_failure(claim(10_000), None, full, streak) for streak in (0, 3, 99)]
    assert [ending.delay_seconds for ending in endings] == [0, 4, 600]
    for ending in endings:
        assert (ending.state, ending.values) == ("queued", {})
        assert "disk is full" in ending.reason


def test_a_node_with_other_versions_is_reported_by_name():
    ours = {name: version(name) for name in ("trainshed", "ray", "torch")}
    assert mismatch("box", ours | {"torch": ours["torch"].partition("+")[0] + "+cu130"}) is None
    assert mismatch("box", {"ray": ours["ray"], "torch": "2.0.1"}) == (
        f"box has no trainshed where the service has {ours['trainshed']}, "
        f"and torch 2.0.1 where the service has {ours['torch']}"
    )
