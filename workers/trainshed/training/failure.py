"""Turns what a rank raised into what the service is told."""

import errno
import re
import traceback
from types import TracebackType

import torch

from trainshed.training.segment import PeerLostError
from trainshed_core.at import At
from trainshed_core.errors import JobError
from trainshed_core.machine import NO_ROOM
from trainshed_core.protocol import Failed

_MAX_MESSAGE = 4000
_MAX_TRACEBACK = 50_000
_CALLERS = ("trainshed", "trainshed_core", "torch", "torchmetrics", "contextlib", "importlib")
"""The packages through which the loop calls a job's code."""

_PEER_LOST = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Socket unexpectedly closed|Read error"
    r"|remote process exited|Failed to recv|Connection was likely closed"
)
"""gloo and NCCL report a vanished rank only as text."""
_ONE_ROW = "Expected more than 1 value per channel when training"
_DEVICE_ERROR = re.compile(r"CUDA (driver )?error|cuDNN error|CU(BLAS|DNN|SOLVER|FFT)_|NCCL|gloo")


def failure(error: BaseException, at: At | None, *, has_worked: bool) -> Failed:
    """`has_worked` says that the job's config, code and data have been seen to work."""
    message = "".join(traceback.format_exception_only(error)).strip()
    cause = error.__cause__ if isinstance(error, JobError) else error
    distributed = isinstance(cause, torch.distributed.DistError) or (
        isinstance(cause, RuntimeError) and "gloo" in str(cause).lower()
    )
    echo = isinstance(cause, PeerLostError) or (distributed and bool(_PEER_LOST.search(str(cause))))
    if echo or distributed:
        retry = True
    elif isinstance(cause, ValueError) and _ONE_ROW in str(cause):
        message = (
            f"batch normalisation cannot train on a single row ({cause}). If that is the epoch's "
            "last batch, set `data.drop_last: true`. Otherwise raise `batch_size` and "
            "`micro_batch_size`, so that each device gets at least two rows at a time"
        )
        retry = False
    elif isinstance(error, JobError):
        message, retry = str(error), False
    elif isinstance(error, OSError) and error.errno in (*NO_ROOM, errno.EFBIG):
        where = f" while writing {error.filename}" if error.filename else ""
        message = (
            f"the worker's disk is full{where} ({error.strerror}). Free some space on that node"
        )
        retry = False
    elif is_out_of_memory(error):
        message = (
            "out of memory. Set a smaller micro_batch_size, use precision: bf16 or sharding: fsdp, "
            f"or make the model or the data smaller ({message})"
        )
        retry = has_worked
    else:
        retry = has_worked or isinstance(error, OSError)
    text = _traceback(error)
    no_room = isinstance(cause, OSError) and cause.errno in NO_ROOM
    return Failed(
        _sendable(message[:_MAX_MESSAGE]),
        retry,
        at,
        _sendable(text[-_MAX_TRACEBACK:]),
        echo,
        no_room,
    )


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch says so only in words."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )


def is_device_error(error: BaseException) -> bool:
    """Whether a GPU, its libraries or another rank failed, and not the job's shapes or types."""
    return isinstance(error, torch.AcceleratorError | torch.distributed.DistError) or (
        isinstance(error, RuntimeError) and bool(_DEVICE_ERROR.search(str(error)))
    )


def _traceback(error: BaseException) -> str:
    """From the job's own first frame on. A fault with none is ours, and keeps all its frames."""
    is_explained = isinstance(error, JobError)
    shown = (error.__cause__ or error) if is_explained else error
    start = shown.__traceback__
    while start and start.tb_next and _leads_to_job_code(start):
        start = start.tb_next
    if start and _leads_to_job_code(start) and not is_explained:
        start = shown.__traceback__
    return "".join(traceback.format_exception(type(shown), shown, start))


def _leads_to_job_code(entry: TracebackType) -> bool:
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] in _CALLERS


def _sendable(text: str) -> str:
    """File names can bring lone surrogates, which MessagePack refuses."""
    return text.encode(errors="backslashreplace").decode()
