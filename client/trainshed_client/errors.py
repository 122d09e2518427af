"""What the client raises."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from trainshed_core.errors import Problem, in_one_line


class TrainshedError(Exception):
    """The message says what was wrong, where, and what to do."""


class Unreachable(TrainshedError):
    """No service answers, or it cannot reach its database. It is safe to try again."""


class TimedOut(TrainshedError, TimeoutError):
    """The job did not get there within `timeout`. It goes on."""


class Refused(TrainshedError):
    """The request was refused. `problem` is the RFC 9457 document that says why."""

    def __init__(self, problem: dict[str, Any], repeated: bool = False) -> None:
        super().__init__(problem)
        self.problem = problem
        self.repeated = repeated
        """Whether an earlier try of the request may have taken effect without an answer."""

    def __str__(self) -> str:
        return str(self.problem["detail"])

    @property
    def status(self) -> int:
        return int(self.problem["status"])

    @property
    def fields(self) -> dict[str, str]:
        """What is wrong with each field, by its dotted path."""
        return {error["field"]: error["message"] for error in self.problem.get("errors") or []}


class Unauthorized(Refused):
    """The token is missing or no longer valid, or its user may not do that."""


class NotFound(Refused):
    """No such job, checkpoint or file."""


class Conflict(Refused):
    """The job's state forbids it."""


class Invalid(Refused):
    """The config or an argument is at fault; `fields` says where."""

    @property
    def faults(self) -> list[str]:
        """One line for each mistake."""
        return [
            str(Problem(error["field"], error["message"], error.get("line")))
            for error in self.problem.get("errors") or []
        ]

    @classmethod
    def of(cls, fields: Mapping[str, str]) -> Self:
        return cls.of_problems([Problem(*item) for item in fields.items()])

    @classmethod
    def of_problems(cls, problems: Sequence[Problem]) -> Self:
        """Mistakes that the client found itself, in the form that the service gives them."""
        document = {"type": "about:blank", "title": "Invalid", "status": 422}
        errors = [problem._asdict() for problem in problems]
        return cls(document | {"detail": in_one_line(problems), "errors": errors})
