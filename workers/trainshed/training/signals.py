"""Control signals: what one rank learns, and all must act on at the same point."""

from collections.abc import Sequence
from typing import Any

from trainshed.training.collectives import Collectives
from trainshed.training.state import TrainState
from trainshed_core.at import At
from trainshed_core.protocol import Link, ScaleChange, Stop, Suspend


class Signals:
    """Stops, suspends, timed checkpoints and rate changes.

    With each gradient the ranks exchange one flag, which says whether any has a signal pending.
    Only then do they gather the signals themselves.
    """

    def __init__(
        self,
        link: Link,
        collectives: Collectives,
        state: TrainState,
        changes: Sequence[ScaleChange],
    ) -> None:
        self._link, self._collectives, self._state = link, collectives, state
        self.suspending = False
        self.checkpoint_asked = False
        self._changes = {c.number: (c.at.iteration, c.scale) for c in changes if c.at is not None}
        """By number, the iteration at which each rate change begins, and its scale."""
        self._unplaced = [(c.number, c.scale) for c in changes if c.at is None]
        """Rate changes that begin with the next update."""
        self._pending: dict[str, Any] = {}

    def ask_to_stop(self, reason: str) -> None:
        self._pending.setdefault("stop", reason)

    def ask_for_checkpoint(self) -> None:
        self._pending["checkpoint"] = True

    def checkpoint_taken(self) -> None:
        self._pending.pop("checkpoint", None)
        self.checkpoint_asked = False

    def poll(self) -> bool:
        """Read the service's commands. Returns whether this rank has a signal for the others."""
        while (command := self._link.receive()) is not None:
            if isinstance(command, Suspend):
                self._pending["suspend"] = True
            elif isinstance(command, Stop):
                self.ask_to_stop(command.reason)
            elif isinstance(command, ScaleChange):
                self._pending.setdefault("changes", []).append((command.number, command.scale))
        return bool(self._pending)

    def sync(self, place: str) -> None:
        """Share pending signals now, rather than with the next gradient. Every rank must call."""
        if self._collectives.check_in(place, self.poll()):
            self.share()

    def share(self) -> None:
        """Gather all ranks' signals. Every rank must call it once any rank's `poll` was true."""
        mine, self._pending = self._pending, {}
        for signals in self._collectives.gather(mine):
            if self._state.stop_reason is None:
                self._state.stop_reason = signals.get("stop")
            self.suspending |= "suspend" in signals
            self.checkpoint_asked |= "checkpoint" in signals
            self._unplaced += signals.get("changes", [])

    def scale_for(self, at: At) -> float:
        """The learning rates' scale in the update at `at`, which is about to be made."""
        while self._unplaced:
            number, scale = self._unplaced.pop(0)
            if number not in self._changes:
                self._changes[number] = (at.iteration, scale)
                if at.rank == 0:
                    self._link.send(ScaleChange(number, scale, at))
        begun = [number for number, (start, _) in self._changes.items() if start <= at.iteration]
        return self._changes[max(begun)][1] if begun else 1.0
