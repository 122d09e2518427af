import errno
import hashlib
import math
import subprocess
import sys

import pytest

from tests.support.api import NODE, problem, raise_
from tests.support.events import Logged
from tests.support.sweeps import JOB, RATE, PlayedSweep, grid, validate
from trainshed_core.at import Operation
from trainshed_core.config.job import Devices
from trainshed_core.protocol import MODEL_FILE
from trainshed_core.schemas.cluster import Cluster
from trainshed_core.schemas.jobs import State
from trainshed_service import layout
from trainshed_service.errors import Conflict, Unavailable
from trainshed_service.store import trials as trial_store
from trainshed_service.store.checkpoints import StoredCheckpoint
from trainshed_service.sweeps import policy, search
from trainshed_service.sweeps.reconciler import MAX_FAULTS

RANGES = {
    RATE: {"min": 1e-4, "max": 1, "log": True},
    "batch_size": {"min": 8, "max": 64, "step": 8},
    "model.hidden": {"values": [[4], [8, 8]]},
}


def near_a_hundredth(parameters):
    return -abs(math.log10(parameters[RATE]) + 2)


def test_a_sweep_queues_no_more_than_the_cluster_holds(api):
    assert len(PlayedSweep(api, grid(*range(20), parallel=20)).reconcile().trials()) == NODE.cpus
    assert len(PlayedSweep(api, grid(*range(20)), devices={"count": 2}).reconcile().trials()) == 2
    assert policy.room_for(Devices(), Cluster(ready=True, may_grow=True, nodes=[NODE])) == 5
    assert policy.room_for(Devices(), Cluster(ready=False, may_grow=False)) == 1


def test_a_sweep_that_does_not_prune_is_passed_over_only_when_a_trial_ends(api):
    sweep = PlayedSweep(api, grid(1, 2, parallel=1)).reconcile()
    job = sweep.start(0)
    sweep.reconcile().reconcile()
    validate(job, 0, 0.5)
    sweep.reconciler.follow_changes([job.id])
    assert sweep.trials()[0]["value"] is None
    job.finish()
    sweep.reconciler.follow_changes([job.id])
    assert sweep.states() == ["succeeded", "queued"]


def test_draws_keep_to_their_ranges_and_do_not_depend_on_restarts(api):
    def drawn(restarts):
        sweep = PlayedSweep(api, grid(parameters=RANGES, sampler="tpe", trials=14, parallel=1))

        def accuracy_of(parameters):
            if restarts:
                sweep.restart()
            return near_a_hundredth(parameters)

        assert sweep.score(accuracy_of)["state"] == "succeeded"
        return [trial["parameters"] for trial in sweep.trials()]

    trials = drawn(restarts=False)
    assert trials == drawn(restarts=True)
    assert len({trial[RATE] for trial in trials}) == 14
    assert all(1e-4 <= trial[RATE] <= 1 for trial in trials)
    assert {repr(trial["batch_size"]) for trial in trials} <= {*map(str, range(8, 65, 8))}
    assert {str(trial["model.hidden"]) for trial in trials} == {"[4]", "[8, 8]"}


