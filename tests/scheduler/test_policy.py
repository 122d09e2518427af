from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from trainshed_service.scheduler.policy import MAX_PLACE, Demand, Room, Shape, depth, plan

CPU, GPU = Shape("cpu", 1), Shape("cuda", 1)


def job(name, count, *, order=0, priority=0, shape=CPU, least=None, held=(), leaving=False):
    return Demand(name, shape, count, least or count, priority, order, Counter(held), leaving)


def rooms(running=(), **nodes):
    """Each node is its cores, or its cores and GPUs."""
    sizes = {name: size if isinstance(size, tuple) else (size, 0) for name, size in nodes.items()}
    result = {name: Room(*size, *size) for name, size in sizes.items()}
    for holder in running:
        for node, count in holder.held.items():
            result[node].take(holder.shape, count)
    return result


def decide(queued, running=(), **nodes):
    return plan(queued, running, rooms(running, **nodes))


def test_a_job_gets_all_its_devices_or_none():
    result = decide([job("a", 2)], [job("r", 1, held={"n": 1})], n=2)
    assert result.start == {}
    assert result.wait == {"a": "waiting for 2 cpu devices; number 1 in the queue"}


def test_a_gang_is_packed_on_as_few_nodes_as_fit():
    assert decide([job("a", 3)], x=2, y=8, z=3).start == {"a": {"z": 3}}
    assert decide([job("a", 10)], x=2, y=8, z=3).start == {"a": {"y": 8, "x": 2}}


def test_warm_devices_are_preferred():
    nodes = rooms(x=2, y=4)
    nodes["y"].warm[CPU] = 2
    assert plan([job("a", 2)], [], nodes).start == {"a": {"y": 2}}


def test_a_small_job_does_not_take_what_a_waiting_one_counts_on():
    queued = [job("large", 2, order=1), job("small", 1, order=2)]
    assert decide(queued, [job("r", 1, held={"n": 1})], n=2).start == {}


def test_a_waiting_job_is_told_its_place_and_for_whom_idle_devices_are_reserved():
    queued = [job("large", 2, order=1), job("small", 1, order=2)]
    assert decide(queued, [job("r", 1, held={"n": 1})], n=2).wait["small"] == (
        "waiting for 1 cpu device; number 2 in the queue; "
        "the idle devices are reserved for job large"
    )
    busy = decide(queued, [job("r", 2, held={"n": 2})], n=2)
    assert busy.wait["small"] == "waiting for 1 cpu device; number 2 in the queue"


def test_a_small_job_fills_a_gap_that_delays_nobody():
    queued = [job("large", 4, order=1), job("small", 1, order=2), job("more", 1, order=3)]
    assert decide(queued, [job("r", 3, held={"n": 3})], n=5).start == {"small": {"n": 1}}
    queued = [job("gpu", 1, shape=GPU, order=1), job("cpu", 2, order=2)]
    running = [job("r", 1, shape=GPU, held={"n": 1})]
    assert decide(queued, running, n=(4, 1)).start == {"cpu": {"n": 2}}


def test_a_job_too_large_for_the_cluster_blocks_nobody():
    result = decide([job("huge", 9, priority=5), job("a", 2)], n=2)
    assert result.start == {"a": {"n": 2}}
    assert result.too_large == {"huge": "the job needs 9 cpu devices and the cluster has 2"}
    assert result.wanted == [(CPU, 9)]


def test_only_as_many_jobs_are_preempted_as_it_takes_and_the_lowest_first():
    running = [
        job(name, 1, priority=p, held={"n": 1}) for name, p in [("x", 1), ("y", 0), ("z", 2)]
    ]
    assert decide([job("a", 2, priority=3)], running, n=3).suspend.keys() == {"x", "y"}


def test_nobody_is_preempted_in_vain_or_twice():
    low, high = job("low", 1, held={"n": 1}), job("high", 1, priority=9, held={"n": 1})
    assert decide([job("a", 2, priority=5)], [low, high], n=2).suspend == {}
    leaving = replace(low, job_id="leaving", leaving=True)
    assert decide([job("a", 1, priority=5)], [low, leaving], n=2).suspend == {}


