"""Ray Train as its PyTorch guide writes it: `prepare_model`, a DataLoader, `prepare_data_loader`.

It also gets fused Adam and bucket views, and reports only when it has a checkpoint. Its own
settings, such as the health check every two seconds, are its defaults.
"""

import itertools
import json
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from torch.utils.data import DataLoader

from benchmarks.options import RANKS
from benchmarks.peers import own_ray, parts, read_task, write_answer
from benchmarks.workloads import Config, Update

Task = dict[str, Any]


class Training:
    """One rank's part of a job."""

    def __init__(self, config: Config) -> None:
        data = parts.load_data(config)
        self.model = prepare_model(
            parts.build_model(config, data),
            parallel_strategy_kwargs={"gradient_as_bucket_view": True},
        )
        self.optimizer = parts.build_optimizer(config, self.model)
        self.loader = prepare_data_loader(
            DataLoader(data, config["batch_size"] // RANKS, shuffle=True)
        )

    def updates(self) -> Iterator[Update]:
        for epoch in itertools.count():
            self.loader.sampler.set_epoch(epoch)
            for x, y in self.loader:
                yield parts.update(self.model, self.optimizer, x, y)

    def save(self, iteration: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if _rank() == 0:
                state = (self.model.state_dict(), self.optimizer.state_dict(), iteration)
                torch.save(state, Path(folder, "state.pt"))
                checkpoint = train.Checkpoint.from_directory(folder)
            train.report({}, checkpoint)

    def restore(self) -> int:
        """How many updates the checkpoint holds."""
        if (checkpoint := train.get_checkpoint()) is None:
            return 0
        with checkpoint.as_directory() as folder:
            model, optimizer, iteration = torch.load(Path(folder, "state.pt"))
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        return int(iteration)


def _rank() -> int:
    return int(train.get_context().get_world_rank())


def _trainer(loop: Callable[[Task], None], task: Task, max_failures: int = 0) -> TorchTrainer:
    return TorchTrainer(
        loop,
        train_loop_config=task | {"folder": str(Path.cwd())},
        scaling_config=train.ScalingConfig(num_workers=RANKS),
        run_config=train.RunConfig(
            name=f"run-{time.time_ns()}",
            storage_path=str(Path.cwd() / "runs"),
            failure_config=train.FailureConfig(max_failures=max_failures),
        ),
    )


def _train_each(task: Task) -> None:
    answer = {
        name: list(itertools.islice(Training(config).updates(), config["iterations"]))
        for name, config in task["configs"].items()
    }
    if _rank() == 0:
        write_answer(answer, Path(task["folder"]))


def throughput(task: Task) -> None:
    _trainer(_train_each, task).fit()


def start(task: Task) -> None:
    """Answers with the seconds from each `fit()` to its first update."""
    seconds = []
    for _ in range(task["repeats"]):
        trainer = _trainer(_train_each, {"configs": {"job": task["config"]}})
        began = time.time()
        trainer.fit()
        first = Update(*json.loads(Path("answer.json").read_text())["job"][0])
        seconds.append(first.ended - began)
    write_answer(seconds)


def _train_until_killed(task: Task) -> None:
    """The last rank leaves a file after its first update, and one when it may be killed."""
    folder, config = Path(task["folder"]), task["config"]
    attempt = len(list(folder.glob("updated-*")))
    training = Training(config)
    done = training.restore()
    every = config["checkpoints"]["every_iterations"]

    def mark(name: str, value: Any) -> None:
        if _rank() == RANKS - 1:
            (folder / "draft").write_text(json.dumps(value))
            (folder / "draft").replace(folder / f"{name}-{attempt}")

    for count, update in enumerate(training.updates(), 1):
        if count == 1:
            mark("updated", {"time": update.ended, "iteration": done})
            if attempt == len(task["delays"]):
                return
        if count % every == 0:
            training.save(done + count)
        if count == every:
            train.get_all_reported_checkpoints()  # Waits until the controller has it.
            mark("saved", os.getpid())


def recovery(task: Task) -> None:
    """Answers with the seconds from each kill to the next update."""
    killed = []

    def kill_each() -> None:
        for attempt, delay in enumerate(task["delays"]):
            while not (saved := Path(f"saved-{attempt}")).exists():
                time.sleep(0.1)
            time.sleep(delay)
            killed.append(time.time())
            os.kill(int(saved.read_text()), signal.SIGKILL)

    threading.Thread(target=kill_each, daemon=True).start()
    _trainer(_train_until_killed, task, max_failures=len(task["delays"])).fit()
    firsts = [json.loads(Path(f"updated-{n + 1}").read_text()) for n in range(len(killed))]
    if not all(first["iteration"] for first in firsts):
        raise RuntimeError("Ray Train started over, and not from its checkpoint")
    write_answer([first["time"] - then for first, then in zip(firsts, killed, strict=True)])


def main() -> None:
    task = read_task()
    measure = {"throughput": throughput, "start": start, "recovery": recovery}[task["measure"]]
    with own_ray():
        measure(task)


if __name__ == "__main__":
    main()
