"""Running `lerobot-rl` on one thread, so that two runs can share two cores."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

COMMAND = Path(sys.executable).with_name("lerobot-rl")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}  # the latter is for Mesa's software OpenGL


def command(*arguments: object) -> dict[str, float]:
    """Returns the minutes that it took, by the clock and of CPU time."""
    before, start = cpu_seconds(), time.perf_counter()
    subprocess.run([COMMAND, *map(str, arguments)], check=True, env=os.environ | ONE_THREAD)
    return {"wall": (time.perf_counter() - start) / 60, "cpu": (cpu_seconds() - before) / 60}


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