def test_an_elastic_job_starts_small_and_grows_when_nobody_waits():
    assert decide([job("a", 4, least=2)], n=3).start == {"a": {"n": 3}}
    running = [job("a", 4, least=2, held={"n": 2})]
    assert decide([], running, n=3).suspend == {"a": "growing to 3 cpu devices"}
    result = decide([job("b", 1, order=1)], running, n=3)
    assert (result.start, result.suspend) == ({"b": {"n": 1}}, {})


def test_two_elastic_jobs_do_not_both_make_way_for_one_device():
    first = job("a", 2, least=1, held={"n": 1}, leaving=True)
    assert decide([], [first, job("b", 2, least=1, order=1, held={"n": 1})], n=3).suspend == {}


def test_devices_tied_to_a_small_job_neither_defeat_priority_nor_starve_anybody():
    holder, wide = job("r", 1, held={"n": 1}), Shape("cpu", 2)
    nodes = {"n": Room(4, 0, 0, 0, Counter({CPU: 3}), Counter({CPU: 3}))}
    assert plan([job("a", 1, shape=wide, priority=5)], [holder], nodes).suspend.keys() == {"r"}
    assert plan([job("a", 1, shape=wide), job("b", 1, order=1)], [holder], nodes).start == {}
    assert plan([job("b", 3)], [holder], nodes).start == {"b": {"n": 3}}


def test_an_impossible_job_does_not_hide_the_others_from_the_autoscaler():
    queued = [job("huge", 4096, shape=GPU), job("a", 4, order=1)]
    assert decide(queued, n=2).wanted == [(GPU, 4096), (CPU, 4)]


wishes = st.tuples(
    st.sampled_from([CPU, GPU, Shape("cpu", 2)]),
    st.integers(1, 6),
    st.integers(0, 2),
    st.integers(0, 2),
)
sizes = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 2)), min_size=1, max_size=3)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(sizes, st.lists(st.lists(wishes, max_size=3), max_size=6))
def test_no_node_is_overbooked_and_every_job_that_fits_gets_its_turn(sizes, arrivals):
    nodes = {f"n{index}": size for index, size in enumerate(sizes)}
    queued, running, order = {}, {}, 0
    for step in range(400):
        for shape, count, slack, priority in arrivals[step] if step < len(arrivals) else ():
            order += 1
            least = max(1, count - slack)
            queued[str(order)] = Demand(str(order), shape, count, least, priority, order)
        result = decide(list(queued.values()), list(running.values()), **nodes)
        for name in result.too_large:
            del queued[name]
        for name, placement in result.start.items():
            running[name] = replace(queued.pop(name), held=placement)
            assert running[name].min_count <= placement.total() <= running[name].count
        for room in rooms(running.values(), **nodes).values():
            assert min(room.free_cpus, room.free_gpus) >= 0
        for name, reason in result.suspend.items():
            if "preempted" in reason:
                assert running[name].priority < queued[reason.split()[3]].priority
            queued[name] = replace(running.pop(name), held=Counter())
        if step >= len(arrivals) and running and not result.suspend:
            del running[next(iter(running))]
    assert not queued
    assert not running


@settings(derandomize=True, max_examples=40, deadline=None)
@given(sizes, st.lists(wishes, min_size=1, max_size=3), st.randoms(use_true_random=True))
def test_the_front_of_each_lane_gives_the_plan_of_the_whole_queue(sizes, lanes, random):
    nodes = {f"n{index}": size for index, size in enumerate(sizes)}
    jobs = []
    for order in range(300):
        shape, count, slack, _ = random.choice(lanes)
        jobs.append(Demand(str(order), shape, count, max(1, count - slack), order // 100, order))
    started = decide(jobs[:2], **nodes).start
    running = [replace(jobs[int(name)], held=held) for name, held in started.items()]
    queued = sorted(jobs[2:], key=lambda job: (-job.priority, job.order))
    seen, front = Counter(), []
    for job in queued:
        seen[lane := (job.shape, job.count, job.min_count)] += 1
        if seen[lane] <= depth(running, rooms(running, **nodes)):
            front.append(job)

    whole, part = decide(queued, running, **nodes), decide(front, running, **nodes)
    assert (part.start, part.suspend, part.wanted) == (whole.start, whole.suspend, whole.wanted)
    assert list(part.wait.items())[:MAX_PLACE] == list(whole.wait.items())[:MAX_PLACE]
