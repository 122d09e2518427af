"""What one rank learns and all must act on at the same point: stops, suspends, rate changes."""

from collections.abc import Sequence

from trainshed.training.position import TrainState
from trainshed.training.sync.base import Sync
from trainshed_core.at import At
from trainshed_core.protocol import Link, ScaleChange, Suspend


class Control:
    """Ranks share one flag that says whether any has news, and the news only when one has."""

    def __init__(
        self, link: Link, sync: Sync, position: TrainState, changes: Sequence[ScaleChange]
    ) -> None:
        self._link = link
        self._sync = sync
        self._position = position
        self.suspending = False
        self.checkpoint_asked = False
        self._changes = {c.number: (c.at.iteration, c.scale) for c in changes if c.at is not None}
        self._new_changes = [(c.number, c.scale) for c in changes if c.at is None]
        self._unanswered: list[tuple[int, float]] = []
        self._news: dict[str, object] = {"changes": self._new_changes} if self._new_changes else {}

    def ask_to_stop(self, reason: str) -> None:
        self._news.setdefault("stop", reason)

    def ask_for_checkpoint(self) -> None:
        self._news["checkpoint"] = True

    def checkpoint_taken(self) -> None:
        self._news.pop("checkpoint", None)
        self.checkpoint_asked = False

    def has_news(self) -> bool:
        while (command := self._link.receive()) is not None:
            if isinstance(command, Suspend):
                self._news["suspend"] = True
            else:
                self._new_changes.append((command.number, command.scale))
                self._news["changes"] = self._new_changes
        return bool(self._news)

    def agree(self) -> None:
        """LocalBatch any news now, rather than with the next gradients."""
        if self._sync.sum([self.has_news()])[0]:
            self.share_news()

    def share_news(self) -> None:
        """Every rank must call it once any rank `has_news`."""
        mine, self._news, self._new_changes = self._news, {}, []
        for news in self._sync.group.gather(mine):
            if self._position.stop_reason is None:
                self._position.stop_reason = news.get("stop")
            self.suspending |= "suspend" in news
            self.checkpoint_asked |= "checkpoint" in news
            self._unanswered += news.get("changes", [])

    def scale_for(self, at: At) -> float:
        """The scale of the update at `at`, which is about to be made."""
        while self._unanswered:
            number, scale = self._unanswered.pop(0)
            if number not in self._changes:
                self._changes[number] = (at.iteration, scale)
                if at.rank == 0:
                    self._link.send(ScaleChange(number, scale, at))
        begun = [number for number, (start, _) in self._changes.items() if start <= at.iteration]
        return self._changes[max(begun)][1] if begun else 1.0
