"""What the ranks tell each other about their data. Without a process group there is one rank.

All ranks must make the same calls in the same order, `note` aside.
"""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def note(text: str) -> None:
    """Print to the job's log, once for all ranks."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text)


def sum_over_ranks(*counts: int) -> list[int]:
    total = torch.tensor(counts, dtype=torch.int64, device="cpu")
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.tolist()


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def own_or_borrowed(value: T | None) -> T | None:
    """`value`, or where it is None, that of the first rank that has one."""
    lacking = gather(value is None)
    if all(lacking) or not any(lacking):
        return value
    lender = lacking.index(False)
    borrowed = gather(value if dist.get_rank() == lender else None)[lender]
    return borrowed if value is None else value
