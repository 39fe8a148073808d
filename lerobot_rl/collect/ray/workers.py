"""A pool of Ray actors that does jobs in any order, hands over their results in order, and outlives its members."""

import collections
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.ray.cluster import RayConnection
from lerobot_rl.collect.ray.options import WorkerOptions, describe
from lerobot_rl.collect.ray.player import Job, OpenEnv, Player, portable
from lerobot_rl.errors import ClusterError, LeRobotRLError, import_extra

log = logging.getLogger(__name__)

MOMENT = 0.1  # seconds; the longest wait between looks at deadlines and requests to stop
_ATTEMPTS = 3  # at one job, or at starting one worker
_START_SECONDS = 180.0  # to find free resources and import torch
_CLOSE_SECONDS = 2.0


@dataclasses.dataclass(eq=False)
class _Task:
    job: Job
    weights: Any  # a reference into the object store, which keeps them there for as long as the task may need them
    failures: int = 0
    done: bool = False
    result: Any = None


@dataclasses.dataclass(eq=False)
class _Worker:
    """A worker is idle without a `call`, and is being pinged if it has one but no `task`."""

    actor: Any
    call: Any = None
    task: _Task | None = None
    since: float = 0.0  # when the call was made
    weights: Any = None  # those that it has loaded
    failed_starts: int = 0

    def begin(self, call: Any, task: _Task | None = None) -> None:
        self.call, self.task, self.since = call, task, time.monotonic()


