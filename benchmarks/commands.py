"""Running `lerobot-rl` on one thread, so that two runs can share two cores."""

import json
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


def command_once(output: Path, *arguments: object) -> None:
    """Makes the run in `output`, unless it has been made to its end."""
    if not (timing := _timing_of(output)).exists():
        timing.write_text(json.dumps(command(*arguments, f"output_dir={output}")))


def minutes_of(output: Path) -> dict[str, float]:
    return json.loads(_timing_of(output).read_text())


def _timing_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.json")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
