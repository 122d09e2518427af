"""Picks a reducer, from the job and its devices alone and never from a timing."""

from dataclasses import dataclass

from torch import nn

from trainshed.training.collectives import Collectives
from trainshed.training.job_code import JobCode
from trainshed.training.reducers.all_reduce import AllReduce
from trainshed.training.reducers.base import Parameters, Reducer, sparse_parameters
from trainshed.training.reducers.fsdp import FsdpReducer, ShardedModel
from trainshed.training.reducers.shared_memory import SharedMemoryReducer


@dataclass(frozen=True, slots=True)
class Reducers:
    model: nn.Module
    collectives: Collectives
    sharded: ShardedModel | None
    job_code: JobCode
    reads_gradients: bool
    """Whether a listener reads the gradients before the update."""
    scales_loss: bool

    def choose(self, parameters: Parameters, *, clips_norm: bool) -> Reducer:
        """Every rank must call it."""
        if self.collectives.size == 1:
            return Reducer(parameters, self.collectives)
        if self.sharded:
            return FsdpReducer(parameters, self.collectives, self.sharded)
        sparse = sparse_parameters(self.model).intersection(parameters.values())
        if not sparse and len({parameter.dtype for parameter in parameters.values()}) == 1:
            # Job code could tell a slice from the whole. And in fp16, a rank that found an
            # overflow in its own slice would skip the update alone.
            may_slice = not (self.job_code.anywhere or self.scales_loss)
            shared = SharedMemoryReducer(
                parameters,
                self.collectives,
                may_slice=may_slice and all(p.is_contiguous() for p in parameters.values()),
                needs_full=clips_norm or self.reads_gradients,
            )
            if shared.connect():
                return shared
        return AllReduce(parameters, self.collectives, sparse, lend=not self.job_code.in_loop)