class Workers:
    """Nothing happens between calls: `tend` gathers results, replaces the dead and the hung, and hands out jobs.

    Ray's own restarts and retries are left off. They notice no hang, and would hold a job for its dead worker's
    successor while others stand idle.
    """

    def __init__(self, open_env: OpenEnv, policy: Policy | None, options: WorkerOptions) -> None:
        self.options = options
        self.replaced = 0  # workers so far
        self._tasks: collections.deque[_Task] = collections.deque()  # submitted and not yet taken, oldest first
        self._workers: list[_Worker] = []
        self._warned = False
        parts = portable(open_env, policy)
        self._connection = RayConnection(options.address)
        try:
            options.check_fit(node["Resources"] for node in self._connection.ray.nodes() if node["Alive"])
            self._parts = self.share(parts)
            self._workers = [self._start() for _ in range(options.workers)]
        except BaseException:
            self.close()
            raise

    @property
    def pending(self) -> int:
        """The jobs that have been submitted and not yet taken."""
        return len(self._tasks)

    @property
    def running(self) -> int:
        """The workers that have started."""
        return sum(worker.call is None or worker.task is not None for worker in self._workers)

    @property
    def has_room(self) -> bool:
        return len(self._tasks) < self.options.window

    @property
    def has_result(self) -> bool:
        return bool(self._tasks) and self._tasks[0].done

    def share(self, value: object) -> Any:
        """Put a value in the object store, from which each node fetches it once."""
        return self._connection.ray.put(value)

    def submit(self, job: Job, weights: Any = None) -> None:
        """`weights`, from `share`, are loaded into the policy before the job."""
        self._tasks.append(_Task(job, weights))

    def take(self) -> Any:
        """The oldest job's result, once `has_result`."""
        assert self.has_result
        return self._tasks.popleft().result

    def map(self, jobs: Iterable[Job], stop: Callable[[], bool] = bool) -> Iterator[Any]:
        """The jobs' results in order. Once `stop()` is true, only those that are already here."""
        jobs = iter(jobs)
        while self.has_result or not stop():
            while self.has_room and (job := next(jobs, None)):
                self.submit(job)
            if not self._tasks:
                return
            self.tend(MOMENT)
            if self.has_result:
                yield self.take()

    def tend(self, wait: float = 0.0) -> None:
        """Unless there is a result already, wait up to `wait` seconds for any worker to answer."""
        ray = self._connection.ray
        self._hand_out()
        if not (calls := {worker.call: worker for worker in self._workers if worker.call is not None}):
            return
        if wait and not self.has_result:
            ray.wait(list(calls), timeout=wait, fetch_local=False)
        answered, silent = ray.wait(list(calls), num_returns=len(calls), timeout=0, fetch_local=False)
        now = time.monotonic()
        for call in answered:
            self._hear(calls[call])
        for call in silent:
            self._check_deadline(calls[call], now)
        self._hand_out()

    def close(self) -> None:
        workers, self._workers = self._workers, []
        with contextlib.closing(self._connection):
            if workers and self._connection.is_open:
                ray = self._connection.ray
                if closing := [worker.actor.close.remote() for worker in workers if worker.call is None]:
                    ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
                for worker in workers:
                    ray.kill(worker.actor)

    def _start(self, failed_starts: int = 0) -> _Worker:
        cpus, gpus = self.options.cpus, self.options.gpus
        kind = self._connection.ray.remote(num_cpus=cpus, num_gpus=gpus, scheduling_strategy="SPREAD")(Player)
        worker = _Worker(kind.remote(functools.partial(_fetch, self._parts), cpus, gpus), failed_starts=failed_starts)
        worker.begin(worker.actor.ping.remote())
        return worker

    def _hand_out(self) -> None:
        if idle := [worker for worker in self._workers if worker.call is None]:
            begun = {worker.task for worker in self._workers}
            waiting = (task for task in self._tasks if not task.done and task not in begun)
            for worker, task in zip(idle, waiting, strict=False):
                new_weights = None if task.weights is worker.weights else task.weights
                worker.begin(worker.actor.run.remote(task.job, new_weights), task)
                worker.weights = task.weights

    def _hear(self, worker: _Worker) -> None:
        ray, task = self._connection.ray, worker.task
        try:
            result = ray.get(worker.call, timeout=self.options.episode_timeout)
        except ray.exceptions.RayError as error:
            if task is None or not isinstance(error, ray.exceptions.RayTaskError):
                self._replace(worker, f"was lost ({_gist(error)})")
                return
            worker.call = worker.task = worker.weights = None
            error.cause.add_note(f"It was raised on a Ray worker:\n{error}")
            task.failures += 1
            if task.failures >= _ATTEMPTS or isinstance(error.cause, LeRobotRLError):
                raise error.cause from None
            log.warning("An episode raised %r on a worker, and is played again in a new env.", error.cause)
        else:
            worker.call, worker.task, worker.failed_starts = None, None, 0
            if task:
                task.done, task.result = True, result

    def _check_deadline(self, worker: _Worker, now: float) -> None:
        limit, needs = self.options.episode_timeout, self.options.needs
        if worker.task and now - worker.since > limit:
            self._replace(worker, f"took over {limit:g} seconds; if that is no hang, raise episode_timeout")
        elif not worker.task and now - worker.since > _START_SECONDS:
            if not self.running and all(now - other.since > _START_SECONDS for other in self._workers):
                free = self._connection.ray.available_resources()
                raise ClusterError(
                    f"No worker has started in {_START_SECONDS:g} seconds. Each needs {describe(needs)}, and Ray has "
                    f"{describe({name: free.get(name, 0) for name in needs})} free. End what holds them, or add a node."
                )
            if not self._warned:
                self._warned = True
                log.warning("%d of %d workers run. The rest wait for resources.", self.running, len(self._workers))

    def _replace(self, worker: _Worker, reason: str) -> None:
        self._connection.ray.kill(worker.actor)
        task, failed_starts = worker.task, 0 if worker.task else worker.failed_starts + 1
        self._workers[self._workers.index(worker)] = self._start(failed_starts)
        self.replaced += 1
        # Idle workers may have gone with the same node, and must not use up the job's other attempts.
        for other in self._workers:
            if other.call is None:
                other.begin(other.actor.ping.remote())
        if task:
            task.failures += 1
        if (task.failures if task else failed_starts) >= _ATTEMPTS:
            attempt = "play the same episode" if task else "start"
            raise ClusterError(f"{_ATTEMPTS} workers in a row failed to {attempt}. The last {reason}.")
        log.warning("A worker %s. It is replaced%s.", reason, ", and its episode is played again" if task else "")


def _gist(error: Exception) -> str:
    """Ray's messages run to many lines. The last begins with the cause."""
    return str(error).strip().rpartition("\n")[2].partition(". ")[0].rstrip(".")


def _fetch(reference: Any) -> Any:
    """On a worker, from the object store."""
    return import_extra("ray", "ray").get(reference)
