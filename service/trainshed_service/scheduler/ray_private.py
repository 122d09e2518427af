"""Every use of a private name of Ray. Each has a way out, should a version of Ray lack it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

_MISSING = (ImportError, AttributeError, TypeError)


def skip_helper_processes() -> None:
    """Keep `ray.init` from starting its autoscaler, log monitor and API server.

    One node has no use for them, and they take a third of its start-up. Without this Ray only
    starts more slowly: it is `ray_settings.quiet_variables` that keeps it from calling out.
    """
    with suppress(*_MISSING):
        from ray._private.node import Node

        for starter in ("start_monitor", "start_log_monitor", "start_api_server"):
            setattr(Node, starter, lambda *_, **__: None)


def canonical_address(address: str) -> str:
    """`localhost` and `auto` as the cluster's nodes spell them, or else the address as given."""
    with suppress(*_MISSING):
        from ray._private.services import canonicalize_bootstrap_address

        return canonicalize_bootstrap_address(address) or address
    return address


def has_local_node(address: str, node_ip: str) -> bool:
    """Whether the head, or a node with cores, runs here. If we cannot tell, we start our own."""
    with suppress(*_MISSING):
        from ray._raylet import GcsClient  # type: ignore[attr-defined]

        return any(
            node.state == node.ALIVE
            and node.node_manager_address == node_ip
            and node.resources_total.keys() & {"CPU", "GPU", "node:__internal_head__"}
            and Path(node.raylet_socket_name).is_socket()
            for node in GcsClient(address=address).get_all_node_info(timeout=10).values()
        )
    return False


def init_on_node(node_ip: str, temp_dir: str | None, **options: Any) -> None:
    """`ray.init` on that one of this machine's nodes, or else on whichever Ray picks."""
    import ray

    try:
        ray.init(**options, _node_ip_address=node_ip, _temp_dir=temp_dir)
    except (RuntimeError, TypeError):
        ray.init(**options)


def free_resources() -> dict[str, dict[str, float]]:
    """By node. Without it we ask for devices that others hold, and Ray does not grant them."""
    with suppress(*_MISSING):
        from ray._private.state import available_resources_per_node

        return dict(available_resources_per_node())
    return {}


def draining_nodes() -> list[str]:
    """The nodes that have given notice. Without it, their jobs restart as after a crash."""
    with suppress(*_MISSING):
        from ray._private.state import state

        return list(state.get_draining_nodes())
    return []
