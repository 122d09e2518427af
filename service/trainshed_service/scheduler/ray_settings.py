"""The variables that every Ray of ours starts with. Ray reads them as it is imported."""

import os
from pathlib import Path

from trainshed_core.launch import REAL_HOME

IDLE_TIMERS = (
    "RAY_raylet_report_resources_period_milliseconds",
    "RAY_raylet_check_gc_period_milliseconds",
    "RAY_kill_idle_workers_interval_ms",
    "RAY_object_manager_timer_freq_ms",
    "RAY_local_fs_monitor_interval_ms",
    "RAY_io_context_event_loop_lag_collection_interval_ms",
)
"""Each goes off five to ten times a second by default, and takes the core from a rank."""


def quiet_variables(private_home: Path) -> dict[str, str]:
    """Keep Ray from calling out, and from rebuilding our environment.

    Its head asks cloud metadata addresses who it is, even with usage statistics off, unless its
    HOME holds a bootstrap config. Jobs get the real HOME back.
    """
    private_home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (private_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = Path.home()
    return {
        "HOME": str(private_home),
        REAL_HOME: str(home),
        # So that pip, installing a job's packages, still finds the user's settings and cache.
        "XDG_CONFIG_HOME": os.environ.get("XDG_CONFIG_HOME", str(home / ".config")),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(home / ".cache")),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # It would kill the small actor, not the large job.
        "RAY_worker_niceness": "0",  # Actors must answer in time. Ranks lower their own.
        # gRPC's own resolver waits for DNS even where /etc/hosts has the name.
        "GRPC_DNS_RESOLVER": "native",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Or Ray's agents outlive a killed raylet by a minute.
        "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    }


def embedded_variables(token_file: Path) -> dict[str, str]:
    """A Ray for this service alone: on loopback, behind a token, and idle when we are."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps its sockets on loopback, on Linux too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token_file),
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_event_stats": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "600000",  # Ray's agent, sampling every process.
        **dict.fromkeys(IDLE_TIMERS, "1000"),
        "RAY_enable_worker_prestart": "0",
        # Keeps Ray's workers in our process group, so that they die with it.
        "RAY_process_group_cleanup_enabled": "0",
    }


def default_token_file() -> Path:
    return Path.home() / ".ray" / "auth_token"


def token_variables() -> dict[str, str]:
    """Turn on Ray's token check wherever this machine has a token in one of Ray's own places."""
    variables = {}
    if not (os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")):
        if not default_token_file().exists():
            return {}
        variables["RAY_AUTH_TOKEN_PATH"] = str(default_token_file())
    return variables | {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
