"""How collection on so101_lift scales with Ray workers, and how much of it one learner can take in.

OMP_NUM_THREADS=1 python benchmarks/ray_scaling.py

Every rate is of episodes committed to a buffer, after the workers have started and played once.

The policy's weights are sent anew for every episode, and the workers' rates with cameras are medians of three
alternating turns. Ingest is all that the learner does for an episode without updating. One thread does both, so if it
ingests I steps or makes U updates a second, it takes in 1 / (1/I + replay_ratio/U) steps a second. Divided by one
worker's rate, that is the number of workers that it keeps busy.
"""

import contextlib
import functools
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator

import lerobot_rl as lr
from lerobot_rl.agents.base import Agent
from lerobot_rl.collect import wire
from lerobot_rl.collect.ray.cluster import RayConnection
from lerobot_rl.collect.ray.options import WorkerOptions
from lerobot_rl.collect.ray.player import Player, play
from lerobot_rl.collect.ray.source import RaySource
from lerobot_rl.collect.ray.workers import MOMENT, Workers
from lerobot_rl.collect.source import stamp
from lerobot_rl.signals import StopRequest

STATE, PIXELS, PACED = {}, {"cameras": True}, {"fps": 10}
SECONDS = 4.0  # of ingest, and of updates


@contextlib.contextmanager
def started(options: dict, count: int, cpus: float = 1.0) -> Iterator[tuple[Workers, Agent, lr.ExperienceReplay]]:
    open_env = functools.partial(lr.make_env, "so101_lift", **options)
    with contextlib.closing(open_env()) as env:
        agent = lr.make_agent("sac", env, device="cpu")
    with (
        tempfile.TemporaryDirectory() as folder,
        lr.ExperienceReplay(folder, 50_000, batch_size=256) as replay,
        contextlib.closing(Workers(open_env, agent.policy, WorkerOptions(workers=count, cpus=cpus))) as workers,
    ):
        while workers.running < count:
            workers.tend(MOMENT)
        yield workers, agent, replay


def collection_rate(workers: Workers, agent: Agent, replay: lr.ExperienceReplay, rounds: int) -> float:
    """Steps a second over `rounds` episodes for each worker, with new weights for every episode."""
    source, marks = RaySource(workers, 0, 0, StopRequest()), []
    for episodes in (workers.options.workers, workers.options.workers * (1 + rounds)):
        while replay.num_episodes < episodes:
            if source.wants_policy(idle=True):
                source.publish(agent.policy, replay.num_episodes)
            source.poll(lambda payload, origin: payload.write_to(replay, origin), idle=True)
        marks.append((len(replay), time.perf_counter()))
    return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])


def same_episode(player: Player) -> bytes:
    if "episode" not in vars(player):
        player.episode = play(player, seed=0)
    return player.episode


def ingest_rate(workers: Workers, agent: Agent, replay: lr.ExperienceReplay) -> tuple[float, float]:
    """Steps and megabytes a second, from a worker that takes no time to play, into a learner that does not update."""
    list(workers.map([same_episode]))
    steps, size, start = 0, 0, time.perf_counter()
    for number, payload in enumerate(workers.map(itertools.repeat(same_episode))):
        workers.share(wire.encode_weights(agent.policy))
        episode = stamp(wire.decode_episode(payload).steps, number)
        steps, size = steps + len(replay.extend(episode, origin=("ingest", number))), size + len(payload)
        if (seconds := time.perf_counter() - start) > SECONDS:
            break
    return steps / seconds, size / seconds / 1e6


def update_rate(agent: Agent, replay: lr.ExperienceReplay) -> float:
    view, updates, start = agent.view(replay), 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < SECONDS:
        agent.update(view.sample())
        updates += 1
    return updates / seconds


def compare(name: str, options: dict, many: int, rounds: int, cpus: float = 1.0, turns: int = 1) -> None:
    """The median of `turns`, which alternate so that a drift in the machine's speed hits both."""
    measured: dict[int, list[float]] = {1: [], many: []}
    for count in [1, many] * turns:
        with started(options, count, cpus) as pool:
            measured[count].append(collection_rate(*pool, rounds))
    rates = [statistics.median(each) for each in measured.values()]
    print(f"| {name} | {rates[0]:,.1f} | {many} | {rates[1]:,.1f} | {rates[1] / rates[0]:.2f}× |", flush=True)


def ceiling(name: str, options: dict, rounds: int) -> None:
    with started(options, 1) as (workers, agent, replay):
        worker = collection_rate(workers, agent, replay, rounds)
        steps, megabytes = ingest_rate(workers, agent, replay)
        updates = update_rate(agent, replay)
    print(f"| {name} | {worker:,.0f} | {steps:,.0f} | {megabytes:,.1f} | {updates:,.1f} |", flush=True)


if __name__ == "__main__":
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} at the start.\n")
    with contextlib.closing(RayConnection(None)):  # one local Ray for them all
        print("| Env | One worker, steps/s | Workers | Steps/s | Speed-up |\n|---|---|---|---|---|")
        compare("Two 64 px cameras", PIXELS, many=2, rounds=15, turns=3)
        compare("State, paced at 10 steps/s", PACED, many=8, rounds=1, cpus=0.1)
        print("\n| Env | One worker, steps/s | Ingest, steps/s | Ingest, MB/s | SAC updates/s |\n|---|---|---|---|---|")
        ceiling("State", STATE, rounds=20)
        ceiling("Two 64 px cameras", PIXELS, rounds=2)
