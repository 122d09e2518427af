"""What a failure means for its job. Pure."""

import traceback
from collections.abc import Mapping

from trainshed_core.at import At
from trainshed_core.errors import JobError
from trainshed_core.machine import NO_ROOM
from trainshed_core.protocol import Failed
from trainshed_core.schemas.jobs import Failure, State
from trainshed_service.errors import DiskFull, TooLarge
from trainshed_service.store.attempts import Claim, Ending

MAX_BACKOFF_SECONDS = 60
MAX_EXCUSED_BACKOFF_SECONDS = 600
"""For faults of the machine, which spend no restart."""
MAX_FILLS = 5
"""How often in a row a job may fill a disk that has room to spare without it."""
MAX_TIGHT_FILLS = 30
"""The same while a disk is nearly full anyway, which may pass. With the pauses, over 3 hours."""
LOST_WORK = "its work since the last checkpoint is lost"
MAX_TEXT = 20_000


class Stalled(Failed, frozen=True):
    """No batch was finished for `stall_timeout_seconds`. Its traceback is every rank's stack."""


class Unresponsive(Failed, frozen=True):
    """It hung when it was asked to checkpoint. It might have gone on, so no restart is spent."""


def first_cause(failures: Mapping[int | None, Failed]) -> tuple[int | None, Failed]:
    """The earliest failure that is more than the echo of another rank's."""
    return min(failures.items(), key=lambda entry: entry[1].echo)


def as_failure(error: BaseException) -> Failed:
    """An error that the scheduler met, or that an actor raised, while it ran an attempt."""
    text = "".join(traceback.format_exception(error))
    error = getattr(error, "cause", None) or error  # Ray wraps what an actor raises.
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return Failed("the disk is full; free some space", retry=False, no_room=True)
    if isinstance(error, DiskFull):
        return Failed(str(error), retry=False, no_room=True)
    if isinstance(error, JobError | TooLarge):
        return Failed(str(error), retry=False)
    return Failed(f"{type(error).__name__}: {error}", retry=True, traceback=text)


def internal_failure(error: Exception) -> Failure:
    """An exception that the scheduler did not expect, while it dealt with one job."""
    message = f"the scheduler cannot run this job: {type(error).__name__}: {error}"
    text = "".join(traceback.format_exception(error))
    return Failure(message=storable(message), traceback=storable(text))


def after_failure(
    claim: Claim,
    rank: int | None,
    failed: Failed,
    failure_streak: int,
    machine_fault: str | None = None,
) -> Ending:
    """`failure_streak` counts the job's earlier failures since its last checkpoint.

    `machine_fault` is what was wrong with the disks or nodes when it failed, if anything.
    """
    failure = Failure(
        message=storable(failed.message),
        rank=rank,
        at=failed.at,
        traceback=failed.traceback and storable(failed.traceback),
    )
    what = headline(failure)
    if isinstance(failed, Unresponsive):
        return Ending(State.QUEUED, what, failure, loss=f"{failure.message}, so {LOST_WORK}")
    if machine_fault or failed.no_room:
        delay = _backoff(failure_streak, MAX_EXCUSED_BACKOFF_SECONDS)
        reason = f"interrupted, with no restart spent: {machine_fault or what}"
        return Ending(State.QUEUED, storable(reason), failure, delay)
    allowed = claim.config["max_restarts"]
    if not failed.retry:
        return Ending(State.FAILED, what, failure)
    if not isinstance(failed, Stalled) and _repeats(failure, claim):
        return Ending(State.FAILED, f"{what} (twice at the same place)", failure)
    if claim.restarts >= allowed:
        spent = f" (after {allowed} restart{'s' if allowed > 1 else ''})" if allowed else ""
        return Ending(State.FAILED, what + spent, failure)
    delay = _backoff(failure_streak, MAX_BACKOFF_SECONDS)
    reason = f"restart {claim.restarts + 1} of {allowed}, after {what}"
    return Ending(State.QUEUED, reason, failure, delay, {"restarts": claim.restarts + 1})


def after_no_room(ending: Ending, streak: int, is_tight: bool) -> Ending:
    """Give up on a job that has run out of disk `streak` times since its last checkpoint.

    No job starts on a full disk, so one that is full for a time costs each job one try.
    `is_tight` is whether a disk is nearly full even now, without the attempt's files.
    """
    if streak < (MAX_TIGHT_FILLS if is_tight else MAX_FILLS):
        return ending
    assert ending.failure is not None
    message = (
        f"the job does not fit on its disk: it ran out of room {streak} times in a row. "
        f"Free some space or have it write less, then resume it\n{ending.failure.message}"
    )
    failure = ending.failure.model_copy(update={"message": message})
    return Ending(State.FAILED, headline(failure), failure)


def headline(failure: Failure) -> str:
    line = failure.message.strip().partition("\n")[0][:500]
    return line if failure.rank is None else f"rank {failure.rank}: {line}"


def _backoff(failure_streak: int, most: int) -> int:
    """Most faults strike once, so only a job that gets nowhere is made to wait."""
    return min(1 << min(failure_streak - 1, 10), most) if failure_streak else 0


def _repeats(failure: Failure, claim: Claim) -> bool:
    """A run is repeatable, so an exception that came twice at one place will come again.

    A script that logs nothing has no `at`, however far it has got.
    """
    last = claim.last_failure

    def place(at: At | None) -> At | None:
        return at and at.copy(thread=0, rank=0)

    return (
        last is not None
        and failure.traceback is not None
        and (failure.at is not None or bool(claim.config.get("script")))
        and (failure.message, place(failure.at)) == (last.message, place(last.at))
    )


def storable(text: str) -> str:
    text = text.replace("\0", "\ufffd").encode(errors="backslashreplace").decode()
    half = MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[:half]}\n[cut]\n{text[-half:]}"
