"""The rollout's speed by CPU time, beside stock TorchRL and bare Gymnasium loops, which take turns with it.

    python benchmarks/rollouts.py [steps] [videos] [training]

steps     `eval_policy` with a two-layer policy, for one env and for 64.
videos    `lerobot-rl eval` of 50 Hopper episodes with three videos, ffmpeg's time included. It uses only what earlier
          releases have too, so run it in a checkout of one to compare.
training  `experiment=pendulum_batch`: its return, and the share of its time that collecting takes.
"""

import contextlib
import io
import os
import sys
import tempfile
import time
import warnings

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import DoubleToFloat, GymEnv, TransformedEnv
from workloads import machine

import lerobot_rl as lr
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.collect.local import LocalSource
from lerobot_rl.runs.evaluate import evaluate
from lerobot_rl.runs.options import EvalOptions, TrainOptions
from lerobot_rl.runs.training_run import run_training

STEPS = 200
TURNS = 9
STATE = ("observation", "state")


def cpu_seconds():
    """Of this process, and of its children that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def microseconds(contenders, steps):
    """For each env step, in each contender's best turn."""
    best = dict.fromkeys(contenders, np.inf)
    for _ in range(TURNS):
        for name, play in contenders.items():
            start = time.process_time()
            with torch.no_grad():
                play()
            best[name] = min(best[name], 1e6 * (time.process_time() - start) / steps)
    return best


def bare_loop(env, network):
    observation, _ = env.reset(seed=0)
    for _ in range(STEPS):
        action = network(torch.as_tensor(observation, dtype=torch.float32))
        observation, *_ = env.step(action.numpy())


def steps_of(name):
    single = gymnasium.make(name)
    sizes = (single.observation_space.shape[0], single.action_space.shape[0])
    network = nn.Sequential(nn.Linear(sizes[0], 64), nn.Tanh(), nn.Linear(64, sizes[1]), nn.Tanh())
    policy = TensorDictModule(network, [STATE], ["action"])
    stock_policy = TensorDictModule(network, ["observation"], ["action"])
    stock = GymEnv(name)
    if single.observation_space.dtype == np.float64:
        stock = TransformedEnv(stock, DoubleToFloat())
    ours = lr.make_env(name)
    contenders = {
        "bare": lambda: [bare_loop(single, network) for _ in range(5)],
        "stock": lambda: [stock.rollout(STEPS, stock_policy) for _ in range(5)],
        "ours": lambda: lr.eval_policy(ours, policy, 5, STEPS),
    }
    one = microseconds(contenders, 5 * STEPS)

    vector = gymnasium.make_vec(name, 64, vectorization_mode="sync")
    batch = lr.make_env(name, num_envs=64)
    contenders = {"bare": lambda: bare_loop(vector, network), "ours": lambda: lr.eval_policy(batch, policy, 64, STEPS)}
    many = microseconds(contenders, 64 * STEPS)
    print(
        f"| {name} | {one['bare']:.0f} | {one['stock']:.0f} | {one['ours']:.0f} | {one['stock'] / one['ours']:.1f}× "
        f"| {many['bare']:.1f} | {many['ours']:.1f} | {many['ours'] / many['bare']:.2f} |",
        flush=True,
    )


def steps():
    print("| µs an env step | Bare loop | Stock | Ours | Speed-up | Bare loop, 64 envs | Ours, 64 | Ours ÷ bare |")
    print("|---|---|---|---|---|---|---|---|")
    for name in ("Pendulum-v1", "HalfCheetah-v5"):
        steps_of(name)


def videos():
    """An untrained hopper falls within a second. Let off that, it plays the 1,000 steps that a trained one does."""
    print("| Hopper episodes | Env steps | CPU seconds | Wall seconds |\n|---|---|---|---|")
    for falls in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            env = lr.make_env("Hopper-v5", terminate_when_unhealthy=falls)
            lr.save_agent(lr.make_agent("sac", env, device="cpu"), f"{folder}/policy")
            options = compose(EvalOptions, [f"checkpoint={folder}/policy", f"output_dir={folder}/eval"])
            start = cpu_seconds()
            wall_start = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                rows = evaluate(options)["episodes"]
            seconds = f"{cpu_seconds() - start:.1f} | {time.perf_counter() - wall_start:.1f}"
            assert (len(rows), sum(bool(row["video"]) for row in rows)) == (50, 3)
            length = "until a fall" if falls else "of 1,000 steps"
            print(f"| {length} | {sum(row['steps'] for row in rows):,} | {seconds} |", flush=True)


def training():
    collecting = []
    poll = LocalSource.poll

    def timed_poll(*arguments):
        start = time.process_time()
        poll(*arguments)
        collecting.append(time.process_time() - start)

    LocalSource.poll = timed_poll
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["experiment=pendulum_batch", f"output_dir={folder}", "eval.videos=0", "eval.every=null"]
        start = time.process_time()
        run = run_training(compose(TrainOptions, arguments))
        seconds = time.process_time() - start
    print("| Return | CPU seconds | Collecting and storing |\n|---|---|---|")
    print(f"| {run.scores['avg_sum_reward']:.0f} | {seconds:.0f} | {sum(collecting) / seconds:.0%} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(machine())
    parts = {"steps": steps, "videos": videos, "training": training}
    for part in sys.argv[1:] or parts:
        parts[part]()
