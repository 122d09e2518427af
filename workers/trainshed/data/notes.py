"""Telling a job's author what was decided about their data."""

import torch.distributed as dist


def note(text: str) -> None:
    """Print to the job's log, once for all ranks."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text)
