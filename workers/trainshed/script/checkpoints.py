"""Turns the folders that a script's ranks saved into the parts of one checkpoint."""

import math
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct, json, structs

from trainshed.device.artifacts import ArtifactFolder, sha256_of
from trainshed.script.channel import Saved
from trainshed.script.peers import Peers, Placement
from trainshed.script.state import RankState, state_file
from trainshed.script.uplink import Sums, Uplink
from trainshed.training.checkpoints.inputs import InputRecord
from trainshed_core.config.job import Best
from trainshed_core.errors import JobError
from trainshed_core.protocol import SCRIPT_STATE_FOLDER, AttemptSpec, CheckpointPart, FileInfo

MAX_FILES = 10_000
"""The most files in one checkpoint."""


class _Share(Struct, frozen=True):
    """What one rank tells the others of its part."""

    iteration: int
    names: list[str]
    validation: dict[str, Sums]


class CheckpointSender:
    def __init__(
        self,
        spec: AttemptSpec,
        best: Best | None,
        state: RankState,
        peers: Peers,
        uplink: Uplink,
        inputs: InputRecord,
    ) -> None:
        self._place = Placement.of(spec)
        self._best, self._state = best, state
        self._peers, self._uplink = peers, uplink
        self._artifacts = ArtifactFolder(spec.artifact_dir, spec.work_dir)
        self._inputs = inputs
        self._number = 0
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._sending: Future[None] | None = None

    def take(self, saved: Saved, catch_up: Callable[[], None]) -> None:
        """Every rank calls it while its script rests. The files are hashed after it returns.

        `catch_up` sends the scripts' events so far, and brings the artifact folder up to date.
        """
        self.wait()
        self._peers.barrier()
        catch_up()
        copies = self._artifacts.copy() if self._place.local_rank == 0 else None
        folder, rank = Path(saved.folder), self._place.rank
        mine = _Share(saved.at.iteration, _names_in(folder), self._uplink.validation)
        shares = self._peers.gather(mine, _Share)
        _check(shares)
        # Of several files with one name the lowest rank's is kept, as one would be in one folder.
        taken = {name for share in shares[:rank] for name in share.names}
        names = [name for name in mine.names if name not in taken] + [state_file(rank)]
        metrics = _metrics(shares)
        is_best = self._improves(metrics)
        self._state.iteration, self._state.logged = saved.at.iteration, saved.clock
        (folder / SCRIPT_STATE_FOLDER).mkdir(exist_ok=True)
        (folder / state_file(rank)).unlink(missing_ok=True)
        (folder / state_file(rank)).write_bytes(json.encode(self._state))
        part = CheckpointPart(
            number=self._number,
            at=saved.at,
            events=self._uplink.events,
            media=self._uplink.media,
            folder=saved.folder,
            files=[],
            best=is_best,
            metrics=metrics,
            interim=saved.interim and not is_best,
        )
        self._number += 1

        def send() -> None:
            records = [file.relative_to(folder).as_posix() for file in self._inputs.save(folder)]
            files = [_describe(folder, name) for name in names + records]
            artifacts = None if copies is None else self._artifacts.describe(copies)
            self._uplink.send(structs.replace(part, files=files, artifacts=artifacts))

        self._sending = self._thread.submit(send)

    def check(self) -> None:
        if self._sending is not None and self._sending.done():
            self.wait()

    def wait(self) -> None:
        """Until the last part is sent. Raises what sending it raised."""
        sending, self._sending = self._sending, None
        if sending is not None:
            sending.result()

    def _improves(self, metrics: dict[str, float]) -> bool:
        if self._best is None or not math.isfinite(
            value := metrics.get(self._best.metric, math.nan)
        ):
            return False
        sign, best = -1 if self._best.mode == "max" else 1, self._state.best
        if best is not None and sign * value >= sign * best:
            return False
        self._state.best = value
        return True


def _names_in(folder: Path) -> list[str]:
    """A file that is linked elsewhere is copied, since the script may go on to change it there."""
    names = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() and not path.is_file():
            raise JobError(f"trainshed.checkpoint: {name} is a link; save the files themselves")
        if not path.is_file() or name.startswith(f"{SCRIPT_STATE_FOLDER}/"):
            continue
        if not name.isprintable():
            raise JobError(f"trainshed.checkpoint: {name!a} cannot name a file; rename it")
        if path.is_symlink() or path.stat().st_nlink > 1:
            Path(shutil.copyfile(path, f"{folder}.copy")).replace(path)
        names.append(name)
    return names


def _check(shares: list[_Share]) -> None:
    for rank, share in enumerate(shares):
        if share.iteration != shares[0].iteration:
            raise JobError(
                f"trainshed.checkpoint: rank 0 gave the iteration {shares[0].iteration} and rank "
                f"{rank} gave {share.iteration}; every rank must give the same"
            )
    if len({name for share in shares for name in share.names}) > MAX_FILES:
        raise JobError(f"a checkpoint may hold {MAX_FILES:,} files; pack them in an archive")


def _metrics(shares: list[_Share]) -> dict[str, float]:
    """The weighted means over the ranks of the validation that followed the last update."""
    totals: dict[str, tuple[float, float]] = {}
    for share in shares:
        for name, (iteration, total, weight) in share.validation.items():
            if iteration >= share.iteration and weight:
                before = totals.get(name, (0.0, 0.0))
                totals[name] = before[0] + total, before[1] + weight
    return {name: total / weight for name, (total, weight) in totals.items()}


def _describe(folder: Path, name: str) -> FileInfo:
    return FileInfo(name, (folder / name).stat().st_size, sha256_of(folder / name))
