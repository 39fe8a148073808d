"""Collects on a local Ray as a user would, and reports what it saw. It is run in a network namespace of its own."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import ray  # before the product can set anything, as in a notebook

import lerobot_rl as lr
from lerobot_rl.testing.envs import Countdown

assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
folder = Path(sys.argv[1])


def make_env():
    (folder / "home").write_text(os.environ["HOME"])
    return Countdown()


def usage_module_has_run():
    """It is what would ask the metadata addresses, and then it says this."""
    logs = folder.glob("ray/session_latest/logs/dashboard*.log")
    return any("Usage reporting is disabled" in log.read_text() for log in logs)


environment, on_sigterm = dict(os.environ), signal.getsignal(signal.SIGTERM)
with lr.RemoteSampler(make_env, None, lr.ExperienceReplay(folder / "replay", 100), workers=1) as sampler:
    report = {"started_early": ray.is_initialized(), "episodes": sampler.sample()}
    while not usage_module_has_run():
        time.sleep(0.1)
    processes = [p for p in psutil.Process().children(recursive=True) if "multiprocessing" not in str(p.cmdline())]
    report["listening"] = [c.laddr.ip for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    report["changed"] = [name for name, value in environment.items() if os.environ.get(name) != value]
    report["changed"] += [name for name in os.environ.keys() - environment.keys() if name.startswith("RAY_AUTH")]
    report["changed"] += ["SIGTERM"] * (signal.getsignal(signal.SIGTERM) != on_sigterm)
report["worker_home"] = (folder / "home").read_text()
report["left"] = [p.cmdline() for p in psutil.wait_procs(processes, 60)[1] if p.status() != psutil.STATUS_ZOMBIE]
(folder / "report.json").write_text(json.dumps(report))
