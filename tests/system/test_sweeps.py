"""Sweeps on the real service."""

import signal

from tests.support.runs import BATCHES, listener, stateful_config
from tests.support.service import ENDED, Service, wait_until

RATE = "optimizer.learning_rate.base"


def submit(service, config, **sweep):
    sweep = {"metric": "loss", "sampler": "grid"} | sweep
    posted = service.call("POST", "/v1/sweeps", json=config | {"sweep": sweep})
    return f"/v1/sweeps/{posted['id']}"


def trials(service, path):
    return service.get(f"{path}/trials")["trials"]


def finish(service, path):
    wait_until(lambda: service.get(path)["state"] in ENDED, what=lambda: str(trials(service, path)))
    assert service.get(path)["state"] == "succeeded", service.get(path)
    return trials(service, path)


def test_a_grid_that_suffers_kill_9_ends_with_the_same_trials_and_values(tmp_path):
    gate = tmp_path / "gate"
    with Service(tmp_path / "home") as service:
        dawdle = listener("Fault", action="dawdle", rank=0, iteration=15, gate=str(gate))
        config = stateful_config(service, dawdle, devices={"count": 1}, epochs=4)
        # The first two trials end before they would dawdle. The next two wait for the gate.
        parameters = {"epochs": {"values": [1, 4, 5]}, RATE: {"values": [0.01, 0.03]}}
        broken = submit(service, config, parameters=parameters)
        wait_until(lambda: sum(trial["iterations"] > 15 for trial in trials(service, broken)) == 2)
        service.stop(signal.SIGKILL)
        gate.touch()
        service.start(ready=False)
        resumed = finish(service, broken)
        unbroken = finish(service, submit(service, config, parameters=parameters))
        jobs = service.get("/v1/jobs", sort="created_at", sweep=broken.rpartition("/")[2])["jobs"]

    def outcomes(ended):
        return [(t["number"], t["state"], t["parameters"], t["value"]) for t in ended]

    assert [job["attempt"] for job in jobs] == [0, 0, 1, 1, 0, 0]
    assert outcomes(resumed) == outcomes(unbroken)
    assert len({trial["value"] for trial in resumed}) >= 4


def test_a_pruned_trial_stops_with_its_curve_and_a_model_that_has_its_value(service, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    dawdle = listener("Fault", action="dawdle", rank=0, iteration=BATCHES, gate=str(gate))
    config = stateful_config(service, devices={"count": 1}, epochs=9, listeners=[dawdle])
    parameters = {RATE: {"values": [0.01, 1e-6]}}
    path = submit(service, config, parameters=parameters, prune="asha", trials=1)
    finish(service, path)
    gate.unlink()  # The second trial is slow after its first epoch, so it cannot outrun the pruner.
    service.call("PATCH", path, json={"trials": 2})
    good, bad = finish(service, path)

    assert (good["state"], good["iterations"]) == ("succeeded", 9 * BATCHES)
    assert bad["state"] == "pruned"
    assert BATCHES <= bad["iterations"] < good["iterations"]
    curve = service.get(f"/v1/jobs/{bad['job']}/history")["iteration"]
    assert curve == list(range(bad["iterations"]))
    scored = service.run({"operation": "evaluation", "init_from": {"job": bad["job"]}})
    assert scored["result"] == service.job(bad["job"])["result"]
    assert scored["result"]["metrics"]["loss"] == bad["value"]


def test_a_sweep_of_a_script_passes_arguments_and_prunes(service, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, sys, time\n"
        "open('kept.txt', 'w').write('whole')\n"
        "os.utime('kept.txt', (0, 0))\n"
        "while os.stat('kept.txt').st_nlink < 2: time.sleep(0.01)  # Until it is an artifact.\n"
        "width = int(sys.argv[2])\n"
        "print('score', 1 / width, flush=True)\n"
        "time.sleep(0 if width == 1 else 600)\n"
    )
    metrics = {"score": {"pattern": r"score (\S+)", "operation": "training_validation"}}
    config = {"code": service.upload(script), "script": {"path": "train.py", "metrics": metrics}}
    parameters = {"script.args.width": {"min": 1, "max": 2}}
    settings = {"metric": "score", "mode": "max", "prune": "asha", "parallel": 1}
    ended = finish(service, submit(service, config, parameters=parameters, **settings))
    assert [(t["state"], t["value"]) for t in ended] == [("succeeded", 1), ("pruned", 0.5)]
    assert service.http.get(f"/v1/jobs/{ended[1]['job']}/artifacts/kept.txt").text == "whole"
