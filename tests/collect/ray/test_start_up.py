import os
import subprocess
import sys
from pathlib import Path

import pytest

from lerobot_rl.testing.loopback_guard.sitecustomize import is_loopback
from lerobot_rl.testing.ray_cluster import guarded, refusals

pytestmark = pytest.mark.slow


def test_a_local_ray_attempts_no_outside_address_and_listens_on_loopback(start_up):
    assert start_up["episodes"] > 0
    assert start_up["outside"] == []
    assert {is_loopback(host) for host in start_up["listening"]} == {True}
    for process in ("dashboard.py", "worker.py"):
        assert process in start_up["guarded"]


def test_a_local_ray_starts_on_first_use_and_leaves_the_caller_as_it_was(start_up):
    assert not start_up["started_early"]
    assert start_up["worker_home"] == str(Path.home())
    assert start_up["changed"] == start_up["left"] == []


def test_the_guard_notices_an_outside_address(tmp_path):
    announcement = "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 80))"  # no socket is opened
    ended = subprocess.run(
        [sys.executable, "-c", announcement], env=os.environ | guarded(tmp_path), capture_output=True
    )
    assert ended.returncode == 1
    assert refusals(tmp_path) == ["refused socket.connect '192.0.2.1' in -c"]
