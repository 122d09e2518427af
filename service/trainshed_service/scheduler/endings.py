"""What a failure means for its job. Pure."""

import errno
import traceback
from collections.abc import Mapping

from trainshed_core.at import At
from trainshed_core.errors import JobError
from trainshed_core.protocol import Failed
from trainshed_core.schemas.jobs import Failure, State
from trainshed_service.errors import DiskFull, TooLarge
from trainshed_service.store.attempts import Claim, Ending

MAX_BACKOFF_SECONDS = 60
MAX_TEXT = 20_000
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def first_cause(failures: Mapping[int, Failed]) -> tuple[int, Failed]:
    """The earliest failure that is more than the echo of another rank's."""
    return min(failures.items(), key=lambda entry: entry[1].echo)


def as_failure(error: BaseException) -> Failed:
    """An error that the scheduler met, or that an actor raised, while it ran an attempt."""
    text = "".join(traceback.format_exception(error))
    error = getattr(error, "cause", None) or error  # Ray wraps what an actor raises.
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        message = "the disk is full; free some space, then resume the job from its last checkpoint"
        return Failed(message, retry=False)
    if isinstance(error, JobError | DiskFull | TooLarge):
        return Failed(str(error), retry=False)
    return Failed(f"{type(error).__name__}: {error}", retry=True, traceback=text)


def after_failure(claim: Claim, rank: int | None, failed: Failed, failure_streak: int) -> Ending:
    """`failure_streak` counts the job's earlier failures since its last checkpoint."""
    failure = Failure(
        message=storable(failed.message),
        rank=rank,
        at=failed.at,
        traceback=failed.traceback and storable(failed.traceback),
    )
    headline = failure.message.strip().partition("\n")[0][:500]
    what = headline if rank is None else f"rank {rank}: {headline}"
    allowed = claim.config["max_restarts"]
    if not failed.retry:
        return Ending(State.FAILED, what, failure)
    if claim.last_failure and _repeats(failure, claim.last_failure):
        return Ending(State.FAILED, f"{what} (twice at the same place)", failure)
    if claim.restarts >= allowed:
        spent = f" (after {allowed} restart{'s' if allowed > 1 else ''})" if allowed else ""
        return Ending(State.FAILED, what + spent, failure)
    # Most faults strike once, so only a job that gets nowhere is made to wait.
    delay = min(2 ** min(failure_streak - 1, 10), MAX_BACKOFF_SECONDS) if failure_streak else 0
    reason = f"restart {claim.restarts + 1} of {allowed}, after {what}"
    return Ending(State.QUEUED, reason, failure, delay, {"restarts": claim.restarts + 1})


def _repeats(failure: Failure, last: Failure) -> bool:
    """A run is repeatable, so an exception that came twice at one place will come again."""

    def place(at: At | None) -> At | None:
        return at and at.copy(thread=0, rank=0)

    return (
        failure.traceback is not None
        and failure.at is not None
        and (failure.message, place(failure.at)) == (last.message, place(last.at))
    )


def storable(text: str) -> str:
    text = text.replace("\0", "\ufffd")
    half = MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[:half]}\n[cut]\n{text[-half:]}"
