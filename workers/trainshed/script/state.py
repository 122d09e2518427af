"""What Trainshed itself keeps in a script's checkpoint, and where a script's values belong."""

from pathlib import Path

from msgspec import Struct, field, json

from trainshed_core.protocol import SCRIPT_STATE_FOLDER, AttemptSpec


class Clock(Struct):
    """Fills in the iteration and epoch of a value that came without them."""

    iteration: int | None = None
    epoch: int = 0
    counts: dict[str, int] = {}
    """How many values each series had while no iteration was known."""

    def place(self, series: str, iteration: int | None, epoch: int | None) -> tuple[int, int]:
        """The value's epoch and iteration."""
        if epoch is not None:
            self.epoch = epoch
        if iteration is not None:
            self.iteration = iteration
        return self.epoch, self.count(series) if self.iteration is None else self.iteration

    def count(self, series: str) -> int:
        self.counts[series] = self.counts.get(series, -1) + 1
        return self.counts[series]


class RankState(Struct):
    """One rank's file in a checkpoint. A new field needs a default, since old files lack it."""

    iteration: int = -1
    """The last update that the checkpoint holds."""
    logged: Clock = field(default_factory=Clock)
    printed: Clock = field(default_factory=Clock)
    best: float | None = None
    """The best value so far of the config's `checkpoints.best`."""


def state_file(rank: int) -> str:
    return f"{SCRIPT_STATE_FOLDER}/rank-{rank}.json"


def restored_folder(spec: AttemptSpec) -> Path | None:
    folder = spec.resume_from or spec.init_from
    return Path(folder) if folder else None


def load_state(spec: AttemptSpec) -> RankState:
    """A rank that the checkpoint's gang did not have takes rank 0's. A fork has its own best."""
    if (folder := restored_folder(spec)) is None:
        return RankState()
    file = folder / state_file(spec.rank)
    file = file if file.exists() else folder / state_file(0)
    state = json.decode(file.read_bytes(), type=RankState)
    if spec.resume_from is None:
        state.best = None
    return state
