"""A sweep's trials in a bare loop, and the same loop under Ray Tune with `reuse_actors`.

The loop indexes tensors that are already in memory, validates after each epoch, and saves nothing.
"""

import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

from benchmarks.options import RANKS
from benchmarks.peers import own_ray, parts, read_task, write_answer
from benchmarks.workloads import Config

Task = dict[str, Any]


@cache
def _load(file: str) -> TensorDataset:
    return parts.load_data({"data": {"type": "npz", "train": file}})


def accuracies(config: Config, rate: float) -> Iterator[float]:
    """One trial: the accuracy after each epoch."""
    torch.set_num_threads(1)
    train, validation = (_load(config["data"][split]) for split in ("train", "validation"))
    model = parts.build_model(config, train)
    optimizer = parts.build_optimizer({"optimizer": {"learning_rate": rate}}, model)
    for _ in range(config["epochs"]):
        for rows in torch.randperm(len(train)).split(config["batch_size"]):
            parts.update(model, optimizer, *train[rows])
        with torch.no_grad():
            x, y = validation.tensors
            accuracy = (model(x).argmax(1) == y).float().mean().item()
        yield accuracy


def bare(task: Task) -> tuple[float, float]:
    """On one core, so its time is divided by the cores that the others use."""
    list(accuracies(task["config"], task["rates"][0]))
    began = time.perf_counter()
    best = max(list(accuracies(task["config"], rate))[-1] for rate in task["rates"])
    return (time.perf_counter() - began) / RANKS, best


def ray_tune(task: Task) -> tuple[float, float]:
    from ray import tune

    def trial(parameters: dict[str, float]) -> None:
        from benchmarks.peers.trials import accuracies  # So that an actor keeps its data.

        for accuracy in accuracies(task["config"], parameters["rate"]):
            tune.report({"accuracy": accuracy})

    tuner = tune.Tuner(
        trial,
        param_space={"rate": tune.grid_search(task["rates"])},
        tune_config=tune.TuneConfig(metric="accuracy", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=tempfile.mkdtemp(dir=Path.cwd()), verbose=0),
    )
    began = time.perf_counter()
    results = tuner.fit()
    seconds = time.perf_counter() - began
    if results.errors:
        raise results.errors[0]
    return seconds, results.get_best_result().metrics["accuracy"]


def main() -> None:
    task = read_task()
    if task["system"] == "bare":
        write_answer([bare(task) for _ in range(task["repeats"])])
        return
    with own_ray():
        write_answer([ray_tune(task) for _ in range(task["repeats"])])


if __name__ == "__main__":
    main()
