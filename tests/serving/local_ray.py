"""A Ray that listens on loopback, and reaches for nothing else."""

import os
import sys
import tempfile
from contextlib import contextmanager
from unittest import mock

assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
for name in [name for name in os.environ if name.startswith("RAY_")]:
    del os.environ[name]
os.environ.update(
    # Despite its name this holds on Linux too. Without it Ray swaps 127.0.0.1 for the address
    # that it finds by connecting a socket to a public DNS server, and listens there.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    # Other tests may be filling the same machine.
    RAY_memory_monitor_refresh_ms="0",
    # Ray lowers its workers' priority, so on a busy machine they hardly run. Serve then kills a
    # proxy that has not started within five seconds, or answered within ten.
    RAY_worker_niceness="0",
    RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="60",
    RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S="60",
)

import ray  # noqa: E402
from ray import serve  # noqa: E402
from ray._private import node, parameter, ray_constants  # noqa: E402

import psutil  # noqa: E402  # isort: skip  # Ray carries it.


@contextmanager
def local_ray(http_port, gpus=0):
    assert not ray_constants.ENABLE_RAY_CLUSTER
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # Short, for its sockets' paths.
        try:
            # With the dashboard and usage statistics both off, this server is still started, and
            # asks three clouds' metadata addresses where it is. No setting prevents that.
            with mock.patch.object(node.Node, "start_api_server"):
                ray.init(
                    address="local",
                    _node_ip_address="127.0.0.1",
                    _temp_dir=folder,
                    include_dashboard=False,
                    num_cpus=3,
                    num_gpus=gpus,
                    resources={"TPU": 0},  # Ray asks Google's metadata server about any it finds.
                    object_store_memory=100 << 20,
                    runtime_env={"worker_process_setup_hook": "tests.serving.ray_worker.set_up"},
                )
            serve.start(http_options={"host": "127.0.0.1", "port": http_port})
            yield
        finally:
            started = processes()
            try:
                if ray.is_initialized():
                    serve.shutdown()
            finally:
                ray.shutdown()
                for process in psutil.wait_procs(started, timeout=5)[1]:
                    process.kill()


def add_node(gpus):
    """On the same machine. It is a child of this process, so it ends with the rest."""
    head = ray._private.worker.global_worker.node
    settings = parameter.RayParams(
        gcs_address=head.gcs_address,
        node_ip_address="127.0.0.1",
        temp_dir=head.get_temp_dir_path(),
        num_cpus=3,
        num_gpus=gpus,
        resources={"TPU": 0},
        object_store_memory=100 << 20,
        include_log_monitor=False,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=None,
    )
    return node.Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)


def processes():
    return psutil.Process().children(recursive=True)
