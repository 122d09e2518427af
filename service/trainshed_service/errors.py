"""What the service refuses, and why. The API turns each into a problem document."""

from collections.abc import Mapping

from trainshed_core.errors import Problem, in_one_line


class ServiceError(Exception):
    """The message says what was wrong, where, and what to do."""


class Forbidden(ServiceError):
    """The caller's role does not allow it."""


class NotFound(ServiceError):
    """No such job, checkpoint or file."""


class Conflict(ServiceError):
    """The job's state forbids it."""


class Invalid(ServiceError):
    """The request is at fault, in these fields."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        self.problems = [Problem(*item) for item in problems.items()]
        super().__init__(in_one_line(self.problems))


class TooLarge(ServiceError):
    """Past a stated limit."""


class Unavailable(ServiceError):
    """The database cannot be reached just now. It is safe to try again."""


class DiskFull(ServiceError):
    """There is no room to store it."""


class Superseded(ServiceError):
    """The attempt that wrote this no longer owns its job."""


class RayLost(ServiceError):
    """Ray cannot be reached, or has restarted."""


class RayDamaged(RayLost):
    """Our own Ray must be replaced, but still runs its jobs. They can checkpoint first."""
