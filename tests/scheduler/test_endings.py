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


def test_the_cause_is_reported_rather_than_its_echo():
    cause = Failed("cause", retry=True)
    assert first_cause({0: Failed("peer lost", retry=True, echo=True), 2: cause}) == (2, cause)


def test_a_full_disk_is_not_retried():
    ending = after_failure(claim(0), None, as_failure(OSError(errno.ENOSPC, "No space left")), 0)
    assert (ending.state, "disk is full" in ending.reason) == ("failed", True)


def test_a_node_with_other_versions_is_reported_by_name():
    ours = {name: version(name) for name in ("trainshed", "ray", "torch")}
    assert mismatch("box", ours | {"torch": ours["torch"].partition("+")[0] + "+cu130"}) is None
    assert mismatch("box", {"ray": ours["ray"], "torch": "2.0.1"}) == (
        f"box has no trainshed where the service has {ours['trainshed']}, "
        f"and torch 2.0.1 where the service has {ours['torch']}"
    )
