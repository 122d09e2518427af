"""What checkpoints cost: storage, blocked training, memory, and work lost to failures.

Each part measures two unlike models, and can be run alone, as `checkpoints.storage` and so on.
"""

from benchmarks.checkpoints import blocked, memory, progress, storage
from benchmarks.options import Options


def run(options: Options) -> None:
    for part in (storage, blocked, memory, progress):
        part.run(options)
