"""Keeps a process that job code forked from speaking for its rank."""

import os
import sys
import traceback
from contextlib import suppress


def exit_if_forked(rank_pid: int, error: BaseException) -> None:
    """In a child of the process `rank_pid`, end as Python does when `error` is not caught.

    Call it where the rank catches what job code raised. In the rank itself it returns.
    """
    if os.getpid() == rank_pid:
        return
    code = error.code if isinstance(error, SystemExit) else 1
    with suppress(Exception):  # Job code may have closed the streams.
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))
