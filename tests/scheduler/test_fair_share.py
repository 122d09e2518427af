import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.scheduler.test_policy import CPU, job, rooms
from tests.support.api import until
from trainshed_core.config.job import Devices
from trainshed_core.protocol import Finished
from trainshed_service.scheduler.entry import JobEntry
from trainshed_service.scheduler.fair_share import Account
from trainshed_service.scheduler.policy import MAX_PLACE, Demand, Shape, plan
from trainshed_service.scheduler.queue import JobQueue
from trainshed_service.store.attempts import OpenJob
from trainshed_service.store.usage import HALF_LIFE_SECONDS


def of(owner, name, count=1, *, is_trial=False, submitted_at=0, **more):
    return replace(
        job(name, count, **more), owner=owner, is_trial=is_trial, submitted_at=submitted_at
    )


def decide(queued, running=(), cpus=1, **accounts):
    return plan(queued, running, rooms(running, n=cpus), accounts)


def test_within_a_priority_whoever_has_used_least_goes_first():
    queued = [of("ann", "a", order=1), of("bob", "b", order=2)]
    assert decide(queued, ann=Account(10), bob=Account(9)).start.keys() == {"b"}
    assert decide(queued, ann=Account(9), bob=Account(9)).start.keys() == {"a"}
    queued[0] = replace(queued[0], priority=1)
    assert decide(queued, ann=Account(10), bob=Account(9)).start.keys() == {"a"}


def test_devices_that_come_free_together_are_spread():
    queued = [of(owner, f"{owner}{i}", order=i) for owner in ("ann", "bob") for i in range(4)]
    assert decide(queued, cpus=4, ann=Account(10)).start.keys() == {"ann0", "ann1", "bob0", "bob1"}


def test_a_sweep_delays_even_a_heavy_users_job_by_one_trial():
    queued = [of("ann", "trial", is_trial=True, order=1), of("bob", "b", order=2, submitted_at=50)]
    bob = Account(1e6, last_held_at=10)
    assert decide(queued, ann=Account(1, 40), bob=bob).start.keys() == {"trial"}
    assert decide(queued, ann=Account(2, 60), bob=bob).start.keys() == {"b"}
    has_had_a_turn = replace(bob, last_held_at=70)
    assert decide(queued, ann=Account(2, 60), bob=has_had_a_turn).start.keys() == {"trial"}


def test_a_job_at_its_quota_says_so_and_holds_nobody_up():
    running = [of("ann", "r", held={"n": 1})]
    queued = [of("ann", "huge", 2, order=0), of("ann", "a", order=1), of("bob", "b", 2, order=2)]
    result = decide(queued, running, cpus=3, ann=Account(max_devices=1), bob=Account(1e6))
    assert (result.start.keys(), result.wanted) == ({"b"}, [])
    assert "it needs 2, which is more than ann's max_devices of 1" in result.wait["huge"]
    assert result.wait["a"].startswith("waiting for room in ann's max_devices of 1")


def test_a_waiting_job_says_that_it_is_at_max_priority():
    result = decide([of("ann", "a")], [of("bob", "r", held={"n": 1})], ann=Account(max_priority=0))
    assert result.wait["a"] == (
        "waiting for 1 cpu device; number 1 in the queue; it is at ann's max_priority of 0"
    )


def test_an_elastic_job_starts_and_grows_within_its_quota():
    ann = Account(max_devices=3)
    assert decide([of("ann", "a", 8, least=1)], cpus=8, ann=ann).start == {"a": {"n": 3}}
    running = [of("ann", name, 8, least=1, held={"n": 1}) for name in "ab"]
    assert decide([], running, cpus=8, ann=ann).suspend == {"a": "growing to 2 cpu devices"}


def test_a_device_of_many_cores_counts_as_several():
    ann, wide = Account(max_devices=4), Shape("cpu", 3)
    queued = [of("ann", "a", 4, least=1, shape=wide), of("ann", "b", 2, order=1)]
    result = decide(queued, cpus=64, ann=ann)
    assert (result.start, result.at_quota) == ({"a": {"n": 1}}, {"ann"})
    assert (
        "needs 6 with its cores"
        in decide([of("ann", "a", 2, shape=wide)], cpus=64, ann=ann).wait["a"]
    )
    assert [Shape("cuda", cpus).weight for cpus in (1, 8, 9)] == [1, 1, 2]


def test_at_the_quota_an_urgent_job_preempts_its_owners_own():
    running = [of(owner, owner + name, held={"n": 1}) for owner in ("ann", "bob") for name in "12"]
    queued, ann = [of("ann", "urgent", priority=1)], Account(max_devices=2)
    assert decide(queued, running, cpus=4, ann=ann).suspend.keys() == {"ann1"}
    running[0] = replace(running[0], leaving=True)
    assert decide(queued, running, cpus=4, ann=ann).suspend == {}


