"""Buffers a rank's events and progress, and sends them from a thread of its own."""

import math
import threading
import time
from collections import deque
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from trainshed.components.base import Scalar
from trainshed.media import to_png
from trainshed_core.at import At, Frame, Operation
from trainshed_core.errors import JobError
from trainshed_core.events import EVENT_ROW, EventBatch, Media
from trainshed_core.limits import MAX_CAPTION, MAX_SERIES, MAX_SERIES_NAME, MAX_TEXT
from trainshed_core.protocol import Link, Progress
from trainshed_core.schemas.media import MediaKind

PERIOD_SECONDS = 0.125
MAX_BATCH = 20_000
"""The most events in one message. With more than this unsent, logging waits for the link."""


class Series:
    """One series on one rank, with its values at the last iteration that had any."""

    __slots__ = ("iteration", "key", "newest")

    def __init__(self, name: str, operation: Operation) -> None:
        self.key = (name, operation)
        self.iteration = -1
        self.newest: list[tuple[Scalar, Scalar]] = []

    def sums(self) -> tuple[float, float, float, int]:
        """Of the newest values: the weighted sum, the weights' sum, the plain sum and the count."""
        pairs = [(float(value), float(weight)) for value, weight in self.newest]
        return (
            sum(value * weight for value, weight in pairs if weight),
            sum(weight for _, weight in pairs),
            sum(value for value, _ in pairs),
            len(pairs),
        )


