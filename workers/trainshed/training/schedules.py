"""The learning rate and weight decay of one parameter group."""

from collections.abc import Collection
from typing import Any

from trainshed.components.base import ParameterGroup
from trainshed_core.errors import JobError

Group = dict[str, Any]
"""One of a torch optimizer's `param_groups`."""

KEYS = {"lr": "learning_rate", "weight_decay": "weight_decay"}
"""Torch's names, with the config's."""


class GroupSchedule:
    """It writes a value only when that changes, so a rate that job code has set stays in force."""

    def __init__(
        self, group: Group, planned: ParameterGroup, follows: Collection[str], field: str
    ) -> None:
        """`follows` has the keys that the config's schedules decide."""
        self.planned, self._field = planned, field
        self._follows = [key for key in KEYS if key in follows and planned.schedule(key)]
        self._unscaled_rate: float | None = None
        self._used: dict[str, float] = {}
        self.note_used(group)
        self._scheduled = dict(self._used)

    @property
    def has_own_rate(self) -> bool:
        return "lr" not in self._follows

    def apply(self, group: Group, iteration: int, scale: float, last_scale: float) -> None:
        """Set the values of the update at `iteration`. `last_scale` is in the group's rate now."""
        if scale != last_scale and group.get("lr") is not None:
            rate, unscaled = float(group["lr"]), self._unscaled_rate
            if unscaled is None or rate != unscaled * last_scale:  # Job code has set it.
                unscaled = self._unscaled_rate = rate / (last_scale or 1)
            group["lr"] = unscaled * scale
            if self._used.get("lr") == rate:
                self._used["lr"] = group["lr"]
        for key in self._follows:
            value = self.planned.schedule(key)(iteration)  # type: ignore[misc]
            if value == self._scheduled.get(key):
                continue
            if key in self._scheduled and float(group[key]) != self._used[key]:
                raise JobError(
                    f'{self._field}.{KEYS[key]}: job code has set the optimizer\'s "{key}", and '
                    "this schedule would overwrite that. Give the config a constant, or call "
                    "run.scale_learning_rate"
                )
            group[key] = self._scheduled[key] = value
            if key == "lr":
                group[key], self._unscaled_rate = value * scale, value
            self._used[key] = group[key]

    def note_used(self, group: Group) -> None:
        """Call after each update. A value that has served for one may be overwritten."""
        for key in self._follows:
            self._used[key] = float(group[key])

    def state_dict(self) -> dict[str, Any]:
        return {
            "follows": self._follows,
            "scheduled": self._scheduled,
            "used": self._used,
            "unscaled_rate": self._unscaled_rate,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._follows = state.get("follows", self._follows)
        self._scheduled, self._used = dict(state["scheduled"]), dict(state["used"])
        self._unscaled_rate = state["unscaled_rate"]
