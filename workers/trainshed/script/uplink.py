"""Merges all that a rank's script logs, prints and writes into one stream to the service."""

import threading

import numpy as np
from msgspec import structs

from trainshed_core.at import At, Operation
from trainshed_core.events import EventBatch, Media
from trainshed_core.protocol import Command, Link, Message

Sums = tuple[int, float, float]
"""An iteration, and of a series' values there the weighted sum and the weights' sum."""


class Uplink:
    """A `Link` that numbers events and media anew, and notes what the events say."""

    def __init__(self, link: Link, at: At) -> None:
        self._link = link
        self._sending = threading.Lock()
        self.events = 0
        self.media = 0
        self.at = at
        """How far the script has got, by its training events."""
        self.logged_names: set[str] = set()
        """The series that the script has logged by its own calls."""
        self.validation: dict[str, Sums] = {}
        """The newest values of each validation series."""

    def send(self, message: Message) -> None:
        with self._sending:
            if isinstance(message, EventBatch):
                message = structs.replace(message, first=self.events)
                self.events += len(message.rows)
                self._note(message)
            elif isinstance(message, Media):
                message = structs.replace(message, number=self.media)
                self.media += 1
            self._link.send(message)

    def send_logged(self, message: EventBatch | Media) -> None:
        """Send what the script logged by its own calls."""
        if isinstance(message, EventBatch):
            self.logged_names.update(name for name, _ in message.series)
        self.send(message)

    def receive(self) -> Command | None:
        return self._link.receive()

    def _note(self, batch: EventBatch) -> None:
        rows = batch.rows
        # Other series may count in other steps, so the script's own calls come first.
        logged = self.logged_names
        leads = [op is Operation.TRAINING and (not logged or n in logged) for n, op in batch.series]
        validates = [op is Operation.TRAINING_VALIDATION for _, op in batch.series]
        leading, validated = (rows[np.array(mask)[rows["series"]]] for mask in (leads, validates))
        for epoch, iteration in leading[-1:][["epoch", "iteration"]].tolist():
            # Without calls, each series counts for itself, and the job is as far as the furthest.
            furthest = max(int(leading["iteration"].max()), self.at.iteration)
            self.at = self.at.copy(epoch=epoch, iteration=iteration if logged else furthest)
        columns = ["series", "iteration", "value", "weight"]
        for series, iteration, value, weight in validated[columns].tolist():
            name = batch.series[series][0]
            newest, total, weights = self.validation.get(name, (iteration, 0.0, 0.0))
            if newest != iteration:
                total = weights = 0.0
            self.validation[name] = iteration, total + weight * value, weights + weight