class Reporter:
    """Only the training thread logs. Any thread may flush."""

    def __init__(self, link: Link, caller: str = "run") -> None:
        """`caller` is what job code calls `log` on, for the words of an error."""
        self.link = link
        self._caller = caller
        self.logged = 0
        self.media_logged = 0
        self.series: dict[tuple[str, Operation], Series] = {}
        self.progress: Progress | None = None
        """Set it as often as you like: the newest is sent with the next events."""
        self._pending: deque[tuple[Series, At, float, Scalar, Scalar]] = deque()
        self._sent = 0
        self._sent_progress: Progress | None = None
        self._sending = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._keep_sending, name="reporter", daemon=True)
        self._thread.start()

    def log(self, name: str, value: SupportsFloat, weight: SupportsFloat, at: At) -> None:
        try:
            series = self.series[name, at.operation]
        except (KeyError, TypeError):
            series = self._add_series(name, at.operation)
        number = value if type(value) is float else self._scalar(value, name, "value")
        size = weight if type(weight) is float else self._scalar(weight, name, "weight")
        if type(size) is float and not 0 <= size < math.inf:
            raise self._error("log", name, f"the weight is {size}; it must be finite and >= 0")
        if series.iteration != at.iteration:
            series.iteration, series.newest = at.iteration, []
        series.newest.append((number, size))
        self._pending.append((series, at, time.time(), number, size))
        self.logged += 1
        if len(self._pending) > MAX_BATCH:
            self.flush()

    def log_image(self, name: str, image: Any, caption: str, at: At) -> None:
        self._check_name("log_image", name)
        try:
            data = to_png(image.full_tensor() if isinstance(image, DTensor) else image)
        except ValueError as error:
            raise self._error("log_image", name, str(error)) from None
        self._send_media(name, "image", data, _cut(str(caption), MAX_CAPTION), at)

    def log_text(self, name: str, text: str, at: At) -> None:
        self._check_name("log_text", name)
        if not isinstance(text, str):
            raise self._error("log_text", name, f"give a str, not a {type(text).__name__}")
        self._send_media(name, "text", _cut(text, MAX_TEXT).encode(), "", at)

    def hurry(self) -> None:
        """Send now rather than at the next period, without waiting for it."""
        self._wake.set()

    def flush(self) -> None:
        """Send all that was logged before this call."""
        with self._sending:
            progress, count = self.progress, len(self._pending)
            if count:
                self.link.send(self._take(count))
            if progress is not None and progress is not self._sent_progress:
                self.link.send(progress)
                self._sent_progress = progress

    def close(self) -> None:
        self._closed = True
        self.hurry()
        self._thread.join()
        self.flush()

    def state_dict(self) -> list[Any]:
        """The newest values, which listeners may ask for after a restart."""
        return [
            (*series.key, series.iteration, [(float(v), float(w)) for v, w in series.newest])
            for series in self.series.values()
        ]

    def load_state_dict(self, state: list[Any]) -> None:
        for name, operation, iteration, newest in state:
            series = self._add_series(name, Operation(operation))
            series.iteration, series.newest = iteration, newest

    def _keep_sending(self) -> None:
        while not self._closed:
            self._wake.wait(PERIOD_SECONDS)
            self._wake.clear()
            self.flush()

    def _send_media(self, name: str, kind: MediaKind, data: bytes, caption: str, at: At) -> None:
        number, now = self.media_logged, time.time_ns() // 1_000_000
        self.media_logged += 1
        self.link.send(Media(number, str(name), kind, at, now, data, caption))

    def _error(self, method: str, name: object, problem: str) -> JobError:
        return JobError(f'{self._caller}.{method}("{name}"): {problem}')

    def _check_name(self, method: str, name: object) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_SERIES_NAME and name.isprintable()):
            raise JobError(
                f"{self._caller}.{method}: {name!r:.100} cannot name a series; "
                f"use one line of 1 to {MAX_SERIES_NAME} printable characters"
            )

    def _add_series(self, name: object, operation: Operation) -> Series:
        self._check_name("log", name)
        if len(self.series) >= MAX_SERIES:
            problem = (
                f"the job already has {MAX_SERIES:,} series, the most allowed. "
                "Leave the iteration out of the name: every value is tagged with it"
            )
            raise self._error("log", name, problem)
        series = self.series[str(name), operation] = Series(str(name), operation)
        return series

    def _take(self, count: int) -> EventBatch:
        events = [self._pending.popleft() for _ in range(count)]
        # Here, off the training thread, is where a GPU is waited for: once for all the events.
        unread = [x for event in events for x in event[3:] if isinstance(x, torch.Tensor)]
        read = iter(torch.stack(unread).tolist() if unread else ())
        keys: dict[tuple[str, Operation], int] = {}
        frames: dict[Frame | None, int] = {}
        rows = [
            (
                keys.setdefault(series.key, len(keys)),
                frames.setdefault(at.frame, len(frames)),
                at.epoch,
                at.iteration,
                at.thread,
                int(seconds * 1000),
                next(read) if isinstance(value, torch.Tensor) else value,
                next(read) if isinstance(weight, torch.Tensor) else weight,
            )
            for series, at, seconds, value, weight in events
        ]
        packed = np.array(rows, EVENT_ROW)
        # A weight that was on a GPU could not be checked when it was logged.
        packed["weight"] = np.nan_to_num(packed["weight"], posinf=0).clip(min=0)
        first, self._sent = self._sent, self._sent + count
        return EventBatch(first, list(keys), list(frames), packed.tobytes())

    def _scalar(self, value: Any, name: str, role: str) -> Scalar:
        """`value` as a float; from a GPU, as a copy that can be read later."""
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                remedy = "log one number, such as its .mean() or .norm()"
                raise self._error(
                    "log", name, f"the {role} has shape {tuple(value.shape)}; {remedy}"
                )
            value = value.detach()
            if isinstance(value, DTensor):
                value = value.full_tensor()
            if not value.is_cpu:
                return value.reshape(()).to(torch.float64, copy=True)  # type: ignore[no-any-return]
        elif isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if not isinstance(value, str | np.ndarray) and hasattr(value, "__float__"):
            return float(value)
        raise self._error("log", name, f"the {role} must be one number, not {value!r:.100}")


def _cut(text: str, limit: int) -> str:
    """Also without lone surrogates, which UTF-8 cannot hold."""
    text = text if len(text) <= limit else f"{text[:limit]} [cut]"
    return text.encode(errors="replace").decode()
