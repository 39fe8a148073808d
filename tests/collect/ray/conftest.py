"""No test starts Ray where there is a network until the product's start-up has been seen to stay on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from lerobot_rl.testing.loopback_guard.sitecustomize import is_loopback
from lerobot_rl.testing.ray_cluster import cluster_of, guarded, refusals

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
TRACED = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=bind,connect", "--output"]


@pytest.fixture(scope="session")
def start_up():
    """What start_up.py reports, the `outside` addresses that it attempted, and the processes that were `guarded`."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray is first tried in a network namespace, which needs `unshare`, `ip` and the right to make one")
    with tempfile.TemporaryDirectory(prefix="ray") as name:
        folder = Path(name)
        (trace := folder / "trace").touch()
        tracer = [*TRACED, trace] if shutil.which("strace") else []  # it also sees Ray's C++
        plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        command = [*ISOLATED, *tracer, sys.executable, Path(__file__).with_name("start_up.py"), folder]
        subprocess.run(command, env=plain | guarded(folder), check=True, timeout=900)
        traced = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(.*?)"', trace.read_text())
        assert traced or not tracer
        return json.loads((folder / "report.json").read_text()) | {
            "outside": refusals(folder) + [host for host in traced if not is_loopback(host)],
            "guarded": (folder / "guard.log").read_text(),
        }


@pytest.fixture(scope="module")
def cluster(start_up):
    assert not start_up["outside"]
    assert all(map(is_loopback, start_up["listening"]))
    with cluster_of(1, 1, 1, _system_config={"health_check_period_ms": 500}) as cluster:
        yield cluster
