import socket
from functools import partial

import pytest

from tests.support import training_code
from tests.support.ranks import run_ranks
from trainshed_core.protocol import Rendezvous


@pytest.fixture
def run(tmp_path):
    """Runs a config in one of the ways that ranks can be synced."""

    def run(config, way="one", **options):
        start = partial(run_ranks, folder=tmp_path, **options)
        match way:
            case "one":
                return start(config)
            case "micro":
                return start(config | {"micro_batch_size": 3}, ranks=2)
            case "shared":
                return start(config, ranks=2)
            case "three":
                return start(config, ranks=3)
            case "gloo":
                return start(config, ranks=2, prepare=training_code.without_fast_paths)
            case "fsdp":
                config = config | {"sharding": "fsdp"}
                return start(config, ranks=2, prepare=training_code.with_small_units)
            case "nodes":
                with socket.create_server(("127.0.0.1", 0)) as listener:
                    rendezvous = Rendezvous(*listener.getsockname())
                    prepare = training_code.with_small_buckets
                    return start(
                        config, ranks=2, rendezvous=rendezvous, listener=listener, prepare=prepare
                    )
        raise ValueError(way)

    return run
