"""Times contenders that each need a process of their own. They take turns on one core, so noise hits them all."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_MARK = "turn:"


class Contender(NamedTuple):
    function: str  # of the script, which calls `next_turn` between its turns
    keywords: dict[str, Any]
    checkout: Path | None = None  # from which it imports lerobot_rl


def next_turn() -> bool:
    """In a contender: end a turn, and wait for the next. False if there is none."""
    print(f"\n{_MARK}{time.process_time()}", flush=True)
    return bool(sys.stdin.readline())


def serve(functions: dict[str, Any]) -> None:
    """If this process is a contender, run it and exit."""
    if sys.argv[1:2] == ["--contender"]:
        functions[sys.argv[2]](**json.loads(sys.argv[3]))
        sys.exit()


def turns(contenders: dict[str, Contender], counts: list[int]) -> Iterator[dict[str, float]]:
    """For each of `counts`, each contender's median CPU seconds over that many turns, after one turn to warm up."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_start(contender)) for name, contender in contenders.items()}
        for process in processes.values():
            _clock_of(process)
        for count in counts:
            clocks: dict[str, list[float]] = {name: [] for name in contenders}
            for _ in range(count + 1):
                for name, process in processes.items():
                    print(file=process.stdin, flush=True)
                    clocks[name].append(_clock_of(process))
            yield {name: statistics.median(map(float.__sub__, each[1:], each)) for name, each in clocks.items()}
        for process in processes.values():
            process.communicate()


def _start(contender: Contender) -> subprocess.Popen:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    if contender.checkout:
        environment["PYTHONPATH"] = str(contender.checkout.resolve())
    command = [sys.executable, sys.argv[0], "--contender", contender.function, json.dumps(contender.keywords)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def _clock_of(process: subprocess.Popen) -> float:
    for line in process.stdout:
        if line.startswith(_MARK):
            return float(line.removeprefix(_MARK))
    raise RuntimeError(f"A contender ended early: {process.args}")