@pytest.mark.parametrize("seed", range(40))
def test_quotas_hold_and_nobody_starves(seed):
    """Each user submits without end, so a job starts only if the others make room for it."""
    rng, minutes, patience = random.Random(seed), 900, 450
    sizes = {f"n{index}": rng.randint(1, 4) for index in range(rng.randint(1, 2))}
    total = sum(sizes.values())
    accounts = {
        f"u{index}": Account(rng.choice([0, 1e4]), max_devices=rng.choice([None, 1, 2, 3]))
        for index in range(rng.randint(2, 4))
    }
    queued, running, minutes_left, order = {}, {}, {}, 0
    for minute in range(minutes):
        for owner, account in accounts.items():
            if sum(each.owner == owner for each in queued.values()) < 2:
                order += 1
                least = rng.randint(1, min(total, account.max_devices or total))
                count, is_trial = least + rng.choice([0, 0, 2]), owner == "u0"
                demand = Demand(str(order), CPU, count, least, 0, order, owner=owner)
                queued[str(order)] = replace(demand, is_trial=is_trial, submitted_at=minute)
                minutes_left[str(order)] = rng.randint(1, 10)
        holders = list(running.values())
        result = plan(list(queued.values()), holders, rooms(holders, **sizes), accounts)
        for name, placement in result.start.items():
            running[name] = replace(queued.pop(name), held=placement)
        held = Counter()
        for each in running.values():
            held[each.owner] += each.held.total()
        assert held.total() <= total
        for owner, account in accounts.items():
            assert held[owner] <= (account.max_devices or total)
            recent = account.recent_seconds * 0.5 ** (60 / HALF_LIFE_SECONDS) + 60 * held[owner]
            last = minute + 1 if held[owner] else account.last_held_at
            accounts[owner] = replace(account, recent_seconds=recent, last_held_at=last)
        for name in list(running):
            minutes_left[name] -= 1
            if not minutes_left[name]:
                del running[name]
            elif name in result.suspend:
                queued[name] = replace(running.pop(name), held=Counter())
        assert all(minute - each.submitted_at < patience for each in queued.values())


def test_users_with_long_and_short_jobs_get_equal_time():
    lengths, used, left, holder = {"ann": 30, "bob": 2}, Counter(), 0, None
    recent = dict.fromkeys(lengths, 0.0)
    for _ in range(3000):
        if not left:
            accounts = {owner: Account(seconds) for owner, seconds in recent.items()}
            [holder] = decide([of(owner, owner) for owner in lengths], **accounts).start
            left = lengths[holder]
        recent = {owner: s * 0.5 ** (60 / HALF_LIFE_SECONDS) for owner, s in recent.items()}
        recent[holder] += 60
        used[holder] += 1
        left -= 1
    assert used["ann"] / used.total() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("users", [1, 10, 300])
def test_the_front_of_ten_thousand_jobs_is_short_and_has_every_user(users):
    queue, devices = JobQueue(), Devices()
    blank = OpenJob(**dict.fromkeys(OpenJob._fields, 0))
    for key in range(10_000):
        queue.add(
            JobEntry(blank._replace(key=key, owner=f"u{key * users // 10_000}"), devices, True)
        )
    front, _ = queue.front(MAX_PLACE, 0, {"u0": Account(max_devices=100)})
    assert len(front) == MAX_PLACE - 1 + users
    assert len({entry.row.owner for entry in front}) == users


def test_the_scheduler_takes_turns_and_keeps_quotas(start_scheduler):
    rig = start_scheduler(cpus=2)
    rig.store.users.create("ann", "member", max_devices=1)
    rig.store.users.create("bob", "member")
    anns = [rig.submit(owner="ann") for _ in range(5)]
    rig.wait(anns[-1], "queued", "ann's max_devices of 1")
    blocker = rig.submit()
    rig.wait(blocker, "running")
    bobs = rig.submit(owner="bob")
    rig.wait(bobs, "queued", "waiting for 1 cpu device")
    rig.ranks(anns[0])[0].send(Finished("done"))
    rig.wait(bobs, "running")
    assert rig.job(anns[1]).state == "queued"

    rig.store.users.update("ann", {"max_devices": None}, "service")
    rig.wake()
    until(lambda: "max_devices" not in rig.job(anns[-1]).reason)
    for job_id in (bobs, blocker):
        rig.ranks(job_id)[0].send(Finished("done"))
    rig.wait(anns[2], "running")
