"""How a script's ranks find each other, and agree on things outside the script's process group."""

import os
import socket
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from msgspec import msgpack
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec, Rendezvous

T = TypeVar("T")

ROLL_CALL_SECONDS = 300.0
"""How long rank 0 waits in a `checkpoint` block for the other ranks to enter it."""
_REMINDER_SECONDS = 10
_ENTERED = (
    "entered trainshed.checkpoint(). Every rank must; put `if rank == 0:` inside the block, "
    "not around it"
)
_FOREVER = timedelta(days=24)
"""The longest that a store can wait. The service ends a gang that has lost a rank."""


@dataclass(frozen=True)
class Placement:
    """Where one rank stands in its gang."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node: int
    nodes: int

    @classmethod
    def of(cls, spec: AttemptSpec) -> "Placement":
        nodes = spec.nodes or [0] * spec.world_size
        node = nodes[spec.rank]
        local_rank = nodes[: spec.rank].count(node)
        return cls(spec.rank, len(nodes), local_rank, nodes.count(node), node, len(set(nodes)))


def find_rendezvous(spec: AttemptSpec) -> Rendezvous:
    """On one node, the first rank to call this opens a port. The caller holds the node's lock."""
    if spec.rendezvous:
        return spec.rendezvous
    note = Path(spec.work_dir, "port")
    if note.exists():
        return Rendezvous("127.0.0.1", int(note.read_text()))
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    host, port = listener.getsockname()
    note.write_text(str(port))
    return Rendezvous(host, port, listener.detach())


def torchrun_variables(spec: AttemptSpec, rendezvous: Rendezvous) -> dict[str, str]:
    place = Placement.of(spec)
    variables = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "GROUP_RANK": place.node,
        "GROUP_WORLD_SIZE": place.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.size,
        "MASTER_ADDR": rendezvous.host,
        "MASTER_PORT": rendezvous.port,
        "TORCHELASTIC_RUN_ID": spec.job_id,
        "TORCHELASTIC_RESTART_COUNT": spec.attempt,
        "TORCHELASTIC_MAX_RESTARTS": spec.config.get("max_restarts", 0),
        # A supervisor serves the store, as torchrun's agent does.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    if spec.rendezvous is None:
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {name: str(value) for name, value in variables.items()}


def serve_store(rendezvous: Rendezvous) -> TCPStore:
    """The store lasts as long as the result is held."""
    return TCPStore(
        rendezvous.host,
        rendezvous.port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=rendezvous.listen_fd,
    )


class Peers:
    """One process on each rank, which must all call the same methods in the same order."""

    def __init__(self, place: Placement, rendezvous: Rendezvous, name: str) -> None:
        self._rank, self._size = place.rank, place.size
        self._rendezvous, self._name = rendezvous, name
        self._calls = dict.fromkeys(("broadcast", "gather", "roll_call"), 0)

    @cached_property
    def _store(self) -> Store:
        store = TCPStore(self._rendezvous.host, self._rendezvous.port, timeout=_FOREVER)
        return PrefixStore(f"trainshed/{self._name}", store)

    def broadcast(self, value: bytes) -> bytes:
        """Rank 0's value, or nothing if it has left. Rank 0 waits for nobody."""
        return self._from_rank_0(self._next_key("broadcast"), value) if self._size > 1 else value

    def gather(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value, in rank order."""
        if self._size == 1:
            return [value]
        key = self._next_key("gather")
        keys = [f"{key}/{rank}" for rank in range(self._size)]
        self._store.set(keys[self._rank], msgpack.encode(value))  # type: ignore[arg-type]
        values = [msgpack.decode(data, type=kind) for data in self._store.multi_get(keys)]
        self._forget_after_reads(key, self._size, keys)
        return values

    def barrier(self) -> None:
        self.gather(0, int)

    def roll_call(self, value: bytes) -> bytes:
        """Rank 0's value, once all ranks have entered a block that some might skip by mistake."""
        if self._size == 1:
            return value
        key = self._next_key("roll_call")
        count = f"{key}/entered"
        self._store.add(count, 1)
        started, reminded = time.monotonic(), False
        while self._rank == 0 and (missing := self._size - self._store.add(count, 0)):
            waited = time.monotonic() - started
            problem = f"{missing} of the {self._size} ranks have not {_ENTERED}"
            if waited > ROLL_CALL_SECONDS:
                raise JobError(problem)
            if waited > _REMINDER_SECONDS and not reminded:
                print(f"trainshed: still waiting: {problem}", file=sys.stderr)
                reminded = True
            time.sleep(min(0.0005 + waited / 10, 0.1))
        if self._rank == 0:
            self._store.delete_key(count)
        if not (value := self._from_rank_0(key, value)):
            raise JobError(f"rank 0 has ended, and has not {_ENTERED}")
        return value

    def leave(self) -> None:
        """Rank 0 will make no more calls, so a rank that does must not wait for it."""
        if self._size > 1 and self._rank == 0:
            for method in ("broadcast", "roll_call"):
                self._store.set(self._next_key(method), "")

    def arrive(self, point: str, *, wait: bool) -> None:
        """A barrier at which only some ranks wait."""
        if self._size > 1:
            if self._store.add(point, 1) == self._size:
                self._store.set(f"{point}/all", "")
            elif wait:
                self._store.wait([f"{point}/all"])

    def _from_rank_0(self, key: str, value: bytes) -> bytes:
        if self._rank == 0:
            self._store.set(key, value)  # type: ignore[arg-type]
            return value
        value = self._store.get(key)
        self._forget_after_reads(key, self._size - 1, [key])
        return value

    def _next_key(self, method: str) -> str:
        self._calls[method] += 1
        return f"{method}/{self._calls[method]}"

    def _forget_after_reads(self, key: str, readers: int, keys: list[str]) -> None:
        """The last reader removes the keys, or a long job would fill the store."""
        if self._store.add(f"{key}/reads", 1) == readers:
            for used in (*keys, f"{key}/reads"):
                self._store.delete_key(used)
