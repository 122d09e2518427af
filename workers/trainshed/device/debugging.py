"""What `breakpoint()` does in a rank, which has no terminal."""

from typing import NoReturn

from trainshed_core.errors import JobError


def refuse_breakpoint(*_args: object, **_options: object) -> NoReturn:
    raise JobError(
        "the job called breakpoint() or pdb, and has no terminal under the service. "
        "Debug it with `trainshed run CONFIG --local`"
    )
