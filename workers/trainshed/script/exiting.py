"""What Python does when a program ends. A forked process has to do it itself."""

import atexit
import ctypes
import gc
import io
import logging
import multiprocessing.util
import os
import stat
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

_exit_now = os._exit
_TENSORBOARD_MODULES = ("torch.utils.tensorboard", "tensorboardX")


def forget_exit_handlers() -> None:
    """Drop the parent's, and keep those that the modules it imported would have registered."""
    atexit._clear()
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """Wait for the script's threads and processes, and call what it gave to `atexit`."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def flush_open_files() -> None:
    """Write out what the script's open files and TensorBoard writers still hold in memory."""
    modules = (sys.modules.get(name) for name in _TENSORBOARD_MODULES)
    writers = tuple(module.SummaryWriter for module in modules if module)
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, *writers)
    # By type, since `isinstance` would run the code of proxies and lazy modules.
    found: list[Any] = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    for file in found:
        with suppress(OSError, ValueError):  # Closed, or not a file of the system's.
            if isinstance(file, writers) or stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                file.flush()
    _flush_output()


def end_process(code: int) -> NoReturn:
    _flush_output()
    _exit_now(code)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):  # The script may have replaced it.
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)
