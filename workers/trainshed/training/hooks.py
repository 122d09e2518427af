"""Calls the listeners' hooks."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

from trainshed.listener import Listener, Run, Weighted
from trainshed.training.packing import copied
from trainshed.training.run import RankRun
from trainshed.training.signals import Signals
from trainshed_core.at import At, Operation

Hook = Callable[[Run, At], None]


class Hooks:
    def __init__(self, run: RankRun, listeners: Sequence[Listener], signals: Signals) -> None:
        self.run, self._listeners, self._signals = run, listeners, signals

    def find(self, name: str, operation: Operation | None = None) -> list[Hook]:
        """The listeners' hooks of that name which do something, for `operation` if it is given."""
        return [
            getattr(listener, name)
            for listener in self._listeners
            if _overrides(listener, name)
            and (operation is None or operation in listener.operations)
        ]

    def job_code_has(self, *names: str) -> bool:
        """Whether a listener of the job's own has one of these hooks."""
        return any(
            _overrides(listener, name)
            for listener in self._listeners
            if not type(listener).__module__.startswith("trainshed.listeners.")
            for name in names
        )

    def call(self, hooks: Sequence[Hook]) -> None:
        for hook in hooks:
            hook(self.run, self.run.at)

    def call_hook(self, name: str, at: At) -> None:
        """Call a hook that is not a batch's, and learn whether any rank was stopped in it."""
        self.run.at = at
        self.call(self.find(name))
        self._signals.sync(f"the end of {name}")

    def tell_of(self, error: BaseException) -> None:
        """Call `on_exception`. What that raises is printed, and does not replace `error`."""
        self.run.muted = False
        for listener in self._listeners:
            try:
                listener.on_exception(self.run, self.run.at, error)
            except Exception:
                traceback.print_exc(chain=False)

    def state_dict(self) -> dict[str, Any]:
        return {
            "listeners": [
                copied(listener.state_dict(), f"{type(listener).__name__}.state_dict()")
                for listener in self._listeners
            ],
            "local_losses": {n: tuple(map(float, x)) for n, x in self.run.local_losses.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for listener, saved in zip(self._listeners, state["listeners"], strict=True):
            listener.load_state_dict(copied(saved, "a listener's state"))
        self.run.local_losses = {name: Weighted(*x) for name, x in state["local_losses"].items()}


def _overrides(listener: Listener, name: str) -> bool:
    return getattr(getattr(listener, name), "__func__", None) is not getattr(Listener, name)
