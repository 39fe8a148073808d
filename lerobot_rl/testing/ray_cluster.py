"""A Ray cluster of several nodes on loopback, in which no Python process may use another address."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from ray.cluster_utils import Cluster

from lerobot_rl.collect.ray.cluster import loopback_only
from lerobot_rl.host import environment


def guarded(folder: Path) -> dict[str, str]:
    """Environment variables that load the guard, and keep Ray's files in `folder`, whose path must be short."""
    path = os.pathsep.join(
        [str(Path(__file__).with_name("loopback_guard")), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    return {"PYTHONPATH": path, "LOOPBACK_GUARD_LOG": str(folder / "guard.log"), "RAY_TMPDIR": str(folder)}


def refusals(folder: Path) -> list[str]:
    return [line for line in (folder / "guard.log").read_text().splitlines() if line.startswith("refused")]


@contextlib.contextmanager
def cluster_of(*cpus: int, **head: Any) -> Iterator[Cluster]:
    """A head that runs no worker, and a node with each number of CPUs. Child processes can join it too."""
    with tempfile.TemporaryDirectory(prefix="ray") as name:
        folder = Path(name)
        with environment(**guarded(folder)), loopback_only(folder):
            cluster, on_sigterm = Cluster(), signal.getsignal(signal.SIGTERM)
            try:
                cluster.add_node(num_cpus=0, include_dashboard=False, **head)
                for count in cpus:
                    cluster.add_node(num_cpus=count)
                yield cluster
            finally:
                cluster.shutdown()
                signal.signal(signal.SIGTERM, on_sigterm)
        assert not refusals(folder)


def workers_of(cluster: Cluster) -> list[tuple[psutil.Process, Any]]:
    """Each of our workers' processes, with its node."""
    found = []
    for node in cluster.worker_nodes:
        for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "".join(process.cmdline()).startswith("ray::Player"):
                    found.append((process, node))
    return found
