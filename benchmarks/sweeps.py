"""What a sweep of short trials costs, what pruning saves, and whether 5,000 trials slow anything.

Short trials: an MLP 784-128-10 makes three epochs over 8,000 Fashion-MNIST rows, at each of 40
learning rates, on two cores. Trainshed's clock runs from the POST to the sweep's end, on a ready
service; it stores every loss and checkpoints each trial. Ray Tune's covers `fit()` on a running
cluster. The bare loop runs in one warm process, and its time is halved.

Pruning: the same TPE sweep over all of Fashion-MNIST, once without pruning and once with ASHA. Each
best accuracy is that of a trial's model on the test set, which here serves as validation data.

Many trials: the real API, database and reconciler, with TPE and ASHA. The benchmark plays each job
in place of the scheduler, so nothing is trained. A pass takes in one ended trial and submits the
next. It and the views are timed over the first 100 trials, and again over the last 100.
"""

import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.options import Options
from benchmarks.peers import run_peer
from benchmarks.report import number, print_table, progress, ratio, spread
from benchmarks.service import PATIENCE_SECONDS, BenchService, Json, seconds_of
from benchmarks.workloads import COMMON, FASHION, FASHION_FILES, ONE_DEVICE
from tests.support.api import serve_api
from tests.support.service import ENDED
from tests.support.sweeps import RATE, PlayedSweep, grid, validate

TRIAL = {
    **COMMON,
    **ONE_DEVICE,
    "model": {"type": "mlp", "hidden": [128]},
    "batch_size": 128,
    "evaluators": [{"type": "accuracy"}],
}
SPACE = {
    RATE: {"min": 1e-5, "max": 1e-1, "log": True},
    "optimizer.weight_decay": {"min": 1e-7, "max": 1e-2, "log": True},
    "model.hidden": {"values": [[32], [128], [128, 128]]},
}
TEST_FILES = {
    "images": str(FASHION / "t10k-images-idx3-ubyte.gz"),
    "labels": str(FASHION / "t10k-labels-idx1-ubyte.gz"),
}
VIEWS = {
    "the sweep": "/v1/sweeps/{}",
    "the sweeps": "/v1/sweeps",
    "its leaderboard": "/v1/sweeps/{}/trials?sort=best&limit=20",
    "the jobs": "/v1/jobs?limit=20",
    "the jobs by accuracy": "/v1/jobs?limit=20&sort=-result.accuracy",
}


def _run_sweep(service: BenchService, config: Json) -> tuple[float, Json]:
    """Its seconds, and the sweep at its end."""
    began = time.time()
    sweep = service.call("POST", "/v1/sweeps", json=config)
    while sweep["state"] not in ENDED and time.time() < began + 3 * PATIENCE_SECONDS:
        time.sleep(0.5)
        sweep = service.get(f"/v1/sweeps/{sweep['id']}")
    if sweep["state"] != "succeeded":
        raise RuntimeError(f"the sweep is {sweep['state']}: {sweep['reason']}")
    return seconds_of(sweep["ended_at"]) - began, sweep


def _few_rows(folder: Path) -> Json:
    from benchmarks.peers.parts import load_data

    x, y = load_data({"data": {"type": "idx", "train": FASHION_FILES}})[:10_000]
    x = (x * 255).round().byte()
    data = {"type": "npz"}
    for split, rows in (("train", slice(8000)), ("validation", slice(8000, None))):
        data[split] = str(folder / f"{split}.npz")
        np.savez(data[split], x=x[rows].numpy(), y=y[rows].numpy())
    return data


def short_trials(options: Options) -> None:
    rates = np.geomspace(1e-4, 1e-1, 4 if options.quick else 40).tolist()
    config = TRIAL | {"data": _few_rows(options.folder), "epochs": 3}
    results = {}
    with BenchService(options.folder) as service:
        progress("Trainshed")
        sweep = config | {"sweep": grid(*rates)}
        runs = [_run_sweep(service, sweep) for _ in range(options.repeats)]
        results["Trainshed"] = [(seconds, sweep["best"]["value"]) for seconds, sweep in runs]
    for system, title in (("bare", "a bare warm loop"), ("tune", "Ray Tune, `reuse_actors`")):
        progress(title)
        task = {"system": system, "config": config, "rates": rates, "repeats": options.repeats}
        results[title] = run_peer("trials", task, options.folder)
    ours = [seconds for seconds, _ in results["Trainshed"]]
    rows = []
    for title, runs in results.items():
        seconds, best = zip(*runs, strict=True)
        rows.append([title, len(rates), spread(seconds), ratio(ours, seconds), f"{best[0]:.4f}"])
    print_table(["system", "trials", "seconds", "Trainshed over it", "best accuracy"], rows)


def pruning(options: Options) -> None:
    trials, epochs = (4, 2) if options.quick else (40, 16)
    data = {"type": "idx", "train": FASHION_FILES, "validation": TEST_FILES}
    config = TRIAL | {
        "data": data,
        "epochs": epochs,
        "checkpoints": {"best": {"metric": "accuracy"}},
    }
    if options.quick:
        config["data"] = _few_rows(options.folder)
    rows, unpruned = [], 0
    with BenchService(options.folder) as service:
        for prune in ("none", "asha"):
            progress(f"prune: {prune}")
            settings = {"metric": "accuracy", "trials": trials, "prune": prune, "parameters": SPACE}
            seconds, sweep = _run_sweep(service, config | {"sweep": settings})
            ended = service.get(f"/v1/sweeps/{sweep['id']}/trials")["trials"]
            updates = sum(trial["iterations"] for trial in ended)
            unpruned = unpruned or updates
            counts = [trials, sweep["counts"]["pruned"], f"{updates:,}", number(updates / unpruned)]
            rows.append([prune, *counts, number(seconds), f"{sweep['best']['value']:.4f}"])
    print_table(["prune", "trials", "pruned", "updates", "share", "seconds", "best accuracy"], rows)


def many_trials(options: Options) -> None:
    trials, timed = (30, 10) if options.quick else (5000, 100)
    times: defaultdict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    accuracies = np.random.default_rng(0).random(trials)
    progress(f"{trials:,} trials")
    with serve_api(options.folder / "played") as api:
        settings = grid(parameters=SPACE, sampler="tpe", prune="asha", trials=trials, parallel=1)
        sweep = PlayedSweep(api, settings).reconcile()
        calls = {"a pass of the reconciler": sweep.reconcile} | {
            title: lambda path=path: api.http.get(path.format(sweep.id)).raise_for_status()
            for title, path in VIEWS.items()
        }
        calls["the scheduler's read of the queue"] = api.store.attempts.open_jobs
        for index, accuracy in enumerate(accuracies.tolist()):
            job = api.start(api.store.attempts.open_jobs()[0].id)
            validate(job, 0, accuracy)
            job.finish()
            if timed <= index < trials - timed:
                sweep.reconcile()
                continue
            for title, call in calls.items():
                began = time.perf_counter()
                call()
                times[title][index >= timed].append((time.perf_counter() - began) * 1000)
    print_table(
        ["milliseconds for", f"trials 0 to {timed}", f"{trials - timed:,} to {trials:,}"],
        ([title, spread(first), spread(last)] for title, (first, last) in times.items()),
    )


def run(options: Options) -> None:
    short_trials(options)
    pruning(options)
    many_trials(options)