def test_tpes_first_trials_cover_each_range(api):
    sweep = PlayedSweep(api, grid(parameters=RANGES, sampler="tpe", trials=4)).reconcile()
    drawn = [trial["parameters"] for trial in sweep.trials()]
    assert sorted(math.floor(math.log10(each[RATE])) for each in drawn) == [-4, -3, -2, -1]
    assert sorted((each["batch_size"] - 8) // 16 for each in drawn) == [0, 1, 2, 3]


def test_tpe_closes_in_on_good_values_while_it_forgets_old_trials(api, monkeypatch):
    monkeypatch.setattr(trial_store, "REMEMBERED_NEWEST", 24)
    monkeypatch.setattr(trial_store, "REMEMBERED_BEST", 3)
    monkeypatch.setattr(search, "_GROWTH", 30)
    settings = grid(parameters={RATE: RANGES[RATE]}, sampler="tpe", trials=40, parallel=1)
    sweep = PlayedSweep(api, settings)
    sweep.score(near_a_hundredth)
    misses = sorted(-trial["value"] for trial in sweep.trials()[20:])
    assert misses[10] < 0.6  # The median of uniform draws is 1.


def pruned_sweep(api, prune, curves, restarts=False):
    """Each trial validates to the values of its curve, and stops when it is told to."""
    sweep = PlayedSweep(api, grid(*range(len(curves)), prune=prune, parallel=1))

    def play(job, parameters):
        for epoch, accuracy in enumerate(curves[parameters[RATE]]):
            validate(job, epoch, accuracy)
            if restarts:
                sweep.restart()
            if reason := sweep.reconcile().stop_reason(job):
                return job.finish(reason)
        return job.finish()

    assert sweep.play(play)["state"] == "succeeded"
    return [(trial["state"], trial["value"]) for trial in sweep.trials()]


@pytest.mark.parametrize("restarts", [False, True])
def test_asha_lets_the_best_half_go_on_at_each_rung(each_api, restarts):
    curves = [[0.5, 0.6, 0.7], [0.4, 0.9, 0.9], [0.6, 0.55, 0.9], [0.55, 0.8, 0.85], [math.nan]]
    assert pruned_sweep(each_api, {"type": "asha", "reduction_factor": 2}, curves, restarts) == [
        ("succeeded", 0.7),
        ("pruned", 0.4),
        ("pruned", 0.55),
        ("succeeded", 0.85),
        ("failed", None),
    ]


def test_the_median_pruner_waits_for_trials_and_steps(api):
    curves = [[0.5, 0.7, 0.8], [0.1, 0.1, 0.1], [0.0, 0.3, 0.9], [0.0, 0.5, 0.6]]
    assert pruned_sweep(api, {"type": "median", "min_trials": 2, "after": 2}, curves) == [
        ("succeeded", 0.8),
        ("succeeded", 0.1),
        ("pruned", 0.3),
        ("succeeded", 0.6),
    ]


def test_a_trial_that_is_complete_before_it_hears_is_not_pruned(api):
    sweep = PlayedSweep(api, grid(1, 2, prune="asha")).reconcile()
    ahead, behind = sweep.start(0), sweep.start(1)
    validate(ahead, 0, 0.9)
    validate(behind, 0, 0.1)
    assert "at step 1" in sweep.reconcile().stop_reason(behind)
    assert [trial["value"] for trial in sweep.trials()] == [0.9, 0.1]
    assert sweep.get()["best"] is None
    behind.finish()
    assert sweep.reconcile().states() == ["running", "succeeded"]


def test_a_value_that_a_restart_logs_again_is_one_step(api):
    sweep = PlayedSweep(api, grid(1, prune="asha")).reconcile()
    job = sweep.start(0)
    job.log([Logged(9, 0.5, name="accuracy", operation=Operation.TRAINING_VALIDATION)])
    sweep.reconcile()
    job.end(State.QUEUED)
    job = sweep.start(0)
    validate(job, 0, 0.51)
    validate(job, 1, 0.6)
    sweep.reconcile()
    assert api.store.trials.standing(sweep.id).open[0].reports == [[1, 0.5], [2, 0.6]]


def test_a_dense_series_is_not_pruned_at_its_first_noisy_values(api):
    script = dict.fromkeys(JOB) | {"script": {"module": "train"}, "evaluators": []}
    parameters = {"script.args.lr": {"values": [1, 2]}}
    settings = grid(parameters=parameters, metric="loss", operation="training", prune="asha")
    sweep = PlayedSweep(api, settings, **script).reconcile()
    first, second = sweep.start(0), sweep.start(1)
    first.log_losses([1.0] * 1000)
    second.log_losses([2.0] * 9)
    assert sweep.reconcile().stop_reason(second) is None
    assert len(api.store.trials.standing(sweep.id).open[0].reports) < 70
    first.finish()
    assert sweep.reconcile().reconcile().stop_reason(second) is None
    second.log_losses([2.0], first=9)
    assert "at step 10" in sweep.reconcile().stop_reason(second)
    second.end(State.QUEUED)  # A script has no command but to suspend.
    trials = sweep.reconcile().trials()
    assert [(t["state"], t["value"]) for t in trials] == [("succeeded", 1), ("pruned", 2)]


def test_a_trials_value_is_that_of_its_model(api):
    def value(metric, **job):
        listeners = [*job.get("listeners", []), {"type": "python", "factory": "mine:Logger"}]
        sweep = PlayedSweep(api, grid(1, metric=metric, mode="max"), listeners=listeners)

        def play(job, _):
            for epoch, accuracy in enumerate([0.9, 0.4]):
                own = Logged(epoch * 10 + 9, 10 * accuracy, 1, "own", Operation.TRAINING_VALIDATION)
                job.log([own])
                validate(job, epoch, accuracy, best=epoch == 0)
            job.finish()

        return sweep.play(play)["best"]["value"]

    stops_early = [{"type": "early_stopping"}]
    assert [value("accuracy"), value("accuracy", listeners=stops_early)] == [0.4, 0.9]
    assert [value("own"), value("own", listeners=stops_early)] == [4, 9]


def failing(unless):
    def play(job, parameters):
        if unless(parameters):
            validate(job, 0, 0.5)
            job.finish()
        else:
            job.fail(f"a size mismatch at {parameters[RATE]}")

    return play


def test_a_sweep_gives_up_when_its_first_trials_fail_alike_until_it_is_resumed(each_api):
    sweep = PlayedSweep(each_api, grid(*range(9), parallel=1))
    failed = sweep.play(failing(lambda _: False))
    assert (failed["state"], sweep.states()) == ("failed", ["failed"] * policy.FEW_FAILURES)
    assert "a size mismatch" in failed["reason"]
    each_api.http.post(f"{sweep.path}/resume")
    done = sweep.play(failing(lambda parameters: parameters[RATE] in (0, 8)))
    assert (done["state"], done["counts"]["succeeded"], done["counts"]["failed"]) == (
        "succeeded",
        2,
        7,
    )


def test_failures_that_one_value_explains_do_not_end_a_sweep(api):
    parameters = {"seed": {"values": [0, 1]}, RATE: {"values": [1, 2, 3, 4, 5]}}
    sweep = PlayedSweep(api, grid(parameters=parameters, parallel=1))
    assert sweep.play(failing(lambda parameters: parameters["seed"]))["state"] == "succeeded"
    assert sweep.states() == ["failed"] * 5 + ["succeeded"] * 5


def test_a_failed_trial_whose_job_is_resumed_counts_again(api):
    sweep = PlayedSweep(api, grid(parameters=RANGES, sampler="random", trials=2)).reconcile()
    sweep.start(0).fail()
    assert sweep.reconcile().states() == ["failed", "queued"]
    api.http.post(f"/v1/jobs/{sweep.trials()[0]['job']}/resume")
    assert sweep.score(near_a_hundredth)["counts"]["succeeded"] == 2


def test_a_combination_that_is_no_config_is_a_failed_trial(api):
    parameters = {"devices.count": {"values": [2, 1]}, "devices.min_count": {"values": [1, 2]}}
    sweep = PlayedSweep(api, grid(parameters=parameters))
    assert sweep.score(lambda _: 1)["state"] == "succeeded"
    refused = sweep.trials()[3]
    assert (refused["state"], refused["job"]) == ("failed", None)
    assert "min_count" in refused["reason"]


def test_a_metric_that_is_logged_elsewhere_is_pointed_to(api):
    sweep = PlayedSweep(api, grid(1, metric="loss"))
    done = sweep.play(lambda job, _: (job.log_losses([1.0]), job.finish()))
    assert done["state"] == "failed"
    assert "but did in training; set sweep.operation" in done["reason"]


def test_an_outage_loses_no_trial_and_makes_none_twice(api, monkeypatch):
    sweep = PlayedSweep(api, grid(parameters=RANGES, sampler="random", trials=3))
    with monkeypatch.context() as patch:
        patch.setattr(api.store.jobs, "create", raise_(Unavailable("down")))
        for _ in range(MAX_FAULTS + 1):
            sweep.reconcile()
    assert sweep.score(near_a_hundredth)["counts"]["succeeded"] == 3


def test_a_samplers_fault_fails_the_sweep_and_leaves_its_jobs_running(api, monkeypatch):
    settings = grid(parameters=RANGES, sampler="tpe", trials=3, parallel=2)
    sweep = PlayedSweep(api, settings).reconcile()
    first, second = sweep.start(0), sweep.start(1)
    validate(first, 0, 0.5)
    first.finish()
    with monkeypatch.context() as patch:
        patch.setattr(search.Search, "suggest", raise_(ZeroDivisionError("in the sampler")))
        for _ in range(MAX_FAULTS):
            sweep.reconcile()
    assert (sweep.get()["state"], sweep.states()) == ("failed", ["succeeded", "running"])
    assert "in the sampler" in sweep.get()["reason"]
    validate(second, 0, 0.6)
    second.finish()
    api.http.post(f"{sweep.path}/resume")
    assert sweep.score(lambda _: 0)["best"]["number"] == 1


def test_trials_inherit_a_sources_config_and_all_start_at_one_checkpoint(api):
    source = api.start(api.submit(**JOB | {"optimizer": {"type": "sgd", "momentum": 0.9}}))
    source.checkpoint(4)
    config = {"init_from": {"job": source.id}, "epochs": 3, "sweep": grid(1, 2)}
    sweep_id = api.http.post("/v1/sweeps", json=config).json()["id"]
    source.checkpoint(9)
    PlayedSweep(api, grid(1)).reconciler.reconcile([sweep_id])
    jobs = api.http.get(f"/v1/jobs?sweep={sweep_id}&sort=created_at").json()["jobs"]
    assert [
        (c["init_from"]["checkpoint"], c["optimizer"]["momentum"], c["optimizer"]["learning_rate"])
        for c in (job["config"] for job in jobs)
    ] == [(4, 0.9, 1), (4, 0.9, 2)]


def test_neither_the_service_nor_the_client_loads_optuna_unasked():
    modules = "trainshed_service.serve, trainshed_service.app, trainshed_client.cli.running"
    script = f"import sys, {modules}, trainshed_service.sweeps.reconciler; print(*sys.modules)"
    assert "optuna" not in subprocess.check_output([sys.executable, "-c", script], text=True)


def sweep_from(api, source, *rates):
    return PlayedSweep(api, grid(*rates, parallel=1), init_from={"job": source.id}, epochs=3)


def test_a_sweep_outlives_the_job_that_it_starts_from(each_api):
    source = each_api.start(each_api.submit(**JOB))
    source.checkpoint(4, b"the start")
    source.finish()
    sweep = sweep_from(each_api, source, 1, 2, 3)
    assert each_api.http.delete(source.path).status_code == 204
    assert sweep.get()["config"]["init_from"]["checkpoint"] == 4

    keeper = f"/v1/jobs/{sweep.trials()[0]['job']}"
    each_api.http.post(f"{keeper}/cancel")
    assert "keeps the checkpoint" in problem(each_api.http.delete(keeper), 409)["detail"]
    sweep.reconcile()
    assert each_api.http.delete(keeper).status_code == 204
    assert sweep.score(lambda _: 1)["counts"]["succeeded"] == 2
    last = layout.init(sweep.trials()[2]["job"])
    assert each_api.storage.read(f"{last}/{MODEL_FILE}", 0, 100) == b"the start"


def test_a_second_reconciler_makes_no_trial_twice(api):
    sweep = PlayedSweep(api, grid(1, 2))
    stale = api.store.trials.standing(sweep.id)
    sweep.reconcile()
    with pytest.raises(Conflict):
        sweep.reconciler._submit(stale, 0)
    assert sweep.states() == ["queued", "queued"]


def test_a_sweep_waits_for_its_storage_and_says_so(api, monkeypatch):
    source = api.start(api.submit(**JOB))
    source.checkpoint(4)
    with monkeypatch.context() as patch:
        patch.setattr(api.storage, "copy", raise_(OSError(errno.EROFS, "Read-only file system")))
        sweep = sweep_from(api, source, 1, 2)
        for _ in range(MAX_FAULTS):
            sweep.reconcile()
    assert sweep.get()["reason"] == "waiting for the storage: Read-only file system"
    assert sweep.score(lambda _: 1)["counts"]["succeeded"] == 2


def test_a_sweep_whose_first_weights_are_lost_ends_and_says_so(api):
    source = api.start(api.submit(**JOB))
    source.checkpoint(4)
    api.storage.remove(layout.checkpoints(source.id))
    ended = sweep_from(api, source, 1, 2).reconcile().reconcile().get()
    assert ended["state"] == "failed"
    assert "checkpoint are gone" in ended["reason"]


def test_only_the_best_trials_keep_their_shards(each_api):
    sweep = PlayedSweep(each_api, grid(1, 3, 2, parallel=1, keep=1))

    def play(job, parameters):
        data = bytes([parameters[RATE]])
        path = f"{layout.shards(job.id)}/{hashlib.sha256(data).hexdigest()}"
        files, metrics = (
            [job._put(path, "shards/model.a.safetensors", data)],
            {"accuracy": parameters[RATE]},
        )
        folder = layout.checkpoint(job.id, 9, 0, 0)
        stored = StoredCheckpoint(9, 0, 0, folder, files, [0], False, metrics, 0)
        each_api.store.checkpoints.add(job.id, stored, 1, None)
        job.finish()

    best = sweep.play(play)["best"]["job"]
    assert [path.split("/")[1] for path in each_api.stored_files() if "/shards/" in path] == [best]
