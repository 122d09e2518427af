"""Notices an attempt that has stopped making progress, and finds the rank that holds it up."""

import asyncio
import math
import re
from collections.abc import Sequence
from contextlib import suppress

from trainshed_core.protocol import Failed
from trainshed_service.scheduler.awake import TICK_SECONDS, within
from trainshed_service.scheduler.endings import Stalled, Unresponsive
from trainshed_service.scheduler.pool import Device
from trainshed_service.scheduler.stream import RankStream

SUSPEND_SECONDS = 30
"""The least that a job may go without finishing a batch once it is asked to checkpoint."""
UNLIMITED_SUSPEND_SECONDS = 300
"""The same for a job without a stall timeout, as most scripts are. It counts from the request."""
SUSPEND_PAUSES = 3
"""Either may also take this many times its longest pause so far."""
_STACK_SECONDS = 5
_FILE = re.compile(r'^\s*File "(.*)", line', re.MULTILINE)
_OURS = re.compile(r"/trainshed/training/|/torch/(distributed|autograd)/")
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+/(?!\w+-packages/)")
_CHECKPOINTING = re.compile(r"/trainshed/(training/checkpoints/|device/(backlog|artifacts)\.py)")


class Watchdog:
    def __init__(
        self,
        devices: list[Device],
        streams: list[RankStream],
        stall_seconds: float | None,
        *,
        is_script: bool = False,
    ) -> None:
        self.is_awaited = False
        """Whether somebody waits for the attempt to checkpoint and give its devices back."""
        self._devices = devices
        self._streams = streams
        self._stall_seconds = stall_seconds
        self._is_script = is_script

    @property
    def silence(self) -> str:
        """What a hang looks like."""
        return "nothing was printed or logged" if self._is_script else "no batch was finished"

    @property
    def patience_seconds(self) -> float:
        """For how long an awaited attempt may show no progress."""
        if self._is_script and self._stall_seconds:
            return self._stall_seconds
        least = SUSPEND_SECONDS if self._stall_seconds else UNLIMITED_SUSPEND_SECONDS
        longest = max(stream.longest_pause_seconds for stream in self._streams)
        return min(max(least, SUSPEND_PAUSES * longest), self._stall_seconds or math.inf)

    async def run(self) -> tuple[int | None, Failed]:
        """Ends only once the attempt hangs, with the rank at fault if one stands out."""
        # A job that has no stall timeout may have been silent for long, and rightly so.
        notice_seconds = SUSPEND_SECONDS / 6 if self._stall_seconds else UNLIMITED_SUSPEND_SECONDS
        waited = 0.0
        while True:
            await asyncio.sleep(TICK_SECONDS)
            waited = waited + TICK_SECONDS if self.is_awaited else 0
            quiet = self._quiet_seconds()
            if self._stall_seconds and quiet > self._stall_seconds:
                message = (
                    f"{self.silence} for {self._stall_seconds:g} s; "
                    "if that is to be expected, raise stall_timeout_seconds"
                )
                return self._report(Stalled, message, await self._stacks())
            if waited >= notice_seconds and quiet > self.patience_seconds:
                stacks, waited = await self._stacks(), 0
                if not any(_CHECKPOINTING.search(f) for stack in stacks for f in _files(stack)):
                    message = f"it was asked to checkpoint, but {self.silence} for {quiet:,.0f} s"
                    return self._report(Unresponsive, message, stacks)

    def _quiet_seconds(self) -> float:
        """A script's ranks need not all print or log, so any one of them shows progress."""
        going = [stream.quiet_seconds for stream in self._streams if not stream.has_ended]
        return min(going, default=0) if self._is_script else max(going, default=0)

    async def _stacks(self) -> list[str]:
        async def stack_of(device: Device) -> str:
            with suppress(Exception):  # Its actor may be what hangs.
                return str(await within(_STACK_SECONDS, device.actor.stack.remote()))
            return ""

        return await asyncio.gather(*map(stack_of, self._devices))

    def _report(
        self, kind: type[Failed], message: str, stacks: list[str]
    ) -> tuple[int | None, Failed]:
        places = [stream.progress.at if stream.progress else None for stream in self._streams]
        rank = culprit(stacks, [at.iteration if at else -1 for at in places])
        text = "\n".join(
            f"Rank {number}:\n{stack.rstrip() or 'It has no stack to show.'}\n"
            for number, stack in enumerate(stacks)
        )
        return rank, kind(message, retry=True, at=places[rank or 0], traceback=text)


def culprit(stacks: Sequence[str], iterations: Sequence[int]) -> int | None:
    """The rank that the others wait for, if one stands out.

    Ranks wait for each other in the loop's code, so one that is stuck elsewhere is the suspect.
    Among several, it is the one that has got least far.
    """
    elsewhere = [
        rank
        for rank, files in enumerate(map(_files, stacks))
        if files and not _OURS.search(files[0])
    ]
    suspects = elsewhere or range(len(stacks))
    least = min(iterations[rank] for rank in suspects)
    behind = [rank for rank in suspects if iterations[rank] == least]
    return behind[0] if len(behind) == 1 else None


def _files(stack: str) -> list[str]:
    """The files of its frames, innermost first, but for those of Python itself."""
    return [file for file in _FILE.findall(stack) if not _STANDARD_LIBRARY.search(file)]
