import pytest

from tests.support.api import until


@pytest.mark.parametrize(("watched", "seconds"), [(1, 0.08), (2, 0.08), (5, 0.2)])
def test_jobs_that_are_read_share_the_quick_deliveries(start_scheduler, watched, seconds):
    rig = start_scheduler(cpus=watched + 1)
    job_ids = [rig.submit() for _ in range(watched + 1)]
    *read, unread = [rig.ranks(job_id)[0] for job_id in job_ids]

    def has_settled():
        for job_id in job_ids[:watched]:
            rig.watch(job_id)
        return all(rank.pace_seconds == seconds for rank in read) and unread.pace_seconds

    assert until(has_settled) == 1
