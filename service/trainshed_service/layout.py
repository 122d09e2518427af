"""Where each file lies in the storage."""

from trainshed_core.protocol import FileInfo
from trainshed_core.tensor_files import is_shard

PROBES = "probes"
"""Holds a file of a random name. A node that can read it has the storage itself in reach."""
UPLOADS = "uploads"
JOBS = "jobs"


def upload(sha256: str) -> str:
    return f"{UPLOADS}/{sha256}"


def job(job_id: str) -> str:
    return f"{JOBS}/{job_id}"


def checkpoints(job_id: str) -> str:
    return f"{job(job_id)}/checkpoints"


def checkpoint(job_id: str, iteration: int, attempt: int, number: int) -> str:
    return f"{checkpoints(job_id)}/{iteration:012d}-{attempt}-{number}"


def init(job_id: str) -> str:
    """The job's own copy of the checkpoint that it starts from."""
    return f"{job(job_id)}/init"


def shards(job_id: str) -> str:
    return f"{job(job_id)}/shards"


def checkpoint_file(job_id: str, folder: str, file: FileInfo) -> str:
    """A shard lies apart from `folder`, by content, so that the job's checkpoints share it."""
    return f"{shards(job_id)}/{file.sha256}" if is_shard(file.name) else f"{folder}/{file.name}"


def artifacts(job_id: str) -> str:
    return f"{job(job_id)}/artifacts"


def artifact(job_id: str, sha256: str) -> str:
    """By content, so that a name of the job's choosing never becomes a path."""
    return f"{artifacts(job_id)}/{sha256}"
