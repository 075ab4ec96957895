"""Every use of Ray's private API. Check each function against Ray's source before raising Ray's version bound.

Imports are inside the functions, because Ray reads some environment variables when it is first imported.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch


def force_loopback() -> AbstractContextManager[Any]:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 to this process, even if it imported Ray before that was set."""
    from ray._private import ray_constants

    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def clear_token_cache() -> None:
    """Ray caches the first RAY_AUTH_TOKEN that a process reads, across `ray.shutdown`."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def init_without_monitoring(**options: Any) -> None:
    """Call `ray.init(**options)` without the dashboard, the autoscaler monitor, the log monitor or Ray's metrics."""
    import ray
    from ray._private.node import Node

    # The dashboard process starts despite include_dashboard=False, and queries cloud metadata addresses.
    with patch.multiple(Node, start_api_server=DEFAULT, start_monitor=DEFAULT, start_log_monitor=DEFAULT):
        ray.init(include_dashboard=False, _system_config={"enable_metrics_collection": False}, **options)


def _get_node() -> Any:
    from ray._private import worker

    return worker._global_node


def get_raylet_pid() -> int:
    """Return the PID of the raylet that `ray.init` started in this process."""
    return _get_node().all_processes["raylet"][0].process.pid


def list_dead_processes() -> list[str]:
    """Return the types, such as "raylet", of the processes that `ray.init` started and that have exited."""
    return [process_type for process_type, _ in _get_node().dead_processes()]


def get_stderr_path() -> Path:
    """Return the file to which Ray redirects this worker's stderr."""
    from ray._private.worker import global_worker

    return Path(global_worker.get_err_file_path())


def get_free_resources() -> dict[str, dict[str, float]]:
    """Return the unallocated resources by node id. `ray.available_resources` gives only the cluster's total."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def create_node_preference(node_id: str) -> Any:
    """Return a scheduling strategy that prefers `node_id`. With `soft` alone, Ray waits while that node is busy."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=True)
